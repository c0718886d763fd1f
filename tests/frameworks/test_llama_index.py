# needs: llama-index-core llama-index-llms-openai llama-index-embeddings-openai
"""LlamaIndex."""

import os

import pytest
from conversations import cap, check_prompts, last_prompt
from framework_contract import TASK, Contract, asking, endless, last_of, outcome, search, shape
from scripted_provider import Reply

from spanledger import BudgetExhausted

workflow = pytest.importorskip("llama_index.core.agent.workflow")


def llm(model="gpt-4o"):
    from llama_index.llms.openai import OpenAI

    return OpenAI(model=model, api_base=os.environ["OPENAI_BASE_URL"], max_retries=0)


def build(tools=(search,), name="clerk", kind=workflow.FunctionAgent, **options):
    return kind(name=name, description="Helps.", tools=list(tools), llm=llm(), **options)


class TestContract(Contract):
    entries = ("whole", "events", "in_a_workflow")

    def agent(self, tools, name="clerk", limit=None):
        self.limit = limit
        return build(tools, name)

    def conversation(self, agent):
        from llama_index.core.memory import Memory

        memory = Memory.from_defaults(session_id="chat")

        async def say(text):
            await agent.run(text, memory=memory)

        return say

    def as_tool(self, agent):
        async def helper(query: str) -> str:
            return str(await agent.run(query))

        return helper

    async def whole(self, agent):
        return str(await agent.run(TASK, max_iterations=self.limit))

    async def events(self, agent):
        handler = agent.run(TASK, max_iterations=self.limit)
        await last_of(handler.stream_events())
        return str(await handler)

    async def in_a_workflow(self, agent):
        return await self.whole(workflow.AgentWorkflow([agent]))


async def test_a_react_agent_has_rounds(provider, traces):
    action = Reply(text='Thought: look\nAction: search\nAction Input: {"query": "a"}')
    provider.play(action, action, Reply(text="Thought: done\nAnswer: Yes."))
    await build(kind=workflow.ReActAgent).run(TASK)
    assert shape(traces) == ["invoke_agent clerk", *["  call", "  tool_round", "    execute_tool search"] * 2, "  call"]


async def test_a_handoff_stays_in_the_turn(provider, traces):
    provider.play(asking("handoff", to_agent="bob", reason="x"), asking("search"))
    await workflow.AgentWorkflow([build(), build(name="bob")], root_agent="clerk").run(TASK)
    assert (traces.one("turn")["total.model_calls"], outcome(traces)) == (3, "completed")


@pytest.mark.parametrize("team", [False, True])
async def test_a_best_guess_at_the_limit_is_incomplete(team, provider, traces):
    provider.script = endless
    agent = workflow.AgentWorkflow([build()]) if team else build()
    await agent.run(TASK, max_iterations=2, early_stopping_method="generate")
    assert outcome(traces) == "iteration_limit"


async def test_a_query_engines_embedding_and_call_belong_to_its_tool(provider, traces):
    from llama_index.core import VectorStoreIndex
    from llama_index.core.memory import Memory
    from llama_index.core.schema import TextNode
    from llama_index.core.tools import QueryEngineTool
    from llama_index.embeddings.openai import OpenAIEmbedding

    embedder = OpenAIEmbedding(api_base=f"{provider.url}/v1")
    index = VectorStoreIndex([TextNode(text="one")], embed_model=embedder)
    tool = QueryEngineTool.from_defaults(index.as_query_engine(llm=llm("gpt-4o-mini")), name="docs", description="Docs")
    traces.clear()
    provider.play(asking("docs", input="x"))
    await build([tool]).run(TASK, memory=Memory.from_defaults(session_id="chat-7"))
    below = traces.named("execute_tool docs").children
    assert [span["gen_ai.operation.name"] for span in below] == ["embeddings", "chat"]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


@pytest.mark.parametrize(("answers", "expected"), [(True, "completed"), (False, "suspended")])
async def test_a_run_that_waits_for_a_person(answers, expected, provider, traces):
    from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

    async def confirm(ctx: Context, query: str) -> str:
        return (await ctx.wait_for_event(HumanResponseEvent, waiter_event=InputRequiredEvent(prefix="?"))).response

    provider.play(asking("confirm"))
    handler = build([confirm]).run(TASK)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    if answers:
        handler.ctx.send_event(HumanResponseEvent(response="yes"))
    await (handler if answers else handler.cancel_run())
    assert (outcome(traces), traces.of("tool_call")[0]["outcome"]) == (expected, "suspended")


async def test_the_apps_own_workflow_is_one_turn_over_its_agents(provider, traces):
    from llama_index.core.workflow import StartEvent, StopEvent, Workflow, step

    class Desk(Workflow):
        @step
        async def work(self, event: StartEvent) -> StopEvent:
            await llm().acomplete(TASK)
            return StopEvent(result=await build().run(TASK))

    await Desk().run()
    assert shape(traces) == ["invoke_workflow Desk", "  call", "  step clerk", "    call"]


@pytest.mark.parametrize("as_team", [False, True])
async def test_a_context_goes_on_after_a_refusal_with_its_history_in_order(as_team, provider, traces):
    from llama_index.core.memory import Memory
    from llama_index.core.workflow import Context

    agent = workflow.AgentWorkflow([build()]) if as_team else build()
    state = {"ctx": Context(agent), "memory": Memory.from_defaults()}
    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(asking("search"))
    with pytest.raises(BudgetExhausted):
        await agent.run(TASK, **state)
    await agent.run("Go on.", **state)
    check_prompts(provider)
    assert [message["role"] for message in provider.requests[-1].messages] == ["user", "assistant", "tool", "user"]


async def test_a_memory_keeps_the_messages_that_its_block_was_refused_for(provider, traces):
    from llama_index.core.llms import ChatMessage
    from llama_index.core.memory import FactExtractionMemoryBlock, Memory

    blocks = [FactExtractionMemoryBlock(llm=llm())]
    memory = Memory.from_defaults(token_limit=40, token_flush_size=5, memory_blocks=blocks)
    said = [("user", "My name is Ada."), ("assistant", "Hello."), ("user", "word " * 30)]
    messages = [ChatMessage(role=role, content=text) for role, text in said]
    traces.instrument(budgets=[cap(model_calls=0)])
    with pytest.raises(BudgetExhausted):
        await memory.aput_messages(messages)
    traces.instrument(budgets=[cap(model_calls=5)])
    await memory.aput(ChatMessage(role="assistant", content="So many words."))
    assert "Ada" in last_prompt(provider)
