"""Which requests leave with our headers, through each HTTP library."""

import asyncio
import http.client
import socket
import urllib.request
from urllib.parse import quote

import pytest
import requests
import urllib3
from service_fixtures import Recorder

import spanledger
from spanledger._patching.patcher import is_wrapped

HEADER = "spanledger-handoff"
APPS_TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


# Each of these sends a GET, follows redirects, and returns the headers of the request as the app then sees them.


def by_httpx(url, headers, package="httpx"):
    with pytest.importorskip(package).Client(follow_redirects=True) as client:
        request = client.build_request("GET", url, headers=headers)
        response = client.send(request)
        return [*request.headers, *response.request.headers, *client.headers]


def by_httpx2(url, headers):
    return by_httpx(url, headers, "httpx2")


def by_httpx_async(url, headers, package="httpx"):
    async def send():
        async with pytest.importorskip(package).AsyncClient(follow_redirects=True) as client:
            return list((await client.get(url, headers=headers)).request.headers)

    return asyncio.run(send())


def by_httpx2_async(url, headers):
    return by_httpx_async(url, headers, "httpx2")


def by_requests(url, headers):
    with requests.Session() as session:
        return [*session.get(url, headers=headers).request.headers, *session.headers]


def by_urllib3(url, headers):
    with urllib3.PoolManager(headers=headers) as manager:
        manager.request("GET", url)
        return list(manager.headers)


def by_urllib(url, headers):
    request = urllib.request.Request(url, headers=headers)
    urllib.request.urlopen(request).close()
    return [name for name, _ in request.header_items()]


def by_aiohttp(url, headers):
    async def send():
        async with pytest.importorskip("aiohttp").ClientSession() as session, session.get(url, headers=headers) as got:
            return [*got.request_info.headers, *session.headers]

    return asyncio.run(send())


each_library = pytest.mark.parametrize(
    "send",
    [
        *(by_httpx, by_httpx2, by_httpx_async, by_httpx2_async, by_requests, by_urllib3, by_urllib),
        pytest.param(by_aiohttp, marks=pytest.mark.integration),
    ],
)


@pytest.fixture
def listed(traces, tmp_path):
    with Recorder() as recorder:
        traces.instrument(services=[recorder.address], store_url=f"sqlite:///{tmp_path}/budgets.db")
        yield recorder


@pytest.fixture
def unlisted():
    with Recorder() as recorder:
        yield recorder


@each_library
def test_each_hop_of_a_redirect_gets_our_headers_only_if_its_host_is_listed(send, traces, listed, unlisted):
    back = f"{unlisted.url}/to/{quote(listed.url + '/', safe='')}"
    with spanledger.turn("agent", attributes={"tenant.id": "acme"}):
        seen_by_the_app = send(f"{listed.url}/to/{quote(back, safe='')}", {"x-own": "1"})

    ids = traces.one("turn").raw.context
    traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
    assert listed.values("traceparent") == [[traceparent], [traceparent]]
    assert [len(values) for values in listed.values(HEADER)] == [1, 1]
    assert listed.values("x-own") == [["1"], ["1"]]
    assert "acme" not in str(listed.requests)
    assert (unlisted.values(HEADER), unlisted.values("traceparent")) == ([[]], [[]])
    assert not {HEADER, "traceparent"} & {name.lower() for name in seen_by_the_app}


@each_library
def test_the_apps_own_traceparent_stays(send, listed):
    with spanledger.turn("agent"):
        send(listed.url, {"Traceparent": APPS_TRACEPARENT})
    assert listed.values("traceparent") == [[APPS_TRACEPARENT]]
    assert len(listed.values(HEADER)[0]) == 1


@each_library
def test_work_that_is_nobodys_sends_nothing(send, listed):
    send(listed.url, {})
    assert (listed.values(HEADER), listed.values("traceparent")) == ([[]], [[]])


@each_library
def test_an_untraced_service_leaves_the_turn_inexact(send, listed):
    with spanledger.turn("agent") as turn:
        send(listed.url, {})
    assert (turn.report.usage.exact, turn.report.handoff_gaps) == (False, ("unacknowledged",))


@each_library
def test_a_request_that_never_connected_leaves_the_turn_exact(send, traces):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        traces.instrument(services=[address])
        with spanledger.turn("agent") as turn, pytest.raises(Exception, match=r"(?i)connect"):
            send(f"http://{address}/", {})
    assert (turn.report.usage.exact, turn.report.handoff_gaps) == (True, ())


def test_a_request_through_a_proxy_is_judged_by_its_destination(traces, listed, unlisted):
    with spanledger.turn("agent"):
        requests.get(unlisted.url, proxies={"http": listed.url})
        requests.get(listed.url, proxies={"http": unlisted.url})
    assert listed.values(HEADER) == [[]]
    assert len(unlisted.values(HEADER)[0]) == 1


def test_a_proxys_tunnel_is_opened_without_our_headers(listed, unlisted):
    connection = http.client.HTTPConnection(*unlisted.server_address)
    connection.set_tunnel(*listed.server_address)
    with spanledger.turn("agent"), pytest.raises((OSError, http.client.HTTPException)):  # noqa: PT012
        connection.request("GET", "/")  # The recorder hangs up once it has answered CONNECT.
        connection.getresponse()
    connection.close()
    assert unlisted.values(HEADER) == [[]]


def test_an_app_that_is_called_in_process_gets_no_ticket_and_is_in_the_turn(traces):
    import fastapi
    import httpx

    app = fastapi.FastAPI()

    @app.get("/")
    async def search(request: fastapi.Request):
        spanledger.charge(0.5, name="search")
        return list(request.headers)

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get("http://search.internal/")).json()

    traces.instrument(services=["search.internal"])
    with spanledger.turn("agent") as turn:
        assert HEADER not in asyncio.run(get())
    assert (turn.report.usage.cost_usd, turn.report.usage.exact) == (0.5, True)


def test_clients_are_patched_only_while_a_service_is_listed(traces):
    def is_patched():
        return is_wrapped(vars(http.client.HTTPConnection)["send"])

    assert not is_patched()
    traces.instrument(services=["search.internal"])
    assert is_patched()
    spanledger.uninstrument()
    assert not is_patched()


def test_the_web_tables_keys_outlast_an_instrumentation_that_replaces_the_context(traces):
    import fastapi
    from fastapi.testclient import TestClient
    from opentelemetry import context, propagate

    app = fastapi.FastAPI()

    @app.get("/")
    async def search(request: fastapi.Request):
        token = context.attach(propagate.extract(request.headers))
        spanledger.charge(0.5, name="search")
        context.detach(token)

    traces.instrument(web={"headers": {"tenant.id": "x-tenant"}})
    TestClient(app).get("/", headers={"x-tenant": "acme"})
    assert traces.one("charge")["tenant.id"] == "acme"
