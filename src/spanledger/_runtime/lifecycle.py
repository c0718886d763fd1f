"""The end of the process, and forks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from .._core.outcome import SHUTDOWN
from .._otel.content import IN_EVENTS, logs_api
from .._patching.wrappers import Arguments, Keywords
from .._support import deferred, faults
from .._support.faults import contained, run_contained, warn_once
from .._support.worker import Completion, start_daemon
from . import state
from .loops import inference
from .model_call import recent_calls
from .operation import unfinished
from .tool_call import ToolRound
from .turn import Turn

END_WAIT_S = FLUSH_WAIT_S = 3

fork_hooks: list[Callable[[], None]] = [
    faults.forget,
    unfinished.clear,
    recent_calls.clear,
    inference.after_fork,
    deferred.after_fork,
]
flush_hooks: list[Callable[[], Iterable[Any]]] = []
"""Each gives further providers to flush."""


def end_inferred() -> None:
    with contained("end open turns"):
        deferred.drain()
        inference.close_all()


def end_everything() -> None:
    """End what is still open, children first, with the usage that it has."""
    deferred.drain()
    deferred.moved_on()
    with contained("end open turns"):
        for operation in reversed(list(unfinished)):
            if isinstance(operation, Turn) and operation.inferred:
                inference.close(operation)
            if not isinstance(operation, ToolRound):  # A round ends with its turn, as its tools did.
                operation.end(ending=SHUTDOWN)
    if runtime := state.existing():
        run_contained("use the budget store", runtime.store.flush)


def flush(timeout_s: float) -> bool:
    """Send what has ended. It waits on threads, as the SDK ignores the timeout that it is given."""
    providers = [provider for hook in flush_hooks for provider in hook()]
    jobs: list[Callable[[], object]] = []
    if runtime := state.existing():
        jobs.append(runtime.store.flush)
        providers += runtime.spans.provider, runtime.metrics.provider
        if runtime.settings.content in IN_EVENTS:
            providers.append(logs_api().get_logger_provider())
    jobs += [provider.force_flush for provider in dict.fromkeys(providers) if hasattr(provider, "force_flush")]
    deadline = time.monotonic() + timeout_s
    return all(done.wait(deadline - time.monotonic()) for done in [_aside("flush", job) for job in jobs])


def flush_at_exit() -> None:
    """For an exit that runs no exit handlers."""
    with contained("flush at exit"):
        if not flush(FLUSH_WAIT_S):
            warn_of_loss()


def warn_of_loss() -> None:
    warn_once("exit", "gave up on the collector after %d s: the last spans or metrics are lost.", FLUSH_WAIT_S)


def before_hard_exit(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wraps `os._exit`, by which the workers of Celery, RQ and multiprocessing leave.

    The work is done on other threads, as the caller may be a signal handler that has stopped a lock's holder.
    """
    try:
        if state.has_traced:
            deferred.moved_on()
            left = _aside("flush at exit", _end_and_flush)
            deadline = time.monotonic() + END_WAIT_S + FLUSH_WAIT_S
            while not left.done and time.monotonic() < deadline:
                with suppress(BaseException):  # Celery sends SIGTERM to a worker that has said that it is leaving.
                    left.wait(deadline - time.monotonic())
    finally:
        wrapped(*args, **kwargs)


def _end_and_flush() -> None:
    _aside("end open turns", end_everything).wait(END_WAIT_S)
    flush_at_exit()


def _aside(step: str, job: Callable[[], object]) -> Completion:
    done = Completion()

    def run() -> None:
        try:
            run_contained(step, job)
        finally:
            done.finish()

    start_daemon(run, "spanledger-flush")
    return done


def _in_child() -> None:
    """The parent's open work is the parent's to end and export."""
    state.has_traced = False
    if (runtime := state.existing()) is None:
        return
    for hook in (*fork_hooks, runtime.store.after_fork, runtime.metrics.after_fork):
        run_contained("start afresh after a fork", hook)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
