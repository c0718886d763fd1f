"""A service in another process works in its caller's turn, whichever server it is behind."""

import asyncio
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
import requests
from cli_apps import SCRIPTS, SPANLEDGER, WAYS, of_kind, run, spans_in, start_in
from scripted_provider import Reply
from service_fixtures import SERVICE_APP, Recorder, running_service

import spanledger
from spanledger import Budget
from spanledger.asgi import BudgetMiddleware

pytestmark = pytest.mark.slow

HEADER = "spanledger-handoff"
CALL_USD = 0.0035  # gpt-4o, with 1,000 tokens in and 100 out
DAILY = '[[budget]]\nname = "daily"\nper = "tenant.id"\nwindow = "day"\nmodel_calls = 1000\n'
BASIC_SERVERS = ("fastapi", "starlette", "asgi", "wsgiref", "http_server")
OPTIONAL_SERVERS = ("flask", "django", "django_asgi", "aiohttp")


@pytest.fixture(scope="module")
def basic(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service"), *BASIC_SERVERS, settings=DAILY) as running:
        yield running


@pytest.fixture(scope="module")
def optional(tmp_path_factory):
    for package in ("flask", "django", "aiohttp", "a2a"):
        pytest.importorskip(package)
    with running_service(tmp_path_factory.mktemp("service"), *OPTIONAL_SERVERS, "a2a", settings=DAILY) as running:
        yield running


@pytest.fixture
def service(basic, traces):
    traces.instrument(**basic.settings)
    basic.seen()
    return basic.reset()


@pytest.fixture(params=[*BASIC_SERVERS, *(pytest.param(s, marks=pytest.mark.integration) for s in OPTIONAL_SERVERS)])
def server(request, traces):
    """The service, and the URL of one of its servers."""
    running = request.getfixturevalue("basic" if request.param in BASIC_SERVERS else "optional").reset()
    traces.instrument(**running.settings)
    return running, running.url("", request.param)


def model_calls(service):
    return [span for span in service.seen()["spans"] if span["attributes"].get("spanledger.kind") == "model_call"]


def headers_of_a_ticket(service, traces):
    """Return the headers that a listed service would get from here."""
    with Recorder() as recorder:
        traces.instrument(services=[*service.settings["services"], recorder.address])
        requests.get(recorder.url)
    return {name: recorder.values(name)[0][0] for name in (HEADER, "traceparent")}


@pytest.mark.parametrize("route", ["work", "stream"])
def test_its_calls_are_in_the_callers_totals_and_under_its_cap(server, route):
    service, url = server
    with spanledger.turn("agent", budget=Budget(model_calls=3, action="stop")) as turn:
        requests.get(f"{url}/{route}?calls=2").raise_for_status()
        requests.get(f"{url}/{route}?calls=2").raise_for_status()

    usage = turn.report.usage
    assert (len(service.provider.bill), usage.model_calls, usage.exact) == (3, 3, True)
    assert usage.cost_usd == pytest.approx(3 * CALL_USD)
    assert (turn.report.outcome, turn.report.reason) == ("incomplete", "budget_exhausted")


def test_a_request_that_calls_no_model_leaves_the_turn_exact(server):
    _, url = server
    with spanledger.turn("agent") as turn:
        requests.get(f"{url}/work").raise_for_status()
        requests.head(f"{url}/no/such/page")
    assert (turn.report.outcome, turn.report.usage.exact) == ("completed", True)


def test_a_service_that_copies_its_requests_headers_passes_on_only_the_apps_own(server):
    _, url = server
    apps_traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
    with Recorder() as upstream, spanledger.turn("agent"):
        requests.get(f"{url}/forward", {"to": upstream.url}, headers={"x-own": "1"})
        requests.get(f"{url}/forward", {"to": upstream.url}, headers={"x-own": "2", "traceparent": apps_traceparent})
    assert upstream.values("x-own") == [["1"], ["2"]]
    assert upstream.values(HEADER) == [[], []]
    assert upstream.values("traceparent") == [[], [apps_traceparent]]


@pytest.mark.parametrize("route", ["work", "extracting"])
def test_its_spans_are_in_the_callers_trace_and_have_its_tenant(service, traces, route):
    with spanledger.turn("agent", attributes={"tenant.id": "acme"}) as turn:
        requests.get(service.url(f"/{route}?calls=1"))
    (call,) = model_calls(service)
    assert (call["trace"], call["attributes"]["tenant.id"]) == (traces.one("turn").raw.context.trace_id, "acme")
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, True)


def test_parallel_requests_share_one_allowance_and_tenants_stay_apart(service):
    async def agent(client, tenant, cap):
        with spanledger.turn(tenant, attributes={"tenant.id": tenant}, budget=cap) as turn:
            await asyncio.gather(*(client.get(service.url("/work?calls=2")) for _ in range(4)))
        return turn.report.usage.model_calls, turn.report.usage.exact

    async def both():
        async with httpx.AsyncClient(timeout=90) as client:
            caps = {"left": Budget(model_calls=3, action="stop"), "right": Budget(model_calls=5, action="stop")}
            return await asyncio.gather(*(agent(client, tenant, cap) for tenant, cap in caps.items()))

    assert asyncio.run(both()) == [(3, True), (5, True)]
    assert (
        sorted(
            call["attributes"]["tenant.id"]
            for call in model_calls(service)
            if call["attributes"]["spanledger.attempts"]
        )
        == ["left"] * 3 + ["right"] * 5
    )


def test_the_next_request_on_a_connection_is_not_the_last_ones(service):
    with requests.Session() as session, ThreadPoolExecutor(1) as outside:
        with spanledger.turn("agent", attributes={"tenant.id": "acme"}) as turn:
            session.get(service.url("/work?calls=1"))
        outside.submit(session.get, service.url("/work?calls=1")).result()
    assert turn.report.usage.model_calls == 1
    assert [call["attributes"].get("tenant.id") for call in model_calls(service)] == ["acme", None]


def test_a_web_request_that_has_only_a_tenant_hands_that_on(service):
    async def app(scope, receive, send):
        requests.get(service.url("/work?calls=1"))

    with_tenant = BudgetMiddleware(app, attributes=lambda scope: {"tenant.id": "web"})
    asyncio.run(with_tenant({"type": "http", "headers": []}, None, None))
    assert [call["attributes"]["tenant.id"] for call in model_calls(service)] == ["web"]


def test_a_hand_written_loop_has_the_calls_of_its_tools_service(service, traces):
    service.provider.play(Reply(tools=["search"]))
    url = f"{service.provider.url}/v1/chat/completions"
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": "gpt-4o", "messages": messages, "tools": [{"type": "function", "function": {"name": "search"}}]}

    message = requests.post(url, json=body).json()["choices"][0]["message"]
    found = requests.get(service.url("/work?calls=2")).text
    messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": found}]
    requests.post(url, json=body)

    turn = traces.one("turn")
    assert (turn["total.model_calls"], turn["total.exact"]) == (4, True)


def test_forged_and_replayed_headers_name_no_tenant_and_write_nothing(service, traces):
    def stored_documents():
        with closing(sqlite3.connect(service.store_url.removeprefix("sqlite:///"))) as database:
            return [line for line in database.iterdump() if "handoff:" in line]

    with spanledger.turn("agent", attributes={"tenant.id": "acme"}):
        replayed = headers_of_a_ticket(service, traces)
        assert stored_documents()
    spanledger.uninstrument()
    before = stored_documents()

    unsampled = f"00-{'1' * 32}-{'2' * 16}-00"
    forged = [{HEADER: value} for value in (f"1-{'a' * 32}-1", "1-\xff;;", "", "x" * 5000)]
    for headers in (replayed, *forged, {**forged[0], "traceparent": unsampled}):
        requests.get(service.url("/work?calls=1", "wsgiref"), headers=headers).raise_for_status()

    assert [call["attributes"].get("tenant.id") for call in model_calls(service)] == [None] * 6
    assert stored_documents() == before


def test_a_service_with_another_store_leaves_the_turn_inexact(service, traces, tmp_path):
    traces.instrument(store_url=f"sqlite:///{tmp_path}/other.db")
    with spanledger.turn("agent") as turn:
        requests.get(service.url("/work?calls=1"))
    assert (turn.report.usage.exact, turn.report.handoff_gaps) == (False, ("unacknowledged",))


@pytest.mark.integration
def test_a_websocket_is_not_the_turns_that_opened_it_and_leaves_that_inexact(service):
    async def talk():
        session = pytest.importorskip("aiohttp").ClientSession()
        async with session, session.ws_connect(service.url("/socket")) as websocket:
            await websocket.receive()

    with spanledger.turn("agent") as turn:
        asyncio.run(talk())
    assert (len(service.provider.bill), turn.report.usage.model_calls, turn.report.usage.exact) == (1, 0, False)


def test_a_service_that_is_killed_in_a_call_leaves_the_turn_inexact(traces, tmp_path):
    with running_service(tmp_path, "wsgiref") as service:
        traces.instrument(**service.settings)
        service.provider.play(Reply(), Reply(wait=lambda: os.kill(service.process.pid, signal.SIGKILL)))
        with spanledger.turn("agent") as turn, pytest.raises(requests.ConnectionError):
            requests.get(service.url("/work?calls=2", "wsgiref"))
    assert (turn.report.usage.exact, turn.report.handoff_gaps) == (False, ("still_running",))


@pytest.mark.integration
def test_each_message_of_an_a2a_task_is_its_senders(optional, traces):
    from a2a.client import ClientConfig, create_client
    from a2a.helpers import new_text_message
    from a2a.types import Role, SendMessageRequest

    async def send(**ids):
        async with httpx.AsyncClient(timeout=90) as http:
            client = await create_client(optional.url("", "a2a"), ClientConfig(httpx_client=http))
            request = SendMessageRequest(message=new_text_message("Hello", role=Role.ROLE_USER, **ids))
            return [event async for event in client.send_message(request)][-1].task

    traces.instrument(**optional.settings)
    with spanledger.turn("first") as first:
        task = asyncio.run(send())
    with spanledger.turn("second") as second:
        asyncio.run(send(task_id=task.id, context_id=task.context_id))
    assert [(turn.report.usage.model_calls, turn.report.usage.exact) for turn in (first, second)] == [(1, True)] * 2


@pytest.mark.parametrize("way", WAYS)
def test_it_holds_under_each_way_of_starting(way, tmp_path):
    launchers = {"run": (SPANLEDGER, "run", "--quiet"), "opentelemetry-instrument": (SCRIPTS / way,), "instrument": ()}
    source = """
        with spanledger.turn("agent") as turn:
            calls(1)
            requests.get(os.environ["SERVICE"])
        print(turn.report.outcome, turn.report.usage.model_calls, turn.report.usage.exact)
    """
    with running_service(tmp_path, "fastapi", launcher=launchers[way]) as service:
        env = {**service.provider.environment, "SERVICE": service.url("/work?calls=5")}
        env |= {"SPANLEDGER_STORE_URL": service.store_url, "SPANLEDGER_SERVICES": service.url("")}
        ended = start_in(way, tmp_path, {"model_calls": 3}, source, env=env)
    assert (ended.out, len(service.provider.bill)) == ("incomplete 3 True\n", 3)


def test_a_request_with_no_ticket_is_not_charged_to_the_turn_that_started_the_server(provider, tmp_path):
    (tmp_path / "app.py").write_text(f"""
import json, subprocess, sys, requests, spanledger
with spanledger.turn("starter") as turn:
    command = [sys.executable, {str(SERVICE_APP)!r}, "fastapi", "wsgiref", "http_server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        ports = json.loads(service.stdout.readline())
        for port in ports.values():
            requests.get(f"http://127.0.0.1:{{port}}/stream?calls=1")
        requests.get(f"http://127.0.0.1:{{ports['fastapi']}}/extracting?calls=1")
print(turn.report.usage.model_calls)
""")
    ended = run("--out", tmp_path / "spans.jsonl", SCRIPTS / "python", tmp_path / "app.py")
    assert (ended.out, len(of_kind(spans_in(tmp_path / "spans.jsonl"), "model_call"))) == ("0\n", 4)
