# needs: google-adk
"""Google's Agent Development Kit."""

import asyncio
import os

import pytest
from conversations import cap, last_prompt
from framework_contract import TASK, Contract, asking, last_of, outcome, search, shape
from scripted_provider import Reply

import spanledger

agents = pytest.importorskip("google.adk.agents")
tools_module = pytest.importorskip("google.adk.tools")


@pytest.fixture(autouse=True)
def gemini_key(clean_environment, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "scripted-key")


def build(tools=(search,), name="clerk", **options):
    from google.adk.models import Gemini

    model = Gemini(model="gemini-2.5-flash", base_url=os.environ["ANTHROPIC_BASE_URL"])
    return agents.LlmAgent(name=name, model=model, tools=list(tools), **options)


def start(agent, method="run_async", limit=None, streaming=False, **options):
    from google.adk.agents.run_config import RunConfig, StreamingMode
    from google.adk.runners import Runner
    from google.adk.sessions import InMemorySessionService
    from google.genai import types

    runner = Runner(app_name="app", agent=agent, session_service=InMemorySessionService(), auto_create_session=True)
    config = RunConfig(max_llm_calls=limit or 50, streaming_mode=StreamingMode.SSE if streaming else StreamingMode.NONE)
    message = types.Content(role="user", parts=[types.Part(text=TASK)])
    return getattr(runner, method)(user_id="u", session_id="chat-7", new_message=message, run_config=config, **options)


class TestContract(Contract):
    scope = "gcp.vertex"
    entries, delegated = ("whole", "sync", "streamed"), "request"

    def agent(self, tools, name="clerk", limit=None):
        self.limit = limit
        return build(tools, name)

    def conversation(self, agent):
        from google.adk.runners import InMemoryRunner

        runner = InMemoryRunner(agent)
        return lambda text: runner.run_debug(text, quiet=True)

    def as_tool(self, agent):
        return tools_module.AgentTool(agent)

    async def whole(self, agent, **options):
        return (await last_of(start(agent, limit=self.limit, **options))).content.parts[0].text

    def sync(self, agent):
        return list(start(agent, "run", self.limit))[-1].content.parts[0].text

    async def streamed(self, agent):
        return await self.whole(agent, streaming=True)


async def test_an_app_that_stops_reading_at_the_final_response_has_completed(provider, traces):
    with spanledger.turn("request") as turn:
        events = start(build())
        async for event in events:
            if event.is_final_response():
                break
    await events.aclose()
    assert (turn.report.outcome, traces.named("invoke_agent clerk")["outcome"]) == ("completed", "completed")
    assert traces.one("model_call")["gen_ai.conversation.id"] == "chat-7"


@pytest.mark.parametrize("in_sequence", [False, True])
async def test_an_app_that_stops_reading_before_that_has_cancelled(in_sequence, provider, traces):
    provider.play(Reply() if in_sequence else asking("search"))
    team = agents.SequentialAgent(name="desk", sub_agents=[build(), build(name="bob")])
    events = start(team if in_sequence else build())
    await anext(events)
    await events.aclose()
    assert outcome(traces) == "cancelled"


async def test_a_transfer_stays_in_the_turn(provider, traces):
    provider.play(asking("transfer_to_agent", agent_name="bob"), asking("search"))
    await last_of(start(build(sub_agents=[build(name="bob")])))
    assert (traces.one("turn")["total.model_calls"], outcome(traces)) == (3, "completed")


async def test_parallel_agents_keep_their_own_rounds(provider, traces):
    provider.script = lambda asked: Reply() if asked.rounds else asking("search")
    await last_of(start(agents.ParallelAgent(name="desk", sub_agents=[build(name=name) for name in "abc"])))
    assert [(step["total.model_calls"], step["total.tool_calls"]) for step in traces.of("step")] == [(2, 1)] * 3
    assert (traces.one("turn").name, outcome(traces)) == ("invoke_workflow desk", "completed")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("exits", "expected"), [(True, "completed"), (False, "iteration_limit")])
async def test_a_loop_agent(nested, exits, expected, provider, traces):
    provider.play(Reply(), Reply(tools=[("exit_loop", {})] * exits))
    loop = agents.LoopAgent(name="loop", sub_agents=[build([tools_module.exit_loop])], max_iterations=2)
    await last_of(start(agents.SequentialAgent(name="desk", sub_agents=[loop]) if nested else loop))
    assert outcome(traces) == expected


async def test_a_workflow_is_one_turn(provider, traces):
    from google.adk.workflow import Workflow

    provider.play(asking("search"))
    await last_of(start(Workflow(name="desk", edges=[("START", build(), build(name="bob"))])))
    assert (traces.one("turn")["total.model_calls"], outcome(traces)) == (3, "completed")


async def test_a_request_for_confirmation_suspends_the_run(provider, traces):
    provider.play(asking("search"))
    await last_of(start(build([tools_module.FunctionTool(search, require_confirmation=True)])))
    assert shape(traces) == [
        *("invoke_agent clerk [suspended]", "  call", "  tool_round [suspended]", "    execute_tool search [suspended]")
    ]


async def test_an_aborted_run_is_cancelled(provider, traces):
    provider.script = lambda asked: asking("search")
    abort = asyncio.Event()
    async for _ in start(build(), abort_signal=abort):
        abort.set()
    assert outcome(traces) == "cancelled"


async def test_a_long_running_tools_interim_answer_leaves_the_run_suspended(provider, traces):
    provider.play(asking("search"))
    await last_of(start(build([tools_module.LongRunningFunctionTool(search)])))
    assert (len(provider.bill), outcome(traces)) == (2, "suspended")


async def test_an_async_tool_beside_a_refused_one_keeps_its_result(provider, traces):
    async def book(query: str) -> str:
        """Book."""
        await asyncio.sleep(0.05)
        return "a booking"

    say = TestContract().conversation(build([book, search]))
    traces.instrument(budgets=[cap(tool_calls=1)])
    provider.play(Reply(tools=["book", "search"]))
    with pytest.raises(spanledger.BudgetExhausted):
        await say(TASK)
    await say("Go on.")
    assert "a booking" in last_prompt(provider)
