"""The `[web]` table, on real Starlette and FastAPI apps."""

import json
import socket
import sys
from contextlib import asynccontextmanager

import openai
import pytest
import requests
from budget_apps import ask
from cli_apps import NO_EXPORT, SCRIPTS, SPANLEDGER, WAYS, app, run, started

pytest.importorskip("fastapi")

from fastapi import FastAPI, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.testclient import TestClient
from starlette.applications import Starlette
from starlette.routing import Route

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._config.loading import load
from spanledger._preflight import BudgetPreflight
from spanledger.asgi import BudgetMiddleware

WEB = {"headers": {"tenant.id": "X-Tenant"}}
DAILY = Budget(name="daily", per="tenant.id", window="day", model_calls=1, action="stop")
ACME = {"x-tenant": "acme"}
ORIGIN = "https://shop.example.com"


@pytest.fixture
def model(provider):
    return openai.OpenAI(max_retries=0)


@pytest.fixture
def capped(traces):
    """Each tenant has one call."""
    traces.instrument(budgets=[DAILY], web=WEB)


def shop(model, **options):
    api = FastAPI(**options)
    api.get("/ask")(lambda: ask(model).id)
    api.get("/health")(lambda: "fine")

    @api.get("/stream")
    def stream():
        def chunks():
            yield ask(model).id

        return StreamingResponse(chunks())

    return api


def statuses(api, *tenants, path="/ask"):
    client = TestClient(api, raise_server_exceptions=False)
    return [client.get(path, headers={"x-tenant": tenant}).status_code for tenant in tenants]


def payers(traces):
    return [span.get("tenant.id") for span in traces.of("model_call")]


@pytest.mark.parametrize("path", ["/ask", "/stream"])
def test_an_unchanged_app_gets_tenants_and_429(model, traces, capped, path):
    assert statuses(shop(model), "acme", "acme", "bolt", path=path) == [200, 429, 200]
    assert payers(traces) == ["acme", "acme", "bolt"]
    assert statuses(shop(model), "acme", path="/health") == [200]


def test_a_plain_starlette_app_gets_them_too(model, capped):
    api = Starlette(routes=[Route("/ask", lambda request: JSONResponse(ask(model).id))])
    assert statuses(api, "acme", "acme", "bolt") == [200, 429, 200]


def test_it_holds_for_an_app_that_is_running_and_until_uninstrument(model, traces):
    original = vars(Starlette)["__call__"]
    api = shop(model)
    assert statuses(api, "acme") == [200]

    traces.instrument(budgets=[DAILY], web=WEB)
    traces.instrument(max_wait=1)
    assert statuses(api, "acme", "acme") == [200, 429]

    spanledger.uninstrument()
    assert vars(Starlette)["__call__"] is original
    assert statuses(api, "acme") == [200]


def test_an_app_may_call_instrument_in_its_lifespan(model):
    @asynccontextmanager
    async def lifespan(api):
        spanledger.instrument(budgets=[DAILY], web=WEB)
        yield

    with TestClient(shop(model, lifespan=lifespan)) as client:
        assert [client.get("/ask", headers=ACME).status_code for _ in range(2)] == [200, 429]


def test_uvicorn_still_takes_the_app_for_an_asgi_3_app(model, capped):
    uvicorn = pytest.importorskip("uvicorn")
    api = shop(model)
    config = uvicorn.Config(api, proxy_headers=False, log_config=None)
    config.load()
    assert (config.loaded_app, config.interface) == (api, "asgi3")


def test_a_lifespan_runs_as_before(model, traces, capped):
    @asynccontextmanager
    async def lifespan(api):
        ask(model)
        yield
        events.append("shut down")

    events = []
    with TestClient(shop(model, lifespan=lifespan)) as client:
        assert client.get("/ask", headers=ACME).status_code == 200
    assert (events, payers(traces)) == (["shut down"], [None, "acme"])


def test_without_the_table_nothing_is_patched(model, traces):
    traces.instrument(budgets=[DAILY])
    assert type(vars(Starlette)["__call__"]).__name__ == "function"
    assert statuses(shop(model), "acme", "bolt") == [200, 500]


def test_the_standard_variable_turns_it_off(model, traces, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_web")
    traces.instrument(budgets=[DAILY], web=WEB)
    assert statuses(shop(model), "acme", "bolt") == [200, 500]


def test_an_empty_table_answers_429_and_trusts_no_header(model, traces, tmp_path):
    (tmp_path / "web.toml").write_text("[web]\n")
    traces.instrument(budgets=[DAILY], config=tmp_path / "web.toml")
    assert statuses(shop(model), "acme", "bolt") == [200, 429]
    assert payers(traces) == [None, None]


@pytest.mark.parametrize(
    ("headers", "payer"),
    [
        ([], None),
        ([("x-tenant", "")], None),
        ([("X-TENANT", " Acme ")], "Acme"),
        ([("x-tenant", "forged"), ("x-tenant", "acme")], "acme"),
        ([(b"x-tenant", "Müller".encode())], "Müller"),
    ],
)
def test_a_header_gives_its_last_value_or_no_key(model, traces, capped, headers, payer):
    assert TestClient(shop(model)).get("/ask", headers=headers).status_code == 200
    assert payers(traces) == [payer]


def test_huge_values_are_shortened_and_stay_distinct(model, traces, capped):
    one, other = "a" * 50_000 + "1", "a" * 50_000 + "2"
    assert statuses(shop(model), one, other, one) == [200, 200, 429]
    assert max(map(len, payers(traces))) <= 200


def test_a_header_can_give_the_conversation(model, traces):
    budget = Budget(per="conversation", model_calls=1, action="stop")
    traces.instrument(budgets=[budget], web={"headers": {"conversation": "x-tenant"}})
    assert statuses(shop(model), "c1", "c1", "c2") == [200, 429, 200]


@pytest.mark.parametrize("path", ["/ask", "/stream", "/sub/ask", "/guarded"])
def test_the_429_has_the_cors_headers(model, capped, path):
    api = shop(model)
    api.mount("/sub", shop(model))

    @api.middleware("http")
    async def guard(request, call_next):
        if request.url.path == "/guarded":
            ask(model)
        return await call_next(request)

    api.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
    assert statuses(api, "acme") == [200]
    refused = TestClient(api).get(path, headers=ACME | {"origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (429, ORIGIN)
    assert refused.json()["budget"] == "daily"


def test_a_mounted_apps_stream_is_counted_and_checked_once(model, traces, capped, monkeypatch):
    reads = []
    read = BudgetPreflight.read
    monkeypatch.setattr(BudgetPreflight, "read", lambda preflight: reads.append(1) or read(preflight))
    api = FastAPI()
    api.mount("/sub", shop(model))
    assert statuses(api, "acme", "acme", path="/sub/stream") == [200, 429]
    assert (len(reads), payers(traces)) == (2, ["acme", "acme"])


@pytest.mark.parametrize(("handled", "status", "expected"), [(BudgetExhausted, 402, 402), (Exception, 500, 429)])
def test_only_a_handler_for_the_refusal_itself_gives_the_answer(model, capped, handled, status, expected):
    api = shop(model)
    api.add_exception_handler(handled, lambda request, error: JSONResponse("sorry", status))
    assert statuses(api, "acme", "acme") == [200, expected]


def test_another_exception_reaches_the_server_as_before(capped):
    api = FastAPI()
    api.get("/ask")(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        TestClient(api).get("/ask", headers=ACME)


def test_a_websocket_gets_its_keys_and_handles_a_refusal_itself(model, traces, capped):
    api = FastAPI()

    @api.websocket("/chat")
    async def chat(websocket: WebSocket):
        await websocket.accept()
        ask(model)
        try:
            ask(model)
        except BudgetExhausted as error:
            await websocket.send_text(error.key)

    with TestClient(api).websocket_connect("/chat", headers=ACME) as websocket:
        assert websocket.receive_text() == "acme"


def added(api, **options):
    api.add_middleware(BudgetMiddleware, **options)
    return api


def around(api, **options):
    return BudgetMiddleware(api, **options)


def on_a_mounted_app(api, **options):
    parent = FastAPI()
    parent.mount("/", added(api, **options))
    return parent


each_place = pytest.mark.parametrize("place", [added, around, on_a_mounted_app])


@each_place
def test_the_apps_own_middleware_wins(model, traces, capped, place):
    api = place(shop(model), attributes=lambda scope: {"tenant.id": "own"})
    assert statuses(api, "acme", "bolt") == [200, 429]
    assert payers(traces) == ["own", "own"]


@each_place
def test_a_request_that_the_apps_own_middleware_leaves_alone_is_left_alone(model, traces, capped, place):
    api = place(shop(model), attributes=lambda scope: None)
    assert statuses(api, "acme", "bolt") == [200, 500]
    assert payers(traces) == [None, None]


@each_place
def test_the_apps_own_middleware_with_no_options_reads_the_headers(model, capped, place):
    assert statuses(place(shop(model)), "acme", "acme", "bolt") == [200, 429, 200]


@pytest.mark.parametrize(
    ("text", "headers"),
    [
        ("[web]", {}),
        ("web = true", {}),
        ('[web]\nheaders = { tenant.id = "X-Tenant" }', {"tenant.id": "x-tenant"}),
        ('[web.headers]\n"attribute:plan" = " x-plan "', {"plan": "x-plan"}),
    ],
)
def test_the_table_is_read_as_people_write_it(tmp_path, text, headers):
    (tmp_path / "web.toml").write_text(text)
    settings, problems = load({}, config=tmp_path / "web.toml")
    assert (settings.web.headers, problems) == (headers, [])


@pytest.mark.parametrize(
    ("web", "message"),
    [
        ({"header": {}}, "Did you mean 'headers'"),
        ({"headers": ["x-tenant"]}, "headers must give the header of each key"),
        ({"headers": {"tenant.id": ""}}, "'tenant.id' needs the name of one header"),
        ({"headers": {"tenant.id": 3}}, "'tenant.id' needs the name of one header"),
        ({"headers": {"tenant.id": "x-tenant: acme"}}, "'tenant.id' needs the name of one header"),
        ({"headers": {"x-tenant": "tenant.id"}}, "The key comes first"),
        ({"headers": {"tenant.id": "Authorization"}}, "authorization holds a secret"),
        ({"headers": {"spanledger.kind": "x-kind"}}, "cannot be a key"),
        ({"headers": {"baggage:tenant": "x-tenant"}}, "cannot be a key"),
        ({"headers": {"tenant.id": "x-a", "tenant": {"id": "x-b"}}}, "tenant.id is given twice"),
    ],
)
def test_a_malformed_table_is_an_error_that_names_the_cause(web, message):
    with pytest.raises(ValueError, match=message):
        spanledger.instrument(web=web)


SETTINGS = """
[[budget]]
per = "tenant.id"
window = "day"
model_calls = 1
action = "stop"
"""
# Nothing here starts tracing before the first request is running, except the import of Starlette.
SERVICE = """
    import os, sys, uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def ask(request):
        import requests
        body = {"model": "gpt-4o", "messages": []}
        return JSONResponse(requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body).ok)

    app = Starlette(routes=[Route("/ask", ask)])
    if sys.argv[1] == "instrument":
        import spanledger
        spanledger.instrument(config="web.toml")
    uvicorn.run(app, fd=int(sys.argv[2]), log_level="warning")
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_starting_covers_the_first_request_of_a_client_imported_late(tmp_path, provider, way):
    pytest.importorskip("uvicorn")
    (tmp_path / "web.toml").write_text(SETTINGS + '[web]\nheaders = { "tenant.id" = "x-tenant" }')
    launchers = {"run": [SPANLEDGER, "run", "--quiet"], "opentelemetry-instrument": [SCRIPTS / way], "instrument": []}
    env = NO_EXPORT if way == "instrument" else NO_EXPORT | {"SPANLEDGER_CONFIG": "web.toml"}

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ask"
        command = [*launchers[way], *app(tmp_path, SERVICE), way, listener.fileno()]
        with started(*command, cwd=tmp_path, env=env, pass_fds=[listener.fileno()]):
            answers = [requests.get(url, headers={"x-tenant": name}, timeout=90) for name in ("a", "a", "b")]
    assert [answer.status_code for answer in answers] == [200, 429, 200]


@pytest.mark.slow
@pytest.mark.parametrize(("table", "starts"), [("", False), ("# [web]", False), ("[ web.headers ]", True)])
def test_importing_starlette_starts_tracing_only_with_the_table(tmp_path, table, starts):
    (tmp_path / "web.toml").write_text(SETTINGS + table)
    source = "import json, sys, starlette.applications; print(json.dumps('spanledger' in sys.modules))"
    ended = run("--config", tmp_path / "web.toml", sys.executable, "-c", source)
    assert json.loads(ended.out) is starts
