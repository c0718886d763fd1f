"""A turn that calls an MCP server: its totals, its cap and its tenant, over each transport and on both protocols.

These tests also pass on the SDK's 1.x releases, which have only the handshake protocol.
"""

import asyncio
import json
import os
import shlex
import socket
import sys
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from pathlib import Path
from typing import NamedTuple

import pytest
import requests
from budget_redis import until
from cli_apps import CLIENT, DEADLINE_S, SPANLEDGER, WAYS, app, of_kind, run, spans_in, start_in, started
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget
from spanledger._config import defaults
from spanledger._process.carriers.mcp import PATCHES
from spanledger._support.targets import find_gone, is_expected
from spanledger.asgi import BudgetMiddleware

pytestmark = [pytest.mark.integration, pytest.mark.skipif(os.name != "posix", reason="needs signals and a shell")]

ROOT = Path(__file__).parents[2]
SERVER = str(ROOT / "tests/support/mcp_research_server.py")
TRACED = (sys.executable, SERVER)
UNTRACED = (sys.executable, "-c", f"import os; os.execve({sys.executable!r}, {list(TRACED)!r}, {{}})")
STOPPED = "This step was stopped before it finished. It can be tried again later."
FOUR_CALLS = Budget(name="runaway", model_calls=4, action="stop")
PER_TENANT = Budget(name="tenants", per="tenant.id", window="day", model_calls=100, action="stop")


@pytest.fixture(autouse=True)
def sdk():
    """The module of the server. The SDK is thereby imported before `instrument()`, as in most apps."""
    pytest.importorskip("mcp")
    return pytest.importorskip("mcp_research_server")


@pytest.fixture(autouse=True)
def as_an_app(monkeypatch):
    monkeypatch.setattr(defaults, "is_isolated", False)


@pytest.fixture(params=["handshake", "2026-07-28"])
def protocol(request, sdk):
    if sdk.IS_V1 and request.param != "handshake":
        pytest.skip("the 1.x releases have one protocol")
    return request.param


def stdio(*command, env=None):
    from mcp import StdioServerParameters, stdio_client

    return stdio_client(StdioServerParameters(command=command[0], args=list(command[1:]), env=env), sys.__stderr__)


def http(url):
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    return sse_client(url) if url.endswith("/sse") else streamable_http_client(url)


@asynccontextmanager
async def connected(transport, protocol="handshake", provider=None):
    """A session, whose sampling calls the `provider`."""
    from mcp import ClientSession
    from mcp.types import CreateMessageResult, TextContent
    from mcp_research_server import ask

    async def sample(context, params):
        ask(provider.url, params.messages[0].content.text)
        return CreateMessageResult(role="assistant", content=TextContent(type="text", text="In short."), model="m")

    async with asyncio.timeout(DEADLINE_S):
        if protocol != "handshake":
            from mcp import Client

            async with Client(transport, sampling_callback=sample) as client:
                assert client.protocol_version == protocol
                yield client
            return
        async with transport as streams, ClientSession(*streams[:2], sampling_callback=sample) as session:
            await session.initialize()
            yield session


class Called(NamedTuple):
    report: spanledger.Report
    text: str

    @property
    def summary(self):
        return self.report.outcome, self.report.usage.model_calls, self.report.usage.exact


async def in_turn(session, tool, tenant="acme", **arguments):
    with spanledger.turn(tenant, attributes={"tenant.id": tenant}) as turn:
        result = await session.call_tool(tool, arguments)
    return Called(turn.report, result.content[0].text)


def used_by(tenant):
    (status,) = spanledger.account("tenants", tenant).status()
    return status.used


async def check_two_tenants(transport, protocol, provider):
    """Two tenants use a session at once, and one of them passes its cap. A third has opened the session."""
    with spanledger.turn("opener", attributes={"tenant.id": "opener"}) as opener:
        async with connected(transport, protocol) as session:
            await session.list_tools()
            small, large = await outside_the_turn(
                in_turn(session, "research", "small", url=provider.url, calls=2),
                in_turn(session, "research", "large", url=provider.url, calls=9),
            )

    assert small.summary == ("completed", 2, True)
    assert large.summary == ("incomplete", 4, True)
    assert "runaway" not in large.text
    assert (opener.report.usage.model_calls, opener.report.usage.exact) == (0, True)
    assert (used_by("small"), used_by("large"), used_by("opener"), len(provider.bill)) == (2, 4, 0, 6)


async def outside_the_turn(*coroutines):
    return await asyncio.gather(*(asyncio.create_task(each, context=Context()) for each in coroutines))


# Over stdio


async def test_two_tenants_through_one_stdio_server_are_each_billed_and_capped(protocol, provider):
    spanledger.instrument(budgets=[FOUR_CALLS, PER_TENANT])
    await check_two_tenants(stdio(*TRACED), protocol, provider)


async def test_a_web_request_that_has_only_a_tenant_is_billed_for_its_server(provider):
    spanledger.instrument(budgets=[PER_TENANT])
    async with connected(stdio(*TRACED)) as session:

        async def handler(scope, receive, send):
            await session.call_tool("research", {"url": provider.url, "calls": 3})

        web = BudgetMiddleware(handler, attributes=lambda scope: {"tenant.id": "acme"})
        await web({"type": "http", "method": "GET", "path": "/", "headers": []}, None, None)
    assert used_by("acme") == 3


async def test_a_tool_that_runs_in_a_server_is_one_tool_call(traces):
    async with connected(stdio(*TRACED)) as session:

        @spanledger.tool
        async def look():
            await session.call_tool("show_meta", {})

        with spanledger.turn("work") as turn:
            await look()
    assert (turn.report.usage.tool_calls, turn.report.usage.exact) == (1, True)


def test_the_installed_releases_have_all_that_we_patch():
    for module, targets in PATCHES.targets.items():
        expected = {name: target for name, target in targets.items() if is_expected(target)}
        assert not (expected and find_gone(module, expected))


async def test_a_server_gets_no_ticket_of_its_own_and_its_tools_see_none():
    spanledger.instrument()
    with spanledger.turn("opener"):
        async with connected(stdio(*TRACED, env=dict(os.environ))) as session:
            environment = await in_turn(session, "show_environment")
            meta = await in_turn(session, "show_meta")
    assert "_SPANLEDGER_FAMILY" in environment.text
    assert "_SPANLEDGER_HANDOFF" not in environment.text
    assert meta.text == "{}"


async def test_the_callers_model_is_not_shown_a_refusal_that_the_tool_has_caught(provider):
    spanledger.instrument(budgets=[FOUR_CALLS])
    async with connected(stdio(*TRACED)) as session:
        called = await in_turn(session, "research_and_explain", url=provider.url, calls=5)
    assert called.text == f"Failed: {STOPPED}"
    assert called.summary == ("incomplete", 4, True)


async def test_a_server_that_is_killed_in_mid_call_leaves_the_turn_not_exact(provider):
    spanledger.instrument()
    async with connected(stdio(*TRACED)) as session:
        with spanledger.turn("work") as turn, pytest.raises(Exception, match="Connection closed"):
            await session.call_tool("research_and_die", {"url": provider.url})
    assert (turn.report.usage.exact, list(turn.report.handoff_gaps)) == (False, ["still_running"])


async def test_an_untraced_python_server_withdraws_exact_only_when_it_is_given_work(provider):
    spanledger.instrument()
    with spanledger.turn("look") as looking:
        async with connected(stdio(*UNTRACED)) as session:
            await session.send_ping()
            await session.list_tools()
            (called,) = await outside_the_turn(in_turn(session, "research", url=provider.url, calls=1))
    assert looking.report.usage.exact
    assert (called.report.usage.exact, list(called.report.handoff_gaps)) == (False, ["unacknowledged"])


def program(directory, name, command):
    """A shell script that hides what it runs."""
    path = directory / name
    path.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
    path.chmod(0o700)
    return str(path)


@pytest.mark.parametrize(
    ("name", "env", "is_exact", "gets_a_ticket"),
    [("npx", None, True, False), ("npx", {"OPENAI_API_KEY": "dummy"}, False, False), ("files", None, True, True)],
)
async def test_another_kind_of_program_leaves_a_turn_exact_unless_it_is_given_a_providers_key(
    name, env, is_exact, gets_a_ticket, tmp_path
):
    spanledger.instrument()
    async with connected(stdio(program(tmp_path, name, UNTRACED), env=env)) as session:
        called = await in_turn(session, "show_meta")
    assert called.report.usage.exact == is_exact
    assert ("spanledger-handoff" in called.text) == gets_a_ticket
    assert "acme" not in called.text


async def test_a_server_behind_a_shell_script_is_in_the_turn(provider, tmp_path):
    spanledger.instrument(budgets=[FOUR_CALLS])
    async with connected(stdio(program(tmp_path, "serve", TRACED))) as session:
        called = await in_turn(session, "research", url=provider.url, calls=9)
    assert called.summary == ("incomplete", 4, True)


async def test_a_turn_says_so_if_it_shares_no_store_with_its_server(provider):
    spanledger.instrument(store_url="memory")
    async with connected(stdio(*TRACED)) as session:
        called = await in_turn(session, "research", url=provider.url, calls=1)
    assert (called.report.usage.exact, list(called.report.handoff_gaps)) == (False, ["no_shared_store"])


LOOP = f"""
    import asyncio, sys
    from mcp import ClientSession, StdioServerParameters, stdio_client
    from mcp.types import CreateMessageResult, TextContent

    async def sample(context, params):
        ask()
        return CreateMessageResult(role="assistant", content=TextContent(type="text", text="In short."), model="m")

    async def agent(session):
        messages = [{{"role": "user", "content": "Hello"}}]
        while True:
            reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                return
            await search(session)
            messages += [reply, {{"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done."}}]

    async def search(session):
        await session.call_tool("summarize", {{"text": "Hello"}})
        await session.call_tool("research", {{"url": os.environ["OPENAI_BASE_URL"].removesuffix("/v1"), "calls": 9}})

    async def main():
        transport = stdio_client(StdioServerParameters(command=sys.executable, args=[{SERVER!r}]))
        async with transport as streams, ClientSession(*streams, sampling_callback=sample) as session:
            await session.initialize()
            try:
                await agent(session)
            except spanledger.BudgetExhausted as error:
                print(error.report.outcome, error.report.usage.model_calls, error.report.usage.exact)

    asyncio.run(main())
"""


@pytest.mark.parametrize("way", WAYS)
def test_a_hand_written_loop_with_no_turn_caps_its_server_and_its_sampling(way, provider, tmp_path):
    provider.script = agent_script()
    ended = start_in(way, tmp_path, {"model_calls": 4}, CLIENT, LOOP)
    assert ended.out == "incomplete 4 True\n", ended.err
    assert len(provider.bill) == 4


# Sampling


async def check_sampling(session, tool, provider, **arguments):
    """Two turns ask for sampling at once. Each call must be in the turn whose text it has."""
    long = "word " * 400
    short, long = await outside_the_turn(
        in_turn(session, tool, "short", text="Hello", **arguments),
        in_turn(session, tool, "long", text=long, **arguments),
    )
    assert (short.text, long.text) == ("In short.", "In short.")
    assert short.summary == long.summary == ("completed", 1, short.report.usage.exact)
    assert [short.report.usage.input_tokens, long.report.usage.input_tokens] == sorted(r.input for r in provider.bill)
    return short.report


async def test_sampling_is_in_the_turn_that_called_the_tool(protocol, provider):
    spanledger.instrument()
    with spanledger.turn("opener") as opener:
        async with connected(stdio(*TRACED), protocol, provider) as session:
            if protocol == "handshake":
                report = await check_sampling(session, "summarize", provider, together=2)
            else:
                report = await check_sampling(session, "summarize_by_round_trip", provider)
    assert report.usage.exact
    assert opener.report.usage.model_calls == 0


async def test_an_untraced_servers_sampling_is_told_apart_by_its_trace(sdk, traces, provider):
    if sdk.IS_V1:
        pytest.skip("a 1.x server sends no trace context")
    async with connected(stdio(*UNTRACED), provider=provider) as session:
        await check_sampling(session, "summarize", provider, together=2)


async def test_sampling_that_could_be_either_of_two_turns_is_billed_to_neither_and_withdraws_exact(provider, tmp_path):
    spanledger.instrument()
    async with connected(stdio(program(tmp_path, "npx", UNTRACED)), provider=provider) as session:
        first, second = await outside_the_turn(
            in_turn(session, "summarize", "first", text="a", together=2),
            in_turn(session, "summarize", "second", text="b", together=2),
        )
        alone = await in_turn(session, "summarize", text="c")
    assert (first.report.usage.exact, second.report.usage.exact) == (False, False)
    assert first.report.usage.model_calls + second.report.usage.model_calls < 2  # The later one may find one left.
    assert alone.summary == ("completed", 1, True)


async def test_a_server_is_not_told_why_its_sampling_was_refused(sdk, provider):
    spanledger.instrument(budgets=[Budget(name="runaway", model_calls=1, action="stop")])
    async with connected(stdio(*TRACED), provider=provider) as session:
        with spanledger.turn("work") as turn:
            sdk.ask(provider.url)
            result = await session.call_tool("summarize", {"text": "Hello"})
    assert result.content[0].text in (f"Failed: {STOPPED}", "Failed: Invalid request parameters")
    assert (turn.report.outcome, len(provider.bill)) == ("incomplete", 1)


# In the caller's process


@asynccontextmanager
async def in_memory(server):
    from mcp.shared.memory import create_client_server_memory_streams

    inner = getattr(server, "_mcp_server", None) or server._lowlevel_server
    async with create_client_server_memory_streams() as (client_streams, server_streams):
        serving = asyncio.create_task(inner.run(*server_streams, inner.create_initialization_options()))
        try:
            yield client_streams
        finally:
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving


async def test_two_tenants_through_a_server_in_the_same_process_need_no_store(sdk, protocol, provider):
    spanledger.instrument(budgets=[FOUR_CALLS, PER_TENANT], store_url="memory")
    await check_two_tenants(in_memory(sdk.server) if protocol == "handshake" else sdk.server, protocol, provider)


async def test_a_transport_of_the_apps_own_is_sent_nothing_and_withdraws_exact():
    @asynccontextmanager
    async def relayed():
        async with stdio(*UNTRACED) as (read_stream, write_stream):
            yield read_stream, write_stream.clone()

    spanledger.instrument()
    async with connected(relayed()) as session:
        called = await in_turn(session, "show_meta")
    assert (called.text, list(called.report.handoff_gaps)) == ("{}", ["unacknowledged"])


# Over HTTP


class Service(NamedTuple):
    host: str
    store: str
    spans: Path

    def seen(self):
        """The requests that the server has had since it was last asked."""
        return requests.get(f"http://{self.host}/seen", timeout=DEADLINE_S).json()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The server under `spanledger run`, with a store that it can share."""
    folder = tmp_path_factory.mktemp("mcp")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        running = Service(host, f"sqlite:///{folder}/budgets.db", folder / "spans.jsonl")
        command = (SPANLEDGER, "run", "--quiet", "--out", running.spans, *TRACED, "0")
        env = {"SPANLEDGER_STORE_URL": running.store, "NO_PROXY": "127.0.0.1"}
        with started(*command, env=env, stdin=listener, stderr=None):
            yield running


@pytest.fixture
def own_tenants(service):
    """Turn spanledger on with the service listed, and with no spend of an earlier test."""
    spanledger.instrument(budgets=[FOUR_CALLS, PER_TENANT], store_url=service.store, services=[service.host])
    for tenant in ("small", "large"):
        spanledger.account("tenants", tenant).reset()
    service.seen()


@pytest.mark.usefixtures("own_tenants")
@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_two_tenants_through_a_listed_http_server_are_each_billed_once(path, protocol, service, provider):
    await check_two_tenants(http(f"http://{service.host}/{path}"), protocol, provider)

    seen = service.seen()
    assert ["spanledger-handoff" in request["body"] for request in seen].count(True) == 2
    assert not any("spanledger-handoff" in request["headers"] for request in seen)


@pytest.mark.usefixtures("own_tenants")
@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_sampling_over_http_is_in_the_turn_that_called_the_tool(path, service, provider):
    async with connected(http(f"http://{service.host}/{path}"), provider=provider) as session:
        report = await check_sampling(session, "summarize", provider, together=2, is_related=True)
    assert report.usage.exact


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_a_server_that_is_not_listed_is_sent_nothing_new_and_leaves_the_turn_exact(path, service, tmp_path):
    module = "sse" if path == "sse" else "streamable_http"
    source = f"""
        import asyncio, spanledger
        from mcp import ClientSession
        from mcp.client.{module} import {module}_client as connect
        async def main():
            async with connect("http://{service.host}/{path}") as streams, ClientSession(*streams[:2]) as session:
                await session.initialize()
                await session.call_tool("show_meta", {{}})
        with spanledger.turn("work") as turn:
            asyncio.run(main())
        print(turn.report.usage.exact)
    """
    service.seen()
    ended = run("--quiet", *app(tmp_path, source), env={"SPANLEDGER_SERVICES": "other.internal"})
    seen = json.dumps(service.seen())
    assert ended.out == "True\n", ended.err
    assert "show_meta" in seen
    assert "traceparent" not in seen
    assert "spanledger" not in seen


async def test_a_server_keeps_the_calls_of_a_caller_that_does_not_sample(service, provider):
    trace_id = "1234" * 8
    meta = {"traceparent": f"00-{trace_id}-{'5678' * 4}-00"}
    provider.play(Reply(input=4321))
    async with connected(http(f"http://{service.host}/mcp")) as session:
        await session.call_tool("research", {"url": provider.url, "calls": 1}, meta=meta)

    def kept():
        return [call.get("gen_ai.usage.input_tokens") for call in of_kind(spans_in(service.spans), "model_call")]

    until(lambda: 4321 in kept())
    assert kept().count(4321) == 1


def test_the_example_keeps_an_agent_and_its_server_under_one_cap(sdk):
    if sdk.IS_V1:
        pytest.skip("the example is written for the 2.x releases")
    ended = run(sys.executable, ROOT / "examples/mcp_agent.py")
    assert ended.out == (
        "The turn: incomplete, 6 calls, $0.0078, exact\n"
        "  gpt-4o-2024-08-06: 2 calls\n"
        "  gpt-4o-mini-2024-07-18: 4 calls\n"
    )
    assert ended.err.startswith("spanledger: $0.0078 for 6 model calls, 2 refused\n1 turn: 1 incomplete")
