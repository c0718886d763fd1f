"""The end of the process, forks, and all else that the runtime hooks into the process."""

import atexit
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._budgets import waiting
from .._budgets.shared import forks
from .._core.outcome import SHUTDOWN
from .._grouping import inferred
from .._operations import background_calls, stalls, state
from .._operations.listeners import LISTENERS
from .._operations.node import note_fault
from .._operations.position import current_position
from .._operations.tool_call import ToolRound
from .._operations.turn import Turn
from .._otel import internals
from .._otel.content import IN_EVENTS
from .._support import LOCK, Completion, contained, deferred, faults, run_contained, start_daemon, warn_once

END_WAIT_S = FLUSH_WAIT_S = 3


def end_everything() -> None:
    """End what is still open, children first, with the usage that it has."""
    deferred.drain()
    deferred.moved_on()
    with contained("end open turns"):
        for operation in reversed(list(state.open_operations)):
            if isinstance(operation, Turn) and operation.inferred:
                inferred.close(operation)
            if not isinstance(operation, ToolRound):  # A round ends with its turn, as its tools did.
                operation.end(ending=SHUTDOWN)
    if runtime := state.existing():
        run_contained("use the budget store", runtime.store.flush)


def flush(timeout_s: float) -> bool:
    """Send what has ended. It waits on threads, as the SDK ignores the timeout that it is given."""
    providers = [provider for listener in LISTENERS for provider in listener.providers_to_flush()]
    jobs: list[Callable[[], object]] = []
    if runtime := state.existing():
        jobs.append(runtime.store.flush)
        providers += runtime.spans.provider, runtime.metrics.provider
        if runtime.settings.content in IN_EVENTS:
            providers.append(internals.logs_api().get_logger_provider())
    distinct = {id(provider): provider for provider in providers}  # A vendor's provider may not be hashable.
    jobs += [provider.force_flush for provider in distinct.values() if hasattr(provider, "force_flush")]
    deadline = time.monotonic() + timeout_s
    return all(done.wait(deadline - time.monotonic()) for done in [_aside("flush", job) for job in jobs])


def flush_at_exit() -> None:
    """For an exit that runs no exit handlers."""
    with contained("flush at exit"):
        if not flush(FLUSH_WAIT_S):
            warn_of_loss()
        state.leave_folders()


def warn_of_loss() -> None:
    warn_once("exit", "gave up on the collector after %d s: the last spans or metrics are lost.", FLUSH_WAIT_S)


def before_hard_exit() -> None:
    """The work is done on other threads, as the caller may be a signal handler that has stopped a lock's holder."""
    if state.has_traced:
        deferred.moved_on()
        left = _aside("flush at exit", _end_and_flush)
        deadline = time.monotonic() + END_WAIT_S + FLUSH_WAIT_S
        while not left.done and time.monotonic() < deadline:
            with suppress(BaseException):  # Celery sends SIGTERM to a worker that has said that it is leaving.
                left.wait(deadline - time.monotonic())
    else:
        run_contained("flush at exit", state.leave_folders)


def on_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which Windows lacks. Those below come first in the child, and last before the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def _end_and_flush() -> None:
    _aside("end open turns", end_everything).wait(END_WAIT_S)
    flush_at_exit()


def _aside(step: str, job: Callable[[], object]) -> Completion[object]:
    done: Completion[object] = Completion()
    start_daemon(lambda: done.run(step, job), "spanledger-flush")
    return done


def _in_child() -> None:
    """The parent's open work is the parent's to end and export."""
    state.has_traced = False
    if runtime := state.existing():
        tables = faults.faults, faults.dropped, state.open_operations, state.recent_calls
        services: Any = inferred, deferred, background_calls, waiting, runtime.store, runtime.metrics
        resets = [table.clear for table in tables] + [service.after_fork for service in services]
        for reset in (*resets, runtime.spans.rebind, runtime.update_prices):
            run_contained("start afresh after a fork", reset)


# The lock is held across a fork, so that a child never inherits it from a thread that the child does not have.
on_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
on_fork(before=forks.close_all, after_in_parent=forks.GATE.release, after_in_child=forks.GATE.release)
on_fork(before=state.share_budgets, after_in_child=_in_child)
atexit.register(state.leave_folders)  # now, so that it runs after `end_everything`
faults.fault_hooks.append(lambda decides: note_fault(current_position().ancestors, decides))
deferred.periodic_jobs += inferred.close_idle, background_calls.end_unpolled, stalls.tell_other_processes
