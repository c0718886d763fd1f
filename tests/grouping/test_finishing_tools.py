"""Hand-written loops that end by asking for a tool."""

import contextlib

import pytest
from calling import Chat, Messages, Responses
from loop_scripts import Loop, endings
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted

each_kind = pytest.mark.parametrize("kind", [Chat, Responses, Messages])
in_a_turn_or_not = pytest.mark.parametrize("around", [contextlib.nullcontext, spanledger.turn], ids=["alone", "turn"])
ROUND = ["  chat gpt-4o", "  tool_round", "    execute_tool search"]


@each_kind
@in_a_turn_or_not
@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_that_ends_on_a_finishing_tool_is_completed(kind, around, stream, provider, traces):
    with around():
        Loop(kind(), provider, stream=stream).rounds(2).ask_for("submit")
    assert endings(traces) == ["completed"]
    assert [tool.name for tool in traces.of("tool_call")] == ["execute_tool search"] * 2
    assert not any(span.is_error for span in traces.spans)
    traces.check_bill(provider)


def test_names_are_built_in_or_set_and_their_case_does_not_matter(api, provider, traces):
    traces.instrument(final_tools=["Hand_In"])
    finishing = ["finish", "FinalAnswer", "task-complete", "attempt_completion", "final_result_City", "HAND_IN"]
    others = ["submit_order", "finish_line", "deliver"]
    for name in finishing + others:
        Loop(api, provider).ask_for(name)
    assert endings(traces) == ["completed"] * len(finishing) + ["tool_calls_unanswered"] * len(others)


def test_a_name_may_have_a_verb_a_namespace_or_the_word_tool(api, provider, traces):
    finishing = ["done_tool", "GenerateStructuredOutput", "Shop-final_answer", "mcp__shop__give_final_answer"]
    others = ["tool", "check_final_answer", "check-final-answer", "Form-submit", "mcp__todo__complete_task"]
    for name in finishing + others:
        Loop(api, provider).ask_for(name)
    assert endings(traces) == ["completed"] * len(finishing) + ["tool_calls_unanswered"] * len(others)


def test_tools_beside_the_finishing_one_show_that_they_got_no_answer(api, provider, traces):
    Loop(api, provider).ask_for("search", "submit")
    assert endings(traces) == ["completed"]
    assert traces.outline()[2:] == [f"{line} [tool_calls_unanswered]" for line in ROUND[1:]]


@each_kind
@pytest.mark.parametrize("nudges", [False, True])
def test_a_rejected_submission_stays_in_its_turn_and_budget(kind, nudges, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    loop = Loop(kind(), provider)
    for name in ("search", "submit", "submit"):
        loop.rounds(1, name)
        if nudges:
            loop.say("user", "Go on.")
    with pytest.raises(BudgetExhausted):
        loop.call()
    assert endings(traces) == ["budget_exhausted"]
    assert traces.one("turn")["total.tool_calls"] == 3


def test_a_loop_that_stops_on_another_tool_after_a_rejected_submission_is_unfinished(api, provider, traces):
    Loop(api, provider).rounds(1, "submit").ask_for("search")
    assert endings(traces) == ["tool_calls_unanswered"]


@each_kind
def test_the_next_question_of_a_chat_that_ends_each_answer_on_a_tool_is_a_new_turn(kind, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    loop = Loop(kind(), provider)
    for _ in range(3):
        loop.rounds(1).rounds(1, "submit").say("user", "Another question.")
    assert endings(traces) == ["completed"] * 3


@in_a_turn_or_not
@pytest.mark.parametrize(
    ("stop_reason", "expected"), [("max_tokens", "output_truncated"), ("refusal", "content_filtered")]
)
def test_a_finishing_call_that_was_cut_off_or_refused_finishes_nothing(around, stop_reason, expected, provider, traces):
    with around():
        Loop(Messages(), provider).rounds(1).call(Reply(tools=["submit"], extra={"stop_reason": stop_reason}))
    assert endings(traces) == [expected]


@each_kind
@pytest.mark.parametrize(("last_tool", "expected"), [("submit", "completed"), ("search", "tool_calls_unanswered")])
def test_a_loop_that_always_forces_some_tool_is_finished_only_by_its_finishing_tool(
    kind, last_tool, expected, provider, traces
):
    loop = Loop(kind(), provider)
    loop.rounds(2, **loop.choice("required")).ask_for(last_tool, **loop.choice("required"))
    assert endings(traces) == [expected]


def test_a_finishing_tool_that_nobody_runs_uses_no_budget(api, provider, traces):
    traces.instrument(budgets=[Budget(tool_calls=2, tool_rounds=2, warn_at=1, action="stop")])
    Loop(api, provider).rounds(1).ask_for("submit")
    assert endings(traces) == ["completed"]
    assert (traces.one("turn")["budget.exhausted"], traces.of("budget")) == (False, [])


@pytest.mark.parametrize(("limit", "expected"), [(2, "completed"), (1, "budget_exhausted")])
def test_a_finishing_tool_that_we_see_run_has_a_span_and_can_be_refused(limit, expected, api, provider, traces):
    traces.instrument(budgets=[Budget(tool_calls=limit, action="stop")])
    Loop(api, provider).rounds(1).ask_for("submit")
    with contextlib.suppress(BudgetExhausted):
        spanledger.tool(name="submit")(lambda: None)()
    assert endings(traces) == [expected]
    assert traces.named("execute_tool submit").parent.parent.name == "invoke_agent loop"


def test_work_after_a_finished_loop_is_not_inside_it(api, provider, traces):
    Loop(api, provider).ask_for("submit")
    api.create(model="gpt-4o-mini")
    spanledger.tool(name="save")(lambda: None)()
    endings(traces)
    assert traces.outline() == ["invoke_agent loop", "  chat gpt-4o", "chat gpt-4o-mini", "execute_tool save"]


@pytest.mark.parametrize("inner_ending", ["submit", "gives up"])
def test_each_agent_in_a_round_nests_although_the_one_before_has_not_ended_yet(inner_ending, api, provider, traces):
    def research():
        inner = Loop(api, provider, "Look into it.").rounds(2)
        if inner_ending == "submit":
            inner.ask_for("submit")
        else:
            inner.call(tools=())

    outer = Loop(api, provider)
    requests = outer.ask_for("research", "research")
    research()
    research()
    outer.messages += api.answers(requests)
    outer.call()

    assert [turn["depth"] for turn in traces.of("turn")] == [0, 2, 2]
    assert traces.of("turn")[0]["outcome"] == "completed"


def test_an_agent_that_checks_a_submission_nests_under_it(api, provider, traces):
    def submit():
        Loop(api, provider, "Check this.").rounds(1).call()

    Loop(api, provider).ask_for("submit")
    submit()
    assert endings(traces) == ["completed", "completed"]
    assert [turn["depth"] for turn in traces.of("turn")] == [0, 2]


def test_a_router_in_the_apps_turn_is_completed_by_an_agent_that_submits(api, provider, traces):
    def research():
        Loop(api, provider, "Look into it.").rounds(1).ask_for("submit")

    with spanledger.turn() as turn:
        Loop(api, provider).ask_for("research")
        research()
    assert turn.report.completed
