# needs: "agno[os]" openai anthropic openinference-instrumentation-agno
"""Agno."""

import asyncio
import inspect
import json
import re

import pytest
from conversations import NAME, cap, check_prompts, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, endless, outcome, run, search, shape, summarise
from scripted_provider import Reply

import spanledger
from spanledger._operations import state

agents = pytest.importorskip("agno.agent")
teams = pytest.importorskip("agno.team")
workflows = pytest.importorskip("agno.workflow")
exceptions = pytest.importorskip("agno.exceptions")
models = pytest.importorskip("agno.models.openai")
tool = pytest.importorskip("agno.tools").tool
InMemoryDb = pytest.importorskip("agno.db.in_memory").InMemoryDb
HumanReview = pytest.importorskip("agno.workflow.types").HumanReview

MINI = {"gen_ai.request.model": "gpt-4o-mini"}
every_way = pytest.mark.parametrize("way", ["sync", "async", "sync stream", "async stream"])


def model(name="gpt-4o", **options):
    """Return a model that keeps no connection, as each async run in a test has an event loop of its own."""
    return models.OpenAIChat(id=name, max_retries=0, default_headers={"connection": "close"}, **options)


def build(tools=(search,), name="clerk", llm=None, **options):
    return agents.Agent(id=name, name=name, model=llm or model(), tools=list(tools), telemetry=False, **options)


def team(*members, **options):
    return teams.Team(name="desk", model=model(), members=list(members or [build()]), telemetry=False, **options)


def workflow(*steps, **options):
    return workflows.Workflow(name="desk", steps=list(steps), telemetry=False, **options)


def step(name, review=None, **options):
    return workflows.Step(name=name, agent=build(name=name, **options), human_review=review)


def finish(way, runner, *args, method="run", **options):
    """Run an agent, a team or a workflow to its end. Returns its output, or all the events of its stream."""

    async def run_async():
        result = getattr(runner, f"a{method}")(*args, stream="stream" in way, **options)
        if inspect.isawaitable(result):
            result = await result
        return [event async for event in result] if "stream" in way else result

    if way.startswith("async"):
        return asyncio.run(run_async())
    result = getattr(runner, method)(*args, stream="stream" in way, **options)
    return list(result) if "stream" in way else result


def one_round(asked):
    return Reply() if asked.rounds else asking("search")


def delegating(asked):
    if "search" in asked.tools:
        return one_round(asked)
    return Reply() if asked.rounds else asking("delegate_task_to_member", member_id="clerk", task="Look.")


def top(traces):
    """Return the outline of the outermost turns and their steps."""
    return [line for line in shape(traces) if line.startswith(("invoke", "  step"))]


class RunError(Exception):
    """What an app might raise for a run whose status is an error."""


def answer_of(output):
    if output.status == "ERROR":
        raise RunError(output.content)
    return output.content


def answer_in(events):
    if events[-1].event == "RunError":
        raise RunError(events[-1].content)
    return "".join(event.content or "" for event in events if event.event == "RunContent")


class TestContract(Contract):
    entries = ("sync", "whole", "streamed", "streamed_async")
    scope = "openinference"
    refusal = "RunError"
    keeps_failed_runs = False

    def agent(self, tools, name="clerk", limit=None):
        return build(tools, name, db=InMemoryDb(), add_history_to_context=True)

    def conversation(self, agent):
        async def say(message):
            return answer_of(await agent.arun(message))

        return say

    def as_tool(self, agent):
        def helper(query: str) -> str:
            """Help."""
            return agent.run(query).content

        return helper

    def trace_itself(self):
        from openinference.instrumentation.agno import AgnoInstrumentor

        AgnoInstrumentor().instrument()

    def sync(self, agent):
        return answer_of(agent.run(TASK))

    async def whole(self, agent):
        return answer_of(await agent.arun(TASK))

    def streamed(self, agent):
        return answer_in(list(agent.run(TASK, stream=True)))

    async def streamed_async(self, agent):
        return answer_in([event async for event in agent.arun(TASK, stream=True, stream_events=True)])

    def test_a_stop_budget_binds_the_whole_run(self, entry, provider, traces):
        """Agno returns a status, so there is no exception to find the report by."""
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        with pytest.raises(RunError, match=NAME):
            run(entry, self.agent([search]))
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    def test_its_step_limit_is_an_iteration_limit(self, entry, provider, traces):
        """Agno's limit only skips tools, so the model must stop asking by itself."""
        provider.play(asking("search"), asking("summarise"))
        assert run(entry, build([search, summarise], tool_call_limit=1)) == ANSWER
        assert (outcome(traces), traces.one("turn")["total.tool_calls"]) == ("iteration_limit", 1)
        assert traces.named("execute_tool summarise")["failure.reason"] == "iteration_limit"
        assert (traces.one("budget")["budget.name"], traces.one("budget")["budget.max"]) == ("iteration_limit", 1)
        traces.check_bill(provider)


def test_a_run_that_uses_all_of_its_tool_calls_is_completed(provider, traces):
    provider.script = one_round
    build(tool_call_limit=1).run(TASK)
    assert outcome(traces) == "completed"


@every_way
@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_other_wire_formats(api, way, provider, traces):
    from agno.models.anthropic import Claude

    llm = Claude(id="claude-sonnet-4-5") if api == "anthropic" else models.OpenAIResponses(id="gpt-4o")
    traces.instrument(budgets=[cap(model_calls=2)])
    provider.script = lambda asked: asking("search")
    finish(way, build(llm=llm, retries=1), TASK)
    turn = traces.one("turn")
    assert (outcome(traces), turn["total.model_calls"], turn["total.tool_calls"]) == ("budget_exhausted", 2, 2)
    assert len(traces.of("model_call")) == 3
    traces.check_bill(provider)


def test_an_agent_that_streams_by_default(provider, traces):
    assert answer_in(list(build(stream=True).run(TASK))) == ANSWER
    assert shape(traces) == ["invoke_agent clerk", "  call"]


@every_way
def test_a_guardrails_error_fails_the_turn(way, provider, traces):
    def guardrail(run_output):
        raise exceptions.OutputCheckError("a private reason")

    finish(way, build(post_hooks=[guardrail]), TASK)
    assert (outcome(traces), traces.one("turn")["error.type"]) == ("failed", "run_error")


@every_way
@pytest.mark.parametrize("kind", ["agent", "team", "workflow"])
def test_a_run_that_is_cancelled_by_its_id(kind, way, provider, traces):
    def search(query: str) -> str:
        """Search."""
        runner.cancel_run(run_id)
        return "a result"

    run_id = f"{kind} {way}"
    agent = build([search])
    runner = {"agent": agent, "team": team(agent), "workflow": workflow(agent, build(name="bob"))}[kind]
    provider.script = delegating
    finish(way, runner, TASK, run_id=run_id)
    assert outcome(traces) == "cancelled"
    assert not state.open_operations


async def test_a_cancelled_task_cancels_the_turn(provider, traces):
    began = asyncio.Event()

    async def search(query: str) -> str:
        """Search."""
        began.set()
        await asyncio.Event().wait()

    provider.script = one_round
    task = asyncio.create_task(build([search]).arun(TASK))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (outcome(traces), traces.one("tool_call")["outcome"]) == ("cancelled", "cancelled")


@pytest.mark.parametrize(
    ("runner", "last_read", "expected"),
    [
        (build, "RunContent", "cancelled"),
        (build, "RunCompleted", "completed"),
        (team, "RunCompleted", "cancelled"),
        (team, "TeamRunCompleted", "completed"),
        (lambda: workflow(step("ann")), "RunContent", "cancelled"),
        (lambda: workflow(step("ann")), "WorkflowCompleted", "completed"),
    ],
)
def test_a_stream_that_is_left(runner, last_read, expected, provider, traces):
    provider.script = delegating
    events = runner().run(TASK, stream=True, stream_events=True)
    assert last_read in (event.event for event in events)
    events.close()
    assert outcome(traces) == expected


@every_way
def test_a_retry_after_a_providers_error_stays_in_the_turn(way, provider, traces):
    provider.play(Reply(status=500), Reply(status=500))
    llm = model(retries=1, delay_between_retries=0)
    finish(way, build(llm=llm, retries=1, delay_between_retries=0), TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call [failed]", "  call [failed]", "  call"]


@every_way
@pytest.mark.parametrize("make", [build, team])
@pytest.mark.parametrize("when", [None, {"gen_ai.request.model": "gpt-4o"}], ids=["any model", "one model"])
def test_a_refusal_is_not_retried(when, make, way, provider, traces):
    traces.instrument(budgets=[cap(model_calls=0, **({"when": when} if when else {}))])
    runner = make(retries=2)
    runner.model = model(retries=2)
    result = finish(way, runner, TASK)
    assert NAME in (result[-1] if "stream" in way else result).content
    assert (len(traces.of("model_call")), outcome(traces)) == (1, "budget_exhausted")


def test_a_fallback_model_may_answer_for_one_that_is_refused(provider, traces):
    traces.instrument(budgets=[cap(model_calls=0, when=MINI)])
    agent = build(llm=model("gpt-4o-mini"), fallback_models=[model()], retries=1)
    assert (agent.run(TASK).content, outcome(traces)) == (ANSWER, "completed")


@every_way
def test_a_confirmation_suspends_the_run_and_its_answer_begins_another(way, provider, traces):
    provider.script = one_round
    agent = build([tool(requires_confirmation=True)(search)], db=InMemoryDb())
    finish(way, agent, TASK, session_id="chat-7")
    paused = agent.get_last_run_output("chat-7")
    paused.requirements[0].confirm()
    finish(
        way, agent, run_id=paused.run_id, session_id="chat-7", requirements=paused.requirements, method="continue_run"
    )
    assert shape(traces) == [
        "invoke_agent clerk [suspended]",
        *("  call", "  tool_round [suspended]", "    execute_tool search [suspended]"),
        "invoke_agent clerk",
        *("  tool_round", "    execute_tool search", "  call"),
    ]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


def stop(query: str) -> str:
    """Stop the run."""
    raise exceptions.StopAgentRun("That is enough.")


@every_way
@pytest.mark.parametrize("last", [tool(name="stop", stop_after_tool_call=True)(search), stop], ids=["flag", "raises"])
def test_a_tool_may_end_the_run(last, way, provider, traces):
    provider.play(asking("stop"))
    finish(way, build([last]), TASK)
    assert shape(traces) == ["invoke_agent clerk", "  call", "  tool_round", "    execute_tool stop"]


def parts(query: str):
    """Search in parts."""
    yield "first "
    yield summarise(query)


async def parts_async(query: str):
    """Search in parts."""
    yield "first "
    yield summarise(query)


@pytest.mark.parametrize(("way", "generator"), [("sync", parts), ("async", parts), ("async stream", parts_async)])
def test_a_tool_that_is_a_generator_lasts_until_it_is_read(way, generator, provider, traces):
    provider.play(asking(generator.__name__))
    finish(way, build([generator]), TASK)
    assert shape(traces)[2:5] == ["  tool_round", f"    execute_tool {generator.__name__}", "      chat gpt-4o-mini"]
    assert "first reply-2" in last_prompt(provider)


@pytest.mark.parametrize("make", [build, team, lambda: workflow(step("ann"))], ids=["agent", "team", "workflow"])
def test_the_session_that_agno_makes_up_is_the_conversation(make, provider, traces):
    runner = make()
    runner.run(TASK)
    runner.run(TASK)
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {runner.session_id}


@every_way
def test_a_memory_is_charged_to_the_turn_and_is_no_step_of_it(way, provider, traces):
    from agno.memory import MemoryManager

    def script(asked):
        return asking("add_memory", memory="A fact.") if "add_memory" in asked.tools and not asked.rounds else Reply()

    provider.script = script
    db = InMemoryDb()
    memory = MemoryManager(model=model("gpt-4o-mini"), db=db)
    finish(way, build(db=db, memory_manager=memory, update_memory_on_run=True), TASK, user_id="ada")
    assert len(db.get_user_memories(user_id="ada")) == 1
    assert sorted(shape(traces)) == ["  call", "  chat gpt-4o-mini", "  chat gpt-4o-mini", "invoke_agent clerk"]
    assert len({span["gen_ai.conversation.id"] for span in traces.spans}) == 1
    traces.check_bill(provider)


@every_way
@pytest.mark.parametrize(
    ("answer", "summary", "expected"),
    [(Reply(truncated=True), Reply(), "output_truncated"), (Reply(), Reply(status=400), "completed")],
)
def test_a_sessions_summary_does_not_decide_the_outcome(answer, summary, expected, way, provider, traces):
    provider.play(answer, summary)
    finish(way, build(db=InMemoryDb(), enable_session_summaries=True), TASK)
    assert (len(traces.of("model_call")), outcome(traces)) == (2, expected)


def test_the_model_that_writes_the_output_decides_the_outcome(provider, traces):
    provider.play(Reply(), Reply(truncated=True))
    build(output_model=model("gpt-4o-mini")).run(TASK)
    assert outcome(traces) == "output_truncated"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["agent", "team", "workflow"])
async def test_a_run_in_the_background_is_one_turn(kind, stream, provider, traces):
    provider.script = delegating
    makers = {"agent": build, "team": team, "workflow": lambda db: workflow(step("clerk"), db=db)}
    started = makers[kind](db=InMemoryDb()).arun(TASK, background=True, stream=stream, session_id="chat-7")
    if stream:
        assert [event async for event in started]
    else:
        assert (await started).status == "PENDING"
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    turn = traces.one("turn")
    assert (turn["outcome"], turn["gen_ai.conversation.id"]) == ("completed", "chat-7")
    assert turn["total.model_calls"] == len(provider.bill) > 1


async def test_a_run_that_is_continued_in_the_background_is_one_turn(provider, traces):
    provider.script = one_round
    agent = build([tool(requires_confirmation=True)(search)], db=InMemoryDb())
    paused = await agent.arun(TASK)
    paused.requirements[0].confirm()
    assert [event async for event in agent.acontinue_run(paused, background=True, stream=True)]
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert top(traces) == ["invoke_agent clerk [suspended]", "invoke_agent clerk"]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {paused.session_id}


@every_way
def test_a_teams_members_are_its_steps(way, provider, traces):
    provider.script = delegating
    finish(way, team(), TASK)
    assert shape(traces) == [
        "invoke_workflow desk",
        *("  call", "  tool_round", "    execute_tool delegate_task_to_member"),
        *("  step clerk", "    call", "    tool_round", "      execute_tool search", "    call"),
        "  call",
    ]
    assert not any(span.get("inferred") for span in traces.spans)
    traces.check_bill(provider)


@every_way
def test_a_teams_members_draw_on_its_budget(way, provider, traces):
    traces.instrument(budgets=[cap(model_calls=2)])
    provider.script = delegating
    finish(way, team(), TASK)
    assert len(provider.requests) == 2
    assert top(traces) == ["invoke_workflow desk [budget_exhausted]", "  step clerk [budget_exhausted]"]


def test_a_refused_delegation_runs_no_member(provider, traces):
    traces.instrument(budgets=[cap(tool_calls=0)])
    provider.script = delegating
    team().run(TASK)
    assert top(traces) == ["invoke_workflow desk [budget_exhausted]"]


@every_way
@pytest.mark.parametrize("kind", ["team", "workflow"])
def test_a_members_refusal_is_not_shown_to_the_next_model(kind, way, provider, traces):
    traces.instrument(budgets=[cap(model_calls=0, when=MINI)])
    provider.script = delegating
    member = build(llm=model("gpt-4o-mini"))
    finish(way, team(member) if kind == "team" else workflow(member, build(name="bob")), TASK)
    check_prompts(provider)
    assert (traces.of("step")[0]["outcome"], provider.requests[-1].model) == ("failed", "gpt-4o")


@every_way
@pytest.mark.parametrize(("directly", "expected"), [(False, "completed"), (True, "failed")])
def test_a_members_error_fails_a_team_that_answers_with_it(directly, expected, way, provider, traces):
    provider.script = lambda asked: Reply(status=400) if "search" in asked.tools else delegating(asked)
    finish(way, team(respond_directly=directly), TASK)
    assert (traces.one("step")["outcome"], outcome(traces)) == ("failed", expected)


@every_way
def test_members_that_work_side_by_side_keep_their_own_rounds(way, provider, traces):
    provider.play(asking("delegate_task_to_members", task="Look."))
    provider.script = lambda asked: one_round(asked) if "search" in asked.tools else Reply()
    finish(way, team(build(name="ann"), build(name="bob"), mode="broadcast"), TASK)
    assert [(each["total.model_calls"], each["total.tool_calls"]) for each in traces.of("step")] == [(2, 1), (2, 1)]
    assert outcome(traces) == "completed"


@every_way
def test_a_members_pause_suspends_its_team(way, provider, traces):
    provider.script = delegating
    desk = team(build([tool(requires_confirmation=True)(search)]), db=InMemoryDb())
    finish(way, desk, TASK, session_id="chat-7")
    paused = desk.get_last_run_output("chat-7")
    paused.requirements[0].confirm()
    finish(way, desk, paused, requirements=paused.requirements, method="continue_run")
    assert traces.of("tool_call")[-1].name == "execute_tool search"
    assert top(traces) == [
        *("invoke_workflow desk [suspended]", "  step clerk [suspended]"),
        *("invoke_workflow desk", "  step clerk"),
    ]


@every_way
@pytest.mark.parametrize(("done", "expected"), [(True, "completed"), (False, "iteration_limit")])
def test_a_team_with_tasks_ends_at_its_goal_or_its_limit(done, expected, way, provider, traces):
    provider.play(asking("create_task", title="Look."), Reply())
    if done:
        provider.play(asking("mark_all_complete", summary="Done."))
    finish(way, team(mode="tasks", max_iterations=2), TASK)
    assert outcome(traces) == expected


@every_way
def test_a_member_that_is_given_a_task_is_a_step(way, provider, traces):
    def script(asked):
        task_ids = re.findall(r"\[([0-9a-f]{8})\]", json.dumps(asked.messages))
        if "search" in asked.tools or asked.rounds > 1:
            return Reply()
        return asking("execute_task", task_id=task_ids[0], member_id="clerk")

    provider.play(asking("create_task", title="Look."))
    provider.script = script
    finish(way, team(mode="tasks"), TASK)
    assert top(traces) == ["invoke_workflow desk", "  step clerk"]


@every_way
def test_a_workflows_agents_are_its_steps(way, provider, traces):
    provider.script = one_round
    finish(way, workflow(step("ann"), workflows.Parallel(step("bob"), step("cy"))), TASK)
    assert sorted(top(traces)) == ["  step ann", "  step bob", "  step cy", "invoke_workflow desk"]
    assert {(each["total.model_calls"], each["total.tool_calls"]) for each in traces.of("step")} == {(2, 1)}
    traces.check_bill(provider)


@every_way
def test_a_workflows_steps_share_its_budget(way, provider, traces):
    traces.instrument(budgets=[cap(model_calls=1)])
    finish(way, workflow(step("ann"), step("bob")), TASK)
    assert (len(provider.requests), outcome(traces)) == (1, "budget_exhausted")


def test_a_workflow_that_raises_for_a_refusal_has_its_report(provider, traces):
    traces.instrument(budgets=[cap(model_calls=1)])
    with pytest.raises(RuntimeError) as raised:
        workflow(step("ann"), step("bob", HumanReview(on_error="fail"))).run(TASK)
    assert (outcome(traces), spanledger.report_of(raised.value).usage.model_calls) == ("budget_exhausted", 1)


def faulty(step_input):
    raise KeyError("a private key")


@every_way
@pytest.mark.parametrize(("position", "expected"), [(0, "completed"), (1, "failed")])
def test_a_workflow_that_skips_a_failed_step_fails_if_that_was_its_last(position, expected, way, provider, traces):
    steps = [step("ann")]
    steps.insert(position, workflows.Step(name="faulty", executor=faulty, max_retries=0))
    finish(way, workflow(*steps), TASK)
    assert outcome(traces) == expected


@every_way
def test_a_workflow_that_waits_for_a_review_is_suspended(way, provider, traces):
    desk = workflow(step("ann"), step("bob", HumanReview(requires_confirmation=True)), db=InMemoryDb())
    finish(way, desk, TASK, session_id="chat-7")
    paused = desk.get_last_run_output("chat-7")
    paused.step_requirements[0].confirm()
    finish(way, desk, paused, method="continue_run")
    assert top(traces) == ["invoke_workflow desk [suspended]", "  step ann", "invoke_workflow desk", "  step bob"]
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"chat-7"}


@every_way
@pytest.mark.parametrize(("wanted", "expected"), [(None, "completed"), (2, "completed"), (3, "iteration_limit")])
def test_a_loop_ends_at_its_condition_or_its_limit(wanted, expected, way, provider, traces):
    condition = wanted and (lambda outputs: len(provider.requests) >= wanted)
    finish(way, workflow(workflows.Loop(steps=[step("ann")], end_condition=condition, max_iterations=2)), TASK)
    assert (len(traces.of("step")), outcome(traces)) == (2, expected)


@every_way
def test_a_workflow_that_its_own_agent_runs_is_one_turn(way, provider, traces):
    def script(asked):
        return asking("run_workflow") if "run_workflow" in asked.tools and not asked.rounds else Reply()

    provider.script = script
    guide = workflows.WorkflowAgent(model=model())
    finish(way, workflow(step("ann"), agent=guide, db=InMemoryDb()), TASK)
    assert (len(traces.of("turn")), outcome(traces)) == (1, "completed")
    traces.check_bill(provider)
