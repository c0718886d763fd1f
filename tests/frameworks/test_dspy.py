# needs: dspy numpy optuna
"""DSPy's agents and programs, and its evaluations and optimisers under a budget."""

import asyncio
import copy
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from conversations import NAME, cap, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, broken, endless, outcome, search, shape, summarise
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._core.errors import STOPPED

dspy = pytest.importorskip("dspy")

SIGNATURE = "question -> answer"
UNREADABLE = [Reply(text="<next_th")] * 2  # DSPy asks once more, for JSON.
RLM_APP = """
import dspy

def search(query: str) -> str:
    return "a result"

dspy.configure(lm=dspy.LM("openai/gpt-4o", cache=False))
dspy.RLM("question -> answer", tools=[search], interpreter_factory=dspy.LocalInterpreter)(question="Why?")
"""


@pytest.fixture(autouse=True)
def lm(provider):
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    model = dspy.LM("openai/gpt-4o", cache=False, num_retries=0)
    dspy.configure(lm=model)
    yield model
    model.close()


def fields(**values):
    """Return a reply in the format of DSPy's default adapter."""
    return Reply(text="\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in values.items()))


def submit(**options):
    return Reply(tools=[("submit", {"answer": ANSWER})], **options)


def submits_when_forced(asked):
    return submit() if "No turns remain" in json.dumps(asked.messages[-1]) else endless(asked)


def total(**limits):
    return Budget(name=NAME, per="all", action="stop", **limits)


def examples(count):
    return [dspy.Example(question=f"question {n}", answer=ANSWER).with_inputs("question") for n in range(count)]


def is_right(example, prediction, *others):
    return float(prediction.answer == example.answer)


async def streamed(program, **options):
    items = [item async for item in dspy.streamify(program, **options)(question=TASK)]
    return items[-1].answer


class TestContract(Contract):
    entries = ("called", "awaited", "streamed", "streamed_async", "streamed_sync")

    def agent(self, tools, name="clerk", limit=None):
        agent = dspy.ReAct(dspy.make_signature(SIGNATURE, signature_name=name), tools, max_iters=limit or 10)
        agent.set_lm(dspy.settings.lm or dspy.LM("openai/gpt-4o", cache=False))  # One test has a process of its own.
        return agent

    def as_tool(self, agent):
        def helper(query: str) -> str:
            """Ask the helper."""
            return agent(question=query).answer

        return helper

    def conversation(self, agent):
        history = dspy.History(messages=[])

        async def say(text):
            await agent.acall(question=text, history=history)

        return say

    def answer(self, **options):
        return submit(**options)

    def called(self, agent):
        return agent(question=TASK).answer

    async def awaited(self, agent):
        return (await agent.acall(question=TASK)).answer

    async def streamed(self, agent):
        return await streamed(agent)

    async def streamed_async(self, agent):
        return await streamed(agent, is_async_program=True)

    def streamed_sync(self, agent):
        return list(dspy.streamify(agent, async_streaming=False)(question=TASK))[-1].answer


class TestReAct:
    @pytest.mark.parametrize("model", ["openai/gpt-4o", "anthropic/claude-haiku-4-5", "gemini/gemini-2.5-flash"])
    def test_a_run_has_the_same_tree_in_each_wire_format(self, model, provider, traces):
        provider.play(asking("search"), submit())
        other_lm = dspy.LM(model, model_type="chat", api_base=f"{provider.url}/v1", api_key="unused", cache=False)
        with dspy.context(lm=other_lm):
            dspy.ReAct(SIGNATURE, [search])(question=TASK)
        other_lm.close()
        kinds = [span["kind"] for span in traces.spans]
        assert kinds == ["turn", "model_call", "tool_round", "tool_call", "model_call"]
        assert outcome(traces) == "completed"
        traces.check_bill(provider)

    def test_an_answer_that_is_forced_at_the_limit_is_incomplete(self, provider, traces):
        provider.script = submits_when_forced
        assert dspy.ReAct(SIGNATURE, [search], max_iters=9)(question=TASK, max_iters=2).answer == ANSWER
        turn = traces.one("turn")
        assert (turn.name, turn["failure.reason"], turn["budget.max"]) == ("invoke_agent ReAct", "iteration_limit", 2)

    def test_a_submit_in_the_last_iteration_is_completed(self, provider, traces):
        provider.play(asking("search"), submit())
        dspy.ReAct(SIGNATURE, [search], max_iters=2)(question=TASK)
        assert outcome(traces) == "completed"

    def test_an_answer_that_is_forced_after_an_unreadable_reply_is_incomplete(self, provider, traces):
        provider.play(*UNREADABLE, submit())
        assert dspy.ReAct(SIGNATURE, [search])(question=TASK).termination_reason == "forced_submit"
        assert outcome(traces) == "stopped_early"

    def test_a_model_that_asks_for_no_more_tools_has_finished(self, provider, traces):
        provider.play(asking("search"), fields(next_thought="I know enough."), submit())
        assert dspy.ReAct(SIGNATURE, [search])(question=TASK).termination_reason == "forced_submit"
        assert outcome(traces) == "completed"

    def test_tools_that_are_asked_for_in_text_share_a_round(self, provider, traces):
        def written(*calls):
            tool_calls = [{"name": name, "args": arguments} for name, arguments in calls]
            return Reply(text=json.dumps({"next_thought": "Go.", "tool_calls": {"tool_calls": tool_calls}}))

        provider.play(written(("search", {"query": "a"}), ("search", {"query": "b"})))
        provider.play(written(("submit", {"answer": ANSWER})))
        with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=False)):
            dspy.ReAct(SIGNATURE, [search])(question=TASK)
        assert shape(traces) == [
            "invoke_agent ReAct",
            "  call",
            "  tool_round",
            *["    execute_tool search"] * 2,
            "  call",
        ]

    def test_a_tool_budget_does_not_refuse_the_answer(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=1, tool_rounds=1)])
        provider.play(asking("search"), submit())
        dspy.ReAct(SIGNATURE, [search])(question=TASK)
        assert outcome(traces) == "completed"

    def test_a_tools_error_is_shown_to_the_model_as_before(self, provider, traces):
        def outer(query: str) -> str:
            try:
                return dspy.Tool(broken)(query=query)
            except KeyError as error:
                raise RuntimeError("not found") from error

        def prompt_after_the_error():
            provider.play(Reply(tools=["outer"], call_ids=["same"]), submit())
            dspy.ReAct(SIGNATURE, [outer])(question=TASK)
            return last_prompt(provider)

        traced = prompt_after_the_error()
        spanledger.uninstrument()
        assert "a private key" in traced
        assert traced == prompt_after_the_error()

    def test_a_refused_tool_leaves_only_a_neutral_sentence_in_the_history(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=0)])
        provider.play(asking("search"))
        history = dspy.History(messages=[])
        with pytest.raises(BudgetExhausted):
            dspy.ReAct(SIGNATURE, [search])(question=TASK, history=history)
        (result,) = history.messages[0]["tool_calls"].tool_call_results.tool_call_results
        assert result.value == f"Execution error in search: {STOPPED}"

    def test_a_subclass_that_tries_again_has_one_turn_and_one_budget(self, provider, traces):
        class Stubborn(dspy.ReAct):
            def forward(self, **inputs):
                try:
                    return super().forward(**inputs)
                except BudgetExhausted:
                    return super().forward(**inputs)

        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        with pytest.raises(BudgetExhausted):
            Stubborn(SIGNATURE, [search])(question=TASK)
        assert (traces.one("turn").name, len(provider.requests)) == ("invoke_agent Stubborn", 2)

    def test_a_run_from_the_cache_costs_nothing(self, provider, traces, lm):
        agent = dspy.ReAct(SIGNATURE, [search])
        agent.set_lm(lm.copy(cache=True))
        provider.play(asking("search"), submit())
        agent(question=TASK)

        traces.clear()
        traces.instrument(budgets=[cap(model_calls=0)])
        assert agent(question=TASK).answer == ANSWER
        assert shape(traces) == ["invoke_agent ReAct", "  tool_round", "    execute_tool search"]

    async def test_a_cancelled_run_is_cancelled(self, provider, traces):
        running = asyncio.Event()

        async def wait(query: str) -> str:
            running.set()
            await asyncio.Event().wait()

        provider.play(asking("wait"))
        task = asyncio.create_task(dspy.ReAct(SIGNATURE, [wait]).acall(question=TASK))
        await running.wait()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert outcome(traces) == "cancelled"

    @pytest.mark.parametrize("is_async", [False, True])
    async def test_a_run_whose_stream_the_app_leaves_is_cancelled(self, is_async, provider, traces):
        left = threading.Event()
        provider.play(Reply(text="<next_thought>" + "a word " * 40, stall=lambda: left.wait(60)))
        stream = dspy.streamify(dspy.ReAct(SIGNATURE, [search]), is_async_program=is_async)

        first_chunk = asyncio.Event()

        async def read():
            async for _ in stream(question=TASK):
                first_chunk.set()

        reader = asyncio.create_task(read())
        await first_chunk.wait()
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)
        left.set()
        async with asyncio.timeout(60):
            while not traces.of("turn"):
                await asyncio.sleep(0.01)
        assert (outcome(traces), len(provider.requests)) == ("cancelled", 1)


class TestRLM:
    def agent(self, tools=(), **options):
        return dspy.RLM(SIGNATURE, tools=list(tools), interpreter_factory=dspy.LocalInterpreter, **options)

    def code(self, lines):
        return fields(plan="Go.", code=f"```python\n{lines}\n```")

    def run(self, agent, is_async):
        return asyncio.run(agent.acall(question=TASK)) if is_async else agent(question=TASK)

    @pytest.mark.parametrize("is_async", [False, True])
    def test_a_run_is_one_turn_with_the_tools_that_its_code_calls(self, is_async, provider, traces):
        provider.play(self.code("search('a')\nsummarise('b')"), Reply(), self.code("SUBMIT('done')"))
        assert self.run(self.agent([search, summarise]), is_async).answer == "done"
        assert shape(traces) == [
            *("invoke_agent RLM", "  call", "  tool_round", "    execute_tool search"),
            *("    execute_tool summarise", "      chat gpt-4o-mini", "  call"),
        ]
        traces.check_bill(provider)

    @pytest.mark.parametrize("is_async", [False, True])
    def test_an_answer_that_is_extracted_at_the_limit_is_incomplete(self, is_async, provider, traces):
        provider.play(self.code("print(1)"), fields(answer=ANSWER))
        assert self.run(self.agent(max_iters=1), is_async).answer == ANSWER
        assert outcome(traces) == "iteration_limit"

    def test_a_query_by_its_code_is_charged_but_does_not_decide_the_outcome(self, provider, traces):
        provider.play(self.code("SUBMIT(llm_query_batched(['a', 'b'])[0])"), *[Reply(truncated=True)] * 2)
        self.agent()(question=TASK)
        assert (outcome(traces), traces.one("turn")["total.model_calls"]) == ("completed", 3)

    def test_a_refused_query_is_not_shown_to_the_model(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=0, when={"gen_ai.request.model": "gpt-4o-mini"})])
        provider.play(self.code("llm_query('a')"), self.code("SUBMIT('done')"))
        self.agent(sub_lm=dspy.LM("openai/gpt-4o-mini", cache=False))(question=TASK)
        assert STOPPED in last_prompt(provider)
        assert NAME not in last_prompt(provider)

    def test_an_agent_in_the_sandbox_is_counted_once_in_the_hosts_turn(self, provider, tmp_path):
        sub_agent = f"import dspy\nSUBMIT(dspy.ReAct({SIGNATURE!r}, [search])(question='a').answer)"
        provider.play(self.code(sub_agent), asking("search"), submit())
        command = Path(sys.executable).with_name("spanledger")
        out = tmp_path / "trace"
        subprocess.run([command, "run", "--quiet", "--out", out, sys.executable, "-c", RLM_APP], check=True)
        report = json.loads(subprocess.check_output([command, "report", out, "--json"]))
        assert (sum(report["turns"].values()), report["total"]["model_calls"], report["total"]["exact"]) == (1, 3, True)
        assert out.read_text().count("execute_tool search") == 1

    def test_a_refusal_in_the_sandbox_of_a_flex_reaches_the_app(self, provider, traces):
        traces.instrument(budgets=[total(model_calls=0)])
        with pytest.raises(BudgetExhausted, match=NAME):
            dspy.Flex(SIGNATURE, interpreter_factory=dspy.LocalInterpreter)(question=TASK)


class Pipeline(dspy.Module):
    def __init__(self, max_iters=10):
        self.researcher = dspy.ReAct(SIGNATURE, [search], max_iters=max_iters)
        self.reviewers = [dspy.ReAct(SIGNATURE, [search])]
        self.write = dspy.Predict(SIGNATURE)

    def forward(self, question):
        notes = self.researcher(question=question).answer
        review = self.reviewers[0](question=notes).answer
        return self.write(question=review)


class TestPrograms:
    def test_a_program_that_holds_agents_is_a_workflow_with_them_as_steps(self, provider, traces):
        class Service(dspy.Module):
            def __init__(self):
                self.pipelines = {"default": Pipeline()}
                self.itself = self

            def forward(self, question):
                return self.pipelines["default"](question=question)

        provider.play(asking("search"), submit(), submit(), fields(answer=ANSWER))
        Service()(question=TASK)
        assert shape(traces) == [
            *("invoke_workflow Service", "  step pipelines"),
            *("    step researcher", "      call", "      tool_round", "        execute_tool search", "      call"),
            *("    step reviewers", "      call"),
            "    call",
        ]
        traces.check_bill(provider)

    def test_a_program_of_predictors_is_no_turn(self, provider, traces):
        provider.play(fields(plan="Go.", answer=ANSWER))
        dspy.ChainOfThought(SIGNATURE)(question=TASK)
        assert shape(traces) == ["call"]

    def test_a_budget_binds_the_whole_program(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = lambda asked: submit()
        with pytest.raises(BudgetExhausted):
            Pipeline()(question=TASK)
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    @pytest.mark.parametrize(
        ("first", "reason"), [([asking("search")], "iteration_limit"), (UNREADABLE, "stopped_early")]
    )
    def test_a_program_that_goes_on_with_a_forced_answer_is_incomplete(self, first, reason, provider, traces):
        provider.play(*first, submit(), submit(), fields(answer=ANSWER))
        assert Pipeline(max_iters=1)(question=TASK).answer == ANSWER
        assert outcome(traces) == reason

    def test_a_program_whose_agent_raises_at_its_limit_is_at_that_limit(self, provider, traces):
        provider.script = endless
        with pytest.raises(ValueError, match="no submit call"):
            Pipeline(max_iters=1)(question=TASK)
        assert outcome(traces) == "iteration_limit"

    @pytest.mark.parametrize(("best", "expected"), [("submit", "completed"), ("forced_submit", "iteration_limit")])
    def test_the_best_of_several_tries_has_the_ending_of_that_try(self, best, expected, provider, traces):
        def reward(inputs, prediction):
            return float(prediction.termination_reason == best)

        provider.play(asking("search"), submit(), submit())
        dspy.BestOfN(dspy.ReAct(SIGNATURE, [search], max_iters=1), N=2, reward_fn=reward, threshold=2)(question=TASK)
        assert [step["outcome"] for step in traces.of("step")] == ["incomplete", "completed"]
        assert outcome(traces) == expected

    def test_tries_that_all_fail_are_not_completed(self, provider, traces):
        provider.script = endless
        agent = dspy.ReAct(SIGNATURE, [search], max_iters=1)
        assert dspy.BestOfN(agent, N=1, reward_fn=lambda inputs, prediction: 1, threshold=1)(question=TASK) is None
        assert outcome(traces) == "stopped_early"

    def test_a_program_can_be_copied_saved_and_loaded(self, provider, traces, tmp_path):
        Pipeline().save(tmp_path, save_program=True)
        loaded = dspy.load(tmp_path, allow_pickle=True)
        provider.play(submit(), submit(), fields(answer=ANSWER))
        assert copy.deepcopy(loaded)(question=TASK).answer == ANSWER
        assert outcome(traces) == "completed"


def evaluate(program, count=6, threads=1):
    return dspy.Evaluate(devset=examples(count), metric=is_right, num_threads=threads)(program).score


def judged(example, prediction, trace=None):
    return dspy.Predict(SIGNATURE)(question="Is it right?").answer == ANSWER


BATCHES = {
    "Evaluate": lambda program: evaluate(program),
    "Evaluate in threads": lambda program: evaluate(program, count=40, threads=4),
    "Module.batch": lambda program: program.batch(examples(6), num_threads=2, disable_progress_bar=True),
    "BestOfN": lambda program: dspy.BestOfN(program, 6, lambda inputs, prediction: 0, 1)(question=TASK),
    "Refine": lambda program: dspy.Refine(program, 6, lambda inputs, prediction: 0, 1)(question=TASK),
    "BootstrapFewShot": lambda program: dspy.BootstrapFewShot(is_right).compile(program, trainset=examples(6)),
    "a judge's last call": lambda program: dspy.BootstrapFewShot(judged, max_bootstrapped_demos=2).compile(
        program, trainset=examples(2)
    ),
    "BootstrapRS": lambda program: dspy.BootstrapFewShotWithRandomSearch(is_right, num_threads=2).compile(
        program, trainset=examples(6)
    ),
    "MIPROv2": lambda program: dspy.MIPROv2(is_right, num_threads=2).compile(program, trainset=examples(6)),
    "SIMBA": lambda program: dspy.SIMBA(metric=is_right, bsize=4, num_threads=2).compile(program, trainset=examples(6)),
    "GEPA": lambda program: dspy.GEPA(
        lambda gold, pred, trace=None, pred_name=None, pred_trace=None: 0.0,
        max_metric_calls=1000,
        reflection_lm=dspy.settings.lm,
        reflection_minibatch_size=1,
        num_threads=1,
    ).compile(program, trainset=examples(2)),
}


class TestBatches:
    @pytest.fixture(autouse=True)
    def answers(self, provider):
        def script(asked):
            """Fill in each field that the prompt lists as an output."""
            outputs = re.search(r"Your output fields are:(.*?)Output format", json.dumps(asked.body))
            names = re.findall(r"\d\. `(\w+)`", outputs[1]) if outputs else []
            return fields(**{name: "{}" if "advice" in name else ANSWER for name in names})

        provider.script = script

    @pytest.mark.parametrize("batch", BATCHES)
    def test_a_batch_stops_at_a_shared_budget_and_raises_its_refusal(self, batch, provider, traces):
        traces.instrument(budgets=[total(model_calls=3)])
        with pytest.raises(BudgetExhausted, match=NAME):
            BATCHES[batch](dspy.Predict(SIGNATURE))
        refused = [call for call in traces.of("model_call") if call["outcome"] == "incomplete"]
        assert len(provider.requests) == 3
        assert len(refused) <= 4  # Each thread may have had one call refused.

    def test_a_batch_that_fits_is_as_before(self, provider, traces):
        traces.instrument(budgets=[total(model_calls=6)])
        assert evaluate(dspy.Predict(SIGNATURE), threads=3) == 100
        assert not traces.of("turn")
        traces.check_bill(provider)

    def test_a_batch_stops_at_the_budget_of_the_turn_around_it(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        with pytest.raises(BudgetExhausted), spanledger.turn("evaluation"):
            evaluate(dspy.Predict(SIGNATURE))
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    def test_an_example_that_spends_its_own_budget_fails_alone(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = lambda asked: endless(asked) if "question 0" in asked.question else submit()
        assert evaluate(dspy.ReAct(SIGNATURE, [search]), count=4) == 75
        assert [turn["outcome"] for turn in traces.of("turn")] == ["incomplete", *["completed"] * 3]

    def test_a_tenants_budget_stops_a_batch_only_if_the_whole_batch_is_that_tenants(self, provider, traces):
        def ask(tenant):
            with spanledger.turn("job", attributes={"tenant.id": tenant}):
                return dspy.Predict(SIGNATURE)(question=TASK).answer

        traces.instrument(budgets=[Budget(per="tenant.id", model_calls=1, action="stop")])
        jobs = [(ask, (tenant,)) for tenant in ("acme", "acme", "globex")]
        assert dspy.Parallel(num_threads=1, disable_progress_bar=True)(jobs) == [ANSWER, None, ANSWER]
        with pytest.raises(BudgetExhausted), spanledger.turn("all", attributes={"tenant.id": "initech"}):
            evaluate(dspy.Predict(SIGNATURE))

    def test_a_refusal_that_the_app_catches_stops_nothing(self, provider, traces):
        class Thrifty(dspy.Module):
            def __init__(self):
                self.ask = dspy.Predict(SIGNATURE)

            def forward(self, question):
                try:
                    return self.ask(question=question)
                except BudgetExhausted:
                    return self.ask(question=question, lm=dspy.LM("openai/gpt-4o-mini", cache=False))

        traces.instrument(budgets=[total(model_calls=1, when={"gen_ai.request.model": "gpt-4o"})])
        assert evaluate(Thrifty(), count=4, threads=2) == 100

    def test_several_tries_of_an_agent_share_a_budget(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        with pytest.raises(BudgetExhausted):
            BATCHES["BestOfN"](dspy.ReAct(SIGNATURE, [search]))
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")
