"""A run that is resumed after approval goes on with its budget."""

from contextlib import suppress

import pytest
from langchain_drivers import each_graph_driver
from langchain_models import gpt
from langchain_parts import THREAD
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._config import defaults

FOUR_CALLS = Budget(model_calls=4, action="stop")
NEW = {"messages": [("user", "Refund me")]}
APPROVED = Command(resume=True)


def refund(*, approvals=1):
    """A graph that calls its model twice, asks for approval, and then calls it three times."""
    model = gpt()

    def draft(state):
        return {"messages": [model.invoke("x") for _ in range(2)]}

    def approve(state):
        for _ in range(approvals):
            interrupt("May I?")

    def send(state):
        return {"messages": [model.invoke("x") for _ in range(3)]}

    graph = StateGraph(MessagesState).add_sequence([draft, approve, send]).add_edge(START, "draft")
    return graph.compile(InMemorySaver())


def refused(run):
    try:
        run()
    except BudgetExhausted:
        return True
    return False


@each_graph_driver
@pytest.mark.slow
def test_a_resumed_run_has_what_the_paused_one_left(provider, traces, drive):
    traces.instrument(budgets=[FOUR_CALLS])
    graph = refund()

    drive(graph, NEW, THREAD)
    assert refused(lambda: drive(graph, APPROVED, THREAD))

    paused, resumed = traces.of("turn")
    assert len(provider.bill) == 4
    assert resumed["resumed_from"] == (paused["paused_at"],)
    assert (resumed["total.model_calls"], resumed["budget.used"]) == (2, 4)


@pytest.mark.parametrize("durability", ["exit", "async"])
def test_the_budget_lasts_through_several_pauses_and_an_edit(provider, traces, durability):
    traces.instrument(budgets=[FOUR_CALLS])
    graph = refund(approvals=2)

    graph.invoke(NEW, THREAD, durability=durability)
    graph.invoke(APPROVED, THREAD, durability=durability)
    graph.update_state(THREAD, {"messages": [("user", "Edited")]}, as_node="approve")

    assert refused(lambda: graph.invoke(None, THREAD, durability=durability))
    assert len(provider.bill) == 4


def test_the_budget_outlasts_the_process(provider, traces, monkeypatch):
    monkeypatch.setattr(defaults, "is_isolated", False)
    traces.instrument(budgets=[FOUR_CALLS])
    graph = refund()
    graph.invoke(NEW, THREAD)

    spanledger.uninstrument()  # This forgets all but the app's default file.
    traces.instrument(budgets=[FOUR_CALLS])

    assert refused(lambda: graph.invoke(APPROVED, THREAD))
    assert len(provider.bill) == 4


def test_a_new_message_in_a_paused_thread_is_a_new_turn(provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    graph = refund()

    graph.invoke(NEW, THREAD)
    graph.invoke(NEW, THREAD)

    assert len(provider.bill) == 4


def test_the_budget_of_the_apps_turn_around_each_part_goes_on_too(provider, traces):
    graph = refund()

    for given in (NEW, APPROVED):
        with suppress(BudgetExhausted), spanledger.turn("t", budget=FOUR_CALLS):
            graph.invoke(given, THREAD)

    assert len(provider.bill) == 4


def test_one_turn_around_both_parts_counts_the_first_once(provider, traces):
    graph = refund()

    with spanledger.turn("t", budget=Budget(model_calls=5, action="stop")) as turn:
        graph.invoke(NEW, THREAD)
        graph.invoke(APPROVED, THREAD)

    assert (turn.report.outcome, turn.report.budgets[0].used) == ("completed", 5)


def test_a_warning_of_the_paused_part_is_not_repeated(provider, traces):
    traces.instrument(budgets=[Budget(model_calls=10, warn_at=0.2)])
    graph = refund()

    graph.invoke(NEW, THREAD)
    graph.invoke(APPROVED, THREAD)

    assert [span["budget.state"] for span in traces.of("budget")] == ["warning"]
