"""The end of the process, and forks."""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._core import faults
from .._core.faults import attempt, contained
from .._core.outcome import SHUTDOWN
from .._otel.content import IN_EVENTS, logs_api
from . import background, loops, state
from .operation import unfinished
from .tools import ToolRound
from .turns import Turn

FLUSH_TIMEOUT_S = 3.5

fork_hooks: list[Callable[[], None]] = [faults.forget, unfinished.clear, loops.after_fork, background.after_fork]
flush_hooks: list[Callable[[], None]] = []


def end_inferred() -> None:
    with contained("end open turns"):
        background.drain()
        loops.close_all()


def end_everything() -> None:
    """End what is still open, children first, with the usage that it has."""
    background.drain()
    with contained("end open turns"):
        for operation in reversed(list(unfinished)):
            if isinstance(operation, Turn) and operation.inferred:
                loops.close(operation)
            if not isinstance(operation, ToolRound):  # A round ends with its turn, as its tools did.
                operation.end(ending=SHUTDOWN)
    if runtime := state.existing():
        attempt("use the budget store", runtime.store.flush)


def flush() -> None:
    """For an exit that runs no exit handlers. It waits on threads, as the SDK ignores the timeout that it is given."""
    jobs = list(flush_hooks)
    if runtime := state.existing():
        providers: list[Any] = [runtime.spans.provider, runtime.metrics.provider]
        if runtime.settings.content in IN_EVENTS:
            providers.append(logs_api().get_logger_provider())
        jobs += [provider.force_flush for provider in providers if hasattr(provider, "force_flush")]
    threads = [threading.Thread(target=attempt, args=("flush at exit", job), daemon=True) for job in jobs]
    deadline = time.monotonic() + FLUSH_TIMEOUT_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


def end_and_flush() -> None:
    end_everything()
    with contained("flush at exit"):
        flush()


def _in_child() -> None:
    """The parent's open work is the parent's to end and export."""
    if (runtime := state.existing()) is None:
        return
    for hook in (*fork_hooks, runtime.store.after_fork, runtime.metrics.after_fork):
        attempt("start afresh after a fork", hook)
    if "multiprocessing.util" in sys.modules:
        # Its workers skip atexit but run its own finalizers, whose list they clear just after this hook.
        util = importlib.import_module("multiprocessing.util")
        util.register_after_fork(_in_child, lambda _: util.Finalize(None, end_and_flush, exitpriority=0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
