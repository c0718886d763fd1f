"""After a refusal a conversation can go on, with its history whole and nothing of the budget in a prompt."""

import asyncio
import inspect
import pickle
import threading
import warnings

import pytest
from calling import done
from conversations import NAME, cap, check_prompts, last_prompt
from langchain.agents.middleware import SummarizationMiddleware, after_model
from langchain_core.chat_history import InMemoryChatMessageHistory
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from langchain_drivers import each_graph_driver, invoke, main_drivers, sync_and_async
from langchain_models import ChatOther, gpt, mini
from langchain_parts import (
    QUESTION,
    THREAD,
    agent,
    as_tool,
    ask,
    each_loop,
    ending,
    line,
    search_and_fetch,
    stock,
    tool_graph,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt
from scripted_provider import Reply

from spanledger import BudgetExhausted
from spanledger._core.errors import STOPPED

BOTH = Reply(tools=["search", "research"])
NO_MINI = {"model_calls": 0, "when": {"gen_ai.request.model": "gpt-4o-mini"}}  # It cannot refuse the other tool.
new_message_or_none = pytest.mark.parametrize("given", [ask("Go on."), None], ids=["message", "none"])


def research():
    return mini().invoke("more").text


def tools(body=research, **options):
    return [as_tool("search"), as_tool("research", body, **options)]


def in_order():
    """Return tools of which the second waits for the first, which a spent budget could otherwise refuse too."""
    searched = threading.Event()

    def search():
        searched.set()
        return "found"

    return [as_tool("search", search), as_tool("research", lambda: searched.wait(10) and research())]


@pytest.fixture
def refuse(provider, traces):
    """Run an app into a cap. The app must get the refusal with its whole message, and the turn must be incomplete."""

    def run(app, drive=invoke, reply=BOTH, **limits):
        traces.instrument(budgets=[cap(**limits or {"model_calls": 1})])
        provider.play(*filter(None, [reply]))
        with pytest.raises(BudgetExhausted, match=NAME) as raised:
            drive(app, ask(), THREAD)
        assert ending(traces.of("turn")[0]) == ("incomplete", "budget_exhausted")
        assert raised.value.report.outcome == "incomplete"
        return raised.value

    return run


@pytest.fixture
def go_on(provider, traces):
    """Raise the limit and run the app again. Returns the last prompt."""

    def run(app, drive=invoke, given=ask("Go on.")):  # noqa: B008
        traces.instrument(budgets=[cap(model_calls=50)])
        traces.clear()
        drive(app, given, THREAD)
        assert traces.of("turn")[0]["outcome"] == "completed"
        check_prompts(provider)
        assert QUESTION in last_prompt(provider)
        return last_prompt(provider)

    return run


def results(app):
    messages = app.get_state(THREAD).values["messages"]
    return {message.name: message.content for message in messages if message.type == "tool"}


@each_loop
@main_drivers
@new_message_or_none
def test_a_refusal_in_one_of_two_tools_leaves_a_result_for_both(refuse, go_on, traces, build, drive, given):
    app = build(gpt(), in_order(), checkpointer=InMemorySaver())
    refuse(app, drive)
    assert results(app)["search"] == "found"
    assert STOPPED in results(app)["research"]
    assert ending(traces.named("execute_tool research")) == ("incomplete", "budget_exhausted")
    assert "found" in go_on(app, drive, given)


@each_graph_driver
def test_every_way_to_run_a_graph_raises_the_refusal(refuse, go_on, drive):
    app = agent(gpt(), tools(), checkpointer=InMemorySaver())
    refuse(app, drive)
    go_on(app)


@each_loop
@sync_and_async
@pytest.mark.parametrize(("limits", "ran"), [({"tool_calls": 1}, 1), ({"tool_rounds": 0}, 0)])
def test_a_refused_tool_or_round_leaves_a_result_for_each_call(refuse, go_on, build, drive, limits, ran):
    app = build(gpt(), tools(lambda: "found"), checkpointer=InMemorySaver())
    refuse(app, drive, **limits)
    assert go_on(app, drive).count("found") == ran


async def test_a_slow_tool_beside_the_refused_one_is_not_cancelled(provider, traces):
    refused = asyncio.Event()

    async def slow():
        await refused.wait()
        for _ in range(100):
            await asyncio.sleep(0)
        return "found"

    async def costly():
        try:
            await mini().ainvoke("more")
        finally:
            refused.set()

    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(BOTH)
    app = agent(gpt(), [as_tool("search", slow), as_tool("research", costly)], checkpointer=InMemorySaver())
    with pytest.raises(BudgetExhausted):
        await app.ainvoke(ask(), THREAD)
    assert results(app) == {"search": "found", "research": STOPPED}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_results_are_streamed_and_saved_before_the_refusal_is_raised(refuse, go_on, durability):
    app = agent(gpt(), tools(), checkpointer=InMemorySaver())
    states = []

    def stream(app, given, config):
        for state in app.stream(given, config, stream_mode="values", durability=durability):
            states.append(state)

    refuse(app, stream, **NO_MINI)
    assert [message.type for message in states[-1]["messages"]] == ["human", "ai", "tool", "tool"]
    assert "found" in go_on(app)


def test_no_node_runs_after_a_refusal_that_would_let_other_models_through(refuse, provider):
    ran = []
    think = RunnableLambda(lambda state: {"messages": [gpt().invoke(state["messages"])]})
    app = line(think=think, tools=ToolNode(tools(), handle_tool_errors=False), send=ran.append)
    refuse(app, **NO_MINI)
    assert not ran


@main_drivers
def test_a_refused_tool_that_is_the_last_step_still_raises(refuse, go_on, drive):
    app = agent(gpt(), tools(return_direct=True), checkpointer=InMemorySaver())
    refuse(app, drive, Reply(tools=["research"]))
    go_on(app, drive)


def test_a_refusal_is_raised_though_the_tool_beside_it_pauses(refuse):
    both = [as_tool("search", lambda: interrupt("May I?")), as_tool("research", research)]
    error = refuse(agent(gpt(), both, checkpointer=InMemorySaver()), **NO_MINI)
    assert error.budget == NAME


def test_a_tool_can_answer_a_refusal_by_asking_a_person(provider, traces):
    def asking():
        try:
            return research()
        except BudgetExhausted:
            return interrupt("Raise the limit?")

    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(Reply(tools=["research"]))
    app = agent(gpt(), tools(asking), checkpointer=InMemorySaver())
    assert "__interrupt__" in app.invoke(ask(), THREAD)
    traces.instrument(budgets=[cap(model_calls=50)])
    app.invoke(Command(resume="yes"), THREAD)
    assert results(app) == {"research": Reply().text}


@sync_and_async
@new_message_or_none
def test_a_refused_agent_in_a_tool_leaves_its_caller_whole(refuse, go_on, drive, given):
    inner = agent(mini(), name="reader")
    app = agent(gpt(), tools(lambda: str(inner.invoke(ask("Read.")))), checkpointer=InMemorySaver())
    refuse(app, drive, **NO_MINI)
    assert "found" in go_on(app, drive, given)


@sync_and_async
@new_message_or_none
def test_a_conversation_goes_on_after_a_refusal_in_a_subgraph(refuse, go_on, drive, given):
    app = line(checkpointer=InMemorySaver(), inner=agent(gpt(), tools()))
    refuse(app, drive, **NO_MINI)
    prompt = go_on(app, drive, given)
    assert given or "found" in prompt


def catching():
    try:
        return research()
    except Exception as error:
        return f"It failed: {error}"


def wrapping():
    try:
        return research()
    except Exception as error:
        raise ValueError(f"It failed: {error}") from error


HANDLERS = {
    "the tool itself": lambda **saved: agent(gpt(), tools(catching), **saved),
    "a flag": lambda **saved: tool_graph(gpt(), tools(), ToolNode(tools(), handle_tool_errors=True), **saved),
    "a function": lambda **saved: tool_graph(
        gpt(), tools(), ToolNode(tools(wrapping), handle_tool_errors=lambda error: str(error)), **saved
    ),
    "retries": lambda **saved: agent(gpt(), tools(), stock("ToolRetryMiddleware", initial_delay=0), **saved),
    "middleware": lambda **saved: agent(
        gpt(), tools(), stock("ToolErrorMiddleware", on_error=lambda error, request: str(error)), **saved
    ),
}


@sync_and_async
@pytest.mark.parametrize("handler", HANDLERS)
def test_a_handler_that_quotes_the_error_shows_the_model_nothing_of_the_budget(refuse, go_on, drive, handler):
    app = HANDLERS[handler](checkpointer=InMemorySaver())
    refuse(app, drive)
    assert STOPPED in go_on(app, drive)


def test_a_refusal_keeps_its_fields_and_its_pickle_while_its_message_is_withheld(refuse):
    seen = []

    def looking():
        try:
            return research()
        except BudgetExhausted as error:
            seen.extend([str(error), error.budget, pickle.loads(pickle.dumps(error))])
            raise

    error = refuse(agent(gpt(), tools(looking)))
    assert seen[:2] == [STOPPED, NAME]
    assert str(seen[2]) == str(error)
    assert NAME in repr(error)


def test_a_node_that_catches_its_agents_refusal_has_the_whole_message(provider, traces):
    seen = []

    def node(state):
        try:
            agent(gpt(), tools()).invoke(state)
        except BudgetExhausted as error:
            seen.append(str(error))

    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(BOTH)
    line(work=node).invoke(ask())
    assert NAME in seen[0]


@sync_and_async
def test_an_error_while_the_app_handles_an_earlier_refusal_is_not_taken_for_one(refuse, provider, traces, drive):
    earlier = refuse(agent(gpt(), tools()))

    def failing():
        try:
            raise earlier
        except BudgetExhausted:
            return {}["missing"]

    provider.play(Reply(tools=["research"]))
    app = agent(gpt(), tools(failing), checkpointer=InMemorySaver())
    with pytest.raises(KeyError):
        drive(app, ask(), THREAD)
    assert results(app) == {}


@sync_and_async
def test_a_tool_that_raises_its_own_error_for_a_refusal_gets_a_result(provider, traces, go_on, drive):
    def failing():
        try:
            return research()
        except BudgetExhausted:
            return {}["missing"]

    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(Reply(tools=["research"]))
    app = agent(gpt(), tools(failing), checkpointer=InMemorySaver())
    with pytest.raises(KeyError):
        drive(app, ask(), THREAD)
    assert STOPPED in go_on(app, drive)


@sync_and_async
def test_model_retries_do_not_write_the_refusal_into_the_history(refuse, go_on, drive):
    app = agent(gpt(), None, stock("ModelRetryMiddleware", initial_delay=0), checkpointer=InMemorySaver())
    refuse(app, drive, Reply(tools=["search"]))
    assert app.get_state(THREAD).values["messages"][-1].content == "found"
    go_on(app, drive)


def own_tool_node(state):
    by_name = {tool.name: tool for tool in tools()}
    return {"messages": [by_name[call["name"]].invoke(call) for call in state["messages"][-1].tool_calls]}


@after_model
def guard(state, runtime):
    if state["messages"][-1].tool_calls:
        research()


@sync_and_async
@new_message_or_none
@pytest.mark.parametrize("stopped", ["own node", "guard"])
def test_calls_that_a_refused_node_left_open_run_on_resuming_or_are_given_up(refuse, go_on, drive, given, stopped):
    if stopped == "guard":
        app = agent(gpt(), tools(), guard, checkpointer=InMemorySaver())
    else:
        app = tool_graph(gpt(), tools(), own_tool_node, checkpointer=InMemorySaver())
    refuse(app, drive)
    go_on(app, drive, given)
    assert results(app)["research"] == (STOPPED if given else Reply().text)


def test_a_new_message_keeps_the_results_of_nodes_beside_the_refused_one(refuse, go_on):
    by_name = {tool.name: tool for tool in tools()}
    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [gpt().invoke(state["messages"])]})
    graph.add_node("run", lambda call: {"messages": [by_name[call["name"]].invoke(call)]})
    graph.add_edge(START, "think").add_edge("run", "think")
    graph.add_conditional_edges("think", lambda state: [Send("run", call) for call in state["messages"][-1].tool_calls])
    app = graph.compile(checkpointer=InMemorySaver())
    refuse(app, lambda app, given, config: app.invoke(given, {**config, "max_concurrency": 1}))
    assert "found" in go_on(app)


def test_an_app_that_answers_the_open_calls_itself_gets_no_second_answer(refuse, go_on):
    app = tool_graph(gpt(), tools(), own_tool_node, checkpointer=InMemorySaver())
    refuse(app)
    calls = app.get_state(THREAD).values["messages"][-1].tool_calls
    answers = [ToolMessage("skipped", tool_call_id=call["id"]) for call in calls]
    assert STOPPED not in go_on(app, given={"messages": [*answers, ("user", "Go on.")]})


def test_calls_that_another_error_left_open_stay_as_they_are(provider, traces):
    provider.play(BOTH)
    app = agent(gpt(), tools(lambda: 1 / 0), checkpointer=InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        app.invoke(ask(), THREAD)
    app.invoke(ask("Go on."), THREAD)
    assert STOPPED not in last_prompt(provider)


@sync_and_async
def test_a_refused_summary_leaves_the_history_as_it_was(refuse, provider, traces, drive, monkeypatch):
    monkeypatch.setattr("tenacity.wait_exponential_jitter.__call__", lambda *_: 0)  # Newer releases retry it.
    if "trigger" in inspect.signature(SummarizationMiddleware).parameters:
        summariser = SummarizationMiddleware(mini(), trigger=("tokens", 1), keep=("messages", 2))
    else:
        summariser = SummarizationMiddleware(mini(), max_tokens_before_summary=1, messages_to_keep=2)
    app = agent(gpt(), search_and_fetch(), summariser, checkpointer=InMemorySaver())
    app.invoke(ask("My name is Ada."), THREAD)
    traces.clear()
    refuse(app, drive, None, model_calls=0)
    history = [message.content for message in app.get_state(THREAD).values["messages"]]
    assert history == ["My name is Ada.", Reply().text, QUESTION]

    traces.instrument(budgets=[cap(model_calls=50)])
    drive(app, None, THREAD)
    assert "Ada" in provider.requests[-2].question
    check_prompts(provider)


class _Counting(ChatOther):
    def get_num_tokens_from_messages(self, messages, tools=None):
        return len(messages)


@pytest.mark.parametrize("method", ["save_context", "asave_context"])
async def test_a_classic_memory_keeps_the_messages_whose_summary_was_refused(provider, traces, method):
    memories = pytest.importorskip("langchain_classic.memory")
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        memory = memories.ConversationSummaryBufferMemory(llm=_Counting(server=provider), max_token_limit=2)
        memory.save_context({"input": "one"}, {"output": "two"})
        traces.instrument(budgets=[cap(model_calls=0)])
        with pytest.raises(BudgetExhausted):
            await done(getattr(memory, method)({"input": "three"}, {"output": "four"}))
    assert [message.content for message in memory.chat_memory.messages] == ["one", "two", "three", "four"]


@sync_and_async
def test_a_message_history_holds_nothing_of_a_refused_run(provider, traces, drive):
    with warnings.catch_warnings(action="ignore"):  # They are deprecated.
        history = InMemoryChatMessageHistory()
        app = RunnableWithMessageHistory(gpt(), lambda session_id: history)
    session = {"configurable": {"session_id": "one"}}
    drive(app, QUESTION, session)
    traces.instrument(budgets=[cap(model_calls=0)])
    with pytest.raises(BudgetExhausted, match=NAME):
        drive(app, "Go on.", session)
    assert [message.content for message in history.messages] == [QUESTION, Reply().text]
