# needs: hermes-agent[anthropic]>=0.19
"""Hermes Agent, as a library and by its commands."""

import contextvars
import importlib
import json
import os
import sys
import threading

import cli_apps
import pytest
from conversations import NAME, cap, check_prompts, last_prompt
from framework_contract import ANSWER, TASK, Contract, asking, broken, endless, outcome, search, shape
from hermes_home import HOME, QUIET, SETTINGS, configure, endpoint, turn_away_questions
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._core.errors import STOPPED

run_agent = pytest.importorskip("run_agent")
registry = importlib.import_module("tools.registry").registry
hermes_state = importlib.import_module("hermes_state")
session_context = importlib.import_module("gateway.session_context")

WAIT_S = 60  # Only a hang reaches it.
CHILD_TASK = "a private errand"


class RunFailedError(Exception):
    """What these tests raise for a result that says that the run has failed."""


@pytest.fixture(autouse=True)
def hermes_settings(provider, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # Hermes puts the files that describe its working folder into the prompt.
    monkeypatch.setenv("HOME", str(tmp_path))  # Its tools start a login shell.
    turn_away_questions(provider)
    configure()


def build(tools=(search,), toolsets=(), kind=None, **options):
    """Return an agent that has these functions as its tools, beside those of Hermes's own `toolsets`."""
    toolsets = list(toolsets)
    for function in tools:
        name = function.__name__
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
        schema = {"name": name, "description": "Helps.", "parameters": parameters}
        registry.register(name, f"our_{name}", schema, lambda args, function=function, **_: function(**args))
        toolsets.append(f"our_{name}")

    options = {**endpoint(), "model": "gpt-4o", "max_iterations": 10, "tool_delay": 0, "quiet_mode": True, **options}
    return (kind or run_agent.AIAgent)(enabled_toolsets=toolsets, **options)


def answer_of(result):
    if result.get("failed"):
        raise RunFailedError(result["error"])
    return result["final_response"]


def nested_turns(traces):
    return [(turn.name, turn.get("failure.reason") or turn["outcome"]) for turn in traces.of("turn") if turn["depth"]]


class TestContract(Contract):
    entries = ("whole", "streamed")
    refusal = "RunFailedError"

    def agent(self, tools, name="clerk", limit=None):
        configure()  # One of the tests runs this in a process of its own.
        return build(tools, kind=type(name, (run_agent.AIAgent,), {}), max_iterations=limit or 10)

    def conversation(self, agent):
        history = []

        async def say(text):
            result = agent.run_conversation(text, conversation_history=list(history))
            history[:] = result["messages"]
            answer_of(result)

        return say

    def as_tool(self, agent):
        def helper(query):
            return answer_of(agent.run_conversation(query))

        return helper

    def whole(self, agent):
        return answer_of(agent.run_conversation(TASK))

    def streamed(self, agent):
        pieces = []
        answer_of(agent.run_conversation(TASK, stream_callback=pieces.append))
        return "".join(pieces).strip()

    def test_a_stop_budget_binds_the_whole_run(self, entry, provider, traces):
        """Hermes returns the refusal's text, so the report comes from a turn around the run."""
        traces.instrument(budgets=[cap(model_calls=2)])
        provider.script = endless
        with spanledger.turn("request") as turn, pytest.raises(RunFailedError, match=NAME):
            entry(self.agent([search]))
        assert (len(provider.requests), outcome(traces)) == (2, "budget_exhausted")
        assert turn.report.usage.model_calls == 2

    def test_a_tools_error_is_on_its_span(self, provider, traces):
        """Hermes has turned the exception into a result before we see it."""
        provider.play(asking("broken"), self.answer())
        self.run(self.agent([broken]))
        tool = traces.named("execute_tool broken")
        assert (tool["outcome"], tool["error.type"], outcome(traces)) == ("failed", "tool_error", "completed")


@pytest.fixture(params=["chat_completions", "anthropic_messages", "codex_responses"])
def mode(request, provider):
    """The options that make an agent speak one of Hermes's wire formats."""
    if request.param == "anthropic_messages":
        return {"api_mode": request.param, "base_url": provider.url, "model": "claude-sonnet-4-5"}
    return {"api_mode": request.param}


class TestWireFormats:
    def test_a_run_is_one_turn(self, mode, provider, traces):
        provider.play(asking("search"), Reply())
        assert build(**mode).chat(TASK) == ANSWER
        turn = traces.named("invoke_agent hermes")
        assert (turn["outcome"], turn["total.model_calls"], turn["total.tool_calls"]) == ("completed", 2, 1)
        assert not any(span.get("inferred") for span in traces.spans)
        traces.check_bill(provider)

    def test_the_summary_at_the_limit_is_billed_and_completes_nothing(self, mode, provider, traces):
        provider.script = endless
        assert build(max_iterations=2, **mode).chat(TASK) == ANSWER
        assert (outcome(traces), len(provider.bill)) == ("iteration_limit", 3)
        traces.check_bill(provider)

    def test_a_refusal_is_tried_once_and_the_conversation_goes_on(self, mode, provider, traces):
        agent = build(**mode)
        traces.instrument(budgets=[cap(model_calls=1)])
        provider.play(asking("search"))
        result = agent.run_conversation(TASK)
        assert NAME in result["error"]
        assert [call["outcome"] for call in traces.of("model_call")] == ["completed", "incomplete"]

        assert answer_of(agent.run_conversation("Go on.", conversation_history=result["messages"])) == ANSWER
        assert "a private result" in last_prompt(provider)
        check_prompts(provider)

    @pytest.mark.parametrize(
        "options", [{"api_mode": "codex_app_server"}, {"provider": "copilot-acp"}], ids=["codex", "copilot"]
    )
    def test_a_run_that_is_left_to_another_program_is_not_exact(self, options, traces, monkeypatch, tmp_path):
        # Neither program is started, even where it is installed.
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("HERMES_COPILOT_ACP_COMMAND", str(tmp_path / "absent"))
        configure(agent={**SETTINGS["agent"], "api_max_retries": 1})
        build(**options).run_conversation(TASK)
        turn = traces.one("turn")
        assert (turn["total.model_calls"], turn["total.exact"]) == (0, False)


class TestEndings:
    def test_an_answer_in_the_last_iteration_is_completed(self, provider, traces):
        provider.play(asking("search"), Reply())
        build(max_iterations=2).chat(TASK)
        assert outcome(traces) == "completed"

    def test_a_run_after_one_at_the_limit_is_judged_afresh(self, provider, traces):
        agent = build(max_iterations=1)
        provider.play(asking("search"))
        agent.chat(TASK)
        agent.chat(TASK)
        assert [turn["outcome"] for turn in traces.of("turn")] == ["incomplete", "completed"]

    def test_a_limit_that_is_reached_with_no_summary_is_a_limit(self, provider, traces):
        provider.play(asking("search"), Reply(text=""))
        build(max_iterations=2).chat(TASK)
        assert (outcome(traces), len(provider.bill)) == ("iteration_limit", 2)

    def test_an_interrupt_in_a_tool_cancels_the_turn(self, provider, traces):
        def search(query):
            agent.interrupt()
            return "a private result"

        agent = build([search])
        provider.play(asking("search"))
        assert agent.run_conversation(TASK)["interrupted"]
        assert (outcome(traces), traces.one("turn")["error.type"]) == ("cancelled", "agent_interrupted")

    def test_an_interrupt_in_a_reply_cancels_the_turn_and_counts_the_call(self, provider, traces):
        agent = build()
        readers = []

        def interrupt(piece):
            readers.append(threading.current_thread())
            agent.interrupt()

        has_returned = threading.Event()
        provider.play(Reply(stall=lambda: has_returned.wait(WAIT_S)))
        assert agent.run_conversation(TASK, stream_callback=interrupt)["interrupted"]
        has_returned.set()
        readers[0].join(WAIT_S)  # Hermes does not wait for the thread that reads the reply.
        assert (outcome(traces), traces.one("turn")["total.exact"]) == ("cancelled", False)
        assert traces.one("model_call")["usage.source"] == "estimated"

    def test_a_providers_error_fails_the_turn_with_its_type(self, provider, traces):
        provider.play(asking("search"), Reply(status=400))
        assert build().run_conversation(TASK)["failed"]
        assert (outcome(traces), traces.one("turn")["error.type"]) == ("failed", "openai.BadRequestError")

    def test_an_answer_that_is_continued_to_its_end_is_completed(self, provider, traces):
        provider.play(Reply(text="The first half", truncated=True), Reply())
        build().chat(TASK)
        assert (outcome(traces), len(provider.bill)) == ("completed", 2)

    def test_a_model_that_stays_silent_has_not_completed(self, provider, traces):
        provider.script = lambda asked: Reply(text="")
        result = build().run_conversation(TASK)
        assert (result["completed"], outcome(traces)) == (True, "stopped_early")
        traces.check_bill(provider)

    def test_an_answer_beside_a_note_to_itself_is_completed(self, provider, traces):
        call = {"index": 0, "id": "call-1", "type": "function", "function": {"name": "todo", "arguments": "{}"}}
        choice = {"index": 0, "delta": {"content": ANSWER, "tool_calls": [call]}, "finish_reason": "tool_calls"}
        stream = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
        provider.play(Reply(body=stream.encode()), Reply(text=""))
        result = build(toolsets=["todo"]).run_conversation(TASK)
        assert (result["turn_exit_reason"], outcome(traces)) == ("fallback_prior_turn_content", "completed")

    def test_a_model_that_keeps_naming_unknown_tools_has_not_completed(self, provider, traces):
        provider.script = lambda asked: asking("zzz")
        assert build().run_conversation(TASK)["partial"]
        assert outcome(traces) == "stopped_early"

    def test_the_guard_against_loops_is_an_iteration_limit(self, provider, traces):
        configure(tool_loop_guardrails={"hard_stop_enabled": True, "hard_stop_after": {"exact_failure": 2}})
        provider.script = lambda asked: asking("broken")
        result = build([broken]).run_conversation(TASK)
        assert (result["completed"], outcome(traces)) == (True, "iteration_limit")
        assert traces.one("budget")["budget.dimension"] == "tool_repeats"

    def test_an_error_in_the_loop_fails_the_turn_and_its_text_is_not_exported(self, provider, traces):
        class Faulty(run_agent.AIAgent):
            def _execute_tool_calls(self, *args):
                raise KeyError("a private key")

        provider.script = endless
        result = build(kind=Faulty, max_iterations=2).run_conversation(TASK)
        assert (result["completed"], outcome(traces)) == (True, "failed")
        assert "private" not in "".join(span.raw.to_json() for span in traces.spans)


class TestTools:
    @pytest.fixture
    def two_reads(self, tmp_path):
        """A reply whose tools Hermes runs side by side."""
        for name in "ab":
            (tmp_path / name).write_text(f"the text of {name}")
        return Reply(tools=[("read_file", {"path": str(tmp_path / name)}) for name in "ab"])

    def test_tools_that_run_side_by_side_have_one_span_each(self, two_reads, provider, traces):
        provider.play(two_reads, Reply())
        build(toolsets=["file"]).chat(TASK)
        assert shape(traces)[2:-1] == ["  tool_round", "    execute_tool read_file", "    execute_tool read_file"]
        assert [(tool["outcome"], tool.get("inferred")) for tool in traces.of("tool_call")] == [("completed", None)] * 2

    def test_a_refused_tool_leaves_the_result_of_the_one_beside_it(self, two_reads, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=1)])
        provider.play(two_reads)
        history = json.dumps(build(toolsets=["file"]).run_conversation(TASK)["messages"])
        assert (history.count("the text of"), history.count(STOPPED), outcome(traces)) == (1, 1, "budget_exhausted")

    def test_a_run_goes_on_after_one_of_the_loops_own_tools_is_refused(self, provider, traces):
        traces.instrument(budgets=[cap(tool_calls=0, when={"gen_ai.tool.name": "todo"})])
        provider.play(Reply(tools=[("todo", {}), "search"]), Reply())
        assert build(toolsets=["todo"]).chat(TASK) == ANSWER
        assert STOPPED in last_prompt(provider)
        assert "a private result" in last_prompt(provider)
        check_prompts(provider)

    def test_the_tools_that_a_script_calls_stand_under_it(self, provider, traces):
        script = "from hermes_tools import terminal\nprint(terminal('echo $((6 * 7))'))"
        provider.play(asking("execute_code", code=script), Reply())
        build(toolsets=["code_execution", "terminal"]).chat(TASK)
        assert shape(traces)[3:-1] == ["    execute_tool execute_code", "      execute_tool terminal"]
        assert "42" in last_prompt(provider)


def delegating(children=1, child_rounds=1):
    """Return the script of a parent that delegates once, and of children that search."""

    def script(asked):
        if "delegate_task" in asked.tools and not asked.rounds:
            return asking("delegate_task", tasks=[{"goal": f"{CHILD_TASK} {number}"} for number in range(children)])
        if CHILD_TASK in asked.question and asked.rounds < child_rounds:
            return endless(asked)
        return Reply()

    return script


def run_waiting_for_children(agent):
    """Run an agent as Hermes's one-shot command does. Elsewhere its children work in the background."""

    def run():
        session_context.declare_stateless_channel()
        return agent.run_conversation(TASK)

    return contextvars.copy_context().run(run)


class TestDelegation:
    @pytest.mark.parametrize("children", [1, 3])
    def test_each_child_is_a_turn_under_the_tool(self, children, provider, traces):
        provider.script = delegating(children)
        run_waiting_for_children(build(toolsets=["delegation"], session_id="ours"))
        below = traces.named("execute_tool delegate_task").below()
        assert [span.name for span in below].count("invoke_agent hermes subagent") == children
        assert (outcome(traces), len(provider.bill)) == ("completed", 2 + 2 * children)
        assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"ours"}
        traces.check_bill(provider)

    def test_a_child_at_its_own_limit_is_incomplete_and_its_parent_goes_on(self, provider, traces):
        configure(delegation={"max_iterations": 2})
        provider.script = delegating(child_rounds=99)
        run_waiting_for_children(build(toolsets=["delegation"]))
        assert nested_turns(traces) == [("invoke_agent hermes subagent", "iteration_limit")]
        assert outcome(traces) == "completed"

    def test_children_share_their_parents_budget(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=4)])
        provider.script = delegating(children=3, child_rounds=99)
        result = run_waiting_for_children(build(toolsets=["delegation"]))
        assert (len(provider.bill), outcome(traces)) == (4, "budget_exhausted")
        assert NAME not in json.dumps(result["messages"])

    def test_a_child_that_outlives_its_parent_draws_on_its_budget_and_reports_none_of_it(self, provider, traces):
        parent_has_ended = threading.Event()
        script = delegating(child_rounds=99)

        def children_last(asked):
            reply = script(asked)
            if CHILD_TASK in asked.question:
                reply.wait = lambda: parent_has_ended.wait(WAIT_S)
            return reply

        traces.instrument(budgets=[cap(model_calls=4)])
        provider.script = children_last
        assert build(toolsets=["delegation"]).chat(TASK) == ANSWER
        parent_has_ended.set()

        completions = importlib.import_module("tools.process_registry").process_registry.completion_queue
        for_the_model = json.dumps(completions.get(timeout=WAIT_S))
        assert STOPPED in for_the_model
        assert NAME not in for_the_model
        assert (len(provider.bill), outcome(traces)) == (4, "completed")
        assert nested_turns(traces) == [("invoke_agent hermes subagent", "budget_exhausted")]


class TestRecovery:
    @pytest.fixture
    def fallback(self):
        return {"fallback_model": {**endpoint(), "model": "gpt-4o-mini"}}

    def test_a_fallback_that_answers_completes_the_turn(self, fallback, provider, traces):
        provider.play(Reply(status=400), Reply())
        assert build(**fallback).chat(TASK) == ANSWER
        assert [asked.model for asked in provider.requests] == ["gpt-4o", "gpt-4o-mini"]
        assert outcome(traces) == "completed"

    def test_a_fallback_takes_over_from_a_model_that_is_refused(self, fallback, provider, traces):
        traces.instrument(budgets=[cap(model_calls=0, when={"gen_ai.request.model": "gpt-4o"})])
        assert build(**fallback).chat(TASK) == ANSWER
        assert ([asked.model for asked in provider.requests], outcome(traces)) == (["gpt-4o-mini"], "completed")

    def test_a_refused_turn_leaves_the_agent_on_its_model(self, fallback, provider, traces):
        agent = build(**fallback)
        traces.instrument(budgets=[cap(model_calls=1)])
        provider.play(asking("search"))
        agent.chat(TASK)
        agent.chat(TASK)
        assert [call["gen_ai.request.model"] for call in traces.of("model_call")] == ["gpt-4o"] * 3

    @pytest.mark.parametrize("name", ["rate limit", "context length", "insufficient credits"])
    def test_a_refusal_is_not_taken_for_the_error_that_its_words_suggest(self, name, provider, traces):
        traces.instrument(budgets=[Budget(name=name, model_calls=0, action="stop")])
        result = build().run_conversation(TASK)
        assert name in result["error"]
        assert (len(traces.of("model_call")), outcome(traces)) == (1, "budget_exhausted")

    def test_a_refused_summary_at_the_limit_leaves_nothing_of_the_budget_in_the_history(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=1)])
        provider.script = endless
        history = json.dumps(build(max_iterations=1).run_conversation(TASK)["messages"])
        assert STOPPED in history
        assert NAME not in history
        assert outcome(traces) == "budget_exhausted"


def long_history():
    """Return a conversation whose middle Hermes summarises, once a reply shows that the context is nearly full."""
    history = []
    for number in range(30):
        history.append({"role": "user", "content": f"Question {number}."})
        history.append({"role": "assistant", "content": f"Fact {number}. " + "More words. " * 400})
    return history


FILLS_THE_CONTEXT = Reply(tools=["search"], input=120_000)


class TestSideWork:
    def test_compression_is_billed_to_the_turn_and_keeps_the_conversation(self, provider, traces, tmp_path):
        configure(compression={"in_place": False})
        agent = build(session_id="first", session_db=hermes_state.SessionDB(tmp_path / "sessions.db"))
        provider.play(FILLS_THE_CONTEXT, Reply(text="A summary."), Reply())
        result = agent.run_conversation(TASK, conversation_history=long_history())
        assert "A summary." in last_prompt(provider)
        assert agent.session_id != "first"

        agent.run_conversation("Go on.", conversation_history=result["messages"])
        assert [turn["total.model_calls"] for turn in traces.of("turn")] == [3, 1]
        assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"first"}
        traces.check_bill(provider)

    def test_a_refused_compression_drops_no_message(self, provider, traces):
        traces.instrument(budgets=[cap(model_calls=1)])
        provider.play(FILLS_THE_CONTEXT)
        history = json.dumps(build().run_conversation(TASK, conversation_history=long_history())["messages"])
        assert [call["outcome"] for call in traces.of("model_call")] == ["completed", "incomplete", "incomplete"]
        assert history.count("More words.") == 30 * 400
        assert NAME not in history

    def test_a_background_review_stands_under_the_turn_and_does_not_decide_it(self, provider, traces):
        configure(skills={"creation_nudge_interval": 1})
        provider.play(asking("search"), Reply(), Reply(status=400))
        build(toolsets=["skills"]).chat(TASK)
        for thread in threading.enumerate():
            if thread.name == "bg-review":
                thread.join(WAIT_S)
        assert (outcome(traces), nested_turns(traces)) == ("completed", [("invoke_agent hermes review", "failed")])

    def test_a_session_is_a_conversation_with_one_budget(self, provider, traces):
        traces.instrument(budgets=[cap(per="gen_ai.conversation.id", model_calls=1)])
        for session in ("a", "b", "a"):
            build(session_id=session).chat(TASK)
        turns = [(turn["gen_ai.conversation.id"], turn["outcome"]) for turn in traces.of("turn")]
        assert turns == [("a", "completed"), ("b", "completed"), ("a", "incomplete")]


def planning(rounds):
    def script(asked):
        if asked.tools and asked.rounds < rounds:
            return asking("todo", todos=[{"id": str(asked.rounds), "content": "a private plan", "status": "pending"}])
        return Reply()

    return script


HERMES = cli_apps.SCRIPTS / "hermes"
CHAT = (HERMES, "chat", "--quiet", "--query", TASK, "--toolsets", "todo")
ONE_SHOT = (HERMES, "-z", TASK, "--toolsets", "todo")


class TestCommands:
    @pytest.fixture
    def launch(self, provider, tmp_path, monkeypatch):
        """Return a function that runs a command, and gives its exit code and the number of turns of each outcome."""
        for name in set(os.environ) - {"PATH", "XDG_STATE_HOME", "SSL_CERT_DIR", *provider.environment}:
            monkeypatch.delenv(name)  # Hermes would use any provider for which it finds a key.
        env = {**QUIET, "HOME": str(tmp_path), "HERMES_HOME": str(HOME)}

        def launch(*arguments):
            out = tmp_path / "trace"
            ended = cli_apps.run("--fail-incomplete", "--out", out, *arguments, env=env)
            report = json.loads(cli_apps.plainly(cli_apps.SPANLEDGER, "report", out, "--json").out)
            assert report["total"]["input_tokens"] == sum(reply.input for reply in provider.bill)
            assert "private" not in out.read_text()
            assert "supported one" not in ended.err
            return ended.code, {name: count for name, count in report["turns"].items() if count}

        return launch

    def test_chat_succeeds_when_it_finishes(self, launch, provider):
        provider.script = planning(rounds=2)
        assert launch(*CHAT) == (0, {"completed": 1})

    def test_chat_fails_at_its_limit(self, launch, provider):
        provider.script = planning(rounds=99)
        assert launch(*CHAT, "--max-turns", "2") == (3, {"incomplete": 1})

    def test_one_shot_is_stopped_by_a_total(self, launch, provider):
        provider.script = planning(rounds=99)
        assert launch("--total", "model_calls=2", *ONE_SHOT) == (3, {"incomplete": 1})
        assert len(provider.bill) == 2

    def test_the_agents_module_can_be_run_as_a_script(self, launch, provider):
        provider.script = planning(rounds=99)
        options = {"query": TASK, "model": "gpt-4o", "max_turns": 1, "enabled_toolsets": "todo", **endpoint()}
        del options["provider"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        assert launch(sys.executable, "-m", "run_agent", *flags) == (3, {"incomplete": 1})

    def test_an_apps_own_modules_with_the_same_names_are_left_alone(self, tmp_path):
        cli_apps.app(tmp_path, "NAME = 'ours'", name="agent.py")
        cli_apps.app(tmp_path, "class AIAgent:\n    def run_conversation(self): return 42", name="run_agent.py")
        source = "import spanledger, agent, run_agent; print(agent.NAME, run_agent.AIAgent().run_conversation())"
        assert cli_apps.run("--quiet", *cli_apps.app(tmp_path, source)) == (0, "ours 42\n", "")
