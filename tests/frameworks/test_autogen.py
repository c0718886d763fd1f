# needs: autogen-agentchat "autogen-ext[openai]"
"""AutoGen."""

import pytest
from conversations import cap, check_prompts, last_prompt
from framework_contract import TASK, Contract, asking, endless, last_of, outcome, search, shape
from scripted_provider import Reply

from spanledger import Budget, report_of

agents = pytest.importorskip("autogen_agentchat.agents")
conditions = pytest.importorskip("autogen_agentchat.conditions")
teams = pytest.importorskip("autogen_agentchat.teams")


def client():
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    return OpenAIChatCompletionClient(model="gpt-4o")


def build(tools=(search,), name="clerk", **options):
    return agents.AssistantAgent(name, client(), tools=list(tools), **options)


class TestContract(Contract):
    scope = "autogen"
    entries, delegated = ("whole", "streamed", "on_messages"), "task"

    def agent(self, tools, name="clerk", limit=None):
        return build(tools, name, max_tool_iterations=limit or 10)

    def conversation(self, agent):
        return lambda text: agent.run(task=text)

    def as_tool(self, agent):
        from autogen_agentchat.tools import AgentTool

        return AgentTool(agent)

    async def whole(self, agent):
        return (await agent.run(task=TASK)).messages[-1].content

    async def streamed(self, agent):
        return (await last_of(agent.run_stream(task=TASK))).messages[-1].content

    async def on_messages(self, agent):
        from autogen_agentchat.messages import TextMessage
        from autogen_core import CancellationToken

        response = await agent.on_messages([TextMessage(content=TASK, source="user")], CancellationToken())
        return response.chat_message.content


async def test_a_default_agent_ends_on_its_tool(provider, traces):
    provider.play(asking("search"))
    await build().run(task=TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool search"]


async def test_a_team_is_one_turn_with_a_step_for_each_speaker(provider, traces):
    provider.play(asking("search"), Reply(text="APPROVE"))
    done = conditions.TextMentionTermination("APPROVE") | conditions.MaxMessageTermination(3)
    await teams.RoundRobinGroupChat([build(), build([], "critic")], name="desk", termination_condition=done).run(
        task=TASK
    )
    assert shape(traces) == [
        *("invoke_workflow desk", "  step clerk", "    call", "    tool_round", "      execute_tool search"),
        *("  step critic", "    call"),
    ]
    traces.check_bill(provider)


@pytest.mark.parametrize(
    "options",
    [
        {"max_turns": 2},
        {"termination_condition": conditions.MaxMessageTermination(3)},
        {"termination_condition": conditions.TokenUsageTermination(max_total_token=1)},
    ],
)
async def test_a_teams_limits(options, provider, traces):
    await teams.RoundRobinGroupChat([build(), build([], "critic")], **options).run(task=TASK)
    assert outcome(traces) == "iteration_limit"


async def test_a_swarm_keeps_its_handoffs_and_pauses_for_the_user(provider, traces):
    provider.play(Reply(tools=[("transfer_to_bob", {})]), Reply(tools=[("transfer_to_user", {})]))
    members = [build(handoffs=["bob"]), build(name="bob", handoffs=["user"])]
    await teams.Swarm(members, termination_condition=conditions.HandoffTermination("user")).run(task=TASK)
    assert (traces.one("turn")["total.model_calls"], outcome(traces)) == (2, "suspended")


async def test_a_refusal_that_a_team_flattens_is_still_known(provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.script = endless
    with pytest.raises(RuntimeError, match="BudgetExhausted") as raised:
        await teams.RoundRobinGroupChat([build(), build(name="bob")]).run(task=TASK)
    assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")
    assert report_of(raised.value).reason == "budget_exhausted"


async def test_a_selectors_calls_are_the_teams_own_and_a_team_in_a_tool_is_a_turn(provider, traces):
    from autogen_agentchat.tools import TeamTool

    provider.play(asking("desk", task="x"), Reply(text="bob"), Reply(text="DONE"))
    done = conditions.TextMentionTermination("DONE")
    team = teams.SelectorGroupChat(
        [build(name="al"), build(name="bob")], client(), name="desk", termination_condition=done
    )
    await build([TeamTool(team, "desk", "Helps.")]).run(task=TASK)
    assert shape(traces) == [
        *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool desk", "      invoke_workflow desk"),
        *("        call", "        step bob", "          call"),
    ]


async def test_on_a_runtime_that_was_started_earlier_each_members_part_is_a_turn(provider, traces):
    from autogen_core import SingleThreadedAgentRuntime

    runtime = SingleThreadedAgentRuntime()
    runtime.start()
    team = teams.RoundRobinGroupChat([build(), build([], "critic")], name="desk", max_turns=2, runtime=runtime)
    await team.run(task=TASK)
    await runtime.stop_when_idle()
    assert {turn.name: turn["total.model_calls"] for turn in traces.of("turn")} == {
        "invoke_workflow desk": 0,
        "invoke_agent clerk": 1,
        "invoke_agent critic": 1,
    }
    traces.check_bill(provider)


async def test_a_team_goes_on_after_a_refusal(provider, traces):
    team = teams.RoundRobinGroupChat([build(max_tool_iterations=5), build(name="critic")], max_turns=2)
    traces.instrument(budgets=[cap(tool_calls=1)])
    provider.play(Reply(tools=["search", "search"]))
    with pytest.raises(RuntimeError, match="BudgetExhausted"):
        await team.run(task=TASK)
    await team.run(task="Go on.")
    check_prompts(provider)
    assert TASK in last_prompt(provider)
