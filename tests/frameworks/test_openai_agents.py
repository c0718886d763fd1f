# needs: "openai-agents[litellm]"
"""The OpenAI Agents SDK."""

import asyncio
import contextlib
import os

import pytest
from conversations import cap, check_prompts, last_prompt
from framework_contract import TASK, Contract, asking, endless, last_of, outcome, run, search, shape
from scripted_provider import Reply

import spanledger

agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
agents.set_tracing_disabled(True)


def build(tools=(search,), name="clerk", **options):
    tools = [tool if isinstance(tool, agents.FunctionTool) else agents.function_tool(tool) for tool in tools]
    return agents.Agent(name=name, model="gpt-4o", tools=tools, **options)


def config():
    """The SDK's default client is shared, and would outlive a test's provider and event loop."""
    return agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai.AsyncOpenAI()))


async def whole(agent, given=TASK, **options):
    return await agents.Runner.run(agent, given, run_config=config(), **options)


async def streamed(agent, given=TASK, **options):
    result = agents.Runner.run_streamed(agent, given, run_config=config(), **options)
    await last_of(result.stream_events())
    return result


each_way = pytest.mark.parametrize("way", [whole, streamed])


class TestContract(Contract):
    cut_off = "failed"
    entries, delegated = ("whole", "sync", "streamed"), "input"

    def agent(self, tools, name="clerk", limit=None):
        self.limit = limit or 10
        return build(tools, name)

    def conversation(self, agent):
        session = agents.SQLiteSession("chat")
        return lambda text: whole(agent, text, session=session)

    def as_tool(self, agent):
        return agent.as_tool("helper", "Helps.")

    async def whole(self, agent):
        return (await whole(agent, max_turns=self.limit)).final_output

    def sync(self, agent):
        return agents.Runner.run_sync(agent, TASK, run_config=config(), max_turns=self.limit).final_output

    async def streamed(self, agent):
        return (await streamed(agent, max_turns=self.limit)).final_output


@each_way
@pytest.mark.parametrize("filtered", [False, True])
def test_a_handoff_stays_in_the_turn(way, filtered, provider, traces):
    from agents.extensions.handoff_filters import remove_all_tools

    provider.play(Reply(tools=[("transfer_to_bob", {})]), asking("search"))
    run(way, build(handoffs=[agents.handoff(build(name="bob"), input_filter=remove_all_tools if filtered else None)]))
    assert (traces.one("turn")["total.model_calls"], outcome(traces)) == (3, "completed")
    assert not any(span.is_error for span in traces.spans)


@each_way
def test_a_tool_that_ends_the_run_completes_it(way, provider, traces):
    provider.play(asking("search"))
    run(way, build(tool_use_behavior="stop_on_first_tool"))
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool search"]


@each_way
def test_a_best_guess_at_the_limit_is_incomplete(way, provider, traces):
    provider.script = endless
    result = run(way, build(), max_turns=2, error_handlers={"max_turns": lambda data: "A guess."})
    assert (result.final_output, outcome(traces)) == ("A guess.", "iteration_limit")


@each_way
def test_a_pause_for_approval_is_suspended_and_its_rest_is_a_turn(way, provider, traces):
    provider.play(asking("search"))
    agent = build([agents.function_tool(search, needs_approval=True)])
    paused = run(way, agent)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    run(way, agent, state)
    assert shape(traces) == [
        *(
            "invoke_agent clerk [suspended]",
            "  call",
            "  tool_round [suspended]",
            "    execute_tool search [suspended]",
        ),
        *("invoke_agent clerk", "  tool_round", "    execute_tool search", "  call"),
    ]


@each_way
def test_the_session_is_the_conversation(way, provider, traces):
    run(way, build(), session=agents.SQLiteSession("chat-7"))
    assert [span["gen_ai.conversation.id"] for span in traces.spans] == ["chat-7"] * 2


@each_way
@pytest.mark.parametrize("trips", [False, True])
def test_a_guardrails_agent_is_a_turn_inside_and_its_tripwire_fails_the_run(way, trips, provider, traces):
    @agents.input_guardrail(run_in_parallel=False)
    async def guard(context, agent, given):
        await whole(build([], "guard"))
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=trips)

    with contextlib.suppress(agents.InputGuardrailTripwireTriggered):
        run(way, build(input_guardrails=[guard]))
    assert traces.named("invoke_agent guard").parent.name == "invoke_agent clerk"
    assert outcome(traces) == ("failed" if trips else "completed")


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
async def test_a_streamed_run_that_is_cancelled(mode, provider, traces):
    provider.script = endless
    result = agents.Runner.run_streamed(build(), TASK, run_config=config())
    async for _ in result.stream_events():
        result.cancel(mode)
    await asyncio.wait([result.run_loop_task])
    assert outcome(traces) == "cancelled"


async def test_runs_at_the_same_time_keep_apart(provider, traces):
    provider.script = lambda asked: Reply() if asked.rounds else asking("search")
    await asyncio.gather(*(way(build(name=f"clerk{n}")) for n, way in enumerate([whole, streamed] * 2)))
    assert [(turn["depth"], turn["total.model_calls"]) for turn in traces.of("turn")] == [(0, 2)] * 4


def test_an_entry_point_that_has_moved_gives_a_warning_and_inference(provider, traces, monkeypatch, caplog):
    spanledger.uninstrument()
    moved = agents.Runner.run
    monkeypatch.delattr(agents.Runner, "run")
    traces.instrument()
    provider.play(asking("search"))
    asyncio.run(moved(build(), TASK, run_config=config()))
    assert "agents.run has no Runner.run, so its runs are inferred" in caplog.text
    assert shape(traces) == ["invoke_agent loop", "  call", "  tool_round", "    execute_tool search", "  call"]


def test_so_does_a_streamed_run_whose_task_cannot_be_found(provider, traces, monkeypatch, caplog):
    monkeypatch.delattr(agents.RunResultStreaming, "run_loop_task")
    provider.play(asking("search"))
    run(streamed, build())
    assert "has no RunResultStreaming.run_loop_task, so its runs are inferred" in caplog.text
    assert traces.one("turn").name == "invoke_agent loop"


def test_a_tool_that_times_out_has_failed(provider, traces):
    async def slow(query: str) -> str:
        await asyncio.Event().wait()

    provider.play(asking("slow"))
    run(whole, build([agents.function_tool(slow, timeout=0.01)]))
    assert (traces.one("tool_call")["outcome"], outcome(traces)) == ("failed", "completed")


@each_way
def test_a_budget_stops_an_agent_whose_model_is_litellms(way, provider, traces):
    from agents.extensions.models.litellm_model import LitellmModel

    traces.instrument(budgets=[spanledger.Budget(model_calls=2, action="stop")])
    provider.script = endless
    with pytest.raises(spanledger.BudgetExhausted):
        run(way, build().clone(model=LitellmModel("openai/gpt-4o", os.environ["OPENAI_BASE_URL"])))
    assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")
    traces.check_bill(provider)


@each_way
async def test_a_session_keeps_the_step_in_which_a_tool_was_refused(way, provider, traces):
    session = agents.SQLiteSession("chat")
    traces.instrument(budgets=[cap(tool_calls=1)])
    provider.play(Reply(tools=["search", "search"]))
    with pytest.raises(spanledger.BudgetExhausted):
        await way(build(), session=session)
    await way(build(), "Go on.", session=session)
    check_prompts(provider)
    assert last_prompt(provider).count("a private result") == 1


async def test_a_refused_tool_that_would_have_been_the_answer_still_raises(provider, traces):
    traces.instrument(budgets=[cap(tool_calls=0)])
    provider.play(asking("search"))
    with pytest.raises(agents.UserError) as raised:
        await whole(build(tool_use_behavior="stop_on_first_tool"))
    assert spanledger.report_of(raised.value).outcome == "incomplete"
