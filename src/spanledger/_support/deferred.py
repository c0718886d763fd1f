"""Work that cannot be done where it arises: what the garbage collector sets off, and idle checks.

The collector can strike inside any lock, the SDK's too, so a span that it ends is ended just afterwards.
"""

import atexit
import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from .faults import run_contained
from .worker import BackgroundWorker

CHECK_EVERY_S = 5
_MAX_LEFT_BEHIND = 64
_LOCK_HOLDERS = ("opentelemetry", "spanledger", "logging", "threading", "queue", "concurrent")

periodic_jobs: list[Callable[[], None]] = []
_deferred: deque[Callable[[], None]] = deque()
_left_behind: ContextVar[list[Callable[[], None]] | None] = ContextVar("spanledger.left_behind", default=None)

# The collector calls each with its phase and a fresh dict. None is Python code, in which a signal that came during the
# collection would be handled, and its exception thrown away. The latest phase is the last key of `_phases`.
_phases: dict[str, object] = {}
_this_thread = threading.local()
_PHASE_RECORDERS: tuple[Any, ...] = (_phases.pop, _phases.__setitem__, partial(setattr, _this_thread))


def watch_collector() -> None:
    gc.callbacks.extend(_PHASE_RECORDERS)
    atexit.register(unwatch_collector)  # gevent's thread-local fails, and says so, in Python's last collections.


def unwatch_collector() -> None:
    gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in _PHASE_RECORDERS]
    _phases.clear()


def collecting() -> bool:
    """Whether the collector is running on this thread."""
    return [*_phases][-1:] == ["start"] and getattr(_this_thread, "start", None) is _phases.get("start")


def defer(job: Callable[[], None]) -> None:
    _deferred.append(job)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def when_moved_on(job: Callable[[], None]) -> None:
    """Run `job` when this thread or task next begins or ends some work. It must be harmless to run more than once."""
    moved_on()
    _left_behind.set([job])


def also_when_moved_on(job: Callable[[], None]) -> None:
    """The same, for a caller that may be reading several streams in turn, and so has not moved on from the others."""
    _left_behind.set([*(_left_behind.get() or ())[-_MAX_LEFT_BEHIND:], job])


def moved_on() -> None:
    jobs = _left_behind.get()
    while jobs:
        with suppress(IndexError):  # A task that shares the list has taken it.
            run_contained("end a span", jobs.pop())


def drain() -> None:
    while _deferred:
        try:
            job = _deferred.popleft()
        except IndexError:
            return
        run_contained("end a span", job)


def _after_collection(phase: str, info: object) -> None:
    if phase != "stop" or sys.is_finalizing():
        return
    with suppress(ValueError):
        gc.callbacks.remove(_after_collection)
    if _may_hold_a_lock():
        _worker.submit(drain)
    else:
        drain()


def start() -> None:
    _worker.start()


def after_fork() -> None:
    global _worker
    _deferred.clear()
    _worker = BackgroundWorker(_run_periodic_jobs, CHECK_EVERY_S)


def _may_hold_a_lock() -> bool:
    frame = sys._getframe(1).f_back
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCK_HOLDERS):
            return True
        frame = frame.f_back
    return False


def _run_periodic_jobs() -> None:
    for job in periodic_jobs:
        job()


_worker = BackgroundWorker(_run_periodic_jobs, CHECK_EVERY_S)
