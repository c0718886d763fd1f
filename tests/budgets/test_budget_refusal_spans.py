"""A refusal of any cause leaves a span and a count, and says what would let the call through."""

import shlex

import pytest
from budget_apps import QUESTION, agent, ask, goes_through, in_flight
from budget_redis import until
from scripted_provider import agent_script

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._cli.main import main

ACME = {"tenant.id": "acme"}


def daily(**options):
    return Budget(name="daily", per="tenant.id", window="day", action="stop", **options)


def refusal_spans(traces):
    return [(span["budget.cause"], span.get("budget.key")) for span in traces.of("budget") if span.get("budget.cause")]


def refusal_counts(traces):
    points = traces.points("spanledger.budget.refusals")
    return {(labels["spanledger.budget.name"], labels["spanledger.budget.cause"]): count for labels, count in points}


def message_of(call):
    with pytest.raises(BudgetExhausted) as refused:
        call()
    return str(refused.value)


def test_each_key_and_cause_has_one_span_in_each_window(provider, client, traces, limit, clock):
    limit(daily(cost_usd=0.015, on_missing_key="refuse"), max_wait=0)
    goes_through(client, ACME, model="ours")
    for day in ("2031-01-31", "2031-02-01"):
        clock.set(f"{day}T10:00:00")
        for _ in range(2):
            assert not goes_through(client)
            assert not goes_through(client, ACME, model="ours")
            assert not goes_through(client, {"tenant.id": "other"}, model="ours")
            assert not goes_through(client, ACME, max_tokens=4000)
            with in_flight(provider, lambda: goes_through(client, ACME, max_tokens=1000)):
                assert not goes_through(client, ACME, max_tokens=1000)
    each_day = [
        ("missing_key", None),
        ("unpriced", "acme"),
        ("unpriced", "other"),
        ("spent", "acme"),
        ("reserved", "acme"),
    ]
    assert refusal_spans(traces) == each_day * 2
    assert all(span.is_error for span in traces.of("budget"))
    counts = {"missing_key": 4, "unpriced": 8, "spent": 4, "reserved": 4}
    assert refusal_counts(traces) == {("daily", cause): count for cause, count in counts.items()}


def test_that_is_one_span_for_all_workers(client, traces, shared_url):
    for _ in range(3):
        spanledger.uninstrument()  # From here on this is another worker.
        traces.instrument(budgets=[daily(model_calls=9, on_missing_key="refuse")], store_url=shared_url)
        assert not goes_through(client)
    assert refusal_spans(traces) == [("missing_key", None)]


def test_each_outage_has_one_span_also_when_it_refuses_a_tool(provider, client, traces, fragile_redis):
    traces.instrument(
        budgets=[Budget(per="all", tool_calls=9, action="stop")], store_url=fragile_redis.url, on_outage="refuse"
    )
    provider.script = agent_script()
    for outage in range(2):
        fragile_redis.stop()
        for _ in range(2):
            assert "SPANLEDGER_ON_OUTAGE" in message_of(spanledger.tool(lambda: None))
        assert refusal_spans(traces) == [("outage", None)] * (outage + 1)
        fragile_redis.start()
        until(lambda: goes_through(client))
        agent().invoke(QUESTION)


def test_a_malformed_budget_refuses_every_call_and_names_the_mistake(provider, client, monkeypatch):
    from spanledger.instrumentors import OpenAIInstrumentor

    monkeypatch.setenv("SPANLEDGER_BUDGET", "model_cals=2")
    OpenAIInstrumentor().instrument()
    with pytest.raises(BudgetExhausted, match="model_cals") as refused:
        client.embeddings.create(model="text-embedding-3-small", input="Hello")
    assert (refused.value.cause, provider.requests) == ("bad_settings", [])


@pytest.mark.parametrize(("cap", "speaks_of_it"), [(None, False), (8000, False), (100, True)])
def test_a_refusal_speaks_of_an_output_cap_only_if_that_counted(client, traces, cap, speaks_of_it):
    traces.instrument(budgets=[Budget(tokens=3, action="stop")])
    message = message_of(lambda: ask(client, max_tokens=cap))
    assert ("output cap" in message, "SPANLEDGER_BUDGET" in message) == (speaks_of_it, True)


@pytest.mark.parametrize("tenant", ["acme", "a b; echo 'c'", "--help"])
def test_the_command_that_a_refusal_gives_lets_the_call_through(client, traces, tmp_path, monkeypatch, tenant):
    monkeypatch.setenv("SPANLEDGER_STORE_URL", f"sqlite:///{tmp_path}/budgets.db")
    traces.instrument(budgets=[daily(model_calls=0)])
    message = message_of(spanledger.turn(attributes={"tenant.id": tenant})(lambda: ask(client)))
    command = message.rpartition(": spanledger ")[2].replace("AMOUNT", "1")
    assert main(shlex.split(command)) == 0
    assert goes_through(client, {"tenant.id": tenant})
