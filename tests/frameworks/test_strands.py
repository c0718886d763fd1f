# needs: "strands-agents[openai]"
"""Strands Agents."""

import pytest
from framework_contract import TASK, Contract, asking, last_of, outcome, search, shape
from scripted_provider import Reply

from spanledger import Budget

strands = pytest.importorskip("strands")
multiagent = pytest.importorskip("strands.multiagent")


def build(tools=(search,), name="clerk", **options):
    from strands.models.openai import OpenAIModel

    tools = [tool if hasattr(tool, "tool_spec") else strands.tool(tool) for tool in tools]
    return strands.Agent(OpenAIModel(model_id="gpt-4o"), tools=tools, name=name, callback_handler=None, **options)


class TestContract(Contract):
    scope = "strands"
    entries, delegated, refusal = ("sync", "whole", "streamed"), "input", "EventLoopException"

    def agent(self, tools, name="clerk", limit=None):
        self.limits = {"turns": limit or 10}
        return build(tools, name)

    def conversation(self, agent):
        return agent.invoke_async

    def as_tool(self, agent):
        return agent.as_tool(name="helper", description="Helps.")

    def sync(self, agent):
        return str(agent(TASK, limits=self.limits)).strip()

    async def whole(self, agent):
        return str(await agent.invoke_async(TASK, limits=self.limits)).strip()

    async def streamed(self, agent):
        return str((await last_of(agent.stream_async(TASK, limits=self.limits)))["result"]).strip()


def test_structured_output_completes_the_run(provider, traces):
    class Answer(pytest.importorskip("pydantic").BaseModel):
        city: str

    provider.play(asking("Answer", city="Oslo"))
    build()(TASK, structured_output_model=Answer)
    assert shape(traces) == ["invoke_agent clerk", "  call"]


def test_an_interrupt_suspends_the_run_in_its_session(provider, traces, tmp_path):
    from strands.session import FileSessionManager

    @strands.tool(context=True)
    def confirm(query: str, tool_context: strands.ToolContext) -> str:
        """Ask."""
        return tool_context.interrupt("approve")

    provider.play(asking("confirm"))
    build([confirm], session_manager=FileSessionManager("chat-7", str(tmp_path)))(TASK)
    assert (outcome(traces), traces.one("tool_call")["outcome"]) == ("suspended", "suspended")
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


def handing_over(asked):
    return Reply() if asked.rounds else asking("handoff_to_agent", agent_name="bob", message="x")


def test_a_swarms_handoff_stays_in_the_turn(provider, traces):
    provider.play(asking("handoff_to_agent", agent_name="bob", message="x"))
    multiagent.Swarm([build(), build(name="bob")], id="desk")(TASK)
    assert [line for line in shape(traces) if not line.startswith("    ")] == [
        *("invoke_workflow desk", "  step clerk", "  step bob")
    ]
    traces.check_bill(provider)


def test_a_swarm_at_its_limit(provider, traces):
    provider.script = handing_over
    multiagent.Swarm([build(), build(name="bob")], max_handoffs=1)(TASK)
    assert outcome(traces) == "iteration_limit"


@pytest.mark.parametrize(("reply", "expected"), [(Reply(status=400), "failed"), (asking("search"), "budget_exhausted")])
def test_a_swarm_that_swallows_what_stopped_it(reply, expected, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.script = lambda asked: reply
    assert multiagent.Swarm([build()])(TASK).status is multiagent.Status.FAILED
    assert outcome(traces) == expected


@pytest.mark.parametrize(("most", "expected"), [(9, "completed"), (2, "iteration_limit")])
def test_a_graphs_parallel_nodes_keep_their_own_rounds(most, expected, provider, traces):
    provider.script = lambda asked: Reply() if asked.rounds else asking("search")
    builder = multiagent.GraphBuilder()
    for name in "abc":
        builder.add_node(build(name=name), name)
    builder.add_edge("a", "c")
    builder.set_max_node_executions(most)
    builder.build()(TASK)
    assert {(step["total.model_calls"], step["total.tool_calls"]) for step in traces.of("step")} == {(2, 1)}
    assert outcome(traces) == expected
