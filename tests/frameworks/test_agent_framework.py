# needs: agent-framework-core agent-framework-openai agent-framework-orchestrations
"""Microsoft's Agent Framework."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from conversations import cap, check_prompts, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, broken, endless, outcome, search, shape, summarise
from scripted_provider import Reply

import spanledger
from spanledger._operations import state

maf = pytest.importorskip("agent_framework")
clients = pytest.importorskip("agent_framework_openai")
orchestrations = pytest.importorskip("agent_framework_orchestrations")

pytestmark = pytest.mark.filterwarnings("ignore:.* is experimental and may change")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def client(stored=False, model="gpt-4o", **limits):
    """Return a client for chat completions, or for responses that the provider stores."""
    client_class = clients.OpenAIChatClient if stored else clients.OpenAIChatCompletionClient
    return client_class(model=model, function_invocation_configuration=limits)


def build(tools=(search,), name="clerk", llm=None, **options):
    return maf.Agent(client=llm or client(), name=name, tools=list(tools), **options)


async def finish(runner, *args, stream=False, **options):
    """Run an agent or a workflow to its end, and return its result."""
    if not stream:
        return await runner.run(*args, **options)
    updates = runner.run(*args, stream=True, **options)
    async for _ in updates:
        pass
    return await updates.get_final_response()


def one_round(asked):
    return Reply() if asked.rounds else asking("search")


def top(traces):
    """Return the outline of a workflow and its steps."""
    return [line for line in shape(traces) if not line.startswith("    ")]


class TestContract(Contract):
    entries = ("whole", "streamed", "final_response", "awaited")
    scope = "agent_framework"
    delegated = "task"
    refusal = "ChatClientException"
    keeps_failed_runs = False

    def agent(self, tools, name="clerk", limit=None):
        return build(tools, name, client(max_iterations=limit or 10, include_detailed_errors=True))

    def conversation(self, agent):
        session = agent.create_session()
        return lambda message: agent.run(message, session=session)

    def as_tool(self, agent):
        return agent.as_tool()

    async def whole(self, agent):
        return (await agent.run(TASK)).text

    async def streamed(self, agent):
        return "".join([update.text async for update in agent.run(TASK, stream=True)])

    async def final_response(self, agent):
        return (await agent.run(TASK, stream=True).get_final_response()).text

    async def awaited(self, agent):
        async with await agent.run(TASK, stream=True) as updates:
            return "".join([update.text async for update in updates])


@both_ways
@pytest.mark.parametrize(
    "limit", [{"max_iterations": 2}, {"max_function_calls": 2}, {"max_consecutive_errors_per_request": 2}], ids=str
)
async def test_an_answer_that_a_limit_forced_is_incomplete(limit, stream, provider, traces):
    provider.play(asking("broken"), asking("broken"))
    response = await finish(build([broken], llm=client(stored=True, **limit)), TASK, stream=stream)
    assert (response.text, outcome(traces)) == (ANSWER, "iteration_limit")
    traces.check_bill(provider)


@pytest.mark.parametrize(
    ("limit", "dimension"), [("max_iterations", "iterations"), ("max_function_calls", "tool_calls")]
)
async def test_the_limit_that_was_hit_has_its_own_figure(limit, dimension, provider, traces):
    provider.script = endless
    await build(llm=client(**{limit: 3})).run(TASK)
    budget = traces.one("budget")
    assert (budget["budget.used"], budget["budget.max"], budget["budget.dimension"]) == (3, 3, dimension)


async def test_an_answer_that_the_time_limit_forced_is_incomplete(provider, traces):
    await build(llm=client(max_duration_seconds=1e-9)).run(TASK)
    assert outcome(traces) == "iteration_limit"


@both_ways
async def test_an_answer_in_the_last_iteration_is_completed(stream, provider, traces):
    provider.script = one_round
    await finish(build(llm=client(stored=True, max_iterations=2)), TASK, stream=stream)
    assert outcome(traces) == "completed"


async def test_an_app_that_forbids_tools_has_hit_no_limit(provider, traces):
    await build().run(TASK, options={"tool_choice": "none"})
    assert outcome(traces) == "completed"


@both_ways
async def test_a_clients_own_tool_loop_is_a_turn(stream, provider, traces):
    provider.script = lambda asked: Reply() if asked.body.get("tool_choice") == "none" else asking("search")
    messages = [maf.Message("user", [TASK])]
    reply = client(max_iterations=1).get_response(messages, options={"tools": [search]}, stream=stream)
    await (reply.get_final_response() if stream else reply)
    assert shape(traces) == [
        "invoke_agent OpenAIChatCompletionClient [iteration_limit]",
        *("  call", "  tool_round", "    execute_tool search", "  call"),
    ]


async def test_a_clients_call_without_tools_is_no_turn(provider, traces):
    await client().get_response([maf.Message("user", [TASK])])
    assert shape(traces) == ["call"]


async def test_an_agent_without_layers_is_a_turn(provider, traces):
    await maf.RawAgent(client=client(), name="clerk").run(TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call"]


@both_ways
async def test_an_approval_suspends_the_run_and_its_answer_begins_another(stream, provider, traces):
    provider.script = one_round
    agent = build([maf.tool(search, approval_mode="always_require")])
    session = maf.AgentSession(session_id="chat-7")
    paused = await finish(agent, TASK, session=session, stream=stream)
    (request,) = paused.user_input_requests
    approval = maf.Message("user", [request.to_function_approval_response(True)])
    await finish(agent, approval, session=session, stream=stream)
    assert shape(traces) == [
        "invoke_agent clerk [suspended]",
        *("  call", "  tool_round [suspended]", "    execute_tool search [suspended]"),
        "invoke_agent clerk",
        *("  tool_round", "    execute_tool search", "  call"),
    ]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


async def test_a_stream_that_is_left_at_a_request_for_approval_is_suspended(provider, traces):
    provider.script = one_round
    async with build([maf.tool(search, approval_mode="always_require")]).run(TASK, stream=True) as updates:
        async for update in updates:
            if update.user_input_requests:
                break
    assert outcome(traces) == "suspended"


@both_ways
async def test_a_tool_that_the_app_must_run_suspends_the_run(stream, provider, traces):
    provider.script = one_round
    await finish(build([maf.FunctionTool(name="search", func=None)]), TASK, stream=stream)
    assert outcome(traces) == "suspended"


@both_ways
async def test_middleware_may_end_a_run_at_a_tool(stream, provider, traces):
    @maf.function_middleware
    async def stop(context, call_next):
        await call_next()
        raise maf.MiddlewareTermination

    provider.script = endless
    await finish(build(middleware=[stop]), TASK, stream=stream)
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool search"]


@both_ways
async def test_middleware_may_end_a_run_before_any_call(stream, provider, traces):
    @maf.agent_middleware
    async def stop(context, call_next):
        raise maf.MiddlewareTermination

    await finish(build(middleware=[stop]), TASK, stream=stream)
    assert shape(traces) == ["invoke_agent clerk"]


async def test_middleware_that_retries_gets_no_fresh_budget(provider, traces):
    @maf.agent_middleware
    async def retry(context, call_next):
        try:
            await call_next()
        except Exception:
            await call_next()

    traces.instrument(budgets=[cap(model_calls=2)])
    provider.script = endless
    with pytest.raises(maf.exceptions.ChatClientException):
        await build(middleware=[retry]).run(TASK)
    assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")


@both_ways
@pytest.mark.parametrize(("wanted", "expected"), [(2, "completed"), (9, "iteration_limit")])
async def test_a_looping_agent_is_one_turn(wanted, expected, stream, provider, traces):
    loop = maf.AgentLoopMiddleware(lambda **_: len(provider.requests) < wanted, max_iterations=3)
    await finish(build(middleware=[loop]), TASK, stream=stream)
    assert (outcome(traces), traces.one("turn")["total.model_calls"]) == (expected, min(wanted, 3))


@both_ways
async def test_a_context_providers_call_does_not_hide_an_answer_that_was_cut_off(stream, provider, traces):
    class Memory(maf.ContextProvider):
        async def after_run(self, **_):
            summarise("the run")

    provider.play(Reply(truncated=True))
    await finish(build(context_providers=[Memory("memory")]), TASK, stream=stream)
    assert (outcome(traces), traces.one("turn")["total.model_calls"]) == ("output_truncated", 2)


async def test_a_subclass_of_a_tool_is_traced_once(provider, traces, monkeypatch):
    class Logged(maf.FunctionTool):
        async def invoke(self, **options):
            return await super().invoke(**options)

    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    traces.instrument()
    provider.script = one_round
    await build([Logged(name="search", func=search)]).run(TASK)
    assert traces.one("tool_call")["gen_ai.tool.call.result"] == "a private result"


@both_ways
@pytest.mark.parametrize("history", ["stored by the provider", "saved after each call"])
async def test_a_session_that_moves_on_with_each_reply_is_fit_to_go_on_from(history, stream, provider, traces):
    stored = history == "stored by the provider"
    agent = build(
        llm=client(stored),
        context_providers=[] if stored else [maf.InMemoryHistoryProvider()],
        require_per_service_call_history_persistence=not stored,
    )
    session = agent.create_session()
    await finish(agent, "My name is Ada.", session=session, stream=stream)

    traces.instrument(budgets=[cap(model_calls=1)])
    provider.play(asking("search"))
    with pytest.raises(maf.exceptions.ChatClientException):
        await finish(agent, TASK, session=session, stream=stream)

    await finish(agent, "Go on.", session=session, stream=stream)
    check_prompts(provider)
    if stored:
        assert provider.requests[-1].earlier is provider.requests[0]
    else:
        assert last_prompt(provider).count("a private result") == 1


@pytest.mark.parametrize("stored", [False, True])
async def test_a_refusal_after_the_answer_leaves_the_session_as_it_is(stored, provider, traces):
    class Memory(maf.ContextProvider):
        async def after_run(self, **_):
            summarise("the run")

    history = maf.InMemoryHistoryProvider()
    agent = build(
        llm=client(stored),
        context_providers=[history, Memory("memory")],
        require_per_service_call_history_persistence=True,
    )
    session = agent.create_session()
    traces.instrument(budgets=[cap(model_calls=2)])
    provider.play(asking("search"))
    with pytest.raises(spanledger.BudgetExhausted):
        await agent.run(TASK, session=session)

    saved = await history.get_messages(session.session_id, state=session.state[history.source_id])
    assert [message.role for message in saved] == ["user", "assistant", "tool", "assistant"]
    assert session.service_session_id == (provider.bill[-1].id if stored else None)


@pytest.mark.parametrize("how", ["closed", "dropped"])
async def test_a_stream_that_is_left_is_cancelled(how, provider, traces):
    updates = build().run(TASK, stream=True)
    assert type(updates) is maf.ResponseStream
    await anext(updates)
    assert spanledger.current_turn() is None

    if how == "closed":
        await updates.close()
    del updates
    gc.collect()
    await asyncio.get_running_loop().shutdown_asyncgens()
    assert (outcome(traces), traces.one("turn")["error.type"]) == ("cancelled", "stream_abandoned")


async def test_a_stream_that_is_left_can_still_give_its_answer(provider, traces):
    updates = build().run(TASK, stream=True)
    await anext(updates)
    assert (await updates.get_final_response()).text == ANSWER
    assert shape(traces) == ["invoke_agent clerk", "  call"]


async def test_streams_that_are_read_in_turns_stay_apart(provider, traces):
    provider.script = one_round
    unfinished = [build(name=name).run(TASK, stream=True) for name in ("ann", "bob")]
    while unfinished:
        unfinished = [updates for updates in unfinished if await anext(updates, None)]
    assert [(turn["depth"], turn["total.model_calls"]) for turn in traces.of("turn")] == [(0, 2), (0, 2)]


@both_ways
async def test_a_cancelled_task_cancels_the_turn(stream, provider, traces):
    began = asyncio.Event()

    async def search(query: str) -> str:
        began.set()
        await asyncio.Event().wait()

    provider.script = one_round
    task = asyncio.create_task(finish(build([search]), TASK, stream=stream))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (outcome(traces), traces.one("tool_call")["outcome"]) == ("cancelled", "cancelled")
    assert not state.open_operations


async def test_a_run_that_never_starts_leaves_no_turn_and_no_warning(provider, traces):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build().run(TASK).close()
        gc.collect()
    assert not [warning for warning in caught if "never awaited" in str(warning.message)]
    assert not traces.spans


def pair(**options):
    return [build(name=name, **options) for name in ("ann", "bob")]


@both_ways
@pytest.mark.parametrize("builder", [orchestrations.SequentialBuilder, orchestrations.ConcurrentBuilder])
async def test_an_orchestration_is_one_turn_with_a_step_for_each_agent(builder, stream, provider, traces):
    provider.script = lambda asked: Reply() if asked.messages[-1]["role"] == "tool" else asking("search")
    await finish(builder(participants=pair(), name="desk").build(), TASK, stream=stream)
    assert top(traces)[0] == "invoke_workflow desk"
    assert sorted(top(traces)[1:]) == ["  step ann", "  step bob"]
    assert {(step["total.model_calls"], step["total.tool_calls"]) for step in traces.of("step")} == {(2, 1)}
    traces.check_bill(provider)


@both_ways
async def test_a_workflows_agents_share_its_budget(stream, provider, traces):
    traces.instrument(budgets=[cap(model_calls=1)])
    ann, bob = pair()
    with pytest.raises(maf.exceptions.ChatClientException):
        await finish(maf.WorkflowBuilder(start_executor=ann).add_edge(ann, bob).build(), TASK, stream=stream)
    assert top(traces) == ["invoke_workflow Workflow [budget_exhausted]", "  step ann", "  step bob [budget_exhausted]"]


async def test_a_workflow_that_does_not_converge_has_hit_its_limit(provider, traces):
    ann, bob = pair()
    workflow = maf.WorkflowBuilder(start_executor=ann, max_iterations=2).add_edge(ann, bob).add_edge(bob, ann).build()
    with pytest.raises(maf.WorkflowConvergenceException):
        await workflow.run(TASK)
    assert outcome(traces) == "iteration_limit"


@both_ways
@pytest.mark.parametrize("as_agent", [False, True])
async def test_an_approval_in_a_workflow_suspends_it(as_agent, stream, provider, traces):
    provider.script = one_round
    agent = build([maf.tool(search, approval_mode="always_require")])
    workflow = maf.WorkflowBuilder(start_executor=agent, name="desk").build()
    await finish(workflow.as_agent() if as_agent else workflow, TASK, stream=stream)
    assert top(traces) == ["invoke_workflow desk [suspended]", "  step clerk [suspended]"]


@both_ways
async def test_a_workflow_as_an_agent_has_its_name_and_its_session(stream, provider, traces):
    agent = orchestrations.SequentialBuilder(participants=pair()).build().as_agent(name="desk")
    await finish(agent, TASK, session=maf.AgentSession(session_id="chat-7"), stream=stream)
    assert top(traces) == ["invoke_workflow desk", "  step ann", "  step bob"]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


@both_ways
async def test_a_functional_workflow_is_suspended_while_it_waits(stream, provider, traces):
    @maf.workflow
    async def desk(task: str, ctx: maf.RunContext) -> str:
        await build().run(task)
        return await ctx.request_info("Send it?", str)

    await finish(desk.build(), TASK, stream=stream)
    assert top(traces) == ["invoke_workflow desk [suspended]", "  step clerk"]


async def test_a_handoff_stays_in_the_turn(provider, traces):
    ann, bob = pair(require_per_service_call_history_persistence=True)
    builder = orchestrations.HandoffBuilder(
        name="desk", participants=[ann, bob], termination_condition=lambda messages: messages[-1].text == ANSWER
    )
    provider.play(Reply(text="", tools=[("handoff_to_bob", {})]))
    await builder.with_start_agent(ann).build().run(TASK)
    assert top(traces) == ["invoke_workflow desk", "  step ann", "  step bob"]


@pytest.mark.parametrize(("wanted", "expected"), [(2, "completed"), (9, "iteration_limit")])
async def test_a_group_chat_ends_at_its_goal_or_its_limit(wanted, expected, provider, traces):
    builder = orchestrations.GroupChatBuilder(
        participants=pair(),
        selection_func=lambda chat: ("ann", "bob")[chat.current_round % 2],
        termination_condition=lambda messages: len(provider.requests) >= wanted,
        max_rounds=2,
    )
    await builder.build().run(TASK)
    assert outcome(traces) == expected


@pytest.mark.parametrize(("satisfied", "expected"), [(True, "completed"), (False, "iteration_limit")])
async def test_a_magentic_team_ends_at_its_goal_or_its_limit(satisfied, expected, provider, traces):
    answers = {
        "is_request_satisfied": satisfied,
        "is_in_loop": False,
        "is_progress_being_made": True,
        "next_speaker": "ann",
        "instruction_or_question": "Go on.",
    }
    ledger = json.dumps({key: {"reason": "", "answer": answer} for key, answer in answers.items()})
    provider.script = lambda asked: Reply(text=ledger)
    manager = build([], "manager")
    await (
        orchestrations.MagenticBuilder(participants=pair(), manager_agent=manager, max_round_count=1).build().run(TASK)
    )
    assert outcome(traces) == expected
    traces.check_bill(provider)


STREAMED_APP = """
import asyncio
from test_agent_framework import TASK, build, finish, orchestrations

workflow = orchestrations.SequentialBuilder(participants=[build()]).build()
asyncio.run(finish(workflow, TASK, stream=True))
"""


def test_its_own_spans_stand_in_the_turn_and_leak_nothing(provider, tmp_path):
    provider.script = one_round
    command = Path(sys.executable).with_name("spanledger")
    out = tmp_path / "trace"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "ENABLE_SENSITIVE_DATA": "true"}
    subprocess.run([command, "run", "--quiet", "--out", out, sys.executable, "-c", STREAMED_APP], env=env, check=True)

    report = json.loads(subprocess.check_output([command, "report", out, "--json"]))
    (turn,) = report["most_costly_turns"]
    billed = sum(reply.input for reply in provider.bill)
    assert (report["total"]["input_tokens"], turn["input_tokens"], turn["outcome"]) == (billed, billed, "completed")
    exported = out.read_text()
    assert '"agent_framework"' in exported
    assert "private" not in exported
    assert exported.count("gen_ai.usage.input_tokens") == len(provider.bill)
