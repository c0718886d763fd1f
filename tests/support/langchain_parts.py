"""The tools, agents and graphs that the tests' apps are built from."""

import inspect
import warnings
from itertools import pairwise

import pytest
from langchain.agents import create_agent, middleware
from langchain_core.tools import StructuredTool
from langchain_models import gpt
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from opentelemetry import trace
from pydantic import BaseModel

QUESTION = "a private question"
THREAD = {"configurable": {"thread_id": "thread-1"}}


class Verdict(BaseModel):
    """Whether it is fine."""

    fine: bool


def ask(question=QUESTION):
    return {"messages": [("user", question)]}


def as_tool(name, body=lambda: "found", **options):
    def run(query: str):
        return body()

    async def run_async(query: str):
        return await body()

    function = {"coroutine": run_async} if inspect.iscoroutinefunction(body) else {"func": run}
    return StructuredTool.from_function(**function, name=name, description=name, **options)


def raising(error):
    def body(*args):
        raise error

    return body


def search_and_fetch():
    return [as_tool("search"), as_tool("fetch")]


def agent(model=None, tools=None, *middleware, name="helper", **options):
    tools = search_and_fetch() if tools is None else tools
    return create_agent(model or gpt(), tools, middleware=middleware, name=name, **options)


def react_agent(model=None, tools=None, **options):
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        return create_react_agent(model or gpt(), tools or search_and_fetch(), name="helper", **options)


def tool_graph(model=None, tools=None, node=None, **options):
    """The loop of LangGraph's tutorials, built by hand."""
    tools = tools or search_and_fetch()
    bound, graph = (model or gpt()).bind_tools(tools), StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", node or ToolNode(tools))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return graph.compile(name="helper", **options)


def line(name="flow", checkpointer=None, **nodes):
    """A graph that runs its nodes in order. A node can come with its options, as a pair."""
    graph = StateGraph(MessagesState)
    for key, node in nodes.items():
        action, options = node if isinstance(node, tuple) else (node, {})
        graph.add_node(key, action, **options)
    for edge in pairwise([START, *nodes, END]):
        graph.add_edge(*edge)
    return graph.compile(name=name, checkpointer=checkpointer)


def calling(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def stock(name, **options):
    """LangChain's own middleware, or a skip where this release lacks it or one of the options."""
    kind = getattr(middleware, name, None)
    if kind is None or not options.keys() <= inspect.signature(kind).parameters.keys():
        pytest.skip(f"this LangChain has no {name}({', '.join(options)})")
    return kind(**options)


def span_id():
    return trace.get_current_span().get_span_context().span_id


def ending(span):
    return span["outcome"], span.get("failure.reason") or span.get("error.type")


def counts(span):
    return tuple(span[f"total.{name}"] for name in ("model_calls", "tool_rounds", "tool_calls"))


def limit(span):
    return span["budget.dimension"], span["budget.used"], span["budget.max"]


each_loop = pytest.mark.parametrize("build", [agent, react_agent, tool_graph])
