"""BudgetMiddleware, around FastAPI and around bare ASGI apps."""

import asyncio
import json
import time

import openai
import pytest
from budget_apps import QUESTION, agent, alerts, ask, in_flight
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry import context
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._operations.web_request import REQUEST_KEY
from spanledger._preflight import BudgetPreflight
from spanledger.asgi import BudgetMiddleware


def daily(**limits):
    return Budget(name="daily", per="tenant.id", window="day", action="stop", **limits)


def keys_of(scope):
    return {"tenant.id": scope["query_string"].decode(), "team": "web"} if scope["query_string"] else None


class Sent(list):
    """The messages that reached the server."""

    @property
    def status(self):
        (start,) = [message for message in self if message["type"] == "http.response.start"]
        return start["status"]

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self[0]["headers"]}

    @property
    def body(self):
        assert not self[-1].get("more_body")
        return b"".join(message["body"] for message in self[1:]).decode()


def get(app, path="/", tenant="acme", sent=None, spec="2.3"):
    sent = Sent() if sent is None else sent
    scope = {"type": "http", "method": "GET", "path": path, "query_string": tenant.encode(), "headers": []}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope | {"asgi": {"spec_version": spec}}, lambda: asyncio.Event().wait(), send))
    return sent


def shop(client):
    app = FastAPI()

    @app.get("/health")
    def health():
        return "fine"

    @app.get("/sync")
    def in_a_thread():
        return ask(client, max_tokens=100).id

    @app.get("/agent")
    async def by_an_agent():
        return len((await agent().ainvoke(QUESTION))["messages"])

    @app.get("/stream")
    @app.get("/{opening}/stream")
    async def stream(opening: str = ""):
        async def words():
            if opening:
                yield opening
            async with openai.AsyncOpenAI() as own:
                async for chunk in await ask(own, stream=True, max_tokens=100):
                    yield chunk.choices[0].delta.content or ""

        return StreamingResponse(words())

    return app


@pytest.fixture(params=["added", "around"])
def app(request, client):
    """Around it, the middleware gets FastAPI's own 500 before the exception."""
    if request.param == "around":
        return BudgetMiddleware(shop(client), attributes=keys_of)
    (made := shop(client)).add_middleware(BudgetMiddleware, attributes=keys_of)
    return made


@pytest.mark.parametrize("path", ["/sync", "/agent", "/stream", "/thinking/stream"])
def test_a_tenant_with_no_room_gets_429_and_the_others_are_served(app, provider, traces, path):
    traces.instrument(budgets=[daily(model_calls=2)])
    replies = [get(app, path, spec=spec) for spec in ("2.3", "2.4") * 2]
    assert [reply.status for reply in (*replies, get(app, path, "zenith"))] == [200, 200, 429, 429, 200]
    assert int(replies[2].headers["retry-after"]) == pytest.approx(86400 - time.time() % 86400, abs=60)
    body = json.loads(replies[3].body)
    assert body == {"error": "budget_exhausted", "budget": "daily", "cause": "spent", "resets_at": body["resets_at"]}
    assert body["resets_at"].endswith("T00:00:00+00:00")
    assert (len(provider.bill), alerts(traces)) == (3, ["warning", "exhausted"])
    billed = [(call["tenant.id"], call["team"]) for call in traces.of("model_call") if call["usage.source"] != "none"]
    assert billed == [("acme", "web"), ("acme", "web"), ("zenith", "web")]


def test_a_stream_whose_call_does_not_fit_in_the_rest_gets_429(client, provider, limit):
    limit(daily(output_tokens=500))
    provider.script = lambda asked: Reply(output=90)
    app = BudgetMiddleware(shop(client), attributes=keys_of)
    assert [get(app, "/stream").status for _ in range(6)] == [200] * 5 + [429]
    assert get(app, "/thinking/stream").status == 429
    assert spanledger.account("daily", "acme").status()[0].used == 450
    spanledger.account("daily", "acme").reset()
    assert get(app, "/thinking/stream").body == "thinkingHere is the answer."


def test_a_stream_gets_429_for_a_large_call_well_before_the_warning(client, provider, traces):
    traces.instrument(budgets=[daily(output_tokens=150)])
    provider.script = lambda asked: Reply(output=60)
    app = BudgetMiddleware(shop(client), attributes=keys_of)
    assert [get(app, "/stream").status for _ in range(2)] == [200, 429]


def test_a_stream_that_lacks_a_required_key_gets_429(client, traces):
    traces.instrument(budgets=[daily(model_calls=9, on_missing_key="refuse")])
    assert json.loads(get(BudgetMiddleware(shop(client)), "/stream").body)["cause"] == "missing_key"


def test_it_works_around_starlettes_own_kind_of_middleware(client, traces):
    traces.instrument(budgets=[daily(model_calls=1)])
    app = shop(client)
    app.middleware("http")(lambda request, call_next: call_next(request))
    app.add_middleware(BudgetMiddleware, attributes=keys_of)
    assert [get(app, path).status for path in ("/stream", "/stream", "/sync", "/health")] == [200, 429, 429, 200]


def test_a_request_that_calls_no_model_is_served_and_makes_no_span(app, traces):
    traces.instrument(budgets=[daily(model_calls=0)])
    assert [get(app, "/health", tenant).body for tenant in ("acme", "")] == ['"fine"'] * 2
    assert [span for span in traces.spans if span.get("kind")] == []


def bare(work):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": iter([(b"x-own", b"1")])})
        await work(lambda body, more=True: send({"type": "http.response.body", "body": body, "more_body": more}))

    async def keys(scope):
        return keys_of(scope)

    return BudgetMiddleware(app, attributes=keys)


def test_with_room_to_spare_headers_go_out_at_once(client, traces):
    traces.instrument(budgets=[daily(model_calls=9)])
    sent = Sent()

    async def work(send):
        assert (sent.status, sent.headers) == (200, {"x-own": "1"})
        await send(ask(client).id.encode(), False)

    assert get(bare(work), sent=sent).body


def test_a_refusal_after_the_first_chunk_goes_on_to_the_server(client, traces):
    traces.instrument(budgets=[daily(model_calls=1)])
    sent = Sent()

    async def work(send):
        for _ in range(2):
            await send(ask(client).id.encode())

    with pytest.raises(BudgetExhausted):
        get(bare(work), sent=sent)
    assert (sent.status, len(sent), sent[-1]["more_body"]) == (200, 2, True)


def test_other_errors_pass_as_they_are_also_beside_a_refusal(client, traces):
    traces.instrument(budgets=[daily(model_calls=0)])
    sent = Sent()

    async def work(send):
        try:
            ask(client)
        except BudgetExhausted as refusal:
            raise ExceptionGroup("both", [refusal, KeyError()]) from None

    with pytest.raises(ExceptionGroup):
        get(bare(work), sent=sent)
    assert sent.status == 200


def test_the_apps_own_answer_to_a_refusal_stands(client, traces):
    traces.instrument(budgets=[daily(model_calls=0)])
    app = shop(client)
    app.add_middleware(BudgetMiddleware, attributes=keys_of)
    app.add_exception_handler(BudgetExhausted, lambda request, error: StreamingResponse(["Upgrade"], 402))
    assert (reply := get(app, "/sync")).status == 402
    assert reply.body == "Upgrade"


def test_so_does_a_whole_answer_from_a_bare_app(client, traces):
    traces.instrument(budgets=[daily(model_calls=0)])

    async def work(send):
        with pytest.raises(BudgetExhausted):
            ask(client)
        await send(b"Here is a stock answer.", False)

    assert get(bare(work)).body == "Here is a stock answer."


def test_a_stream_can_fall_back_on_another_model(client, traces):
    traces.instrument(budgets=[daily(model_calls=0, when={"gen_ai.request.model": "gpt-4o"})])

    async def work(send):
        await send(b"thinking ")
        with pytest.raises(BudgetExhausted):
            ask(client)
        await send(ask(client, model="gpt-4o-mini").model.encode(), False)

    assert get(bare(work)).body.startswith("thinking gpt-4o-mini")


def test_retry_after_is_short_for_calls_in_flight_and_absent_with_no_window(app, provider, traces):
    traces.instrument(budgets=[Budget(per="tenant.id", output_tokens=150, action="stop")], max_wait=0)
    with in_flight(provider, lambda: get(app, "/sync"), output=100):
        assert get(app, "/sync").headers["retry-after"] == "1"
    assert (reply := get(app, "/sync")).status == 429
    assert "retry-after" not in reply.headers


def test_a_stream_gets_429_while_the_store_is_out_if_that_refuses(app, traces, fragile_redis):
    traces.instrument(budgets=[daily(model_calls=9)], store_url=fragile_redis.url, on_outage="refuse")
    fragile_redis.stop()
    assert json.loads(get(app, "/stream").body)["cause"] == "outage"


def test_a_websocket_gets_its_keys_and_the_lifespan_is_left_alone(client, traces):
    async def app(scope, receive, send):
        ask(client)

    for scope in ({"type": "websocket", "query_string": b"acme"}, {"type": "lifespan"}):
        asyncio.run(BudgetMiddleware(app, attributes=keys_of)(scope, None, None))
    assert [call.get("tenant.id") for call in traces.of("model_call")] == ["acme", None]


def test_attributes_that_are_no_function_or_give_no_dict_are_named(traces):
    with pytest.raises(TypeError, match="a function of the scope"):
        BudgetMiddleware(None, attributes={"tenant.id": "acme"})
    with pytest.raises(TypeError, match="a dict or None, not str"):
        get(BudgetMiddleware(None, attributes=lambda scope: "acme"))


def test_a_refusal_during_a_faulty_preflight_is_still_a_429(traces, swallowed_faults, monkeypatch):
    traces.instrument(budgets=[daily(model_calls=0)])

    async def refuse_and_fail(preflight):
        context.get_value(REQUEST_KEY).refused(BudgetExhausted("refused", budget="daily"))
        raise ZeroDivisionError

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": b"Hello", "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    monkeypatch.setattr(BudgetPreflight, "refusal", refuse_and_fail)
    assert get(BudgetMiddleware(app, attributes=keys_of)).status == 429
    assert swallowed_faults.pop("check a request's budgets") == 1


def test_an_exhaustion_that_the_middleware_finds_is_announced(app, provider, traces):
    passed = []
    traces.instrument(budgets=[daily(model_calls=1)], on_budget=passed.append)
    assert [get(app, "/thinking/stream").status for _ in range(2)] == [200, 429]
    assert spanledger.flush()
    assert [(alert.state, alert.key) for alert in passed] == [("warning", "acme"), ("exhausted", "acme")]
    assert passed[1].resets_at is not None
