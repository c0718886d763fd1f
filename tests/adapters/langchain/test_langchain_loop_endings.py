"""How a loop or a graph that an app builds around a LangChain model is seen to end."""

import pytest
from langchain_core.messages import HumanMessage
from langchain_models import gpt, other, responses
from langchain_parts import QUESTION, agent, as_tool, ask
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from loop_scripts import endings
from scripted_provider import Reply

SEARCH = Reply(tools=["search"])
SUBMIT = Reply(tools=["submit"])


def tools():
    return [as_tool("search"), as_tool("submit")]


def after_two_rounds(model):
    messages = [HumanMessage(QUESTION)]
    for _ in range(2):
        reply = model.bind_tools(tools()).invoke(messages)
        messages += [reply, as_tool("search").invoke(reply.tool_calls[0])]
    return messages


@pytest.mark.parametrize("make", [gpt, responses])
@pytest.mark.parametrize(
    ("last_model", "last_reply", "expected"),
    [
        (lambda model: model, Reply(), "iteration_limit"),
        (lambda model: model.bind_tools(tools(), tool_choice="none"), Reply(), "iteration_limit"),
        (lambda model: model.bind_tools(tools(), tool_choice="submit"), SUBMIT, "iteration_limit"),
        (lambda model: model.bind_tools(tools()), Reply(), "completed"),
        (lambda model: model.bind_tools(tools()), SUBMIT, "completed"),
    ],
    ids=["unbound", "forbidden", "forced to submit", "answers", "submits"],
)
def test_a_loop_ends_by_its_last_request_and_reply(make, last_model, last_reply, expected, provider, traces):
    provider.play(SEARCH, SEARCH, last_reply)
    model = make(provider)
    last_model(model).invoke(after_two_rounds(model))
    assert endings(traces) == [expected]


@pytest.mark.parametrize(("choice", "expected"), [("none", "iteration_limit"), ("auto", "completed")])
def test_tools_can_be_forbidden_to_a_model_whose_client_we_do_not_see(choice, expected, provider, traces):
    provider.play(SEARCH, SEARCH)
    model = other(provider)
    model.bind_tools(tools()).invoke(after_two_rounds(model), tool_choice=choice)
    assert endings(traces) == [expected]


def graph(most_rounds):
    """Return a graph that stops at `submit`, and that asks for an answer without tools after `most_rounds`."""

    def think(state):
        has_rounds_left = len(state["messages"]) <= 2 * most_rounds
        model = gpt().bind_tools(tools()) if has_rounds_left else gpt()
        return {"messages": [model.invoke(state["messages"])]}

    def route(state):
        names = [call["name"] for call in state["messages"][-1].tool_calls]
        return "tools" if "search" in names else END

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools()))
    return builder.add_edge(START, "think").add_conditional_edges("think", route).add_edge("tools", "think").compile()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("rounds", "most_rounds", "last_reply", "expected"),
    [(1, 1, Reply(), "completed"), (2, 2, Reply(), "iteration_limit"), (2, 5, SUBMIT, "completed")],
    ids=["two calls", "gives up", "submits"],
)
def test_a_hand_built_graph_ends_as_a_loop_does(nested, rounds, most_rounds, last_reply, expected, provider, traces):
    provider.play(*[SEARCH] * rounds, last_reply)
    runnable = graph(most_rounds)
    if nested:
        runnable = StateGraph(MessagesState).add_node("inner", runnable).add_edge(START, "inner").compile()
    runnable.invoke(ask())
    assert endings(traces) == [expected] * (1 + nested)


def test_a_prebuilt_agent_whose_middleware_takes_its_tools_away_keeps_its_own_ending(provider, traces):
    middleware = pytest.importorskip("langchain.agents.middleware")

    @middleware.wrap_model_call
    def no_tools_at_last(request, call):
        return call(request.override(tools=[]) if len(request.messages) > 4 else request)

    provider.play(SEARCH, SEARCH)
    agent(gpt(), tools(), no_tools_at_last).invoke(ask())
    assert provider.requests[-1].tools == []
    assert endings(traces) == ["completed"]
