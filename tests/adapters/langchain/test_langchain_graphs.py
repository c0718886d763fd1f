import asyncio
import inspect
import threading

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langchain_drivers import each_graph_driver, main_drivers, sync_and_async
from langchain_models import claude, gpt, mini, other
from langchain_parts import Verdict, agent, as_tool, ask, calling, counts, ending, line, raising, span_id, tool_graph
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, Send
from scripted_provider import Reply, agent_script

import spanledger

THINK = ["  step think", "    chat gpt-4o"]
TOOLS = ["  step tools", "    tool_round", "      execute_tool search", "      execute_tool fetch"]


@each_graph_driver
def test_each_node_is_a_step_and_a_tool_node_holds_one_round(provider, traces, drive):
    provider.script = agent_script(rounds=2, fan=2)
    drive(tool_graph(), ask())
    assert traces.outline() == ["invoke_workflow helper", *THINK, *TOOLS, *THINK, *TOOLS, *THINK]
    assert counts(traces.one("turn")) == (3, 2, 4)
    assert len({span["path"] for span in traces.spans}) == len(traces.spans)
    traces.check_bill(provider)


@each_graph_driver
def test_a_steps_span_is_current_in_its_node(traces, drive):
    seen = []
    drive(line(one=lambda state: seen.append(span_id()), two=lambda state: seen.append(span_id())), ask())
    assert seen == [traces.named(f"step {name}").raw.context.span_id for name in ("one", "two")]


@sync_and_async
@pytest.mark.parametrize("by_tool", [True, False])
def test_a_node_that_answers_tool_calls_itself_holds_their_round(provider, traces, drive, by_tool):
    provider.script = agent_script(rounds=1, fan=2)

    def answer(call):
        found = as_tool(call["name"]).invoke(call["args"]) if by_tool else "found"
        return ToolMessage(found, tool_call_id=call["id"])

    drive(tool_graph(node=lambda state: {"messages": list(map(answer, state["messages"][-1].tool_calls))}), ask())
    assert traces.outline() == ["invoke_workflow helper", *THINK, *TOOLS, *THINK]
    assert [bool(call.get("inferred")) for call in traces.of("tool_call")] == [not by_tool] * 2
    assert counts(traces.one("turn")) == (2, 1, 2)


@each_graph_driver
def test_sends_into_a_subgraph_are_turns_under_their_steps(provider, traces, drive):
    graph = StateGraph(MessagesState).add_node("work", line("worker", think=calling(mini())))
    graph.add_conditional_edges(START, lambda state: [Send("work", ask(f"part {n}")) for n in range(2)])
    drive(graph.compile(name="fan"), ask())
    work = ["  step work", "    invoke_workflow worker", "      step think", "        chat gpt-4o-mini"]
    assert traces.outline() == ["invoke_workflow fan", *work, *work]
    traces.check_bill(provider)


def test_parallel_steps_are_numbered_in_the_graphs_order(traces, monkeypatch):
    from langgraph.pregel import _runner

    run, second_done = _runner.run_with_retry, threading.Event()

    def second_starts_first(task, *args, **kwargs):
        assert task.name != "first" or second_done.wait(10)
        run(task, *args, **kwargs)
        if task.name == "second":
            second_done.set()

    graph = StateGraph(MessagesState)
    for name in ("first", "second"):
        graph.add_node(name, lambda state: None).add_edge(START, name)
    with monkeypatch.context() as patched:
        patched.setattr(_runner, "run_with_retry", second_starts_first)
        graph.compile().invoke(ask())
    assert [(step.name, step["path"]) for step in traces.of("step")] == [("step second", "1.2"), ("step first", "1.1")]


@main_drivers
def test_the_functional_apis_tasks_are_steps_under_their_caller(provider, traces, drive):
    provider.script, search = agent_script(rounds=1, fan=2), as_tool("search")
    model = gpt().bind_tools([search])

    @task
    def think(messages):
        return model.invoke(messages)

    @task
    def act(call):
        return search.invoke(call)

    @entrypoint()
    def work(messages):
        while (reply := think(messages).result()).tool_calls:
            messages = [*messages, reply, *(act(call).result() for call in reply.tool_calls)]
        return reply.text

    drive(work, ask()["messages"])
    thinks, acts = ["    step think", "      chat gpt-4o"], ["    step act", "      tool_round"]
    acts.append("        execute_tool search")
    assert traces.outline() == ["invoke_workflow work", "  step work", *thinks, *acts, *acts, *thinks]
    assert counts(traces.one("turn")) == (2, 1, 2)


@main_drivers
def test_a_handoff_to_the_parent_graph_is_no_failure(provider, traces, drive):
    provider.play(Reply(tools=["hand_over"]))

    @tool
    def hand_over(query: str):
        """Pass it on."""
        return Command(goto="billing", graph=Command.PARENT)

    graph = StateGraph(MessagesState).add_edge(START, "triage")
    graph.add_node("triage", agent(gpt(), [hand_over], name="triage")).add_node("billing", agent(name="billing"))
    drive(graph.compile(name="desk"), ask())
    assert traces.outline() == [
        "invoke_workflow desk",
        "  step triage",
        "    invoke_agent triage",
        "      chat gpt-4o",
        "      tool_round",
        "        execute_tool hand_over",
        "  step billing",
        "    invoke_agent billing",
        "      chat gpt-4o",
    ]


@sync_and_async
def test_a_retried_node_is_one_step_with_every_call(provider, traces, drive):
    provider.play(Reply(status=500))
    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)
    drive(line(think=(calling(gpt()), {"retry_policy": retry})), ask())
    assert traces.outline() == ["invoke_workflow flow", "  step think", "    chat gpt-4o [failed]", "    chat gpt-4o"]


@pytest.mark.skipif(
    "timeout" not in inspect.signature(StateGraph.add_node).parameters, reason="this LangGraph has no node timeouts"
)
async def test_a_node_that_times_out_fails_the_turn_and_keeps_its_tokens(provider, traces):
    from langgraph.errors import NodeTimeoutError

    async def hang(state):
        await asyncio.Event().wait()

    with pytest.raises(NodeTimeoutError):
        await line(think=calling(gpt()), hang=(hang, {"timeout": 0.001})).ainvoke(ask())
    assert traces.outline() == ["invoke_workflow flow [failed]", *THINK, "  step hang [failed]"]
    assert traces.one("turn").facts.category == "timeout"
    traces.check_bill(provider)


@each_graph_driver
def test_a_failing_node_fails_the_turn_with_the_apps_own_exception(provider, traces, drive):
    error = KeyError("a private key")
    with pytest.raises(KeyError) as caught:
        drive(line(think=calling(gpt()), save=raising(error)), ask())
    assert caught.value is error
    assert ending(traces.one("turn")) == ending(traces.named("step save")) == ("failed", "KeyError")
    traces.check_bill(provider)


@sync_and_async
@pytest.mark.parametrize("make", [claude, other])
def test_structured_output_by_tool_call_is_no_unanswered_round(provider, traces, make, drive):
    provider.play(Reply(tools=[("Verdict", {"fine": True})]))
    judge = make(provider).with_structured_output(Verdict)
    drive(line(judge=lambda state: judge.invoke("Is it fine?") and None), ask())
    assert [span["outcome"] for span in traces.spans] == ["completed"] * 3


def test_a_graph_that_ends_without_running_the_tools_is_incomplete(provider, traces):
    provider.play(Reply(tools=["search"]))
    line(think=calling(gpt().bind_tools([as_tool("search")]))).invoke(ask())
    assert ending(traces.one("turn")) == ("incomplete", "tool_calls_unanswered")


def test_an_unfinished_subgraph_leaves_its_graph_unfinished(provider, traces):
    provider.play(Reply(truncated=True))
    line(work=agent(), save=lambda state: None).invoke(ask())
    assert [ending(turn) for turn in traces.of("turn")] == [("incomplete", "output_truncated")] * 2


@pytest.mark.parametrize("runs_them", [True, False])
def test_a_subgraph_may_leave_its_tool_calls_to_the_graph_above(provider, traces, runs_them):
    provider.play(Reply(tools=["search"]))
    planner = line("planner", think=calling(gpt().bind_tools([as_tool("search")])))
    line(plan=planner, act=ToolNode([as_tool("search")]) if runs_them else lambda state: None).invoke(ask())
    assert [turn["outcome"] for turn in traces.of("turn")] == ["completed" if runs_them else "incomplete", "completed"]


def by_hand(state):
    return {"messages": [ToolMessage("found", tool_call_id=call["id"]) for call in state["messages"][-1].tool_calls]}


@sync_and_async
@pytest.mark.parametrize("act", [ToolNode([as_tool("search")]), by_hand, None])
def test_a_turn_around_a_nodes_model_call_leaves_its_tool_calls_to_the_graph(provider, traces, act, drive):
    provider.play(Reply(tools=["search"]))
    think = spanledger.turn("think")(calling(gpt().bind_tools([as_tool("search")])))
    drive(line(think=think, act=act or (lambda state: None)), ask())
    graph, inner = traces.of("turn")
    assert (graph["outcome"], inner["outcome"]) == ("completed" if act else "incomplete", "completed")
    assert counts(graph) == ((1, 1, 1) if act else (1, 0, 0))


def test_a_turn_that_middleware_puts_around_the_model_leaves_its_tool_calls_to_the_agent(provider, traces):
    @wrap_model_call
    def budgeted(request, handler):
        with spanledger.turn("think"):
            return handler(request)

    provider.script = agent_script(rounds=2, fan=2)
    agent(None, None, budgeted).invoke(ask())
    assert {span["outcome"] for span in traces.spans} == {"completed"}
    assert counts(traces.of("turn")[0]) == (3, 2, 4)


def test_a_loop_that_gives_up_inside_a_node_is_incomplete(provider, traces):
    provider.script = agent_script(rounds=5)
    model = gpt().bind_tools([as_tool("search")])

    @spanledger.turn("research")
    def research(state):
        history = [*state["messages"], model.invoke(state["messages"])]
        model.invoke(history + by_hand({"messages": history})["messages"])

    line(research=research).invoke(ask())
    assert [ending(turn) for turn in traces.of("turn")] == [("incomplete", "tool_calls_unanswered")] * 2


def test_a_tool_node_in_the_apps_own_span_has_its_round_there(provider, traces):
    provider.play(Reply(tools=["search"]))

    def run_tools(state):
        with traces.tracer.start_as_current_span("audit"):
            return ToolNode([as_tool("search")]).invoke(state)

    tool_graph(node=run_tools).invoke(ask())
    assert traces.one("tool_round").parent.name == "audit"
