# needs: "pydantic-ai-slim[openai]"
"""pydantic-ai."""

import pytest
from framework_contract import TASK, Contract, asking, last_of, outcome, search, shape
from scripted_provider import Reply

from spanledger import Budget, BudgetExhausted, current_turn

ai = pytest.importorskip("pydantic_ai")
MODEL = "openai-chat:gpt-4o"


class Answer(pytest.importorskip("pydantic").BaseModel):
    city: str


class TestContract(Contract):
    scope = "pydantic-ai"
    entries = ("whole", "sync", "stream", "stream_sync", "events", "iterate")

    def agent(self, tools, name="clerk", limit=None):
        self.options = {"usage_limits": ai.UsageLimits(request_limit=limit or 50)}
        return ai.Agent(MODEL, name=name, tools=tools)

    def conversation(self, agent):
        history = []

        async def say(text):
            with ai.capture_run_messages() as messages:
                try:
                    await agent.run(text, message_history=history)
                finally:
                    history[:] = messages

        return say

    def as_tool(self, agent):
        async def helper(query: str) -> str:
            return (await agent.run(query)).output

        return helper

    def trace_itself(self):
        ai.Agent.instrument_all()

    async def whole(self, agent):
        return (await agent.run(TASK, **self.options)).output

    def sync(self, agent):
        return agent.run_sync(TASK, **self.options).output

    async def stream(self, agent):
        async with agent.run_stream(TASK, **self.options) as result:
            return await last_of(result.stream_text())

    def stream_sync(self, agent):
        with agent.run_stream_sync(TASK, **self.options) as result:
            return result.get_output()

    async def events(self, agent):
        async with agent.run_stream_events(TASK, **self.options) as events:
            return (await last_of(events)).result.output

    async def iterate(self, agent):
        async with agent.iter(TASK, **self.options) as run:
            await last_of(run)
        return run.result.output


def test_a_chat_with_structured_answers_is_a_turn_for_each_message_in_one_conversation(provider, traces):
    traces.instrument(budgets=[Budget(model_calls=1, action="stop")])
    provider.script = lambda asked: asking("final_result", city="Oslo")
    agent, history = ai.Agent(MODEL, output_type=Answer), []
    for _ in range(4):
        result = agent.run_sync(TASK, message_history=history)
        history = result.all_messages()
    assert shape(traces) == ["invoke_agent agent", "  call"] * 4
    assert {span["gen_ai.conversation.id"] for span in traces.spans if span["kind"] != "budget"} == {
        result.conversation_id
    }


def test_a_budget_per_conversation_counts_from_its_first_run(provider, traces):
    traces.instrument(budgets=[Budget(per="conversation", model_calls=1, action="stop")])
    agent = ai.Agent(MODEL)
    first = agent.run_sync(TASK)
    agent.run_sync(TASK)
    with pytest.raises(BudgetExhausted) as refused:
        agent.run_sync(TASK, message_history=first.all_messages())
    assert refused.value.key == first.conversation_id


def test_output_that_never_validates_fails(provider, traces):
    provider.script = lambda asked: asking("final_result", wrong=1)
    with pytest.raises(ai.UnexpectedModelBehavior):
        ai.Agent(MODEL, output_type=Answer).run_sync(TASK)
    assert outcome(traces) == "failed"


def asks_first(query: str) -> str:
    raise ai.ApprovalRequired


@pytest.mark.parametrize("tool", [ai.Tool(search, requires_approval=True), ai.Tool(asks_first, name="search")])
def test_a_pause_for_approval_is_suspended(tool, provider, traces):
    provider.play(asking("search"))
    ai.Agent(MODEL, tools=[tool], output_type=[str, ai.DeferredToolRequests]).run_sync(TASK)
    assert (outcome(traces), traces.one("tool_call")["outcome"]) == ("suspended", "suspended")


async def test_a_run_that_the_app_leaves_early_is_cancelled(provider, traces):
    provider.play(asking("search"), Reply())
    clerk = ai.Agent(MODEL, tools=[search])
    async with clerk.iter(TASK) as run:
        async for node in run:
            if clerk.is_call_tools_node(node):
                break
    assert (clerk.name, traces.one("turn").name, outcome(traces)) == ("clerk", "invoke_agent clerk", "cancelled")


@pytest.mark.parametrize("traces_itself", [False, True])
async def test_the_turn_is_left_with_the_block(traces_itself, provider, traces):
    agent = ai.Agent(MODEL)
    agent.instrument = traces_itself and ai.InstrumentationSettings(tracer_provider=traces.tracer_provider)
    async with agent.run_stream(TASK) as result:
        await result.get_output()
        assert current_turn().report.usage.model_calls == 1
    assert current_turn() is None


def test_a_fallback_model_that_answers_completes_the_turn(provider, traces):
    from pydantic_ai.models.fallback import FallbackModel

    provider.play(Reply(status=400))
    ai.Agent(FallbackModel(MODEL, MODEL), name="clerk").run_sync(TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call [failed]", "  call"]


async def test_a_stream_that_a_server_drops_is_cancelled(provider, traces):
    async def respond():
        async with ai.Agent(MODEL).run_stream(TASK) as result:
            async for words in result.stream_text(debounce_by=None):
                yield words

    response = respond()
    await anext(response)
    await response.aclose()
    assert (outcome(traces), current_turn()) == ("cancelled", None)
