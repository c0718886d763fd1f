"""Loops that other libraries write for the app."""

import pytest
from calling import CLAUDE, MESSAGES, Chat, Messages, done
from scripted_provider import agent_script

from spanledger.instrumentors import FrameworksInstrumentor


@pytest.fixture
def agents(traces):
    """It stands for a framework that we do not list."""
    FrameworksInstrumentor().uninstrument()
    library = pytest.importorskip("agents")
    library.set_tracing_disabled(True)
    return library


def support_agent(agents, model_class="OpenAIResponsesModel"):
    client = Chat(is_async=True).client

    @agents.function_tool
    async def search(query: str) -> str:
        await client.chat.completions.create(model="gpt-4o-mini", messages=MESSAGES)
        return "found"

    return agents.Agent(name="support", model=getattr(agents, model_class)("gpt-4o", client), tools=[search])


@pytest.mark.integration
@pytest.mark.parametrize("model_class", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_openai_agents_run_is_one_turn(model_class, stream, agents, provider, traces):
    provider.script = agent_script(rounds=2)
    agent = support_agent(agents, model_class)
    if stream:
        async for _ in agents.Runner.run_streamed(agent, "Help").stream_events():
            pass
    else:
        await agents.Runner.run(agent, "Help")

    round_ = ["  chat gpt-4o", "  tool_round", "    execute_tool search", "    chat gpt-4o-mini"]
    assert traces.outline() == ["invoke_agent loop", *round_ * 2, "  chat gpt-4o"]
    traces.check_bill(provider)


@pytest.mark.integration
async def test_an_openai_agents_run_out_of_turns_is_incomplete(agents, provider, traces):
    provider.script = agent_script(rounds=9)
    with pytest.raises(agents.MaxTurnsExceeded), traces.tracer.start_as_current_span("job"):
        await agents.Runner.run(support_agent(agents), "Help", max_turns=2)
    assert traces.one("turn")["outcome"] == "incomplete"
    traces.check_bill(provider)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("traces_itself", [False, True])
async def test_anthropics_tool_runner_is_one_turn(is_async, stream, traces_itself, provider, traces, monkeypatch):
    anthropic = pytest.importorskip("anthropic", "0.68")
    provider.script = agent_script(rounds=2)
    if traces_itself:
        monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", traces.tracer_provider)

    def search(query: str) -> str:
        """Search."""
        return "found"

    async def search_async(query: str) -> str:
        """Search."""
        return "found"

    tool = anthropic.beta_async_tool(search_async, name="search") if is_async else anthropic.beta_tool(search)
    runner = Messages(is_async).client.beta.messages.tool_runner(
        model=CLAUDE, max_tokens=500, messages=MESSAGES, tools=[tool], stream=stream
    )
    await done(runner.until_done())

    turn = traces.one("turn")
    assert [turn[f"total.{name}"] for name in ("model_calls", "tool_rounds", "tool_calls")] == [3, 2, 2]
    assert turn["outcome"] == "completed"
    assert len([span for span in traces.spans if span.get("gen_ai.operation.name") == "chat"]) == 3
    traces.check_bill(provider)
