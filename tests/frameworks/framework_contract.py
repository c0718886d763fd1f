"""What holds for every framework. Its test class inherits these tests, and says how to build and run an agent."""

import asyncio
import contextlib
import inspect
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
from conversations import NAME, cap, check_prompts, last_prompt
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._cli.check import describe_missing_targets
from spanledger._core.errors import STOPPED
from spanledger._operations import state

TASK, ANSWER = "a private task", "Here is the answer."
# What is refused, with the limits that refuse it and the tool that is asked for beside `book`.
REFUSED = {
    "the next call": ({"model_calls": 1}, "search"),
    "a call in a tool": ({"model_calls": 1}, "summarise"),
    "an agent in a tool": ({"model_calls": 1}, "helper"),
    "a tool": ({"tool_calls": 1}, "search"),
    "a round": ({"tool_rounds": 0}, "search"),
}
SELF_TRACED = """
import importlib, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from framework_contract import summarise

trace.set_tracer_provider(TracerProvider())
tests = importlib.import_module(sys.argv[1]).TestContract()
tests.trace_itself()
tests.run(tests.agent([summarise]))
"""


def search(query: str) -> str:
    """Search.

    Args:
        query: what to look for
    """
    return "a private result"


def summarise(query: str) -> str:
    """Summarise with a model.

    Args:
        query: what to summarise
    """
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": query}]}
    return requests.post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json=body).json()["id"]


def broken(query: str) -> str:
    """Fail.

    Args:
        query: anything
    """
    raise KeyError("a private key")


def asking(name, **arguments):
    return Reply(tools=[(name, arguments or {"query": "anything"})])


def endless(asked):
    """Its arguments change, as some frameworks stop an agent that repeats itself."""
    return asking("search", query=str(len(asked.messages))) if "search" in asked.tools else Reply()


def run(entry, *args, **options):
    return asyncio.run(entry(*args, **options)) if inspect.iscoroutinefunction(entry) else entry(*args, **options)


async def last_of(events):
    return [event async for event in events][-1]


def outcome(traces):
    """Of the one outermost turn: its reason, or else its outcome."""
    (turn,) = [turn for turn in traces.of("turn") if turn["depth"] == 0]
    return turn.get("failure.reason") or turn["outcome"]


def shape(traces):
    """The outline, with every main model call as `call`."""
    lines = [line.replace("generate_content gemini-2.5-flash", "chat gpt-4o") for line in traces.outline()]
    return [line if "mini" in line else line.replace("chat gpt-4o", "call") for line in lines]


class Contract:
    entries = ()  # names of methods that take an agent, run it on TASK and return its answer
    refusal = "BudgetExhausted"  # the class that a refusal reaches the app as
    cut_off = "output_truncated"  # the outcome after such an answer, unless it raises an error of no particular kind
    scope = "spanledger"  # how the name of its own tracer begins, if it has one
    keeps_failed_runs = True  # whether its history has what a run did before it raised
    delegated = "query"  # the argument of an agent that is a tool

    def agent(self, tools, name="clerk", limit=None):
        raise NotImplementedError

    def as_tool(self, agent):
        """A tool named `helper` that runs it."""
        raise NotImplementedError

    def conversation(self, agent):
        """Return an async function that sends the agent one message, and keeps the history as its apps do."""
        raise NotImplementedError

    def answer(self, **fields):
        return Reply(**fields)

    def trace_itself(self):
        """Turn on its own OpenTelemetry spans, if they need more than a global provider."""

    def run(self, agent):
        return run(getattr(self, self.entries[0]), agent)

    @pytest.fixture
    def entry(self, request):
        return getattr(self, request.param)

    def pytest_generate_tests(self, metafunc):
        if "entry" in metafunc.fixturenames:
            metafunc.parametrize("entry", self.entries, indirect=True)

    def test_a_run_is_one_turn_named_for_its_agent(self, entry, provider, traces):
        provider.play(asking("search"), asking("summarise"), Reply(), self.answer())
        assert run(entry, self.agent([search, summarise])) == ANSWER
        assert shape(traces) == [
            "invoke_agent clerk",
            *("  call", "  tool_round", "    execute_tool search"),
            *("  call", "  tool_round", "    execute_tool summarise", "      chat gpt-4o-mini"),
            "  call",
        ]
        assert not any(span.get("inferred") or "private" in repr(span) for span in traces.spans)
        assert not state.open_operations
        assert spanledger.current_turn() is None
        traces.check_bill(provider)

    def test_the_tools_of_one_reply_share_a_round(self, provider, traces):
        provider.play(Reply(tools=[("search", {"query": "a"}), ("search", {"query": "b"})]), self.answer())
        self.run(self.agent([search]))
        turn = traces.one("turn")
        assert (turn["total.tool_rounds"], turn["total.tool_calls"], turn["outcome"]) == (1, 2, "completed")

    def test_a_stop_budget_binds_the_whole_run(self, entry, provider, traces):
        traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
        provider.script = endless
        with pytest.raises(Exception, match=r".") as raised:
            run(entry, self.agent([search]))
        assert type(raised.value).__name__ == self.refusal
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")
        assert spanledger.report_of(raised.value).usage.model_calls == 2

    def test_a_stop_budget_refuses_a_tool_before_it_runs(self, provider, traces):
        traces.instrument(budgets=[Budget(tool_calls=1, action="stop")])
        provider.play(asking("search"), asking("summarise"), self.answer())
        with pytest.raises(Exception, match=r".") as raised:
            self.run(self.agent([search, summarise]))
        assert type(raised.value).__name__ == self.refusal
        assert "gpt-4o-mini" not in [asked.model for asked in provider.requests]
        assert (traces.named("execute_tool summarise")["failure.reason"], outcome(traces)) == ("budget_exhausted",) * 2

    def test_a_limit_on_repeats_refuses_only_the_same_call_again(self, provider, traces):
        traces.instrument(budgets=[Budget(tool_repeats=0, action="stop")])
        provider.play(*(Reply(tools=[("search", {"query": query})]) for query in "aba"), self.answer())
        with pytest.raises(Exception, match=r".") as raised:
            self.run(self.agent([search]))
        assert type(raised.value).__name__ == self.refusal
        assert (traces.one("turn")["total.tool_calls"], outcome(traces)) == (2, "budget_exhausted")

    @pytest.mark.parametrize("refused", REFUSED)
    async def test_a_conversation_goes_on_after_a_refusal(self, refused, provider, traces):
        limits, second = REFUSED[refused]
        ran = []

        def book(query: str) -> str:
            """Book.

            Args:
                query: what to book
            """
            ran.append(query)
            time.sleep(0.05)  # So the other tool is refused while this one runs, where they run side by side.
            return "a booking"

        tools = [book, search, summarise, self.as_tool(self.agent([search], "helper"))]
        say = self.conversation(self.agent(tools))
        provider.script = lambda asked: self.answer()
        await say("My name is Ada.")

        traces.clear()
        traces.instrument(budgets=[cap(**limits)])
        arguments = {self.delegated if second == "helper" else "query": "b"}
        provider.play(Reply(tools=[("book", {"query": "a"}), (second, arguments)]))
        with pytest.raises(Exception, match=r".") as raised:
            await say(TASK)
        assert NAME in str(raised.value)
        assert outcome(traces) == "budget_exhausted"

        traces.clear()
        traces.instrument(budgets=[cap(model_calls=50)])
        await say("Go on.")
        assert outcome(traces) == "completed"
        check_prompts(provider)
        assert "Ada" in last_prompt(provider)
        if self.keeps_failed_runs:
            assert TASK in last_prompt(provider)
            assert last_prompt(provider).count("a booking") == len(ran)

    def test_a_run_that_goes_on_without_one_model_is_told_nothing_of_the_budget(self, provider, traces):
        def careful(query: str) -> str:
            """Summarise, or say why not.

            Args:
                query: what to summarise
            """
            try:
                return summarise(query)
            except Exception as error:
                return f"Not done: {error}"

        traces.instrument(budgets=[cap(model_calls=0, when={"gen_ai.request.model": "gpt-4o-mini"})])
        provider.play(asking("careful"), self.answer())
        assert self.run(self.agent([careful])) == ANSWER
        assert f"Not done: {STOPPED}" in last_prompt(provider)
        check_prompts(provider)

    def test_each_run_has_a_budget_of_its_own(self, provider, traces):
        traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
        for number in range(3):
            provider.play(asking("search", query=str(number)), self.answer())
            self.run(self.agent([search]))
        assert [(turn["outcome"], turn["depth"]) for turn in traces.of("turn")] == [("completed", 0)] * 3

    def test_its_step_limit_is_an_iteration_limit(self, entry, provider, traces):
        provider.script = endless
        with contextlib.suppress(Exception):
            run(entry, self.agent([search], limit=2))
        assert outcome(traces) == "iteration_limit"
        assert [span["budget.name"] for span in traces.of("budget")] == ["iteration_limit"]
        traces.check_bill(provider)

    def test_a_providers_error_fails_the_turn(self, entry, provider, traces):
        provider.script = lambda asked: Reply(status=400)
        with pytest.raises(Exception, match=r"."):
            run(entry, self.agent([search]))
        assert outcome(traces) == "failed"

    def test_an_answer_that_was_cut_off_is_not_completed(self, provider, traces):
        provider.script = lambda asked: self.answer(truncated=True)
        with contextlib.suppress(Exception):
            self.run(self.agent([search]))
        assert outcome(traces) == self.cut_off

    def test_a_call_that_was_written_as_its_name_is_not_exported(self, provider, traces):
        provider.play(Reply(tools=['search(customer="Zorblatt")']), self.answer())
        with contextlib.suppress(Exception):  # Some frameworks raise for a tool that they do not know.
            self.run(self.agent([search]))
        assert traces.of("model_call")
        assert "zorblatt" not in "".join(span.raw.to_json() for span in traces.spans).lower()

    def test_a_tools_error_is_on_its_span(self, provider, traces):
        provider.play(asking("broken"), self.answer())
        expected = "failed"
        with contextlib.suppress(KeyError):
            self.run(self.agent([broken]))
            expected = "completed"
        tool = traces.named("execute_tool broken")
        assert (tool["outcome"], tool["error.type"], outcome(traces)) == ("failed", "KeyError", expected)

    def test_an_agent_in_a_tool_is_a_turn_under_that_tool(self, provider, traces):
        provider.play(asking("helper", **{self.delegated: "x"}), asking("search"), self.answer(), self.answer())
        self.run(self.agent([self.as_tool(self.agent([search], "helper"))]))
        assert shape(traces) == [
            *("invoke_agent clerk", "  call", "  tool_round", "    execute_tool helper", "      invoke_agent helper"),
            *("        call", "        tool_round", "          execute_tool search", "        call"),
            "  call",
        ]
        assert len({span.get("gen_ai.conversation.id") for span in traces.spans}) == 1
        traces.check_bill(provider)

    def test_an_agent_in_a_tool_draws_on_the_budgets_above(self, provider, traces):
        traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
        provider.play(asking("helper", **{self.delegated: "x"}))
        provider.script = endless
        with contextlib.suppress(Exception):
            self.run(self.agent([self.as_tool(self.agent([search], "helper"))]))
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")

    def test_the_apps_own_turn_keeps_its_conversation_and_hears_the_outcome(self, entry, provider, traces):
        provider.play(asking("search"), self.answer())
        with spanledger.turn("request", conversation_id="ours") as turn:
            run(entry, self.agent([search]))
        assert (turn.report.outcome, turn.report.usage.model_calls) == ("completed", 2)
        assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"ours"}

    def test_its_own_spans_double_no_total(self, provider, tmp_path):
        provider.play(asking("summarise"), Reply(), self.answer())
        command, out = Path(sys.executable).with_name("spanledger"), tmp_path / "trace"
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        app = [sys.executable, "-c", SELF_TRACED, type(self).__module__]
        subprocess.run([command, "run", "--quiet", "--out", out, *app], env=env, check=True)
        report = json.loads(subprocess.check_output([command, "report", out, "--json"]))
        (turn,), billed = report["most_costly_turns"], sum(reply.input for reply in provider.bill)
        assert (report["total"]["input_tokens"], report["total"]["model_calls"]) == (billed, 3)
        assert (turn["input_tokens"], turn["outcome"]) == (billed, "completed")
        assert f'"name":"{self.scope}' in out.read_text().replace(" ", "")

    def test_without_the_instrumentor_the_bill_still_holds(self, provider, traces, monkeypatch):
        spanledger.uninstrument()
        monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_frameworks")
        traces.instrument()
        provider.play(asking("search"), self.answer())
        assert self.run(self.agent([search])) == ANSWER
        spanledger.uninstrument()
        assert {turn.name for turn in traces.of("turn")} == {"invoke_agent loop"}
        traces.check_bill(provider)

    def test_all_that_we_patch_is_there(self, provider, traces, caplog):
        provider.play(self.answer())
        self.run(self.agent([search]))
        assert [*describe_missing_targets(), *(record for record in caplog.messages if "supported one" in record)] == []
