"""The app behaves as before, and the patches go on and come off cleanly."""

import copy
import gc
import importlib
import inspect
import pickle
import re
import subprocess
import sys
import weakref
from functools import reduce

import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware, after_agent
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_drivers import ainvoke, astream, atokens, events_v2, invoke, main_drivers, over, stream, tokens
from langchain_models import each_model, gpt, mini, other
from langchain_parts import QUESTION, agent, as_tool, ask, counts, each_loop, raising
from opentelemetry.instrumentation.utils import suppress_instrumentation
from scripted_provider import Reply, agent_script
from tracing import Traces

import spanledger
from spanledger._adapters.langchain import TABLE
from spanledger._grouping import inferred
from spanledger._operations import state
from spanledger._support.targets import is_expected


def find(module, name):
    return reduce(getattr, name.split("."), importlib.import_module(module))


@pytest.mark.parametrize(
    ("module", "name"), [(t.module, name) for t in filter(is_expected, TABLE) for name in t.names.split()]
)
def test_each_target_exists_keeps_its_shape_and_is_restored(module, name):
    def shape(function):
        tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        return [test(function) for test in tests], list(inspect.signature(function).parameters)

    original = find(module, name)
    Traces().instrument()
    assert find(module, name) is not original
    assert shape(find(module, name)) == shape(original)
    spanledger.uninstrument()
    assert find(module, name) is original


class Recorder(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *args, **kwargs: self.events.append((name, kwargs.get("name")))
        return super().__getattribute__(name)


def steady(value):
    """What is left of a result without the ids and times that differ from run to run."""
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|0x[0-9a-f]+", "", repr(value))
    return re.sub(r"(reply|call|request)-\d+", "", text)


def check_unchanged(provider, app, given, drive):
    def run():
        recorder = Recorder()
        return steady(drive(app, given, {"callbacks": [recorder]})), recorder.events

    provider.script = lambda asked: Reply(tools=asked.tools[: 1 - asked.rounds], input=50)
    before, traces = run(), Traces()
    traces.instrument()
    assert run() == before
    assert before[1]
    assert traces.of("model_call")


@each_model
@over(invoke, ainvoke, stream, astream, events_v2)
def test_a_chain_gives_the_same_chunks_and_callbacks(provider, make, drive):
    check_unchanged(provider, make(provider), QUESTION, drive)
    spanledger.uninstrument()
    check_unchanged(provider, make(provider) | StrOutputParser(), QUESTION, drive)


@each_loop
@over(invoke, ainvoke, stream, astream, tokens, atokens)
def test_an_agent_gives_the_same_chunks_and_callbacks(provider, build, drive):
    check_unchanged(provider, build(), ask(), drive)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_chains_method_can_still_be_copied_and_pickled(traces, clone):
    chain = FakeListChatModel(responses=["hello"]) | StrOutputParser()
    assert clone(chain.invoke)(QUESTION) == "hello"
    assert traces.one("turn")["total.model_calls"] == 1


def test_a_tools_own_result_comes_back(traces):
    result = object()
    assert as_tool("search", lambda: result).invoke({"query": "anything"}) is result


@each_loop
@main_drivers
def test_what_was_built_and_used_before_instrumenting_is_traced(provider, build, drive):
    provider.script, app, traces = agent_script(rounds=1), build(), Traces()
    drive(app, ask())
    provider.bill.clear()
    traces.instrument()
    traces.instrument()
    drive(app, ask())
    assert counts(traces.one("turn")) == (2, 1, 1)
    traces.check_bill(provider)


@main_drivers
def test_nothing_is_traced_after_uninstrument(provider, traces, drive):
    provider.script, app = agent_script(rounds=1), agent(gpt(cache=InMemoryCache()))
    drive(app, ask())
    assert hasattr(InMemoryCache.lookup, "__wrapped__")
    spanledger.uninstrument()
    traces.clear()
    drive(app, ask("another question"))
    assert (traces.spans, hasattr(InMemoryCache.lookup, "__wrapped__")) == ([], False)


def test_a_run_in_flight_still_ends_after_uninstrument(provider, traces):
    provider.script = agent_script(rounds=1)
    agent(gpt(), [as_tool("search", lambda: spanledger.uninstrument() or "found")]).invoke(ask())
    assert [span["kind"] for span in traces.spans] == ["turn", "model_call", "tool_round", "tool_call"]


@each_loop
@main_drivers
def test_nothing_is_traced_under_suppress_instrumentation(provider, traces, build, drive):
    provider.script = agent_script(rounds=1)
    with suppress_instrumentation():
        drive(build(), ask())
    assert (traces.spans, len(provider.bill)) == ([], 2)


def test_a_suppressed_runs_limit_is_not_taken_for_that_of_the_turn_around_it(provider, traces):
    provider.script = lambda asked: agent_script(100 if "mini" in asked.body["model"] else 0)(asked)
    inner = agent(mini(), None, ModelCallLimitMiddleware(run_limit=1))

    @after_agent
    def audit(state, runtime):
        with suppress_instrumentation():
            inner.invoke(ask())

    agent(gpt(), None, audit).invoke(ask())
    assert traces.outline() == ["invoke_agent helper", "  chat gpt-4o"]


@each_loop
@over(invoke, atokens)
def test_no_span_holds_a_prompt_an_argument_or_a_message(provider, traces, build, drive):
    calls = [(name, {"query": "private"}) for name in ("search", "fetch")]
    provider.play(Reply(tools=calls[:1]), Reply(tools=calls[1:]), Reply(status=400, error="private"))
    tools = [as_tool("search", lambda: "private"), as_tool("fetch", raising(KeyError("private")))]
    with pytest.raises(Exception, match="private"):
        drive(build(gpt(), tools), ask(), {"metadata": {"note": "private"}})
    assert len(traces.of("tool_call")) == 2
    assert not [span for span in traces.spans if "private" in span.raw.to_json()]


@each_loop
@main_drivers
def test_a_finished_run_leaves_no_state_and_holds_no_message(provider, traces, build, drive):
    provider.script, message = agent_script(rounds=1), HumanMessage(QUESTION)
    held = weakref.ref(message)
    with spanledger.turn() as turn:
        drive(build(other(provider)), {"messages": [message]})
    del message
    gc.collect()
    assert (turn.report.completed, held(), len(inferred.open_loops), state.open_operations) == (True, None, 0, {})


CORE_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["langchain", "langgraph", "langchain_classic", "openai", "anthropic"]))
import spanledger
spanledger.instrument()
assert "langchain_core" not in sys.modules
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
with spanledger.turn() as turn:
    (FakeListChatModel(responses=["hello"]) | StrOutputParser()).invoke("hi")
print(turn.report.outcome, turn.report.usage.model_calls)
"""


@pytest.mark.slow
def test_langchain_core_alone_is_patched_when_it_is_imported():
    done = subprocess.run([sys.executable, "-c", CORE_ALONE], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("completed 1\n", "")
