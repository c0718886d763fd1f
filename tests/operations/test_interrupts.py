"""An exception that is thrown into our code reaches the app, and leaves nothing reserved."""

import ctypes
import functools
import gc
import inspect
import itertools
import signal
import sys
import threading
import traceback

import canned
import pytest
from calling import MESSAGES
from opentelemetry import context
from opentelemetry.sdk.trace import SpanProcessor

import spanledger
from spanledger._adapters.http.calls import already_metered
from spanledger._operations import state
from spanledger._support.faults import contained
from spanledger._support.lock import LOCK


class TimeLimit(Exception):
    pass


def raise_limit(number, frame):
    raise TimeLimit


def raise_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeLimit


def raise_with(kind, number, frame):
    del number, frame
    raise kind


class Alarm:
    def __call__(self, number, frame):
        del number, frame
        raise TimeLimit


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("handler", [raise_limit, raise_once, Alarm(), functools.partial(raise_with, TimeLimit)])
def test_a_signal_handlers_exception_passes_the_fault_guard(handler, handle):
    handle(handler)
    with pytest.raises(TimeLimit), contained("work"):
        signal.raise_signal(signal.SIGUSR1)


def test_an_exception_that_another_thread_sets_passes_the_fault_guard():
    def work():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeLimit))
        while True:
            pass

    with pytest.raises(TimeLimit), contained("work"):
        work()


def test_the_same_class_is_a_fault_where_code_raises_it(swallowed_faults):
    with contained("work"):
        raise TimeLimit
    assert swallowed_faults.pop("work") == 1


@pytest.mark.integration
def test_an_exception_from_compiled_code_is_a_fault(swallowed_faults):
    gevent = pytest.importorskip("gevent")
    with contained("work"):
        gevent.get_hub().switch_out()
    assert swallowed_faults.pop("work") == 1


def test_the_sdk_does_not_swallow_one_that_comes_while_our_span_ends(api, traces, handle):
    class Slow(SpanProcessor):
        def on_end(self, span):
            signal.raise_signal(signal.SIGUSR1)

    handle(raise_once)
    traces.tracer_provider.add_span_processor(Slow())
    with pytest.raises(TimeLimit):
        api.create()


def test_a_collection_runs_no_python_of_ours_in_which_one_would_be_lost(traces):
    entered = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_globals.get("__name__", "")))
    gc.collect()
    sys.setprofile(None)
    assert [name for name in entered if name.startswith("spanledger")] == []


CONTEXT_MODULES = ("opentelemetry.context", "spanledger._process.blocks")
"""A place in these belongs to their caller, which may be the SDK's exporter."""
PLACE = []
"""Where the latest signal was sent."""


def is_ours(frame):
    while frame.f_globals.get("__name__", "").startswith(CONTEXT_MODULES):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith("spanledger.")


def interrupted_at(place, work):
    """Signal at one of the places where Python handles signals: on entering a function, and after a built-in one.
    False if `work` has fewer places than that.
    """
    places, fired = itertools.count(), []

    def profile(frame, event, _):
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if not (starts or event == "c_return") or fired or not is_ours(frame) or next(places) < place:
            return
        # Python itself throws away what a finalizer raises.
        if all(caller.f_code.co_name != "__del__" for caller, _ in traceback.walk_stack(frame)):
            fired.append(True)
            PLACE[:] = event, frame.f_code.co_qualname, frame.f_lineno
            signal.raise_signal(signal.SIGUSR1)

    try:
        gc.disable()
        sys.setprofile(profile)
        work()
    except (TimeLimit, KeyboardInterrupt):
        return True
    except Exception as error:
        if not isinstance(error.__cause__, TimeLimit):  # The client may take it for a broken connection.
            raise
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert not fired, f"the interrupt at {PLACE} was lost"
    return False


@pytest.mark.slow
@pytest.mark.parametrize("kind", [TimeLimit, KeyboardInterrupt])
@pytest.mark.parametrize("stream", [False, True])
def test_wherever_one_lands_it_reaches_the_app_and_nothing_stays_reserved(kind, stream, traces, handle):
    budget = spanledger.Budget(name="all", per="all", tokens=10**9, action="stop")
    traces.instrument(budgets=[budget, spanledger.Budget(cost_usd=5, action="stop")])
    finish = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    events = [*canned.events(finish, {"choices": [], "usage": canned.chat()["usage"]})]
    client = canned.client("openai", events if stream else canned.chat())

    def work():
        list(client.chat.completions.create(model="gpt-4o", messages=MESSAGES, max_tokens=500, stream=stream))

    def in_a_generator():
        with spanledger.turn():
            yield work()

    list(in_a_generator())  # From now on the context is read and attached through our own code.
    handle(functools.partial(raise_with, kind))
    counter = state.current().store.counter(budget, None)
    for place in itertools.count():
        if not interrupted_at(place, work):
            break
        if any(counter.reserved):
            gc.collect()  # A stream that the app never received ends when it is collected.
        assert (any(counter.reserved), dict(context.get_current())) == (False, {}), PLACE
        assert not already_metered.get(), PLACE  # Every transport would stay out from then on.
    assert place > 200
    with pytest.raises(RuntimeError, match="un-acquired"):
        LOCK.release()
