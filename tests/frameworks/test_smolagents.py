# needs: smolagents openai
"""smolagents."""

import pytest
from conversations import NAME, cap, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, outcome, search, shape, summarise
from scripted_provider import Reply

smol = pytest.importorskip("smolagents")


def build(kind, tools=(), name="clerk", **options):
    managed = [tool for tool in tools if isinstance(tool, smol.MultiStepAgent)]
    tools = [smol.tool(tool) for tool in tools if tool not in managed]
    model = smol.OpenAIServerModel("gpt-4o")
    return kind(tools, model, managed_agents=managed, name=name, description="Helps.", verbosity_level=-1, **options)


def code(lines):
    return Reply(text=f"Thought: go\n<code>\n{lines}\n</code>")


class TestContract(Contract):
    entries, delegated, refusal = ("whole", "streamed"), "task", "AgentGenerationError"

    def agent(self, tools, name="clerk", limit=None):
        return build(smol.ToolCallingAgent, tools, name, max_steps=limit or 10)

    def conversation(self, agent):
        async def say(text):
            agent.run(text, reset=False)

        return say

    def as_tool(self, agent):
        return agent

    def answer(self, **fields):
        return Reply(tools=[("final_answer", {"answer": ANSWER})], **fields)

    def whole(self, agent):
        return agent.run(TASK)

    def streamed(self, agent):
        return next(step.output for step in agent.run(TASK, stream=True) if isinstance(step, smol.FinalAnswerStep))


def test_the_tools_that_one_piece_of_code_calls_are_a_round(provider, traces):
    provider.play(code("search('a')\nsummarise('b')"), Reply(), code("helper('c')"), code("final_answer(1)"))
    provider.play(code("final_answer(2)"))
    assert build(smol.CodeAgent, [search, summarise, build(smol.CodeAgent, name="helper")]).run(TASK) == 2
    assert shape(traces) == [
        *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool search"),
        *("    execute_tool summarise", "      chat gpt-4o-mini"),
        *("  call", "  tool_round", "    execute_tool helper", "      invoke_agent helper", "        call"),
        "  call",
    ]
    traces.check_bill(provider)


def test_a_run_after_one_at_the_limit_is_judged_afresh(provider, traces):
    agent = build(smol.CodeAgent, max_steps=1)
    provider.play(code("print(1)"), Reply(), code("final_answer(1)"))
    agent.run(TASK)
    agent.run(TASK, reset=False)
    assert [turn["outcome"] for turn in traces.of("turn")] == ["incomplete", "completed"]


def test_an_interrupted_run_is_cancelled(provider, traces):
    agent = build(smol.ToolCallingAgent, [search], step_callbacks=[lambda step, agent: agent.interrupt()])
    provider.play(asking("search"))
    with pytest.raises(smol.AgentError):
        agent.run(TASK)
    assert outcome(traces) == "cancelled"


def test_a_code_agent_remembers_nothing_of_the_budget(provider, traces):
    agent = build(smol.CodeAgent, [summarise])
    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(code("summarise('x')"), code("final_answer('done')"))
    with pytest.raises(smol.AgentGenerationError):
        agent.run(TASK)
    assert agent.run("Go on.", reset=False) == "done"
    assert NAME not in last_prompt(provider)
