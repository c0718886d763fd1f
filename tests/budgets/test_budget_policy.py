"""Variants, where keys come from, and what happens without a key or a price."""

import enum
from contextlib import suppress

import pytest
from budget_apps import QUESTION, TOOLS, agent, alerts, ask, goes_through, in_flight, in_threads, model, warnings
from budget_redis import until
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._core import history

ACME = {"tenant.id": "acme"}
MODEL, TOOL = "gen_ai.request.model", "gen_ai.tool.name"
Plan = enum.Enum("Plan", {"FREE": "free"})


def daily(**options):
    return Budget(name="daily", per="tenant.id", window="day", action="stop", **options)


def served(client, keys=ACME, **options):
    return sum(goes_through(client, keys, **options) for _ in range(6))


def test_the_first_variant_that_matches_applies_and_all_share_their_total(client, limit):
    limit(
        daily(model_calls=1, when={"plan": "free"}), daily(model_calls=3, when={"plan": "pro*"}), daily(model_calls=4)
    )
    assert [served(client, {**ACME, "plan": plan}) for plan in ("free", "pro-2031", "free", None)] == [1, 2, 0, 1]


@pytest.mark.parametrize(
    ("when", "keys", "applies"),
    [
        ({"plan": "Free "}, {"plan": "FREE"}, True),
        ({"plan": "free"}, {"plan": Plan.FREE}, True),
        ({"plan": ["trial", "free"]}, {"plan": "free"}, True),
        ({"plan": "free"}, {"plan": "freer"}, False),
        ({"plan": "*"}, {}, False),
        ({"plan": "free", "seats": 1}, {"plan": "free", "seats": 2}, False),
        ({"tenant": {"trial": True}}, {"tenant.trial": True}, True),
        ({"attribute:model": "a[1]"}, {"model": "a[1]"}, True),
        ({"conversation": "eval-*"}, {"gen_ai.conversation.id": "eval-7"}, True),
    ],
)
def test_when_matches_keys_as_people_write_them(client, traces, when, keys, applies):
    traces.instrument(budgets=[Budget(per="all", model_calls=0, action="stop", when=when)])
    assert goes_through(client, keys) is not applies


def test_variants_can_be_given_to_a_turn_and_follow_the_nearest_plan(client, traces):
    plans = [daily(model_calls=1, when={"plan": "free"}), daily(model_calls=2)]
    with spanledger.turn(attributes={**ACME, "plan": "free"}, budget=plans) as turn:
        assert [use.max for use in turn.report.budgets] == [1]
        assert [goes_through(client, {"plan": "pro"}) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("falls_back", [True, False])
def test_a_turn_that_is_refused_one_model_completes_only_by_falling_back(client, traces, limit, falls_back):
    limit(daily(model_calls=1, when={MODEL: "gpt-4o"}))
    with spanledger.turn(attributes=ACME) as turn:
        ask(client, model="gpt-4o-mini")
        ask(client)
        for _ in range(2):
            with pytest.raises(BudgetExhausted):
                ask(client)
        if falls_back:
            ask(client, model="gpt-4o-mini")
    assert (turn.report.completed, turn.report.reason) == (falls_back, None if falls_back else "budget_exhausted")
    assert [(use.used, use.exhausted) for use in turn.report.budgets] == [(1, True)]
    assert alerts(traces) == ["warning", "exhausted"]


def test_langchains_fallback_takes_over_near_the_limit(provider, traces):
    traces.instrument(budgets=[daily(model_calls=2, when={MODEL: "gpt-4o"}), daily(model_calls=3)])
    chain = model().with_fallbacks([model("gpt-4o-mini")])
    for _ in range(4):
        with suppress(BudgetExhausted):
            chain.invoke("Hello", {"metadata": ACME})
    assert [asked.model for asked in provider.requests] == ["gpt-4o", "gpt-4o", "gpt-4o-mini"]


def test_a_budget_on_one_tool_counts_and_refuses_only_that(client, traces, limit):
    limit(Budget(tool_calls=2, when={TOOL: "search"}, action="stop"))
    search, count = (spanledger.tool(name=name)(lambda: "done") for name in ("search", "count"))
    with spanledger.turn() as turn:
        assert [tool() for tool in (count, search, count, search)] == ["done"] * 4
        with pytest.raises(BudgetExhausted, match="'turn-search'"):
            search()
        ask(client)
    assert turn.report.reason == "budget_exhausted"  # whatever the model said after it
    with spanledger.turn() as turn:
        for tool in (search, search, search, count):
            with suppress(BudgetExhausted):
                tool()
    assert (turn.report.completed, turn.report.usage.tool_calls) == (True, 3)


def test_a_budget_on_a_tool_stops_an_agent_and_counts_the_calls_in_the_tool(provider, client, traces):
    provider.script = agent_script(rounds=9)
    traces.instrument(budgets=[Budget(model_calls=2, when={TOOL: "sea*"}, action="stop")])
    with pytest.raises(BudgetExhausted):
        agent(lambda: ask(client).choices[0].message.content).invoke(QUESTION)
    assert (len(provider.bill), traces.one("turn")["outcome"]) == (3 + 2, "incomplete")


@pytest.mark.parametrize("sampler", [ALWAYS_ON, ALWAYS_OFF])
@pytest.mark.parametrize("late", [False, True])
def test_keys_come_from_the_apps_spans_whatever_the_sampler(client, traces, limit, sampler, late):
    limit(daily(model_calls=1, when={"plan": "free"}), daily(model_calls=2), sampler=sampler)
    seen = []
    for keys in ({**ACME, "plan": "free"}, {"tenant.id": "zenith"}):
        with traces.tracer.start_as_current_span("GET /ask", attributes=None if late else keys) as request:
            with spanledger.turn() as turn, traces.tracer.start_as_current_span("handler"):
                for name, value in keys.items() if late else ():
                    request.set_attribute(name, value)
                seen.append(served(client, None))
            assert [(use.key, use.max) for use in turn.report.budgets] == [(keys["tenant.id"], seen[-1])]
    assert seen == [1, 2]


@pytest.mark.parametrize("sampler", [ALWAYS_ON, ALWAYS_OFF])
def test_the_nearest_of_spans_and_turns_pays(client, traces, sampler):
    traces.instrument(budgets=[daily(model_calls=9)], sampler=sampler)
    with traces.tracer.start_as_current_span("job", attributes={"tenant.id": "a"}):
        ask(client)
        with spanledger.turn(attributes={"tenant.id": "b"}):
            assert goes_through(client)
            with traces.tracer.start_as_current_span("on behalf", attributes={"tenant.id": "c"}):
                assert goes_through(client)
    assert [spanledger.account("daily", key).status()[0].used for key in "abc"] == [1, 1, 1]


def test_a_budgets_key_and_a_turns_attributes_stand_on_what_bills(client, traces):
    traces.instrument(budgets=[daily(model_calls=9)])
    given = {"feature": "search", "team": "a", "gen_ai.usage.input_tokens": 10**6}
    with traces.tracer.start_as_current_span("GET /ask", attributes=ACME), spanledger.turn(attributes=given):
        with spanledger.turn(attributes={"team": "b"}):
            ask(client)
            spanledger.charge(0.01)
        for span in (traces.one("model_call"), traces.one("charge")):  # while the turn is still running
            assert (span["tenant.id"], span["budget.key"], span["feature"], span["team"]) == (
                "acme",
                "acme",
                "search",
                "b",
            )
            assert span.get("gen_ai.usage.input_tokens") != 10**6


@pytest.mark.parametrize(("policy", "count", "shared"), [("share", 2, 6), ("refuse", 0, 0), ("skip", 6, 0)])
def test_what_happens_without_a_key(client, traces, limit, caplog, policy, count, shared):
    limit(daily(model_calls=2, on_missing_key=policy))
    assert (served(client, None), served(client)) == (count, 2)
    assert sum(value for _, value in traces.points("spanledger.budget.missing_keys")) == shared
    assert ["shares one total" in warning for warning in warnings(caplog)] == [True] * bool(shared)


def test_the_warning_for_a_key_of_the_baggage_says_to_set_it_there(client, traces, caplog):
    traces.instrument(budgets=[Budget(per="baggage:tenant.id", model_calls=2)])
    with spanledger.turn(attributes={"tenant.id": "acme"}):
        ask(client)
    assert ["Set the key in the current baggage" in warning for warning in warnings(caplog)] == [True]


def test_a_refusal_for_a_missing_key_says_so_and_exhausts_nothing(client, traces):
    traces.instrument(budgets=[daily(model_calls=2, on_missing_key="refuse")])
    with pytest.raises(BudgetExhausted, match=r"per tenant\.id, which this call lacks") as refused, spanledger.turn():
        ask(client)
    assert (refused.value.cause, refused.value.resets_at, alerts(traces)) == ("missing_key", None, ["refused"])
    assert (traces.one("turn")["outcome"], traces.one("turn")["budget.exhausted"]) == ("incomplete", False)


LONG = Reply(input=10, output=4000)  # $0.040025


def test_calls_with_no_cap_reserve_what_such_calls_have_lately_used(provider, client, limit):
    limit(daily(cost_usd=0.13))
    provider.play(LONG)
    assert goes_through(client, ACME)
    provider.script = lambda asked: Reply(input=10, output=4000, wait=lambda: until(lambda: len(provider.bill) >= 3))
    in_threads(20, lambda: goes_through(client, ACME))
    assert len(provider.bill) == 4  # Two more fit together, and the last is alone with a cent left.


def test_a_guess_alone_refuses_no_call_and_is_each_payers_own(provider, client, traces, monkeypatch):
    budgets = [daily(output_tokens=3000, when={"plan": "free"}), daily(output_tokens=10**6)]
    traces.instrument(budgets=budgets, max_wait=0)
    provider.play(LONG)
    assert goes_through(client, ACME)
    small, new = ({"tenant.id": name, "plan": "free"} for name in ("small", "new"))
    with in_flight(provider, lambda: goes_through(client, new)):
        assert not goes_through(client, new)  # It is taken to be like the others.
    assert goes_through(client, small)
    with in_flight(provider, lambda: goes_through(client, small)):
        assert goes_through(client, small)
    monkeypatch.setattr(history, "MAX_AGE_S", 0)
    with in_flight(provider, lambda: goes_through(client, small)):
        assert not goes_through(client, small)  # Its short replies are forgotten.


def test_a_budget_that_gets_a_number_after_its_name_warns(client, traces, caplog):
    traces.instrument(budgets=[Budget(per="all", model_calls=9)])
    assert goes_through(client, budget=Budget(per="all", model_calls=5))
    (warning,) = warnings(caplog)
    assert "one becomes 'all-2'" in warning


def test_a_call_whose_turn_is_only_guessed_does_not_take_its_tenant(provider, client, traces):
    traces.instrument(budgets=[daily(model_calls=9)])
    provider.play(Reply(tools=["search"]))
    model().bind_tools(TOOLS).invoke("Hello", {"metadata": ACME})
    ask(client)  # on the same thread, while that loop waits for its tool
    assert [call.get("tenant.id") for call in traces.of("model_call")] == ["acme", None]
    assert traces.of("model_call")[1]["depth"] == 2
