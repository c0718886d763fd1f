# needs: haystack-ai opentelemetry-haystack
"""Haystack."""

import os

import pytest
from conversations import cap, check_prompts, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, broken, endless, outcome, run, search, shape, summarise
from scripted_provider import Reply

import spanledger
from spanledger._core.errors import STOPPED

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "false"  # It is read on import, and by the apps that tests start.
haystack = pytest.importorskip("haystack")

from haystack.components.agents import Agent, State  # noqa: E402
from haystack.components.generators.chat import OpenAIChatGenerator, OpenAIResponsesChatGenerator  # noqa: E402
from haystack.core.errors import BreakpointException, PipelineMaxComponentRuns, PipelineRuntimeError  # noqa: E402
from haystack.dataclasses import ChatMessage  # noqa: E402
from haystack.dataclasses.breakpoints import Breakpoint  # noqa: E402
from haystack.hooks import FunctionHook  # noqa: E402
from haystack.hooks.budget import TokenBudgetHook  # noqa: E402
from haystack.tools import AgentTool, PipelineTool, Tool, create_tool_from_function  # noqa: E402
from haystack.tools.errors import ToolInvocationError  # noqa: E402

MESSAGES = [ChatMessage.from_user(TASK)]


def build(tools=(search,), name="clerk", generator=OpenAIChatGenerator, **options):
    """Return an agent of a class with this name, as an agent has no name of its own."""
    named_class = haystack.component(type(name, (Agent,), {}))
    tools = [tool if isinstance(tool, Tool) else create_tool_from_function(tool) for tool in tools]
    return named_class(chat_generator=generator(model="gpt-4o"), tools=tools, **options)


def whole(agent, **options):
    return agent.run(MESSAGES, **options)["last_message"].text


async def whole_async(agent):
    return (await agent.run_async(MESSAGES))["last_message"].text


both_ways = pytest.mark.parametrize("ask", [whole, whole_async])


class TestContract(Contract):
    entries = ("whole", "whole_async", "streamed")
    scope = "haystack"
    keeps_failed_runs = False  # An agent keeps no history, and a run that raises returns none.
    whole = staticmethod(whole)
    whole_async = staticmethod(whole_async)

    def agent(self, tools, name="clerk", limit=None):
        return build(tools, name, max_agent_steps=limit or 10)

    def as_tool(self, agent):
        def helper(query: str) -> str:
            """Help."""
            return whole(agent)

        return helper

    def conversation(self, agent):
        history = []

        async def say(text):
            result = await agent.run_async([*history, ChatMessage.from_user(text)])
            history[:] = result["messages"]

        return say

    def trace_itself(self):
        from haystack_integrations.tracing.opentelemetry import OpenTelemetryTracer
        from opentelemetry import trace

        haystack.tracing.enable_tracing(OpenTelemetryTracer(trace.get_tracer("haystack")))

    def streamed(self, agent):
        return whole(agent, streaming_callback=lambda chunk: None)


@both_ways
def test_a_tool_that_meets_an_exit_condition_completes_the_run(ask, provider, traces):
    provider.play(asking("search"))
    run(ask, build(exit_conditions=["search"], generator=OpenAIResponsesChatGenerator))
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool search"]


def test_the_step_limit_shows_its_figures(provider, traces):
    provider.script = endless
    whole(build(max_agent_steps=3))
    turn = traces.one("turn")
    assert (turn["budget.used"], turn["budget.max"]) == (3, 3)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_its_own_token_budget_is_an_iteration_limit(provider, traces):
    provider.script = endless
    whole(build(hooks={"before_llm": [TokenBudgetHook(max_total_tokens=1, add_final_message=True)]}))
    assert (len(provider.requests), outcome(traces)) == (1, "iteration_limit")


def stop_after_a_tool():
    def stop(state: State):
        state.set("stop_run", "a private reason")

    return {"after_tool": [FunctionHook(stop)]}


def test_a_run_that_a_hook_stops_has_stopped_early(provider, traces):
    provider.script = endless
    whole(build(hooks=stop_after_a_tool()))
    assert outcome(traces) == "stopped_early"
    assert "private" not in repr(traces.spans)


@both_ways
def test_a_hooks_model_call_is_charged_and_does_not_decide_the_outcome(ask, provider, traces):
    def review(state: State):
        summarise("the answer")

    provider.play(Reply(), Reply(truncated=True))
    run(ask, build(hooks={"after_run": [FunctionHook(review)]}))
    assert (outcome(traces), traces.one("turn")["total.model_calls"]) == ("completed", 2)


@both_ways
def test_a_run_goes_on_without_a_tool_that_is_refused(ask, provider, traces):
    traces.instrument(budgets=[cap(tool_calls=0, when={"gen_ai.tool.name": "broken"})])
    provider.play(Reply(tools=[("broken", {"query": "a"}), ("search", {"query": "b"})]), Reply())
    assert run(ask, build([broken, search])) == ANSWER
    assert STOPPED in last_prompt(provider)
    assert "a private result" in last_prompt(provider)
    check_prompts(provider)


def test_an_agent_that_raises_for_failed_tools_raises_for_a_refused_one(provider, traces):
    traces.instrument(budgets=[cap(tool_calls=0)])
    provider.play(asking("search"))
    with pytest.raises(ToolInvocationError) as raised:
        whole(build(raise_on_tool_invocation_failure=True))
    assert isinstance(raised.value.__cause__, spanledger.BudgetExhausted)
    assert outcome(traces) == "budget_exhausted"


@both_ways
def test_a_tool_class_of_the_apps_own_gets_one_real_span(ask, provider, traces):
    class Remote(Tool):
        def invoke(self, **arguments):
            return summarise("a page")

    provider.play(asking("remote"), Reply(), Reply())
    run(ask, build([Remote("remote", "Fetch.", {"type": "object"}, search)]))
    assert shape(traces)[2:5] == ["  tool_round", "    execute_tool remote", "      chat gpt-4o-mini"]


@both_ways
def test_an_agent_tool_at_its_limit_leaves_the_outer_run_free_to_finish(ask, provider, traces):
    helper = AgentTool(build(name="helper", max_agent_steps=1), name="delegate", description="Helps.")
    provider.play(asking("delegate", messages=[{"role": "user", "content": "Look."}]), asking("search"), Reply())
    run(ask, build([helper]))
    assert shape(traces)[:5] == [
        *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool delegate"),
        "      invoke_agent helper [iteration_limit]",
    ]
    traces.check_bill(provider)


def pipeline_of(first, second=None):
    pipeline = haystack.Pipeline()
    pipeline.add_component("research", first)
    pipeline.add_component("write", second or build())
    pipeline.connect("research.messages", "write.messages")
    return pipeline


def task():
    return {"research": {"messages": MESSAGES}}


def run_pipeline(pipeline):
    pipeline.run(task())


async def run_pipeline_async(pipeline):
    await pipeline.run_async(task())


async def stream_pipeline(pipeline):
    async for _ in pipeline.stream(task()):
        pass


each_pipeline_entry = pytest.mark.parametrize("start", [run_pipeline, run_pipeline_async, stream_pipeline])


@each_pipeline_entry
def test_a_pipeline_is_one_turn_with_a_step_for_each_agent(start, provider, traces):
    provider.play(asking("search"), Reply(), Reply())
    run(start, pipeline_of(build()))
    assert shape(traces) == [
        "invoke_workflow Pipeline",
        *("  step research", "    call", "    tool_round", "      execute_tool search", "    call"),
        *("  step write", "    call"),
    ]
    traces.check_bill(provider)


@each_pipeline_entry
def test_one_budget_binds_all_the_agents_of_a_pipeline(start, provider, traces):
    traces.instrument(budgets=[cap(model_calls=1)])
    with pytest.raises(PipelineRuntimeError) as raised:
        run(start, pipeline_of(build()))
    assert (len(provider.requests), outcome(traces)) == (1, "budget_exhausted")
    assert spanledger.report_of(raised.value).usage.model_calls == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"max_agent_steps": 1}, "iteration_limit"), ({"hooks": stop_after_a_tool()}, "stopped_early")],
)
def test_a_pipeline_is_unfinished_if_one_of_its_agents_is(options, reason, provider, traces):
    provider.play(asking("search"), Reply())
    run_pipeline(pipeline_of(build(**options)))
    assert outcome(traces) == reason


def test_a_breakpoint_suspends_a_pipeline_and_the_resumed_run_is_a_new_turn(provider, traces):
    pipeline = pipeline_of(build())
    with pytest.raises(BreakpointException) as raised:
        pipeline.run(task(), break_point=Breakpoint("write"))
    pipeline.run({}, pipeline_snapshot=raised.value.pipeline_snapshot)
    assert [turn["outcome"] for turn in traces.of("turn")] == ["suspended", "completed"]


def test_a_loop_of_components_that_runs_out_has_hit_an_iteration_limit(provider, traces):
    from haystack.components.joiners import BranchJoiner

    pipeline = haystack.Pipeline(max_runs_per_component=2)
    pipeline.add_component("again", BranchJoiner(list[ChatMessage]))
    pipeline.add_component("agent", build())
    pipeline.connect("again", "agent.messages")
    pipeline.connect("agent.messages", "again")
    with pytest.raises(PipelineMaxComponentRuns):
        pipeline.run({"again": {"value": MESSAGES}})
    assert outcome(traces) == "iteration_limit"


def test_a_pipeline_that_is_a_tool_is_a_part_of_that_tool(provider, traces):
    inner = haystack.Pipeline()
    inner.add_component("model", OpenAIChatGenerator(model="gpt-4o-mini"))
    tool = PipelineTool(inner, name="lookup", description="Looks up.", input_mapping={"messages": ["model.messages"]})
    provider.play(asking("lookup", messages=[{"role": "user", "content": "Look."}]), Reply(), Reply())
    whole(build([tool]))
    assert shape(traces)[2:] == ["  tool_round", "    execute_tool lookup", "      chat gpt-4o-mini", "  call"]


def test_a_row_for_its_agent_makes_no_second_turn(provider, traces, caplog):
    traces.instrument(agents=[{"run": "haystack.components.agents:Agent.run", "name": "mine"}])
    whole(build())
    assert shape(traces) == ["invoke_agent clerk", "  call"]
    assert "is part of a framework that spanledger knows" in caplog.text
