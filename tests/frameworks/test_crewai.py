# needs: crewai
"""CrewAI."""

import pytest
from framework_contract import ANSWER, TASK, Contract, asking, endless, last_of, outcome, run, search, shape
from scripted_provider import Reply

from spanledger import Budget, BudgetExhausted

crewai = pytest.importorskip("crewai")


def build(tools=(search,), role="clerk", **options):
    from crewai.tools import tool

    tools = [tool(function.__name__)(function) for function in tools]
    return crewai.Agent(role=role, goal="Help", backstory="None", tools=tools, llm=crewai.LLM("gpt-4o"), **options)


def crew(*agents, concurrent=False, **options):
    tasks = [
        crewai.Task(description=TASK, expected_output="A word", agent=agent, async_execution=concurrent and n < 2)
        for n, agent in enumerate(agents)
    ]
    return crewai.Crew(agents=list(agents), tasks=tasks, tracing=False, **options)


class TestContract(Contract):
    keeps_failed_runs = False  # An agent starts each run afresh.
    entries = ("sync", "in_a_loop", "akickoff", "one_task")

    def agent(self, tools, name="clerk", limit=None):
        return build(tools, name, max_iter=limit or 10)

    def conversation(self, agent):
        history = []

        async def say(text):
            history.append({"role": "user", "content": text})
            result = await agent.akickoff(history)
            history.append({"role": "assistant", "content": result.raw})

        return say

    def as_tool(self, agent):
        def helper(query: str) -> str:
            """Help."""
            return self.one_task(agent)

        return helper

    def sync(self, agent):
        return agent.kickoff(TASK).raw

    async def in_a_loop(self, agent):
        return (await agent.kickoff(TASK)).raw

    async def akickoff(self, agent):
        return (await agent.akickoff(TASK)).raw

    def one_task(self, agent):
        return agent.execute_task(crewai.Task(description=TASK, expected_output="A word"))


def kickoff(team):
    return team.kickoff().raw


async def kickoff_async(team):
    return (await team.kickoff_async()).raw


async def akickoff(team):
    return (await team.akickoff()).raw


def streamed(team):
    team.stream = True
    list(output := team.kickoff())
    return output.result.raw


async def streamed_async(team):
    team.stream = True
    await last_of(output := await team.akickoff())
    return output.result.raw


each_way = pytest.mark.parametrize("way", [kickoff, kickoff_async, akickoff, streamed, streamed_async])


@each_way
def test_a_crew_is_one_turn_with_a_step_for_each_task(way, provider, traces):
    provider.play(asking("search"))
    assert run(way, crew(build(), build([], "writer"), name="desk")) == ANSWER
    assert shape(traces) == [
        *(
            "invoke_workflow desk",
            "  step clerk",
            "    call",
            "    tool_round",
            "      execute_tool search",
            "    call",
        ),
        *("  step writer", "    call"),
    ]
    traces.check_bill(provider)


@each_way
def test_retries_after_a_refusal_get_no_fresh_budget(way, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.script = endless
    with pytest.raises(BudgetExhausted):
        run(way, crew(build()))
    assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")


def test_a_crew_that_goes_on_with_a_best_guess_is_incomplete(provider, traces):
    provider.script = endless
    crew(build(max_iter=2), build([], "writer")).kickoff()
    assert outcome(traces) == "iteration_limit"


def test_tasks_at_the_same_time_keep_their_own_rounds(provider, traces):
    provider.script = lambda asked: asking("search", query=str(id(asked))) if not asked.rounds else Reply()
    crew(build(role="a"), build(role="b"), build(role="c"), concurrent=True).kickoff()
    assert [(step["total.model_calls"], step["total.tool_calls"]) for step in traces.of("step")] == [(2, 1)] * 3


def test_delegated_work_is_a_turn_under_the_tool(provider, traces):
    provider.play(asking("delegate_work_to_coworker", task="x", context="y", coworker="writer"))
    team = crew(build([], allow_delegation=True))
    team.agents.append(build([], "writer"))
    team.kickoff()
    assert traces.named("invoke_agent writer").parent.name == "execute_tool delegate_work_to_coworker"
    assert (len(traces.of("tool_call")), outcome(traces)) == (1, "completed")


def test_the_users_inputs_stay_out_of_the_name(provider, traces):
    crew(build(role="{topic} clerk\n")).kickoff(inputs={"topic": "private"})
    assert shape(traces) == ["invoke_workflow {topic} clerk", "  step {topic} clerk", "    call"]


def test_a_flow_is_one_turn_over_its_crews(provider, traces):
    from crewai.flow.flow import Flow, listen, start

    class Desk(Flow):
        @start()
        def draft(self):
            return crew(build(), name="drafting").kickoff()

        @listen(draft)
        async def check(self):
            return await build([], "critic").akickoff(TASK)

    Desk().kickoff(inputs={"id": "chat-7"})
    assert shape(traces) == [
        *("invoke_workflow Desk", "  step drafting", "    step clerk", "      call"),
        *("  step critic", "    call"),
    ]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


def test_a_flow_that_waits_for_feedback_is_suspended(provider, traces):
    from crewai.flow import Flow, HumanFeedbackPending, human_feedback, start

    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    class Desk(Flow):
        @start()
        @human_feedback(message="Good?", provider=Later())
        def draft(self):
            return crew(build()).kickoff().raw

    Desk().kickoff()
    assert outcome(traces) == "suspended"


def test_a_model_without_tool_calls_has_rounds_too(provider, traces, monkeypatch):
    agent = build()
    monkeypatch.setattr(type(agent.llm), "supports_function_calling", lambda llm: False)
    provider.play(Reply(text='Thought: look\nAction: search\nAction Input: {"query": "a"}'))
    provider.play(Reply(text="Thought: done\nFinal Answer: Yes."))
    agent.kickoff(TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool search", "  call"]


def test_a_manager_and_its_coworker_share_the_crews_budget(provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.play(asking("delegate_work_to_coworker", task="x", context="y", coworker="clerk"))
    provider.script = endless
    with pytest.raises(BudgetExhausted):
        crew(build(max_execution_time=60), process=crewai.Process.hierarchical, manager_llm="gpt-4o").kickoff()
    assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")


def test_each_input_of_a_batch_is_a_turn(provider, traces):
    crew(build()).kickoff_for_each([{"topic": "a"}, {"topic": "b"}])
    assert [(turn["depth"], turn["outcome"]) for turn in traces.of("turn")] == [(0, "completed")] * 2
