"""What the carriers for Ray and Spark share: sending a task, serving one, and saying what other machines lack.

A worker that is known to be traced and on this machine is silent unless it calls a model, as a pool's is. Any other has
to acknowledge its task, or the caller's totals are not exact.
"""

import asyncio
import time
from typing import Any

from opentelemetry import context as otel_context

from ..._config.portable import reaches_other_machines
from ..._core.budget import Budget
from ..._core.ledger import Entry
from ..._operations import state
from ..._operations.listeners import LISTENERS, Listener
from ..._patching import Arguments, Keywords
from ..._recorder.handoffs import (
    OTHER_PROGRAM,
    POOL_JOB,
    QUEUED_JOB,
    SentWork,
    Serving,
    Ticket,
    hand_off,
)
from ..._support import contained, deferred, warn_once
from .. import exits

_FLUSHING = contained("flush after a task")
_PAUSE_S = 60  # For this long after a flush has timed out, no task waits for the collector.


def send_task(*, to_known_worker: bool) -> SentWork | None:
    """Hand off the caller's work for a task, and wait until a worker could join. Return None if it is nobody's."""
    sent = hand_off(POOL_JOB if to_known_worker else QUEUED_JOB)
    if sent:
        sent.wait()
    return sent


def note_task_without_ticket() -> None:
    """Withdraw `exact` from the caller's totals, as its work has left by a way that takes no ticket."""
    sent = hand_off(OTHER_PROGRAM)
    if sent:
        sent.await_callee()


def sending_without_ticket(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a function that sends work by a way that takes no ticket."""
    note_task_without_ticket()
    return wrapped(*args, **kwargs)


def has_redis() -> bool:
    """Return whether workers on other machines can join this process's turns."""
    return reaches_other_machines(state.current().settings.store_url)


def warn_of_other_machines(engine: str) -> None:
    """Say which limits and figures leave out the workers on other machines."""
    lead = f"{engine} has workers on other machines"
    if not all(total.is_in_redis for total in state.totals):
        advice = "Give `spanledger run` a Redis in SPANLEDGER_STORE_URL or --config"
        warn_once("far total", "%s, and --total is not in force there. %s.", lead, advice)
    if state.current().settings.budgets and not has_redis():
        advice = "Name a Redis as the store"
        warn_once("far budgets", "%s, where budgets are not shared, so they do not hold. %s.", lead, advice)
    if state.span_sink is not None:
        warn_once("far spans", "%s. Their spans go only to your collector, so the receipt and --out lack them.", lead)


class _Flusher(Listener):
    """Counts what this worker records, and sends it on request. An engine kills its workers with no time to exit."""

    def __init__(self) -> None:
        self.recorded = 0
        self._paused_until = 0.0

    def on_entry(self, operation: Any, entry: Entry) -> None:
        self.recorded += 1

    def on_refusal(self, budget: Budget) -> None:
        self.recorded += 1

    def flush(self) -> None:
        with _FLUSHING:
            if time.monotonic() >= self._paused_until and not exits.flush(exits.FLUSH_WAIT_S):
                self._paused_until = time.monotonic() + _PAUSE_S
                warn_once("task flush", "the collector is slow or down. A worker that is killed loses what is unsent.")


_FLUSHER = _Flusher()


class Task:
    """One task in an engine's worker. Its work is its caller's, and what it has recorded is sent before it returns.

    Attributes:
        context: The context in which the task's next step runs.
    """

    def __init__(self, ticket_text: str | None, *, serves_others: bool = False) -> None:
        """`serves_others` says that the task may do other callers' work too, so that it is charged to none."""
        if _FLUSHER not in LISTENERS:
            LISTENERS.append(_FLUSHER)
        self._recorded = _FLUSHER.recorded

        ticket = Ticket.from_text(ticket_text) if ticket_text else None
        if ticket is not None and serves_others:
            ticket.note_not_joined()
            ticket = None
        is_known_to_caller = ticket is not None and ticket.folder is not None
        self._serving = Serving(ticket, POOL_JOB if is_known_to_caller else QUEUED_JOB)
        self.context = self._serving.context
        self._token: Any = None

    def __enter__(self) -> None:
        """Begin a step of the task. A generator has one for each item."""
        self._token = otel_context.attach(self.context)

    def __exit__(self, *error: object) -> None:
        self.context = otel_context.get_current()  # A generator may have yielded inside a span of its own.
        otel_context.detach(self._token)

    def flush(self) -> None:
        """Send the spans and metrics, if a model was called or refused since the task began or last flushed."""
        if self._take_news():
            _FLUSHER.flush()

    async def flush_async(self) -> None:
        if self._take_news():
            await asyncio.to_thread(_FLUSHER.flush)

    def finish(self) -> None:
        """Send the totals back to the caller, and flush."""
        self._serving.finish()
        self.flush()

    async def finish_async(self) -> None:
        await self._serving.finish_async()
        await self.flush_async()

    def _take_news(self) -> bool:
        deferred.moved_on()  # This ends the spans that stay open until their thread does something else.
        recorded_before = self._recorded
        self._recorded = _FLUSHER.recorded
        return self._recorded != recorded_before
