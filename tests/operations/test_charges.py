"""The app's own costs: `charge()` and `[tools.NAME]`."""

import decimal

import pytest
from calling import MESSAGES, Chat
from scripted_provider import Reply, agent_script

import spanledger
from spanledger import Budget, BudgetExhausted


@spanledger.tool
def search():
    spanledger.charge(0.005)


@spanledger.tool
def lookup():
    return "found"


def test_a_charge_is_in_the_totals_of_its_tool_and_turn_and_is_no_model_call(traces):
    with spanledger.turn() as turn, decimal.localcontext(prec=2):
        search()
        spanledger.charge(decimal.Decimal("1.23456"), name="storage")
    usage = turn.report.usage
    assert traces.outline() == ["invoke_agent turn", "  execute_tool search", "    charge search", "  charge storage"]
    assert (usage.cost_usd, usage.model_calls, usage.exact) == (1.23956, 0, True)
    assert traces.one("tool_call")["total.cost_usd"] == turn.report.by_model["charge search"].cost_usd == 0.005
    assert sum(value for _, value in traces.points("spanledger.cost")) == pytest.approx(1.23956)


@pytest.mark.parametrize("amount", [-1, float("nan"), "much", None, True])
def test_a_wrong_amount_does_not_raise_and_is_not_taken_for_zero(amount, traces, caplog):
    with spanledger.turn() as turn:
        spanledger.charge(amount)
    assert (turn.report.completed, turn.report.usage.exact) == (True, False)
    assert "cost_usd must be" in caplog.text


@pytest.mark.parametrize("tool", [search, lookup])
@pytest.mark.parametrize("per", ["turn", "all"])
def test_past_a_stop_limit_the_next_tool_or_call_is_refused(tool, per, provider, traces):
    traces.instrument(tools={"lookup": {"cost_usd": 0.005}} if tool is lookup else None)
    with spanledger.turn(budget=Budget(per=per, cost_usd=0.012, action="stop")) as turn:
        for _ in range(3):
            tool()
        for work in (tool, Chat().create):
            with pytest.raises(BudgetExhausted):
                work()
    assert (turn.report.usage.cost_usd, turn.report.usage.tool_calls, turn.report.reason) == (
        0.015,
        3,
        "budget_exhausted",
    )


def test_where_no_tool_costs_anything_a_limit_on_cost_refuses_no_tool(provider, traces):
    provider.play(Reply(input=100_000))
    with spanledger.turn(budget=Budget(cost_usd=0.01, action="stop")):
        Chat().create()
        assert lookup() == "found"


def test_a_charge_outside_any_turn_draws_on_a_shared_budget(provider, traces):
    traces.instrument(budgets=[Budget(per="all", cost_usd=1, action="stop")])
    spanledger.charge(2)
    with pytest.raises(BudgetExhausted):
        Chat().create()


def test_a_hand_written_loops_tool_is_charged_only_if_it_was_answered(provider, traces):
    traces.instrument(tools={"paid": {"cost_usd": 1}})
    provider.script, api = agent_script(rounds=2), Chat()
    with spanledger.turn():
        api.create([*MESSAGES, *api.answers(api.requests(api.create(tools=["paid"])))], tools=["paid"])
    assert (len(traces.of("tool_call")), traces.one("charge")["cost_usd"]) == (2, 1)
