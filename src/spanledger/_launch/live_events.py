"""The events that `spanledger run --live` shows, and the listener that reports them from each of the app's processes.

An event holds names and figures, and never content.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._budgets import resolve
from .._budgets.verdict import Refusal
from .._core.budget import TOOL_DIMENSIONS, Budget
from .._core.ledger import CHARGE, Entry
from .._core.outcome import Ending
from .._core.report import BudgetUse
from .._operations import state
from .._operations.budgeted import BudgetedOperation
from .._operations.listeners import Listener
from .._operations.model_call import ModelCall
from .._operations.tool_call import ToolCall, ToolRound
from .._otel import attributes, names
from .._support import contained
from .shared_file import SharedFile

_MAX_HOSTS = 1024
_NS_PER_SECOND = 1e9
_REPORTING = contained("report to `spanledger run --live`")


class Cap(NamedTuple):
    """One limit of a budget, and what is left of it."""

    name: str
    key: str | None
    action: str
    dimension: str
    left: float | None  # It is None if the store has not been read.
    max: float

    @classmethod
    def of(cls, use: BudgetUse) -> Self:
        return cls(use.name, use.key, use.action, use.dimension, use.left, use.max)


class LiveEvent(NamedTuple):
    """Something that has just ended, or a model host that was reached out of our sight."""

    kind: str  # `model_call`, `tool_call`, `charge` or `unseen`
    name: str
    seconds: float | None = None
    outcome: str = "completed"
    reason: str | None = None  # why it did not complete, or the cause of its refusal
    usage: dict[str, Any] | None = None  # the span attributes from which a report reads the spend
    caps: Sequence[Cap] = ()  # For a refusal, this has only the limit that refused.

    def to_line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        event = cls(*json.loads(line))
        return event._replace(caps=[Cap(*cap) for cap in event.caps])


class LiveReporter(Listener):
    """Appends an event to the run's feed for each call, tool and refusal of this process."""

    def __init__(self, feed: Path) -> None:
        self._file = SharedFile(feed, is_temporary=True)
        self._unseen_hosts: set[str] = set()

    def on_entry(self, operation: BudgetedOperation, entry: Entry) -> None:
        if not isinstance(operation, ModelCall):
            self._report_entry(operation, entry)
            return

        # The call's budgets have yet to be told of its spend, so its report waits for the very end.
        earlier = operation.after_end

        def after_end(call: ModelCall) -> None:
            self._report_entry(call, entry)
            if earlier is not None:
                earlier(call)

        operation.after_end = after_end

    def on_tool_ended(self, operation: ToolCall, ending: Ending) -> None:
        with _REPORTING:
            refusal = _refusal_of(operation)
            if refusal is None and isinstance(operation.parent, ToolRound):
                refusal = _refusal_of(operation.parent)

            if refusal is not None and ending.reason == "budget_exhausted":
                self._send(_refusal_event(operation, refusal))
            else:
                self._send(_ended_event(operation, operation.name))

    def on_refusal(self, budget: Budget) -> None:
        # A refused model call has no entry, so it is found among the open operations. Several budgets may refuse it,
        # and the key of its callback keeps that to one event.
        for operation in list(state.open_operations):
            if isinstance(operation, ModelCall) and _refusal_of(operation) is not None:
                operation.on_end_callbacks[self] = partial(self._report_refusal, operation)

    def on_unseen(self, host: str) -> None:
        if host not in self._unseen_hosts and len(self._unseen_hosts) < _MAX_HOSTS:
            self._unseen_hosts.add(host)
            with _REPORTING:
                self._send(LiveEvent("unseen", host))

    def _report_entry(self, operation: BudgetedOperation, entry: Entry) -> None:
        with _REPORTING:
            usage = attributes.of_usage(entry)
            usage[names.OPERATION] = entry.operation
            usage[names.USAGE_SOURCE] = entry.source
            usage[names.USAGE_UNCERTAIN] = entry.uncertain

            if isinstance(operation, ModelCall):
                event = _ended_event(operation, f"{entry.operation} {operation.request.model or ''}".strip())
            elif entry.operation == CHARGE:
                event = LiveEvent(CHARGE, operation.name)
            else:  # Another instrumentor has traced the call, and its span's name may hold content.
                event = LiveEvent("model_call", f"{entry.operation} {entry.model}")
            self._send(event._replace(usage=usage))

    def _report_refusal(self, call: ModelCall, ending: Ending) -> None:
        with _REPORTING:
            refusal = _refusal_of(call)
            if refusal is not None:
                self._send(_refusal_event(call, refusal))

    def _send(self, event: LiveEvent) -> None:
        self._file.append(event.to_line())


def _refusal_of(operation: BudgetedOperation) -> Refusal | None:
    reservation = operation.reservation
    return reservation.refusal if reservation else None


def _refusal_event(operation: BudgetedOperation, refusal: Refusal) -> LiveEvent:
    return LiveEvent(
        operation.kind, operation.name, outcome="refused", reason=refusal.cause, caps=[Cap.of(refusal.use)]
    )


def _ended_event(operation: ModelCall | ToolCall, name: str) -> LiveEvent:
    """Return the event for a call or a tool that has just ended."""
    ending = operation.ending
    assert ending is not None

    seconds = None
    if not operation.inferred:  # We learn of a tool that ran out of our sight only afterwards.
        seconds = max(0, time.time_ns() - operation.started) / _NS_PER_SECOND

    return LiveEvent(
        operation.kind,
        name,
        seconds=seconds,
        outcome=ending.outcome,
        reason=ending.reason or ending.error_type,
        caps=_caps_of(operation),
    )


def _caps_of(operation: ModelCall | ToolCall) -> list[Cap]:
    """Return the last known figures of the limits that a call or a tool draws on."""
    is_tool = isinstance(operation, ToolCall)
    model = None if isinstance(operation, ToolCall) else operation.request.model

    caps = []
    for applied in resolve.select(operation.budgets, model, operation.in_tool):
        chosen = replace(applied, candidates=(applied.budget,))
        for use in chosen.uses(operation.runtime.store):
            if (use.dimension in TOOL_DIMENSIONS) == is_tool:
                caps.append(Cap.of(use))
    return caps
