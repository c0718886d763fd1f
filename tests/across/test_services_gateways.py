"""A call counts once when its client and its gateway are both traced."""

import asyncio
import http.client
import json
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
from cli_apps import DEADLINE_S, SCRIPTS, run
from scripted_provider import Reply
from service_fixtures import SERVICE_APP, Recorder, running_service

import spanledger
from spanledger import Budget

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hello"}]
BODY = {"model": "gpt-4o", "messages": MESSAGES, "max_tokens": 100}
CALL_USD = 0.0035  # gpt-4o, with 1,000 tokens in and 100 out
MINI_USD = 0.00021  # gpt-4o-mini, with the same
GUARD = Reply(input=200, output=10)
GUARD_USD = 0.000036  # gpt-4o-mini
GATEWAYS_SETTINGS = """
max_wait = 3600

[[budget]]
name = "shared"
per = "tenant.id"
window = "day"
model_calls = 3
action = "stop"
on_missing_key = "skip"

[[budget]]
name = "own"
per = "tenant.id"
window = "day"
model_calls = 1000
on_missing_key = "skip"
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("gateway"), "fastapi", settings=GATEWAYS_SETTINGS) as service:
        yield service


class Gateway:
    """The running gateway, as one test uses it."""

    def __init__(self, service, traces):
        self.service = service.reset()
        self.provider = service.provider
        self._traces = traces
        self._cost_before = service.seen()["cost"]

    def ask(self, kind="passing", **options):
        with openai.OpenAI(base_url=self.service.url(f"/{kind}"), api_key="scripted-key", max_retries=0) as client:
            reply = client.chat.completions.create(**BODY | options)
            return list(reply) if options.get("stream") else reply

    def check(self, turn, *, calls, cost_usd):
        """Hold the turn, the metrics of both processes, and their spans but for the relayed ones, against the bill."""
        seen = self.service.seen()
        usage = turn.report.usage
        assert (usage.model_calls, usage.cost_usd, usage.exact) == (calls, pytest.approx(cost_usd), True)
        assert usage.input_tokens == sum(reply.input for reply in self.provider.bill)

        clients_metric = sum(value for _, value in self._traces.points("spanledger.cost"))
        assert clients_metric + seen["cost"] - self._cost_before == pytest.approx(cost_usd)

        spans = [span["attributes"] for span in seen["spans"]] + [span.attributes for span in self._traces.spans]
        costs = [span.get("spanledger.cost_usd", 0) for span in spans if not span.get("spanledger.relayed")]
        assert sum(costs) == pytest.approx(cost_usd)
        return seen["spans"]


@pytest.fixture
def gateway(running, traces):
    traces.instrument(**running.settings)
    return Gateway(running, traces)


def by_http_client(gateway):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.service.ports["fastapi"])
    connection.request("POST", "/passing/chat/completions", json.dumps(BODY), {"content-type": "application/json"})
    connection.getresponse().read()
    connection.close()


def by_async_stream(gateway):
    async def ask():
        async with openai.AsyncOpenAI(base_url=gateway.service.url("/passing"), api_key="scripted-key") as client:
            return [chunk async for chunk in await client.chat.completions.create(**BODY, stream=True)]

    asyncio.run(ask())


def by_langchain(gateway):
    from langchain_openai import ChatOpenAI

    ChatOpenAI(model="gpt-4o", base_url=gateway.service.url("/passing"), api_key="scripted-key").invoke("Hello")


SENDERS = {
    "openai": Gateway.ask,
    "stream": lambda gateway: gateway.ask(stream=True),
    "async stream": by_async_stream,
    "requests": lambda gateway: requests.post(gateway.service.url("/passing/chat/completions"), json=BODY),
    "http.client": by_http_client,
    "langchain": by_langchain,
}


@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
def test_a_relayed_call_counts_once_and_takes_one_place_under_a_cap(gateway, traces, send):
    with spanledger.turn("agent", budget=Budget(model_calls=2, action="stop")) as turn:
        send(gateway)
        send(gateway)

    spans = gateway.check(turn, calls=2, cost_usd=2 * CALL_USD)
    assert turn.report.outcome == "completed"
    calls = [span for span in spans if span["attributes"].get("spanledger.kind") == "model_call"]
    assert [call["attributes"]["spanledger.relayed"] for call in calls] == [True, True]
    assert {span["parent"] for span in spans} >= {call.raw.context.span_id for call in traces.of("model_call")}


def test_a_budget_that_both_have_counts_once_and_the_gateways_own_counts_too(gateway, traces):
    tenant = uuid.uuid4().hex
    shared = Budget(name="shared", per="tenant.id", window="day", model_calls=3, action="stop", on_missing_key="skip")
    own = Budget(name="own", per="tenant.id", window="day", model_calls=1000, on_missing_key="skip")
    traces.instrument(budgets=[shared])
    with spanledger.turn("agent", attributes={"tenant.id": tenant}):
        for _ in range(3):
            gateway.ask()
        with pytest.raises(spanledger.BudgetExhausted):
            gateway.ask()

    traces.instrument(budgets=[own])
    assert [spanledger.account(name, tenant).status()[0].used for name in ("shared", "own")] == [3, 3]


def test_a_lower_limit_at_the_gateway_holds(gateway, traces):
    tenant = uuid.uuid4().hex
    traces.instrument(budgets=[Budget(name="shared", per="tenant.id", window="day", model_calls=100)])
    with spanledger.turn("agent", attributes={"tenant.id": tenant}) as turn:
        gateway.ask()
        assert spanledger.account("shared", tenant).status()[0].used == 1
        for _ in range(2):
            requests.post(f"{gateway.provider.url}/v1/chat/completions", json=BODY)
        with pytest.raises(openai.InternalServerError):
            gateway.ask()
    assert (len(gateway.provider.bill), turn.report.reason) == (3, "budget_exhausted")


def test_a_loop_through_a_gateway_is_one_turn_with_its_own_rounds(gateway, traces):
    gateway.provider.play(Reply(tools=["search"], input=1000, output=100))
    tools = [{"type": "function", "function": {"name": "search"}}]
    with spanledger.turn("agent") as turn:
        message = gateway.ask(tools=tools).choices[0].message
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "found"}
        gateway.ask(tools=tools, messages=[*MESSAGES, message.model_dump(exclude_none=True), answer])

    spans = gateway.check(turn, calls=2, cost_usd=2 * CALL_USD)
    assert (turn.report.outcome, turn.report.usage.tool_rounds) == ("completed", 1)
    assert {span["attributes"].get("spanledger.kind") for span in spans} <= {None, "model_call"}


def test_a_fallback_relays_the_call_in_place_of_the_one_that_failed(gateway):
    gateway.provider.play(Reply(status=500))
    with spanledger.turn("agent", budget=Budget(model_calls=1, action="stop")) as turn:
        gateway.ask("falling_back")
    gateway.check(turn, calls=1, cost_usd=MINI_USD)


def test_a_model_that_only_the_gateway_knows_gets_its_price(gateway):
    with spanledger.turn("agent") as turn:
        gateway.ask("aliasing", model="smart")
    gateway.check(turn, calls=1, cost_usd=CALL_USD)


@pytest.mark.parametrize("kind", ["guarding", "summing"])
def test_further_calls_count_once_whichever_usage_the_reply_has(gateway, kind):
    gateway.provider.play(GUARD)
    with spanledger.turn("agent") as turn:
        gateway.ask(kind)
    gateway.check(turn, calls=2, cost_usd=GUARD_USD + CALL_USD)
    assert {model: usage.input_tokens for model, usage in turn.report.by_model.items()} == {
        "gpt-4o-mini-2024-07-18": 200,
        "gpt-4o-2024-08-06": 1000,
    }


def test_a_billed_call_counts_although_the_gateway_answers_with_an_error(gateway):
    gateway.provider.play(GUARD)
    with spanledger.turn("agent") as turn, pytest.raises(openai.BadRequestError):
        gateway.ask("blocking")
    gateway.check(turn, calls=1, cost_usd=GUARD_USD)


def test_further_calls_draw_on_the_clients_cap(gateway):
    cap = Budget(model_calls=3, action="stop")
    with spanledger.turn("agent", budget=cap) as turn:
        gateway.ask("guarding")
        gateway.ask()
        with pytest.raises(spanledger.BudgetExhausted):
            gateway.ask()
    assert (len(gateway.provider.bill), turn.report.usage.model_calls) == (3, 3)


@pytest.mark.parametrize("clients", [1, 3])
def test_a_further_call_does_not_wait_for_the_clients_that_wait_for_it(gateway, clients):
    all_are_sent = threading.Barrier(clients, timeout=DEADLINE_S)
    gateway.provider.play(*[Reply(wait=all_are_sent.wait)] * clients)
    cap = Budget(model_calls=clients, action="stop")
    with spanledger.turn("agent", budget=cap) as turn, ThreadPoolExecutor(clients) as pool:
        asked = [pool.submit(gateway.ask, "guarding", timeout=DEADLINE_S) for _ in range(clients)]
    assert all(isinstance(future.exception(), openai.InternalServerError) for future in asked)
    assert (len(gateway.provider.bill), turn.report.usage.model_calls) == (clients, clients)
    assert turn.report.reason == "budget_exhausted"


def test_usage_that_none_of_the_gateways_calls_explains_is_not_exact(gateway):
    with spanledger.turn("agent") as turn:
        gateway.ask("inventing")
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (2, False)


def test_a_call_that_the_client_gave_up_on_is_not_exact(gateway):
    has_given_up = threading.Event()
    gateway.provider.play(Reply(stall=lambda: has_given_up.wait(DEADLINE_S)))
    with spanledger.turn("agent") as turn:
        with requests.post(gateway.service.url("/passing/chat/completions"), json=BODY | {"stream": True}, stream=True):
            pass
        has_given_up.set()
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, False)


@pytest.mark.parametrize("store_url", ["sqlite:///{}/budgets.db", "memory"])
def test_an_untraced_gateway_leaves_the_call_exact(traces, store_url, tmp_path):
    with Recorder() as untraced:
        untraced.body = json.dumps(
            {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}
        ).encode()
        traces.instrument(services=[untraced.address], store_url=store_url.format(tmp_path))
        with spanledger.turn("agent") as turn:
            requests.post(f"{untraced.url}/v1/chat/completions", json=BODY)
    assert (turn.report.usage.cost_usd, turn.report.usage.exact) == (CALL_USD, True)


def test_a_ticket_that_is_replayed_after_its_call_hides_no_spend(gateway, traces):
    url = gateway.service.url("/passing/chat/completions")
    with Recorder() as untraced:
        traces.instrument(services=[untraced.address])
        with spanledger.turn("agent") as turn:
            requests.post(f"{untraced.url}/v1/chat/completions", json=BODY)
            assert turn.report.usage.model_calls == 1  # This also waits for the store.
            headers = {"spanledger-handoff": untraced.values("spanledger-handoff")[0][0]}
            replay = f"import requests; requests.post({url!r}, json={BODY!r}, headers={headers!r})"
            subprocess.run([sys.executable, "-I", "-c", replay], check=True)

    calls = [span["attributes"] for span in gateway.service.seen()["spans"] if span["name"] == "chat gpt-4o"]
    assert [call.get("spanledger.relayed") for call in calls] == [None]
    assert turn.report.usage.model_calls == 2


def test_a_total_counts_each_call_once_in_a_run_that_has_both(provider, tmp_path):
    (tmp_path / "app.py").write_text(f"""
import json, subprocess, sys, requests, spanledger
command = [sys.executable, {str(SERVICE_APP)!r}, "fastapi"]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
    address = f"127.0.0.1:{{json.loads(gateway.stdout.readline())['fastapi']}}"
    spanledger.instrument(services=[address])
    try:
        for _ in range(5):
            print(requests.post(f"http://{{address}}/passing/chat/completions", json={BODY!r}).status_code)
    except spanledger.BudgetExhausted:
        pass
""")
    ended = run("--total", "model_calls=3", SCRIPTS / "python", tmp_path / "app.py")
    assert (ended.out, len(provider.bill)) == ("200\n" * 3, 3)
