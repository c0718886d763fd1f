import asyncio
import threading

import pytest
from calling import Chat
from langchain.agents.middleware import AgentMiddleware, LLMToolSelectorMiddleware, SummarizationMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.runnables import RunnableLambda
from langchain_drivers import ainvoke, atokens, each_graph_driver, invoke, main_drivers, over, sync_and_async
from langchain_models import claude, each_model, gpt, mini, other, seen_or_not
from langchain_parts import THREAD, Verdict, agent, as_tool, ask, counts, each_loop, ending, react_agent, span_id
from scripted_provider import Reply, agent_script

import spanledger

ROUND = ["  tool_round", "    execute_tool search", "    execute_tool fetch"]


@pytest.mark.parametrize("build", [agent, react_agent])
@each_graph_driver
def test_an_agent_is_calls_and_rounds_with_no_plumbing(provider, traces, build, drive):
    provider.script = agent_script(rounds=2, fan=2)
    drive(build(), ask())
    call = "  chat gpt-4o"
    assert traces.outline() == ["invoke_agent helper", call, *ROUND, call, *ROUND, call]
    assert counts(traces.one("turn")) == (3, 2, 4)
    assert not any(span.get("inferred") for span in traces.spans)
    traces.check_bill(provider)


@each_model
@over(invoke, atokens)
def test_an_agent_looks_the_same_on_every_provider(provider, traces, make, drive):
    provider.script = agent_script(rounds=1, fan=2)
    drive(agent(make(provider)), ask())
    assert [row for row in traces.outline() if "chat" not in row] == ["invoke_agent helper", *ROUND]
    assert sorted(tool["gen_ai.tool.call.id"] for tool in traces.of("tool_call")) == ["call-1-0", "call-1-1"]
    traces.check_bill(provider)


@each_loop
@each_graph_driver
def test_each_parallel_tool_has_its_own_span_current(provider, traces, build, drive):
    provider.script, seen, both = agent_script(rounds=1, fan=2), {}, threading.Barrier(2, timeout=10)

    def note(name):
        both.wait()
        seen[f"execute_tool {name}"] = span_id()
        return "found"

    drive(build(gpt(), [as_tool("search", lambda: note("search")), as_tool("fetch", lambda: note("fetch"))]), ask())
    assert seen == {tool.name: tool.raw.context.span_id for tool in traces.of("tool_call")}


def test_paths_follow_the_models_order_and_not_the_order_of_running(provider, traces):
    provider.play(Reply(tools=["search", "fetch"]))
    fetched = threading.Event()

    def search():
        assert fetched.wait(10)
        return mini().invoke("second").text

    def fetch():
        mini().invoke("first")
        fetched.set()
        return "page"

    agent(gpt(), [as_tool("search", search), as_tool("fetch", fetch)]).invoke(ask())
    assert [traces.named(f"execute_tool {name}")["path"] for name in ("search", "fetch")] == ["1.2.1", "1.2.2"]
    assert [(call["path"], call["depth"]) for call in traces.of("model_call")[1:3]] == [("1.2.2.1", 3), ("1.2.1.1", 3)]


@main_drivers
def test_calls_in_a_tool_are_priced_as_their_own_model_and_do_not_decide_the_turn(provider, traces, drive):
    side = Reply(input=2000, output=100, truncated=True)
    provider.play(Reply(tools=["search"], input=1000, output=10), side, side)
    search = as_tool("search", lambda: mini().invoke("one").text + Chat().create(model="gpt-4o-mini").id)
    search.return_direct = True
    drive(agent(gpt(), [search]), ask())
    turn = traces.one("turn")
    assert traces.one("tool_call").tokens == (4000, 200)
    costs = {model: row["cost_usd"] for model, row in turn.by_model.items()}
    assert costs == pytest.approx({"gpt-4o-2024-08-06": 0.0026, "gpt-4o-mini-2024-07-18": 0.00072})
    assert turn["outcome"] == "completed"


@each_graph_driver
def test_an_agent_in_a_tool_is_a_turn_under_that_tool(provider, traces, drive):
    provider.script = agent_script(rounds=1)
    inner = agent(mini(), [as_tool("fetch")], name="reader")
    drive(agent(gpt(), [as_tool("search", lambda: inner.invoke(ask())["messages"][-1].text)]), ask(), THREAD)
    assert traces.outline() == [
        "invoke_agent helper",
        "  chat gpt-4o",
        "  tool_round",
        "    execute_tool search",
        "      invoke_agent reader",
        "        chat gpt-4o-mini",
        "        tool_round",
        "          execute_tool fetch",
        "        chat gpt-4o-mini",
        "  chat gpt-4o",
    ]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"thread-1"}
    traces.check_bill(provider)


def test_an_inner_agent_with_a_thread_of_its_own_keeps_it(provider, traces):
    provider.script, own = agent_script(rounds=1), {"configurable": {"thread_id": "thread-2"}}
    inner = agent(mini(), [as_tool("fetch")], name="reader")
    agent(gpt(), [as_tool("search", lambda: str(inner.invoke(ask(), own)))]).invoke(ask(), THREAD)
    reader = traces.named("invoke_agent reader")
    assert {span["gen_ai.conversation.id"] for span in (reader, *reader.below())} == {"thread-2"}


@pytest.mark.parametrize("place", ["metadata", "configurable"])
def test_an_agent_has_the_keys_of_the_runnable_that_calls_it(provider, traces, place):
    traces.instrument(budgets=[spanledger.Budget(per="tenant", model_calls=10)])
    config = {place: {"tenant": "acme", "session_id": "s-1"}}
    RunnableLambda(lambda question: agent().invoke(ask(question))).invoke("hello", config)
    turn = traces.one("turn")
    assert (turn["budget.key"], turn["gen_ai.conversation.id"]) == ("acme", "s-1")


@seen_or_not
def test_agents_that_run_at_once_keep_apart_though_the_server_reuses_call_ids(provider, traces, make):
    provider.script = lambda asked: Reply(tools=["search"], call_ids=["same"]) if asked.rounds < 2 else Reply()
    app = agent(make(provider))
    app.batch([ask()] * 3)
    asyncio.run(app.abatch([ask()] * 3))
    assert [(turn["outcome"], counts(turn)) for turn in traces.of("turn")] == [("completed", (3, 2, 2))] * 6
    traces.check_bill(provider)


@seen_or_not
@sync_and_async
def test_an_answer_given_as_a_tool_call_completes_the_turn(provider, traces, make, drive):
    provider.play(Reply(tools=["search"]), *(Reply(tools=[("Verdict", {"fine": fine})]) for fine in ("perhaps", True)))
    result = drive(agent(make(provider), response_format=ToolStrategy(Verdict)), ask())
    assert result["structured_response"] == Verdict(fine=True)
    assert (traces.one("turn")["outcome"], counts(traces.one("turn"))) == ("completed", (3, 1, 1))
    assert len(traces.of("tool_call")) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_summary_is_billed_and_leaves_the_rounds_as_they_are(provider, traces):
    steps = iter([Reply(tools=["search"]), Reply(tools=["fetch"]), Reply()])
    provider.script = lambda asked: next(steps) if asked.tools else Reply("A summary.", truncated=True)
    summariser = SummarizationMiddleware(mini(), max_tokens_before_summary=1, messages_to_keep=2)
    agent(gpt(), None, summariser).invoke(ask())
    turn = traces.one("turn")
    summaries = turn.by_model["gpt-4o-mini-2024-07-18"]["model_calls"]
    assert summaries == sum(not asked.tools for asked in provider.requests) > 0
    assert (turn["outcome"], counts(turn)) == ("completed", (3 + summaries, 2, 2))
    traces.check_bill(provider)


@sync_and_async
@pytest.mark.parametrize("chosen", [["search"], []])
def test_a_tool_selector_is_billed_and_is_no_round_or_answer(provider, traces, drive, chosen):
    provider.play(Reply(tools=[("ToolSelectionResponse", {"tools": chosen})]), Reply(truncated=True))
    drive(agent(gpt(), None, LLMToolSelectorMiddleware(model=claude())), ask())
    turn = traces.one("turn")
    assert (ending(turn), counts(turn)) == (("incomplete", "output_truncated"), (2, 0, 0))
    traces.check_bill(provider)


@pytest.mark.parametrize("hook", ["after_model", "after_agent"])
@pytest.mark.parametrize("tools", [[], None])
@pytest.mark.parametrize("check", [lambda messages: mini().invoke(messages), lambda messages: Chat().create()])
def test_a_guards_call_cannot_make_a_truncated_answer_complete(provider, traces, hook, tools, check):
    provider.play(Reply(truncated=True))
    guard = type("Guard", (AgentMiddleware,), {hook: lambda self, state, runtime: check(state["messages"]) and None})
    agent(gpt(), tools, guard()).invoke(ask())
    assert ending(traces.one("turn")) == ("incomplete", "output_truncated")
    assert traces.one("turn")["total.model_calls"] == 2


def test_a_guard_around_the_model_call_cannot_either(provider, traces):
    provider.play(Reply(truncated=True), Reply(tools=[("Verdict", {"fine": True})]))

    class Guard(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            response = handler(request)
            assert other(provider).with_structured_output(Verdict).invoke("Is it fine?").fine
            return response

    agent(gpt(), None, Guard()).invoke(ask())
    assert ending(traces.one("turn")) == ("incomplete", "output_truncated")


def test_a_last_answer_that_middleware_asks_for_without_tools_decides_the_turn(provider, traces):
    provider.play(Reply(tools=["search"]), Reply(truncated=True))

    class WrapUp(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            late = len(request.messages) > 1
            return handler(request.override(tools=[], messages=request.messages[:1]) if late else request)

    agent(gpt(), None, WrapUp()).invoke(ask())
    assert ending(traces.one("turn")) == ("incomplete", "output_truncated")


def test_an_agent_in_the_apps_own_span_and_turn_adds_to_both(provider, traces):
    provider.script = agent_script(rounds=1)
    with traces.tracer.start_as_current_span("request"), spanledger.turn("support") as turn:
        ainvoke(agent(), ask())
    assert traces.outline()[:3] == ["request", "  invoke_agent support", "    invoke_agent helper"]
    assert counts(traces.named("request")) == (2, 1, 1)
    assert turn.report.usage.input_tokens == sum(reply.input for reply in provider.bill)


async def test_work_that_outlives_the_agent_keeps_its_turn_and_conversation(provider, traces):
    provider.play(Reply(tools=["search"]))
    finished, tasks = asyncio.Event(), []

    async def later():
        await finished.wait()
        await mini().ainvoke("afterwards")

    async def search():
        tasks.append(asyncio.create_task(later()))
        return "started"

    app = agent(gpt(), [as_tool("search", search)])
    await app.ainvoke(ask(), THREAD)
    await app.ainvoke(ask(), {"configurable": {"thread_id": "thread-2"}})
    finished.set()
    await tasks[0]
    call = traces.named("chat gpt-4o-mini")
    assert (call.parent.name, call["gen_ai.conversation.id"]) == ("execute_tool search", "thread-1")
    assert [turn["total.model_calls"] for turn in traces.of("turn")] == [2, 1]
