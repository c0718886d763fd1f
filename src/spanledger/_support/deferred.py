"""Runs jobs that cannot be done at the point where the need for them arises.

There are three kinds:

- `defer` takes a job that a finalizer has set off. The garbage collector can run while any lock is held, the SDK's too,
  so the job runs just after the collection.
- `when_moved_on` takes a job for a stream that the app may have left. It runs when the app goes on to other work.
- `periodic_jobs`, such as the checks for idle work, run on a background thread every `CHECK_EVERY_S` seconds.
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
_MODULES_WITH_LOCKS = ("opentelemetry", "spanledger", "logging", "threading", "queue", "concurrent")

periodic_jobs: list[Callable[[], None]] = []
_deferred: deque[Callable[[], None]] = deque()
_left_behind: ContextVar[list[Callable[[], None]] | None] = ContextVar("spanledger.left_behind", default=None)

# The collector calls each recorder with its phase, "start" or "stop", and a fresh dict. The first two recorders make
# that phase the last key of `_phases`, and the third keeps the same dict for the thread that is collecting.
# They are built-in functions on purpose. Python code would handle a signal that came during the collection, and the
# collector would throw the handler's exception away.
_phases: dict[str, object] = {}
_this_thread = threading.local()
_PHASE_RECORDERS: tuple[Any, ...] = (_phases.pop, _phases.__setitem__, partial(setattr, _this_thread))


def watch_collector() -> None:
    """Start recording the garbage collector's phases, which `collecting` needs."""
    gc.callbacks.extend(_PHASE_RECORDERS)
    # In Python's last collections, gevent's thread-local fails and prints an error.
    atexit.register(unwatch_collector)


def unwatch_collector() -> None:
    gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in _PHASE_RECORDERS]
    _phases.clear()


def collecting() -> bool:
    """Return whether the garbage collector is running on this thread."""
    phases = [*_phases]
    if not phases or phases[-1] != "start":
        return False
    return getattr(_this_thread, "start", None) is _phases.get("start")


def defer(job: Callable[[], None]) -> None:
    """Run `job` just after the current garbage collection."""
    _deferred.append(job)
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)


def when_moved_on(job: Callable[[], None]) -> None:
    """Run `job` when this thread or task next begins or ends some work, and run the jobs that were waiting for that.

    It must be harmless to run `job` more than once.
    """
    moved_on()
    _left_behind.set([job])


def also_when_moved_on(job: Callable[[], None]) -> None:
    """Add `job` to those that run when this thread or task moves on, and leave the others waiting.

    Use this where the app may be reading several streams in turn, and so has not moved on from the others.
    """
    waiting = _left_behind.get() or ()
    _left_behind.set([*waiting[-_MAX_LEFT_BEHIND:], job])


def moved_on() -> None:
    """Run the jobs that were waiting for this thread or task to move on."""
    jobs = _left_behind.get()
    while jobs:
        with suppress(IndexError):  # A task that shares the list has taken the last job.
            run_contained("end a span", jobs.pop())


def drain() -> None:
    """Run all the jobs that were given to `defer`."""
    while _deferred:
        try:
            job = _deferred.popleft()
        except IndexError:  # Another thread has taken the last job.
            return
        run_contained("end a span", job)


def _after_collection(phase: str, info: object) -> None:
    """Run the deferred jobs once a collection is over: on this thread if that is safe, or else in the background."""
    if phase != "stop" or sys.is_finalizing():
        return
    with suppress(ValueError):
        gc.callbacks.remove(_after_collection)

    if _may_hold_a_lock():
        _worker.submit(drain)
    else:
        drain()


def start() -> None:
    """Start the background thread, unless it is running."""
    _worker.start()


def after_fork() -> None:
    """Forget the parent's jobs and background thread in a forked child."""
    global _worker
    _deferred.clear()
    _worker = BackgroundWorker(_run_periodic_jobs, CHECK_EVERY_S)


def _may_hold_a_lock() -> bool:
    """Return whether the collector has interrupted code that may hold a lock which ending a span needs."""
    frame = sys._getframe(1).f_back  # Skip `_after_collection`.
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_MODULES_WITH_LOCKS):
            return True
        frame = frame.f_back
    return False


def _run_periodic_jobs() -> None:
    for job in periodic_jobs:
        job()


_worker = BackgroundWorker(_run_periodic_jobs, CHECK_EVERY_S)
