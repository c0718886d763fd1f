"""Turns that nest so deeply that a call no longer updates each of them itself."""

import contextlib
import contextvars
import random

import pytest
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._operations import distant_ancestors, nested_budgets, operation, turn
from spanledger._operations.position import current_position

DEEP = 3 * distant_ancestors.MAX_ANCESTORS


@contextlib.contextmanager
def nested(levels, **options):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(spanledger.turn(**options)) for _ in range(levels)]


@pytest.fixture
def few_ancestors(monkeypatch):
    monkeypatch.setattr(turn, "MAX_ANCESTORS", 4)
    monkeypatch.setattr(turn, "KEPT_ANCESTORS", 1)


@pytest.fixture
def few_budgets(monkeypatch):
    monkeypatch.setattr(operation, "MAX_BUDGETS", 4)
    monkeypatch.setattr(nested_budgets, "MAX_BUDGETS", 4)


def test_each_level_has_the_spend_below_it_at_a_bounded_cost(traces):
    turns = []
    with contextlib.ExitStack() as stack:
        for _ in range(DEEP):
            turns.append(stack.enter_context(spanledger.turn()))
            spanledger.charge(1)
        assert len(current_position().ancestors) <= distant_ancestors.MAX_ANCESTORS + 1

    expected = list(range(DEEP, 0, -1))
    assert [each.report.usage.cost_usd for each in turns] == expected
    assert [each.report.by_model["charge other"].cost_usd for each in turns] == expected
    assert [span["total.cost_usd"] for span in traces.of("turn")] == expected

    events = turns[0].report.events
    assert [event.depth for event in events] == list(range(1, DEEP + 1))
    assert len({event.path for event in events}) == DEEP
    assert max(event.path.count(".") for event in events) <= distant_ancestors.MAX_ANCESTORS + 1


@pytest.mark.parametrize("seed", range(10))
def test_totals_are_right_whatever_the_order_in_which_turns_end(seed, traces, few_ancestors):
    rng = random.Random(seed)
    lineages = [(contextvars.copy_context(), ())]
    blocks = {}
    spent = {}
    for _ in range(200):
        context, around = rng.choice(lineages[-3:])
        action = rng.choice(["begin", "begin", "charge", "charge", "end", "read"])
        if action == "begin":
            block = spanledger.turn()
            context = context.copy()
            begun = context.run(block.__enter__)
            blocks[begun] = (context, block)
            spent[begun] = 0
            lineages.append((context.copy(), (*around, begun)))
        elif action == "charge":
            context.run(spanledger.charge, 1)
            for each in blocks.keys() & around:
                spent[each] += 1
        elif action == "end" and blocks:
            context, block = blocks.pop(rng.choice(list(blocks)))
            context.run(block.__exit__, None, None, None)
        elif blocks:
            chosen = rng.choice(list(blocks))
            assert (chosen.report.usage.cost_usd or 0) == spent[chosen]

    for context, block in blocks.values():
        context.run(block.__exit__, None, None, None)
    assert {each: each.report.usage.cost_usd or 0 for each in spent} == spent


def test_a_distant_turn_sees_a_call_in_flight_and_then_its_usage(api, provider, traces, few_ancestors):
    during = []

    def script(asked):
        during.extend((each.report.usage.model_calls, each.report.usage.exact) for each in turns)
        return Reply(input=7)

    provider.script = script
    with nested(12) as turns:
        api.create()
    assert during == [(1, False)] * 12
    assert [(each.report.usage.input_tokens, each.report.usage.exact) for each in turns] == [(7, True)] * 12


def test_a_distant_turns_key_and_budget_hold(api, provider, traces, few_ancestors):
    tenants = Budget(name="tenants", per="tenant.id", model_calls=9, action="stop")
    with (
        nested(3, attributes={"tenant.id": "outer"}) as outer,
        spanledger.turn(attributes={"tenant.id": "acme"}, budget=Budget(model_calls=1, action="stop")) as capped,
        nested(12) as between,
        spanledger.turn(budget=tenants) as inner,
    ):
        api.create()
        for _ in range(2):
            with pytest.raises(spanledger.BudgetExhausted):
                api.create()

    assert len(provider.bill) == 1
    assert [(use.key, use.used) for use in inner.report.budgets if use.name == "tenants"] == [("acme", 1)]
    assert {each.report.reason for each in (capped, *between, inner)} == {"budget_exhausted"}
    assert {span["budget.exhausted"] for span in traces.of("turn")} == {True}
    assert outer[0].report.usage.model_calls == 1


def test_past_the_bound_a_repeated_budget_still_stops_at_its_limit(api, provider, traces, few_budgets, caplog):
    with nested(10, budget=Budget(model_calls=1, action="stop")) as turns:
        api.create()
        with pytest.raises(spanledger.BudgetExhausted):
            api.create()

    assert len(provider.bill) == 1
    assert len(turns[-1].report.budgets) <= 4
    assert {(each.report.reason, each.report.usage.model_calls) for each in turns} == {("budget_exhausted", 1)}
    assert "nested turns have more than 4 budgets" in caplog.text


def test_past_the_bound_every_budget_that_differs_still_applies(api, traces, few_budgets):
    tenants = Budget(name="tenants", per="tenant.id", model_calls=9)
    with contextlib.ExitStack() as stack:
        stack.enter_context(spanledger.turn(budget=tenants, attributes={"tenant.id": "first"}))
        for limit in range(10, 20):
            inner = spanledger.turn(budget=Budget(model_calls=limit), attributes={"tenant.id": limit})
            innermost = stack.enter_context(inner)
        api.create()

    uses = [(use.key, use.max, use.used) for use in innermost.report.budgets]
    assert uses == [("19", 9, 1), *((None, limit, 1) for limit in range(10, 20))]
