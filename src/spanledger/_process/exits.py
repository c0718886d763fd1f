"""Ends open work and sends it when the process exits, and flushes the exporters on request."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._alerts import dispatch
from .._core.outcome import SHUTDOWN
from .._grouping import inferred
from .._operations import state, visits
from .._operations.listeners import LISTENERS
from .._operations.tool_call import ToolRound
from .._operations.turn import Turn
from .._otel import internals
from .._otel.content import IN_EVENTS
from .._support import Completion, contained, deferred, run_contained, start_daemon, warn_once

END_WAIT_S = 3  # How long an exit waits for open work to be ended.
FLUSH_WAIT_S = 3  # How long it then waits for the collector.


def end_everything() -> None:
    """End each open operation with the usage that it has so far, children first, and flush the budget store."""
    deferred.drain()
    deferred.moved_on()

    with contained("end open turns"):
        for operation in reversed(list(state.open_operations)):
            if isinstance(operation, Turn) and operation.inferred:
                inferred.close(operation)
            # A round ends with its turn, and takes its outcome from its tools.
            if not isinstance(operation, ToolRound):
                operation.end(ending=SHUTDOWN)
        visits.finish_process_visit()

    runtime = state.existing()
    if runtime is not None:
        with contained("send the running totals"):
            runtime.spans.send_last_totals(state.span_sink)
        run_contained("use the budget store", runtime.store.flush)


def flush(timeout_s: float) -> bool:
    """Send the ended spans, the metrics, the budgets' figures and the alerts, and return whether that was in time."""
    deadline = time.monotonic() + timeout_s
    is_exported = _export(deadline)
    # The alerts come second, because the store's last answers can raise some.
    return dispatch.flush(deadline) and is_exported


def flush_at_exit() -> None:
    """Flush, and leave the shared budget folders, for an exit that will run no exit handlers."""
    with contained("flush at exit"):
        if not _export(time.monotonic() + FLUSH_WAIT_S):
            warn_of_loss()
        state.leave_folders()


def warn_of_loss() -> None:
    warn_once("exit", "gave up on the collector after %d s: the last spans or metrics are lost.", FLUSH_WAIT_S)


def before_hard_exit() -> None:
    """End and send the open work just before `os._exit`, waiting for a bounded time.

    Other threads do the work, because the caller may be a signal handler that has interrupted the holder of a lock.
    """
    if not state.has_traced:
        run_contained("flush at exit", state.leave_folders)
        return

    deferred.moved_on()
    completion = _start_on_a_thread("flush at exit", _end_and_flush)
    deadline = time.monotonic() + END_WAIT_S + FLUSH_WAIT_S + dispatch.EXIT_WAIT_S
    while not completion.done and time.monotonic() < deadline:
        # A signal handler may raise here, as Celery sends SIGTERM to a worker that has said that it is leaving.
        with suppress(BaseException):
            completion.wait(deadline - time.monotonic())


def _export(deadline: float) -> bool:
    """Flush the budget store and the providers, and return whether that was done by the `deadline`.

    Each flush runs on a thread of its own, because the SDK ignores the timeout that it is given.
    """
    completions = [_start_on_a_thread("flush", job) for job in _flush_jobs()]
    return all(completion.wait(deadline - time.monotonic()) for completion in completions)


def _flush_jobs() -> list[Callable[[], object]]:
    """Return the flush methods of the budget store and of each provider that is in use."""
    jobs: list[Callable[[], object]] = []
    providers: list[Any] = []
    for listener in LISTENERS:
        providers.extend(listener.providers_to_flush())

    runtime = state.existing()
    if runtime is not None:
        jobs.append(runtime.store.flush)
        providers.append(runtime.spans.provider)
        providers.append(runtime.metrics.provider)
        if runtime.settings.content in IN_EVENTS:
            providers.append(internals.logs_api().get_logger_provider())

    providers_by_id = {id(provider): provider for provider in providers}  # A vendor's provider may not be hashable.
    for provider in providers_by_id.values():
        if hasattr(provider, "force_flush"):
            jobs.append(provider.force_flush)
    return jobs


def _end_and_flush() -> None:
    _start_on_a_thread("end open turns", end_everything).wait(END_WAIT_S)
    flush_at_exit()


def _start_on_a_thread(step: str, job: Callable[[], object]) -> Completion[object]:
    """Start `job` on a daemon thread. If it fails, the fault is logged under the name `step`."""
    completion: Completion[object] = Completion()
    start_daemon(lambda: completion.run(step, job), "spanledger-flush")
    return completion
