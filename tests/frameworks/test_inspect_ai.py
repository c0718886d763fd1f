# needs: inspect-ai openai anthropic
"""Inspect: its agents on their own, and the samples of its evals."""

import asyncio
import functools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from conversations import NAME, cap, check_prompts, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, broken, endless, outcome, search, shape, summarise
from scripted_provider import Reply

import spanledger
from spanledger._core.errors import STOPPED
from spanledger._operations import state

inspect_ai = pytest.importorskip("inspect_ai")
anyio = pytest.importorskip("anyio")
agents = pytest.importorskip("inspect_ai.agent")
approval = pytest.importorskip("inspect_ai.approval")
dataset = pytest.importorskip("inspect_ai.dataset")
models = pytest.importorskip("inspect_ai.model")
scorers = pytest.importorskip("inspect_ai.scorer")
solvers = pytest.importorskip("inspect_ai.solver")
tooling = pytest.importorskip("inspect_ai.tool")
util = pytest.importorskip("inspect_ai.util")

MODEL = "openai/gpt-4o"
SUBMIT = asking("submit", answer="done")
GRADER = "openai/gpt-4o-mini"
CLAUDE = "anthropic/claude-sonnet-4-5"
BATCH_RESULT = {
    "type": "succeeded",
    "message": {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-sonnet-4-5",
        "content": [{"type": "text", "text": ANSWER}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 100, "output_tokens": 5},
    },
}
TASK_FILE = """
from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample

@task
def quiz():
    return Task([Sample("a private easy one"), Sample("a private hard one")], solver=react(), message_limit=6)
"""


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Keep Inspect's logs, cache and state in the test's folder, and its display and control socket off."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith("INSPECT_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.setenv("INSPECT_EVAL_CTL_SERVER", "false")


def model(name=MODEL, **options):
    """Return a model with a client of its own, as each test has another provider."""
    return models.get_model(name, memoize=False, **options)


def as_async(function):
    """Return a sync function as a tool that Inspect may run beside others. Its own tools pass unchanged."""
    if getattr(function, "__module__", "").startswith("inspect_ai"):
        return function

    @functools.wraps(function)
    async def execute(query: str) -> str:
        if asyncio.iscoroutinefunction(function):
            return await function(query)
        return await asyncio.to_thread(function, query)

    return tooling.ToolDef(execute, function.__name__, "A tool.", {"query": "anything"}, parallel=True).as_tool()


def react(tools=(search,), name="clerk", **options):
    options = {"submit": False, "model": model(), **options}
    return agents.react(name=name, description="Helps.", prompt=None, tools=list(map(as_async, tools)), **options)


def looping(tools=(search,), name="clerk"):
    """Return a custom agent. Unlike `react`, it can run outside an eval."""

    async def execute(state):
        while True:
            state.output = await chosen.generate(state.messages, offered)
            state.messages.append(state.output.message)
            if not state.output.message.tool_calls:
                return state
            results, _ = await models.execute_tools(state.messages, offered)
            state.messages.extend(results)

    chosen = model()
    offered = list(map(as_async, tools))
    return agents.agent(name=name, description="Helps.")(lambda: execute)()


def plain(tools=(search,), **options):
    return [solvers.use_tools(list(map(as_async, tools))), solvers.generate(**options)]


def task(solver, samples=1, name="clerk", **options):
    questions = [dataset.Sample(f"{TASK} {number}", target="done") for number in range(samples)]
    return inspect_ai.Task(questions, solver=solver, name=name, **options)


def evaluate(solver, samples=1, scorer=None, **options):
    options = {"model": model(), **options}
    (log,) = inspect_ai.eval(task(solver, samples, scorer=scorer), ctl_server=False, **options)
    return log


def as_solver(function):
    """Return a function of a sample's state as a solver."""

    async def solve(sample, generate):
        await function(sample)
        return sample

    return solvers.solver(name="custom")(lambda: solve)()


def outcomes(traces):
    return sorted(turn.get("failure.reason") or turn["outcome"] for turn in traces.of("turn") if turn["depth"] == 0)


def one_round(last):
    return lambda asked: last if asked.rounds else asking("search")


async def hang(query: str) -> str:
    await anyio.sleep_forever()


class TestContract(Contract):
    entries = ("alone", "in_an_eval")
    delegated = "input"

    def agent(self, tools, name="clerk", limit=None):
        self.limit = limit
        return looping(tools, name)

    def as_tool(self, agent):
        return agents.as_tool(agent)

    def conversation(self, agent):
        history = []

        @agents.agent(name="clerk")
        def remembering():
            async def execute(conversation):
                try:
                    return await agent(conversation)
                finally:
                    history[:] = conversation.messages

            return execute

        return lambda text: agents.run(remembering(), [*history, models.ChatMessageUser(content=text)])

    async def alone(self, agent):
        result, _ = await agents.run(agent, TASK, limits=[util.turn_limit(self.limit)])
        return result.output.completion

    def in_an_eval(self, agent):
        return evaluate(agent, turn_limit=self.limit, debug_errors=True).samples[0].output.completion


class TestSamples:
    @pytest.mark.parametrize("solver", ["react", "basic_agent"])
    def test_a_sample_that_is_urged_on_and_submits_is_one_completed_turn(self, solver, provider, traces):
        provider.play(asking("search"), Reply(), SUBMIT)
        log = evaluate(react(submit=True) if solver == "react" else solvers.basic_agent(tools=[as_async(search)]))
        assert shape(traces) == [
            *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool search", "  call", "  call")
        ]
        assert {span["gen_ai.conversation.id"] for span in traces.spans} == {log.samples[0].uuid}
        traces.check_bill(provider)

    async def test_concurrent_samples_and_epochs_have_a_turn_and_a_budget_each(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        all_began = threading.Barrier(6)
        provider.script = lambda asked: Reply() if asked.rounds else Reply(tools=["search"], wait=all_began.wait)
        (log,) = await inspect_ai.eval_async(task(plain(), 3), model(), epochs=2, max_connections=6, ctl_server=False)
        traced = {turn["gen_ai.conversation.id"]: sum(turn.tokens) for turn in traces.of("turn")}
        assert traced == {sample.uuid: sample.model_usage[MODEL].total_tokens for sample in log.samples}
        assert outcomes(traces) == ["completed"] * 6
        assert not state.open_operations
        traces.check_bill(provider)

    def test_a_turn_begins_when_its_sample_leaves_the_queue(self, provider, traces):
        evaluate(plain(), 2, max_samples=1)
        first, second = traces.of("turn")
        assert first.raw.end_time <= second.raw.start_time

    @pytest.mark.parametrize("wire", ["responses", "anthropic"])
    def test_other_wire_formats_have_the_same_tree(self, wire, provider, traces):
        chosen = model(responses_api=True) if wire == "responses" else model(CLAUDE)
        provider.play(asking("search"), SUBMIT)
        assert evaluate(react(submit=True, model=chosen), model=chosen).status == "success"
        assert provider.requests[0].path.startswith("/v1/responses" if wire == "responses" else "/v1/messages")
        assert [span["kind"] for span in traces.spans] == [
            *("turn", "model_call", "tool_round", "tool_call", "model_call")
        ]
        assert outcome(traces) == "completed"
        traces.check_bill(provider)

    @pytest.mark.parametrize(
        ("limit", "most", "dimension"),
        [("message", 4, "messages"), ("token", 100, "tokens"), ("turn", 2, "iterations"), ("cost", 1e-4, "cost_usd")],
    )
    def test_each_limit_on_spend_is_an_iteration_limit(self, limit, most, dimension, provider, traces):
        provider.script = endless
        prices = {MODEL: models.ModelCost(input=2.5, output=10, input_cache_write=0, input_cache_read=0)}
        log = evaluate(plain(), model_cost_config=prices, **{f"{limit}_limit": most})
        assert (log.samples[0].limit.type, outcome(traces)) == (limit, "iteration_limit")
        budget = traces.one("budget")
        assert (budget["budget.dimension"], budget["budget.max"]) == (dimension, most)

    @pytest.mark.parametrize("limit", ["time", "working"])
    def test_a_limit_on_time_is_no_cancellation(self, limit, provider, traces):
        provider.play(asking("hang"))
        log = evaluate(plain([hang]), **{f"{limit}_limit": 1})
        assert (log.samples[0].limit.type, outcome(traces)) == (limit, "iteration_limit")
        assert traces.one("budget")["budget.dimension"] == "seconds"

    def test_a_solvers_own_limit_is_an_iteration_limit(self, traces, provider):
        async def give_up(sample):
            raise util.LimitExceededError("custom", value=4, limit=3)

        evaluate(as_solver(give_up))
        assert (outcome(traces), traces.one("budget")["budget.used"]) == ("iteration_limit", 4)

    @pytest.mark.parametrize("error", [KeyError, TimeoutError])
    def test_an_error_that_inspect_only_logs_fails_the_turn(self, error, provider, traces):
        async def fail(sample):
            raise error

        assert evaluate([solvers.generate(), as_solver(fail)], fail_on_error=False).status == "success"
        assert (outcome(traces), traces.one("turn")["error.type"]) == ("failed", error.__name__)

    def test_a_failure_cancels_the_running_samples_and_begins_no_queued_one(self, provider, traces):
        other_began = asyncio.Event()

        async def solve(sample):
            if sample.sample_id == 1:
                await other_began.wait()
                raise KeyError
            other_began.set()
            await anyio.sleep_forever()

        log = evaluate(as_solver(solve), 9, max_samples=2)
        assert log.status == "error"
        assert outcomes(traces) == ["cancelled"] * (len(log.samples) - 1) + ["failed"]
        assert len(log.samples) < 9
        assert not state.open_operations

    def test_a_sample_that_an_approver_ends_is_cancelled(self, provider, traces):
        provider.play(asking("search"))
        evaluate(plain(), approval=[approval.ApprovalPolicy(approval.auto_approver("terminate"), "*")])
        assert (outcome(traces), traces.one("tool_call")["outcome"]) == ("cancelled", "cancelled")

    def test_a_tool_that_an_approver_rejects_had_no_effects(self, provider, traces):
        provider.play(asking("search"))
        evaluate(plain(), approval=[approval.ApprovalPolicy(approval.auto_approver("reject"), "*")])
        assert (outcome(traces), traces.one("tool_call").facts.effects) == ("completed", "none")

    def test_the_command_exits_with_3_for_a_sample_at_its_limit(self, provider, tmp_path):
        provider.script = lambda asked: SUBMIT if "easy" in asked.question else Reply()
        (tmp_path / "quiz.py").write_text(TASK_FILE)
        ours, theirs = (Path(sys.executable).with_name(name) for name in ("spanledger", "inspect"))
        command = [ours, "run", "--fail-incomplete", "--out", "trace", theirs, "eval", "quiz.py", "--model", MODEL]
        assert subprocess.run(command, check=False).returncode == 3
        report = json.loads(subprocess.check_output([ours, "report", "trace", "--json"]))
        assert (report["turns"]["completed"], report["turns"]["incomplete"]) == (1, 1)
        assert report["total"]["input_tokens"] == sum(reply.input for reply in provider.bill)
        assert "private" not in (tmp_path / "trace").read_text()


class TestSideCalls:
    @pytest.mark.parametrize(
        ("answer", "grade", "expected"),
        [(Reply(), Reply(truncated=True), "completed"), (Reply(truncated=True), Reply(), "output_truncated")],
    )
    def test_a_grader_is_counted_and_does_not_decide(self, answer, grade, expected, provider, traces):
        provider.play(answer, grade)
        evaluate(plain(), scorer=scorers.model_graded_qa(model=model(GRADER)))
        assert (outcome(traces), traces.one("turn")["total.model_calls"]) == (expected, 2)
        traces.check_bill(provider)

    @pytest.mark.parametrize("judge", ["another client", "an agent"])
    def test_a_custom_scorer_does_not_decide(self, judge, provider, traces):
        async def score(sample, target):
            if judge == "an agent":
                await agents.run(react(name="judge"), "Grade it.")
            else:
                await asyncio.to_thread(summarise, "Grade it.")
            return scorers.Score(value=1)

        provider.play(Reply(), Reply(truncated=True))
        evaluate(plain(), scorer=scorers.scorer([scorers.mean()], name="judge")(lambda: score)())
        assert outcome(traces) == "completed"
        traces.check_bill(provider)

    def test_the_grade_of_an_attempt_does_not_decide(self, provider, traces):
        provider.script = lambda asked: SUBMIT if asked.tools else Reply("GRADE: C", truncated=True)
        evaluate(react(submit=True, attempts=2), scorer=scorers.model_graded_qa(model=model(GRADER)))
        assert (outcome(traces), len(provider.requests)) == ("completed", 3)

    def test_a_call_that_the_solver_marks_as_a_helpers_does_not_decide(self, provider, traces):
        async def write_title(sample):
            with models.model_origin("helper"):
                await models.get_model().generate("A title, please.")

        provider.play(Reply(), Reply(truncated=True))
        evaluate([solvers.generate(), as_solver(write_title)])
        assert (outcome(traces), len(provider.requests)) == ("completed", 2)

    def test_a_scorers_error_fails_the_sample_as_it_does_in_the_log(self, provider, traces):
        provider.play(Reply(), Reply(status=403))
        log = evaluate(plain(), scorer=scorers.model_graded_qa(model=model(GRADER)), fail_on_error=False)
        assert (bool(log.samples[0].error), outcome(traces)) == (True, "failed")

    def test_the_log_names_the_budget_that_refused_a_grader(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=1)])
        log = evaluate(plain(), scorer=scorers.model_graded_qa(model=model(GRADER)), fail_on_error=False)
        assert NAME in log.samples[0].error.message
        assert (outcome(traces), len(provider.requests)) == ("budget_exhausted", 1)


class TestSubAgents:
    def test_a_handoff_is_a_turn_under_its_tool(self, provider, traces):
        provider.play(Reply(tools=[("transfer_to_helper", {})]), asking("search"), Reply(), SUBMIT)
        evaluate(react([agents.handoff(react(name="helper"))], submit=True))
        assert shape(traces) == [
            *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool transfer_to_helper"),
            *("      invoke_agent helper", "        call", "        tool_round", "          execute_tool search"),
            *("        call", "  call"),
        ]
        traces.check_bill(provider)

    @pytest.mark.parametrize(
        ("delegate", "call"),
        [(agents.handoff, ("transfer_to_helper", {})), (agents.as_tool, ("helper", {"input": "x"}))],
    )
    def test_a_sub_agents_own_limit_ends_only_its_turn(self, delegate, call, provider, traces):
        provider.play(Reply(tools=[call]))
        provider.script = endless
        evaluate(react([delegate(react(name="helper"), limits=[util.turn_limit(2)])]))
        assert traces.named("invoke_agent helper")["failure.reason"] == "iteration_limit"
        assert outcome(traces) == "completed"

    def test_a_samples_limit_that_is_reached_in_a_sub_agent_ends_both(self, provider, traces):
        provider.play(asking("helper", input="x"))
        provider.script = endless
        evaluate(react([agents.as_tool(react(name="helper"))]), token_limit=200)
        assert [turn["failure.reason"] for turn in traces.of("turn")] == ["iteration_limit"] * 2

    async def test_an_agents_time_limit_is_no_cancellation(self, provider, traces):
        provider.play(asking("hang"))
        _, limit = await agents.run(looping([hang]), TASK, limits=[util.time_limit(0.2)])
        assert (limit.type, outcome(traces)) == ("time", "iteration_limit")

    def test_agents_that_a_solver_runs_side_by_side_are_steps(self, provider, traces):
        async def solve(sample):
            await util.collect(*(agents.run(react(name=name), TASK) for name in ("ada", "bob")))

        provider.script = one_round(Reply())
        evaluate(as_solver(solve))
        steps = {step.name: (step["total.model_calls"], step["total.tool_calls"]) for step in traces.of("step")}
        assert (steps, outcome(traces)) == ({"step ada": (2, 1), "step bob": (2, 1)}, "completed")

    def test_a_bridged_clients_call_is_counted_once(self, provider, traces):
        import openai

        @agents.agent
        def bridged():
            async def execute(conversation):
                async with agents.agent_bridge(conversation) as bridge, openai.AsyncOpenAI() as client:
                    await client.chat.completions.create(model="inspect", messages=[{"role": "user", "content": TASK}])
                    return bridge.state

            return execute

        evaluate(bridged())
        assert shape(traces) == ["invoke_agent clerk", "  call"]
        traces.check_bill(provider)


class TestCache:
    def test_a_cached_run_is_free_and_keeps_its_rounds_and_its_ending(self, provider, traces):
        provider.script = lambda asked: Reply(truncated=True) if asked.rounds == 2 else asking("search")
        evaluate(plain(cache=True))
        paid = shape(traces)

        traces.clear()
        traces.instrument(budgets=[cap(model_calls=0)])
        evaluate(plain(cache=True))
        assert (shape(traces), outcome(traces), len(provider.requests)) == (paid, "output_truncated", 3)
        assert {call["usage.source"] for call in traces.of("model_call")} == {"cache"}
        assert (traces.one("turn").tokens, traces.one("turn")["total.model_calls"]) == ((0, 0), 0)


class TestBatches:
    def test_a_batch_is_charged_to_no_sample_and_leaves_each_inexact(self, provider, traces):
        def script(asked):
            if asked.path.endswith("/results"):
                rows = [
                    {"custom_id": sent["custom_id"], "result": BATCH_RESULT}
                    for sent in provider.requests[0].body["requests"]
                ]
                return Reply(body="\n".join(map(json.dumps, rows)).encode())
            status = "in_progress" if asked.body else "ended"
            counts = {"processing": 0, "succeeded": 2, "errored": 0, "canceled": 0, "expired": 0}
            batch = {"id": "msgbatch_1", "type": "message_batch", "created_at": "2026-01-01T00:00:00Z"}
            results_url = f"{provider.url}/v1/messages/batches/msgbatch_1/results"
            return Reply(
                body={**batch, "processing_status": status, "request_counts": counts, "results_url": results_url}
            )

        provider.script = script
        batch = models.BatchConfig(size=2, send_delay=600, tick=0.01)
        assert evaluate(plain(), 2, model=model(CLAUDE), batch=batch).status == "success"
        assert [(turn.tokens, turn["total.exact"]) for turn in traces.of("turn")] == [((0, 0), False)] * 2
        assert {call.parent for call in traces.of("model_call")} == {None}
        assert sum(call.tokens[0] for call in traces.of("model_call")) == 200


class TestRefusals:
    def test_a_shared_budgets_refusal_lets_the_admitted_calls_of_other_samples_finish(self, provider, traces):
        def outlast_the_refusal():
            while not traces.of("model_call"):  # The refused call is the first to end.
                time.sleep(0.01)
            time.sleep(0.3)  # Inspect would have cancelled this call by now.

        traces.instrument(budgets=[cap(model_calls=3, per="all")])
        provider.script = lambda asked: Reply(wait=outlast_the_refusal)
        assert evaluate(plain(), 6).status == "error"
        assert (len(provider.bill), outcomes(traces).count("budget_exhausted")) == (3, 3)
        traces.check_bill(provider)

    def test_a_refused_tool_lets_the_one_beside_it_finish(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=1)])
        provider.play(Reply(tools=["search", "search"]))
        (sample,) = evaluate(plain()).samples
        results = [message.error.message if message.error else message.text for message in sample.messages[-2:]]
        assert sorted(results) == [STOPPED, "a private result"]
        assert (len(provider.requests), outcome(traces)) == (1, "budget_exhausted")

    def test_a_model_may_fall_back_on_another_tool(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=0, when={"gen_ai.tool.name": "broken"})])
        provider.play(asking("broken"), asking("search"))
        assert evaluate(plain([broken, search])).samples[0].output.completion == ANSWER
        assert STOPPED in last_prompt(provider)
        assert outcome(traces) == "completed"
        check_prompts(provider)

    def test_a_model_that_insists_on_a_refused_tool_is_stopped(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=0, when={"gen_ai.tool.name": "search"})])
        provider.script = endless
        evaluate(plain())
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    def test_a_budget_on_tools_does_not_refuse_the_answer(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=1)])
        provider.play(asking("search"), SUBMIT)
        evaluate(react(submit=True))
        assert outcome(traces) == "completed"

    @pytest.mark.parametrize("name", [MODEL, CLAUDE])
    def test_a_refused_call_is_not_retried_by_the_model(self, name, provider, traces):
        traces.instrument(budgets=[cap(model_calls=0)])
        evaluate(plain(), model=model(name), max_retries=1)
        assert (len(traces.of("model_call")), outcome(traces)) == (1, "budget_exhausted")


class TestRetries:
    def test_a_call_that_succeeds_after_a_back_off_completes_the_sample(self, provider, traces):
        provider.play(Reply(status=500))
        evaluate(plain(), model=model(max_retries=0))
        assert shape(traces) == ["invoke_agent clerk", "  call [failed]", "  call"]

    def test_a_sample_that_succeeds_at_a_retry_is_one_completed_turn(self, provider, traces):
        provider.play(asking("search"), Reply(status=403), asking("search"))
        assert evaluate(plain(), retry_on_error=1).status == "success"
        assert (outcome(traces), traces.one("turn")["total.tool_calls"]) == ("completed", 2)
        traces.check_bill(provider)

    def test_a_retried_sample_gets_no_fresh_budget(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        evaluate(plain(), retry_on_error=2)
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    def run_set(self, **options):
        succeeded, _ = inspect_ai.eval_set(task(plain()), "set", model=model(), ctl_server=False, **options)
        return succeeded

    @pytest.mark.parametrize("immediate", [True, False])
    def test_an_eval_set_retries_a_failure_as_before(self, immediate, provider, traces):
        provider.play(Reply(status=403))
        assert self.run_set(retry_immediate=immediate, retry_wait=0.001)
        assert outcomes(traces) == ["completed", "failed"]

    @pytest.mark.parametrize("immediate", [True, False])
    def test_an_eval_set_leaves_a_refused_task_for_its_next_call(self, immediate, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        assert not self.run_set(retry_immediate=immediate, retry_wait=0.001)
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

        traces.clear()
        provider.play(Reply(status=403), Reply())
        assert self.run_set(retry_immediate=immediate, retry_wait=0.001)
        assert outcomes(traces) == ["completed", "failed"]


def test_an_eval_in_the_apps_turn_draws_on_its_budget(provider, traces):
    with spanledger.turn("nightly", budget=cap(model_calls=2)) as turn:
        evaluate(plain(), 3, max_samples=1, fail_on_error=False)
    assert (len(provider.requests), turn.report.outcome) == (2, "incomplete")
