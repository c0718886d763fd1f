"""Whose work a model call is: the keys in a run's `context=`, and the step that makes the call."""

import asyncio
import enum
import uuid
from dataclasses import dataclass
from typing import TypedDict

import openai
import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_drivers import main_drivers, sync_and_async
from langchain_models import gpt
from langchain_parts import agent, as_tool, ask, calling, line, stock
from pydantic import BaseModel, SecretStr
from scripted_provider import Reply, agent_script

from spanledger import Budget, BudgetExhausted

ONE_CALL = Budget(per="tenant_id", window="day", model_calls=1, action="stop")


@dataclass
class AsDataclass:
    tenant_id: str
    plan: str = "free"


class AsTypedDict(TypedDict):
    tenant_id: str


class AsModel(BaseModel):
    tenant_id: str
    plan: str = "free"


async def drain(items):
    return [item async for item in items]


RUNS = {
    "invoke": lambda graph, context: graph.invoke(ask(), context=context),
    "ainvoke": lambda graph, context: asyncio.run(graph.ainvoke(ask(), context=context)),
    "stream": lambda graph, context: list(graph.stream(ask(), context=context)),
    "astream": lambda graph, context: asyncio.run(drain(graph.astream(ask(), context=context))),
    "batch": lambda graph, context: graph.batch([ask()], context=context),
    "abatch": lambda graph, context: asyncio.run(graph.abatch([ask()], context=context)),
    "events": lambda graph, context: asyncio.run(drain(graph.astream_events(ask(), version="v2", context=context))),
}


def on_calls(traces, name):
    return [span.get(name) for span in traces.of("model_call")]


@pytest.mark.parametrize("way", RUNS)
@pytest.mark.parametrize("schema", [AsDataclass, AsTypedDict, AsModel])
def test_a_budgets_key_comes_from_the_context(provider, traces, schema, way):
    traces.instrument(budgets=[ONE_CALL])
    graph = agent(tools=[], context_schema=schema)
    RUNS[way](graph, schema(tenant_id="acme"))
    with pytest.raises(BudgetExhausted) as refused:
        RUNS[way](graph, schema(tenant_id="acme"))
    RUNS[way](graph, schema(tenant_id="bolt"))
    assert (refused.value.key, len(provider.bill)) == ("acme", 2)


@pytest.mark.parametrize("schema", [AsDataclass, AsModel])
def test_a_dict_gets_the_schemas_defaults(provider, traces, schema):
    traces.instrument(span_attributes=["tenant_id", "plan"])
    agent(tools=[], context_schema=schema).invoke(ask(), context={"tenant_id": "acme"})
    for span in traces.one("turn"), traces.one("model_call"):
        assert (span["tenant_id"], span["plan"]) == ("acme", "free")


def test_a_subgraph_inherits_the_keys_unless_it_has_a_context_of_its_own(provider, traces):
    traces.instrument(span_attributes=["tenant_id"])
    inner = line(think=calling(gpt()))
    graph = line(one=inner, two=lambda state: inner.invoke(state, context={"tenant_id": "bolt"}))
    graph.invoke(ask(), context={"tenant_id": "acme"})
    assert on_calls(traces, "tenant_id") == ["acme", "bolt"]


def test_metadata_comes_before_the_context(provider, traces):
    traces.instrument(span_attributes=["tenant_id"])
    agent(tools=[]).invoke(ask(), {"metadata": {"tenant_id": "bolt"}}, context={"tenant_id": "acme"})
    assert traces.one("turn")["tenant_id"] == traces.one("model_call")["tenant_id"] == "bolt"


def test_only_named_keys_are_read_and_only_plain_values_are_kept(provider, traces):
    read = []

    class Context:
        tenant = AsDataclass("private")
        org = AsDataclass(uuid.UUID(int=1))
        plan = enum.Enum("Plan", {"PRO": "pro"}).PRO
        token = SecretStr("private")

        @property
        def user_id(self):
            read.append("user_id")

    traces.instrument(span_attributes=["tenant", "org.tenant_id", "plan", "token", "absent.id"])
    agent(tools=[]).invoke(ask(), context=Context())
    call = traces.one("model_call")
    assert (call["org.tenant_id"], call["plan"]) == (str(uuid.UUID(int=1)), "pro")
    assert (call.get("tenant"), call.get("token"), call.get("absent.id"), read) == (None, None, None, [])


def test_a_property_that_raises_costs_only_its_own_key(provider, traces, swallowed_faults):
    class Context:
        plan = "pro"
        tenant_id = property(lambda self: 1 / 0)

    traces.instrument(span_attributes=["tenant_id", "plan"])
    agent(tools=[]).invoke(ask(), context=Context())
    assert traces.one("turn")["plan"] == "pro"
    assert swallowed_faults.pop("read a key from a graph's context") == 1


@main_drivers
def test_a_call_has_its_nearest_node_as_its_step_whatever_its_client(provider, traces, drive):
    def with_a_bare_client(state):
        openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])

    drive(line(plan=calling(gpt()), check=with_a_bare_client, outer=line(inner=calling(gpt()))), ask())
    gpt().invoke("outside any graph")
    assert on_calls(traces, "step") == ["plan", "check", "inner", None]


@sync_and_async
def test_a_call_in_a_prebuilt_agents_tool_has_the_tools_node(provider, traces, drive):
    provider.play(Reply(tools=["search"]), Reply(), Reply())
    drive(agent(tools=[as_tool("search", lambda: gpt().invoke("Look").text)]), ask())
    assert on_calls(traces, "step") == ["model", "tools", "model"]


@sync_and_async
def test_a_summariser_stands_apart_from_its_agent(provider, traces, drive):
    summariser = stock("SummarizationMiddleware", model=gpt(), trigger=("messages", 2), keep=("messages", 1))
    drive(agent(None, [], summariser), {"messages": [("user", "a"), ("ai", "b"), ("user", "c")]})
    assert on_calls(traces, "step") == ["SummarizationMiddleware", "model"]


class Guard(AgentMiddleware):
    """Asks a model of its own before each of the agent's calls and tools."""

    def wrap_model_call(self, request, handler):
        gpt().invoke("Is it safe?")
        return handler(request)

    async def awrap_model_call(self, request, handler):
        await gpt().ainvoke("Is it safe?")
        return await handler(request)

    wrap_tool_call = wrap_model_call
    awrap_tool_call = awrap_model_call


@sync_and_async
def test_a_middleware_that_wraps_calls_and_tools_is_the_step_of_its_own_calls_only(provider, traces, drive):
    provider.script = agent_script(rounds=1)
    drive(agent(None, [as_tool("search")], Guard()), ask())
    assert on_calls(traces, "step") == ["Guard", "model", "Guard", "Guard", "model"]
    assert traces.one("turn")["outcome"] == "completed"
