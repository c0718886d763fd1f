"""The end of the process, and forks."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

from .._core import faults
from .._core.faults import attempt, contained
from .._core.outcome import SHUTDOWN
from .._otel.content import logs_api
from . import background, loops, state
from .operation import unfinished
from .tools import ToolRound
from .turns import Turn

FLUSH_TIMEOUT_MS = 5000

fork_hooks: list[Callable[[], None]] = [faults.forget, unfinished.clear, loops.after_fork, background.after_fork]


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


def end_and_flush() -> None:
    """For an exit that runs no exit handlers."""
    end_everything()
    if runtime := state.existing():
        for provider in (runtime.spans.provider, runtime.metrics.provider, logs_api().get_logger_provider()):
            if flush := getattr(provider, "force_flush", None):
                with contained("flush at exit"):
                    flush(FLUSH_TIMEOUT_MS)


def _in_child() -> None:
    """The parent's open work is the parent's to end and export."""
    if (runtime := state.existing()) is None:
        return
    for hook in (*fork_hooks, runtime.store.after_fork, runtime.metrics.after_fork):
        attempt("start afresh after a fork", hook)
    if "multiprocessing.util" in sys.modules:
        # Its workers skip atexit but run its own finalizers, whose list they clear just after this hook.
        util = importlib.import_module("multiprocessing.util")
        util.register_after_fork(runtime, lambda _: util.Finalize(None, end_and_flush, exitpriority=0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
