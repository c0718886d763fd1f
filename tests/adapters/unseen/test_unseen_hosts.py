"""What is sent to a model host by a way that we do not read withdraws `exact`. Nothing else does."""

import asyncio
import copy
import os
import pickle
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpcore
import httpx
import pytest
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from scripted_provider import Reply, ScriptedProvider
from sending import each_sender
from unseen_ways import (
    BODY,
    CHAT,
    OPENAI,
    QUESTION,
    by_socket,
    by_stream,
    exchange,
    request,
    resolve_to_loopback,
    tls_provider,
    url_of,
)

import spanledger
from spanledger._adapters.unseen import writes
from spanledger._operations import unseen


@pytest.fixture(autouse=True)
def names(monkeypatch):
    resolve_to_loopback(monkeypatch)


@pytest.fixture(params=["plain", pytest.param("tls", marks=pytest.mark.integration)])
def server(request, tmp_path):
    """A provider that the environment does not name, and the TLS context for it, if any."""
    if request.param == "tls":
        with tls_provider(tmp_path) as provider_and_context:
            yield provider_and_context
    else:
        with ScriptedProvider() as provider:
            yield provider, None


def by_hand(host, port, tls):
    (*kind, _, address), *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    sock = socket.socket(*kind)
    if tls:
        sock = tls.wrap_socket(sock, server_hostname=host)
    with sock:
        sock.connect(address)
        exchange(sock, request(host))


def by_httpcore(host, port, tls):
    with httpcore.ConnectionPool(ssl_context=tls) as pool:
        pool.request("POST", url_of(host, port, tls), content=BODY)


async def by_async_httpcore(host, port, tls):
    async with httpcore.AsyncConnectionPool(ssl_context=tls) as pool:
        await pool.request("POST", url_of(host, port, tls), content=BODY)


def on_asyncio(way):
    return lambda *args: asyncio.run(way(*args))


def on_trio(*args):
    pytest.importorskip("trio").run(by_async_httpcore, *args)


each_way = pytest.mark.parametrize(
    "way",
    [
        by_socket,
        by_hand,
        by_httpcore,
        pytest.param(on_asyncio(by_stream), id="by_stream"),
        pytest.param(on_asyncio(by_async_httpcore), id="by_async_httpcore"),
        pytest.param(on_trio, marks=pytest.mark.integration),
    ],
)


def hosts_after(action, *args, **options):
    """Return the unseen hosts of a turn that does only this."""
    with spanledger.turn() as turn:
        action(*args, **options)
    assert turn.report.usage.exact == (not turn.report.unseen_hosts)
    return list(turn.report.unseen_hosts)


@each_way
def test_a_call_to_a_provider_by_any_other_way_names_the_host(way, server, traces):
    provider, tls = server
    assert hosts_after(way, OPENAI, provider.server_port, tls) == [OPENAI]
    assert len(provider.bill) == 1
    assert traces.outline() == ["invoke_agent turn", f"  unseen {OPENAI}"]
    assert (traces.one("turn")["total.exact"], traces.one("turn")["total.unseen_hosts"]) == (False, (OPENAI,))


@each_way
def test_another_host_at_the_same_address_raises_no_alarm(way, server, traces):
    provider, tls = server
    socket.getaddrinfo(OPENAI, provider.server_port)
    assert hosts_after(way, "shop.test", provider.server_port, tls) == []
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("acme.openai.azure.com", "acme.openai.azure.com"),
        ("bedrock-runtime.eu-west-1.amazonaws.com", "bedrock-runtime.eu-west-1.amazonaws.com"),
        ("us-central1-aiplatform.googleapis.com", "us-central1-aiplatform.googleapis.com"),
        ("dashscope-intl.aliyuncs.com", "dashscope-intl.aliyuncs.com"),
        ("API.Anthropic.com.", "api.anthropic.com"),
    ],
)
def test_only_the_hosts_name_is_exported(given, named, provider, traces, caplog):
    provider.play(Reply(body=b"{}"))
    by_socket(given, provider.server_port, path="/anything?key=a-private-key")
    span = traces.one("unseen")
    expected = {"spanledger.kind": "unseen", "gen_ai.operation.name": "unseen", "server.address": named}
    assert (span.name, span.attributes) == (f"unseen {named}", expected)
    assert f"{named} was reached by a way that we do not read" in caplog.text
    assert "private" not in caplog.text


def test_a_lookup_or_a_probe_raises_no_alarm(server, traces):
    provider, tls = server

    def probe():
        socket.getaddrinfo(OPENAI, 443)
        with socket.create_connection((OPENAI, provider.server_port)) as sock:
            if tls:
                tls.wrap_socket(sock, server_hostname=OPENAI).close()

    assert hosts_after(probe) == []


def test_a_refused_connection_raises_no_alarm(traces, monkeypatch):
    with socket.socket() as closed, socket.socket() as sock:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", url_of(*closed.getsockname(), path="/v1"))
        assert sock.connect_ex(closed.getsockname())
        with pytest.raises(BrokenPipeError):
            sock.sendall(request("127.0.0.1"))
    assert traces.spans == []


def test_the_apps_own_resolver_hides_nothing(traces, monkeypatch):
    resolve = socket.getaddrinfo
    with monkeypatch.context() as patch, ScriptedProvider() as provider:
        patch.setattr(socket, "getaddrinfo", lambda host, *args: resolve("127.0.0.1", *args))
        assert hosts_after(by_socket, OPENAI, provider.server_port) == [OPENAI]
        assert hosts_after(on_asyncio(by_stream), OPENAI, provider.server_port) == [OPENAI]


@pytest.mark.integration
def test_tls_names_the_host_behind_a_proxy(tmp_path, traces):
    with tls_provider(tmp_path) as (provider, tls):
        tunnel = socket.create_connection(("proxy.test", provider.server_port))
        with tls.wrap_socket(tunnel, server_hostname=OPENAI) as sock:
            assert hosts_after(exchange, sock, request(OPENAI)) == [OPENAI]


def test_a_request_that_is_written_as_a_list_of_buffers_names_the_host(provider, traces):
    data = request(OPENAI)
    with socket.socket() as sock:
        sock.connect(socket.getaddrinfo(OPENAI, provider.server_port)[0][-1])
        assert hosts_after(sock.sendmsg, [data[:9], data[9:]]) == [OPENAI]
        sock.recv(1)


def test_a_socket_of_the_apps_own_class_is_watched(provider, traces):
    class Unhashable(socket.socket):
        __hash__ = None

    with Unhashable() as sock:
        sock.connect(provider.server_address)
        assert hosts_after(exchange, sock, request("127.0.0.1")) == ["127.0.0.1"]


@pytest.mark.parametrize("mocked", ["socket.socket", "socket.socket.sendall"])
def test_a_mock_that_has_ended_hides_nothing(mocked, provider, traces):
    with mock.patch(mocked):
        socket.create_connection((OPENAI, provider.server_port)).close()
    assert hosts_after(by_socket, OPENAI, provider.server_port) == [OPENAI]


async def test_a_web_app_that_a_client_calls_in_process_names_the_host(provider, traces):
    async def app(scope, receive, send):
        await by_stream(OPENAI, provider.server_port)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        with spanledger.turn() as turn:
            await client.get("http://shop.test/ask")
    assert turn.report.unseen_hosts == (OPENAI,)


def test_each_turn_that_uses_a_kept_connection_is_marked(server, traces):
    provider, tls = server
    with httpcore.ConnectionPool(ssl_context=tls) as pool:
        for _ in range(2):
            assert hosts_after(pool.request, "POST", url_of(OPENAI, provider.server_port, tls), content=BODY)
        assert len(pool.connections) == 1
        assert hosts_after(int) == []


@pytest.mark.parametrize("known_by", ["environment", "routes", "a traced call"])
def test_a_gateway_raises_the_alarm_only_for_a_models_route(known_by, traces, monkeypatch):
    with ScriptedProvider() as gateway:
        port = gateway.server_port
        assert hosts_after(by_socket, "llm.test", port) == []

        if known_by == "environment":
            monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://user:secret@llm.test:{port}/anthropic")
        elif known_by == "routes":
            traces.instrument(routes={"*.test/ask": "openai_chat", "/orders": "none"})
        else:
            httpx.post(url_of("llm.test", port), json=QUESTION)
        assert hosts_after(by_socket, "llm.test", port) == ["llm.test"]

        gateway.script = lambda asked: Reply(body=b"{}")
        assert hosts_after(by_socket, "llm.test", port, path="/orders") == []
        assert hosts_after(by_socket, "llm.test", port, path="/v1/models", method="GET") == []
        assert hosts_after(by_socket, "llm.test", port, path="/ask") == ["llm.test"] * (known_by == "routes")


def test_a_gateway_is_one_port_under_any_name_of_loopback(provider, traces):
    assert hosts_after(by_socket, "localhost", provider.server_port) == ["localhost"]
    with ScriptedProvider() as other:
        assert hosts_after(by_socket, "127.0.0.1", other.server_port) == []


def test_a_replaced_or_malformed_environment_is_read(provider, traces, monkeypatch):
    variables = {"OPENAI_BASE_URL": provider.url, "GROQ_BASE_URL": "http://[", "OLLAMA_HOST": "host:port"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", variables)
        assert hosts_after(by_socket, "127.0.0.1", provider.server_port) == ["127.0.0.1"]


@each_sender
async def test_a_traced_librarys_connections_raise_no_alarm(sender, traces):
    with ScriptedProvider() as provider, spanledger.turn() as turn:
        provider.play(Reply(body=b"{}"), Reply(body=b"{}"))
        await sender.send(url_of(OPENAI, provider.server_port, path="/v1/models"), method="GET")
        await sender.send(url_of(OPENAI, provider.server_port, path="/v1/files"), json={})
        await sender.send(url_of(OPENAI, provider.server_port), json=QUESTION)
    assert (turn.report.usage.exact, turn.report.usage.model_calls, len(provider.requests)) == (True, 1, 3)
    assert not writes._PATCHES.active, "every write of the process still pays for the watch"


async def test_a_traced_clients_other_requests_raise_no_alarm(server, traces):
    openai = pytest.importorskip("openai")
    provider, tls = server
    provider.script = lambda asked: Reply(body={"data": []})
    options = {"base_url": url_of(OPENAI, provider.server_port, tls, "/v1"), "api_key": "unused"}
    with spanledger.turn() as turn:
        with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(verify=tls or False)) as client:
            client.models.list()
        async with openai.AsyncOpenAI(
            **options, http_client=openai.DefaultAsyncHttpxClient(verify=tls or False)
        ) as client:
            await client.models.list()
    assert (turn.report.usage.exact, len(provider.requests), writes._PATCHES.active) == (True, 2, False)


@pytest.mark.integration
async def test_aiohttps_upload_over_tls_raises_no_alarm(tmp_path, traces):
    aiohttp = pytest.importorskip("aiohttp")
    with tls_provider(tmp_path) as (provider, tls), spanledger.turn() as turn:
        provider.play(Reply(body=b"{}"))
        url = url_of(OPENAI, provider.server_port, tls, "/v1/files")
        async with aiohttp.ClientSession() as session, session.post(url, data=bytes(1 << 20), ssl=tls) as response:
            await response.read()
    assert (turn.report.usage.exact, len(provider.requests)) == (True, 1)


def test_a_library_that_is_turned_off_marks_the_turn_and_says_nothing(api, traces, monkeypatch, caplog):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_openai")
    traces.instrument()
    assert hosts_after(api.create) == ["127.0.0.1"]
    assert (traces.outline(), caplog.text) == (["invoke_agent turn"], "")


@pytest.mark.parametrize("first", [{"gen_ai.operation.name": "chat"}, {"openinference.span.kind": "LLM"}])
def test_a_call_that_another_instrumentor_counts_raises_no_alarm(first, provider, traces):
    usage = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 3}
    with spanledger.turn() as turn, traces.tracer.start_as_current_span("call", attributes=first) as span:
        with traces.tracer.start_as_current_span("POST"):
            by_socket(OPENAI, provider.server_port)
        span.set_attributes(usage)
    assert (turn.report.usage.exact, turn.report.usage.input_tokens) == (True, 7)


def test_a_call_that_langchain_counts_raises_no_alarm(provider, traces):
    pytest.importorskip("langchain_core")
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    def replies():
        by_socket(OPENAI, provider.server_port)
        yield AIMessage("Hello", usage_metadata={"input_tokens": 7, "output_tokens": 3, "total_tokens": 10})

    with spanledger.turn() as turn:
        GenericFakeChatModel(messages=replies()).invoke("Hello")
    assert (turn.report.unseen_hosts, turn.report.usage.input_tokens) == ((), 7)


def test_suppressed_work_raises_no_alarm(provider, traces):
    with suppress_instrumentation():
        by_socket(OPENAI, provider.server_port)
    assert traces.spans == []


def test_every_turn_above_is_marked_once_and_no_turn_beside(provider, traces):
    with spanledger.turn("outer") as outer:
        with spanledger.turn("beside") as beside:
            pass
        with spanledger.turn("inner") as inner, ThreadPoolExecutor() as pool:
            list(pool.map(by_socket, [OPENAI] * 4, [provider.server_port] * 4))
    assert [turn.report.usage.exact for turn in (outer, beside, inner)] == [False, True, False]
    assert traces.one("unseen").parent.name == "invoke_agent inner"
    assert outer.report.completed


def test_the_tool_of_a_hand_written_loop_marks_its_turn(provider, traces):
    provider.play(Reply(tools=["search"], call_ids=["call-1"]))
    tools = [{"type": "function", "function": {"name": "search"}}]
    reply = httpx.post(provider.url + CHAT, json={**QUESTION, "tools": tools}).json()["choices"][0]["message"]
    by_socket(OPENAI, provider.server_port)
    history = [*QUESTION["messages"], reply, {"role": "tool", "tool_call_id": "call-1", "content": "Found"}]
    httpx.post(provider.url + CHAT, json={**QUESTION, "messages": history, "tools": tools})
    assert (traces.one("turn")["outcome"], traces.one("turn")["total.unseen_hosts"]) == ("completed", (OPENAI,))


def test_outside_any_turn_there_is_a_span_for_each_minute(provider, traces, monkeypatch):
    monkeypatch.setattr(unseen, "_NS_PER_MINUTE", 10**20)
    by_socket(OPENAI, provider.server_port)
    by_socket(OPENAI, provider.server_port)
    assert len(traces.spans) == 1

    monkeypatch.setattr(unseen, "_NS_PER_MINUTE", 10**18)
    by_socket(OPENAI, provider.server_port)
    assert len(traces.spans) == 2


def test_a_spent_budget_refuses_nothing_and_the_sampler_hides_nothing(provider, traces):
    traces.instrument(sampler=ParentBased(ALWAYS_OFF), budgets=[spanledger.Budget(model_calls=0, action="stop")])
    assert hosts_after(by_socket, OPENAI, provider.server_port) == [OPENAI]
    assert ([span.name for span in traces.spans], len(provider.bill)) == ([f"unseen {OPENAI}"], 1)


def test_the_turns_report_names_the_host(api, provider, traces):
    with spanledger.turn() as silent:
        by_socket(OPENAI, provider.server_port)
    with spanledger.turn() as mixed:
        api.create()
        by_socket(OPENAI, provider.server_port)

    for report in (silent.report, mixed.report, copy.deepcopy(mixed.report)):
        assert str(report).count(f"not exact: calls to {OPENAI}") == 1
        assert report.to_dict()["unseen_hosts"] == [OPENAI]


def test_sockets_behave_as_before(provider, traces):
    with socket.create_connection((OPENAI, provider.server_port)) as sock:
        assert type(sock) is socket.socket
        with pytest.raises(TypeError, match="bytes-like"):
            sock.send("text")
        assert sock.send(b"") == 0
        assert b"usage" in exchange(sock, memoryview(bytearray(request(OPENAI))))

    for address in (None, (), ([], 1), ("127.0.0.1", "port"), ("127.0.0.1", [])):
        with socket.socket() as sock, pytest.raises(TypeError):
            sock.connect(address)
    with socket.socket() as sock:
        socket.socket.connect(sock, ("127.0.0.1", provider.server_port))
        assert sock.getpeername()[1] == provider.server_port


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_watched_function_can_be_copied_and_pickled(clone, traces):
    assert clone(socket.getaddrinfo) is socket.getaddrinfo
    with socket.socket() as sock, pytest.raises(TypeError, match="tuple"):
        clone(socket.socket.connect)(sock, None)


@pytest.mark.parametrize("how", ["uninstrument", "by name"])
def test_nothing_is_left_when_it_is_turned_off(how, provider, traces, monkeypatch):
    with socket.create_connection((OPENAI, provider.server_port)) as sock:
        spanledger.uninstrument()
        if how == "by name":
            monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_unseen")
            traces.instrument()
        exchange(sock, request(OPENAI))
    by_socket(OPENAI, provider.server_port)

    assert traces.spans == []
    functions = (socket.getaddrinfo, socket.socket.connect, socket.socket.send, ssl.SSLContext.wrap_bio)
    assert not any(hasattr(function, "_self_wrapper") for function in functions)
