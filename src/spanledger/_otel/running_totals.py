"""Keeps the count and the cost of all calls that a process has recorded, and writes them on its spans.

A reader that has only some of the spans can then tell how many calls it lacks, and what they cost. The value of
`spanledger.running_totals` is five fields, parted by spaces, as one attribute costs less than five:

1. A random id of the series, which is one process's spans on one tracer provider.
2. The number of model calls and charges so far. The span of a call or a charge includes itself.
3. Their cost in picodollars.
4. When the first of them ended, in milliseconds from the span's start.
5. When the latest of them ended, not counting the span itself, likewise.
"""

import os
import re
import time
from typing import TYPE_CHECKING, NamedTuple

from .._core.ledger import Entry
from .._support import LOCK

if TYPE_CHECKING:  # Reports use this module too, and start sooner without OpenTelemetry.
    from opentelemetry.trace import SpanContext

_NS_PER_MS = 1_000_000
# A later release may add fields. The bounds keep each number within SQLite's integers, or a float's range.
_FIELDS = re.compile(r"([0-9a-f]{16}) (\d{1,15}) (\d{1,40}) (-?\d{1,12}) (-?\d{1,12})(?: |\Z)", re.ASCII)


class SentCall(NamedTuple):
    """The ids and the start time of a call whose span the sampler has kept."""

    ids: "SpanContext"
    started: int


class RunningTotals:
    """The totals of one series. All times are in Unix nanoseconds."""

    def __init__(self) -> None:
        self.latest_sent: SentCall | None = None
        self._series = os.urandom(8).hex()
        self._calls = 0
        self._cost = 0
        self._first_end = 0
        self._latest_end = 0
        self._is_latest_unsent = False

    def add(self, entry: Entry, started: int, sent_ids: "SpanContext | None") -> str:
        """Count a call or a charge that is ending, and return the attribute's value for its span.

        `sent_ids` are the span's ids, or None if the sampler has dropped it.
        """
        with LOCK:
            now = time.time_ns()
            if not self._calls:
                self._first_end = now
                self._latest_end = now
            self._calls += 1
            for charge in entry.charges:
                self._cost += charge.cost or 0

            value = self._format(started)
            self._latest_end = now
            self._is_latest_unsent = sent_ids is None
            if sent_ids is not None:
                self.latest_sent = SentCall(sent_ids, started)
        return value

    def so_far(self, started: int) -> str | None:
        """Return the attribute's value for a span that is not a call, or None if no call has been counted."""
        with LOCK:
            if not self._calls:
                return None
            return self._format(started)

    def take_unsent(self) -> bool:
        """Return whether the sampler has dropped the latest call, so that no span has these totals. It says so once."""
        with LOCK:
            is_unsent = self._is_latest_unsent
            self._is_latest_unsent = False
        return is_unsent

    def _format(self, started: int) -> str:
        first_ms = (self._first_end - started) // _NS_PER_MS
        latest_ms = (self._latest_end - started) // _NS_PER_MS
        return f"{self._series} {self._calls} {self._cost} {first_ms} {latest_ms}"


def parse(value: object) -> tuple[str, ...] | None:
    """Return the five fields of the attribute as text, or None if the value is damaged."""
    match = _FIELDS.match(value) if isinstance(value, str) else None
    return match.groups() if match else None


def time_of(field: str, started: int) -> int:
    """Return the Unix nanoseconds that a field stands for, on a span that has this start."""
    return started + int(field) * _NS_PER_MS
