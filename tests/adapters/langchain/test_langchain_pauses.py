import pytest
from langchain_drivers import each_graph_driver, each_quitter, main_drivers, sync_and_async
from langchain_models import claude, gpt
from langchain_parts import THREAD, Verdict, agent, as_tool, ask, calling, counts, each_loop, ending, line, stock
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from scripted_provider import Reply

pytestmark = pytest.mark.slow


def tools_of(turn):
    """Each tool call's name, id, number in its round and outcome."""
    calls = (span for span in turn.below() if span["kind"] == "tool_call")
    return sorted((c["gen_ai.tool.name"], c["gen_ai.tool.call.id"], c["path"][-1], c["outcome"]) for c in calls)


def paused_and_resumed(traces):
    paused, resumed = (turn for turn in traces.of("turn") if turn.parent is None)
    assert (paused["outcome"], paused["completed"], resumed["outcome"]) == ("suspended", False, "completed")
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"thread-1"}
    assert not any(span.is_error for span in traces.spans)
    return paused, resumed


def asking():
    return as_tool("refund", lambda: interrupt("approve?"))


@each_loop
@each_graph_driver
def test_a_tool_that_interrupts_keeps_its_identity(provider, traces, build, drive):
    provider.play(Reply(tools=["search", "refund"]))
    app = build(gpt(), [as_tool("search"), asking()], checkpointer=InMemorySaver())
    drive(app, ask(), THREAD)
    drive(app, Command(resume="yes"), THREAD)
    paused, resumed = paused_and_resumed(traces)
    assert tools_of(paused)[0] == ("refund", "call-1-1", "2", "suspended")
    assert tools_of(resumed)[0] == ("refund", "call-1-1", "2", "completed")
    assert resumed["total.tool_rounds"] == 1
    traces.check_bill(provider)


@each_loop
@main_drivers
def test_a_pause_before_the_tools_shows_what_is_waiting(provider, traces, build, drive):
    provider.play(Reply(tools=["search", "fetch"]))
    app = build(checkpointer=InMemorySaver(), interrupt_before=["tools"])
    drive(app, ask(), THREAD)
    drive(app, None, THREAD)
    paused, resumed = paused_and_resumed(traces)
    assert tools_of(paused) == [("fetch", "call-1-1", "2", "suspended"), ("search", "call-1-0", "1", "suspended")]
    assert tools_of(resumed) == [("fetch", "call-1-1", "2", "completed"), ("search", "call-1-0", "1", "completed")]
    assert (counts(paused), counts(resumed)) == ((1, 0, 0), (1, 1, 2))


@sync_and_async
@pytest.mark.parametrize("mode", [{}, {"interrupt_mode": "per_call"}])
@pytest.mark.parametrize(
    ("decision", "outcome"),
    [
        ({"type": "approve"}, "completed"),
        ({"type": "edit", "edited_action": {"name": "refund", "args": {"query": "less"}}}, "completed"),
        ({"type": "reject"}, "cancelled"),
    ],
)
def test_a_reviewed_call_keeps_its_identity(provider, traces, drive, mode, decision, outcome):
    provider.play(Reply(tools=["refund"]))
    review = stock("HumanInTheLoopMiddleware", interrupt_on={"refund": True}, **mode)
    app = agent(gpt(), [as_tool("refund")], review, checkpointer=InMemorySaver())
    drive(app, ask(), THREAD)
    drive(app, Command(resume=decision if mode else {"decisions": [decision]}), THREAD)
    paused, resumed = paused_and_resumed(traces)
    assert tools_of(paused) == [("refund", "call-1-0", "1", "suspended")]
    assert tools_of(resumed) == [("refund", "call-1-0", "1", outcome)]
    if outcome == "cancelled":
        rejected = traces.of("tool_call")[-1]
        assert (ending(rejected), rejected.facts.effects) == (("cancelled", "rejected"), "none")


@sync_and_async
def test_approved_edited_and_rejected_calls_of_one_reply_are_one_round(provider, traces, drive):
    provider.play(Reply(tools=["refund", "refund", "refund"]))
    review = stock("HumanInTheLoopMiddleware", interrupt_on={"refund": True})
    app = agent(gpt(), [as_tool("refund"), as_tool("credit")], review, checkpointer=InMemorySaver())
    drive(app, ask(), THREAD)
    edit = {"type": "edit", "edited_action": {"name": "credit", "args": {"query": "less"}}}
    drive(app, Command(resume={"decisions": [{"type": "approve"}, {"type": "reject"}, edit]}), THREAD)
    _, resumed = paused_and_resumed(traces)
    assert tools_of(resumed) == [
        ("credit", "call-1-2", "3", "completed"),
        ("refund", "call-1-0", "1", "completed"),
        ("refund", "call-1-1", "2", "cancelled"),
    ]
    assert ([span["kind"] for span in resumed.children], counts(resumed)) == (["tool_round", "model_call"], (1, 1, 2))


@main_drivers
def test_a_pause_deep_in_a_subgraph_suspends_everything_above_it(provider, traces, drive):
    provider.play(Reply(tools=["refund"]))
    app = line(work=agent(gpt(), [asking()]), checkpointer=InMemorySaver())
    drive(app, ask(), THREAD)
    drive(app, Command(resume="yes"), THREAD)
    paused, _ = paused_and_resumed(traces)
    assert [span["outcome"] for span in paused.below()] == ["suspended", "suspended", "completed", *["suspended"] * 2]


@each_quitter
def test_an_app_that_stops_reading_at_the_pause_is_suspended(provider, traces, drive):
    provider.play(Reply(tools=["refund"]))
    updates = drive(agent(gpt(), [asking()], checkpointer=InMemorySaver()), ask(), after=2, config=THREAD)
    assert "__interrupt__" in updates[-1]
    assert traces.one("turn")["outcome"] == "suspended"


def test_structured_output_before_a_pause_is_no_waiting_tool(provider, traces):
    provider.play(Reply(tools=[("Verdict", {"fine": True})]))
    judge = claude().with_structured_output(Verdict)
    nodes = {"judge": lambda state: judge.invoke("Is it?") and None, "confirm": lambda state: interrupt("sure?")}
    line(**nodes, checkpointer=InMemorySaver()).invoke(ask(), THREAD)
    assert [span["kind"] for span in traces.spans] == ["turn", "step", "model_call", "step"]


def test_a_resumed_run_does_not_count_the_calls_before_the_pause_again(provider, traces):
    nodes = {"think": calling(gpt()), "confirm": lambda state: interrupt("sure?") and None, "tell": calling(gpt())}
    app = line(**nodes, checkpointer=InMemorySaver())
    app.invoke(ask(), THREAD)
    app.invoke(Command(resume="yes"), THREAD)
    assert [turn.tokens for turn in paused_and_resumed(traces)] == [(r.input, r.output) for r in provider.bill]
