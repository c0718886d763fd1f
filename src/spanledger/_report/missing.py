"""Finds the calls that processes have recorded and the files lack, from the running totals on the spans that arrived.

Each call has a number in its process's series. Calls with consecutive numbers make a *stretch*, and whatever lies
between two stretches, or before the first, is missing. So copies and the order of the spans do not matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from .._otel import running_totals
from . import scratch
from .period import PLAUSIBLE, Period

if TYPE_CHECKING:
    from sqlite3 import Connection

MAX_IN_MEMORY = 5000  # stretches


@dataclass
class MissingCalls:
    """The model calls and charges of a report's period that its files lack."""

    calls: int = 0
    cost: int = 0
    # Where a gap reaches over an edge of the period, its other calls may have been on either side of that edge.
    possible_calls: int = 0
    are_earlier: bool = False  # All of them ended before the first span of the files, as after a file's rotation.

    def __bool__(self) -> bool:
        return bool(self.calls or self.possible_calls)


class _Stretch(msgspec.Struct, array_like=True, gc=False):
    """Consecutive calls of one series that the files hold. A span that only carries the totals is a stretch of none."""

    series: str
    calls_before: int
    cost_before: int
    calls_after: int
    cost_after: int
    series_start: int  # when the first call of the series ended
    previous_end: int  # when the call before the stretch ended
    end: int


class _Gap(NamedTuple):
    """Consecutive calls of one series that the files lack. None ended before `earliest`, and the last at `latest`."""

    calls: int
    cost: int
    earliest: int
    latest: int


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Stretch).decode


class CallSeries:
    """The stretches that the files hold of each series. Past `MAX_IN_MEMORY`, they wait on disk for SQLite to sort."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._latest_by_series: dict[str, _Stretch] = {}
        self._disk: Connection | None = None

    def add(self, value: object, start: int, end: int, own_cost: int | None) -> bool:
        """Add the running totals of one span, and return whether they could be read.

        `own_cost` is the cost of a call or a charge, and None for a span that only carries the totals.
        """
        fields = running_totals.parse(value)
        if fields is None:
            return False

        series, calls_text, cost_text, first_ms, previous_ms = fields
        calls = int(calls_text)
        cost = int(cost_text)
        calls_before = calls if own_cost is None else calls - 1

        latest = self._latest_by_series.get(series)
        if latest is not None and latest.calls_before <= calls_before <= latest.calls_after:
            if calls > latest.calls_after:
                latest.calls_after = calls
                latest.cost_after = cost
                latest.end = end
            return True

        if len(self._stretches) >= MAX_IN_MEMORY:
            self._move_to_disk()
        previous_end = running_totals.time_of(previous_ms, start)
        stretch = _Stretch(
            series=series,
            calls_before=calls_before,
            cost_before=cost - (own_cost or 0),
            calls_after=calls,
            cost_after=cost,
            series_start=running_totals.time_of(first_ms, start),
            previous_end=previous_end,
            end=max(end, previous_end),  # A span of kind `totals` has the time of an earlier call.
        )
        self._stretches.append(stretch)
        self._latest_by_series[series] = stretch
        return True

    def missing_in(self, periods: Sequence[Period], first_start: int) -> MissingCalls:
        """Return the missing calls that ended in any of the periods. The files' first span began at `first_start`."""
        missing = MissingCalls()
        latest = 0
        for gap in self._gaps():
            if not any(each.overlaps(Period(gap.earliest, gap.latest + 1)) for each in periods):
                continue

            latest = max(latest, gap.latest)
            if any(each.contains(gap.earliest) and each.contains(gap.latest) for each in periods):
                missing.calls += gap.calls
                missing.cost += gap.cost
            else:  # Only the time of the gap's last call is known.
                missing.calls += any(each.contains(gap.latest) for each in periods)
                missing.possible_calls += gap.calls - 1

        missing.are_earlier = 0 < latest < first_start and PLAUSIBLE.contains(first_start)
        return missing

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()

    def _gaps(self) -> Iterator[_Gap]:
        for _, stretches in groupby(self._in_order(), key=attrgetter("series")):
            calls = 0
            cost = 0
            end = 0
            for stretch in stretches:
                if stretch.calls_before > calls:
                    yield _gap_before(stretch, calls, cost, end)
                if stretch.calls_after > calls:
                    calls = stretch.calls_after
                    cost = stretch.cost_after
                    end = stretch.end

    def _in_order(self) -> Iterator[_Stretch]:
        if self._disk is None:
            yield from sorted(self._stretches, key=attrgetter("series", "calls_before"))
            return

        self._move_to_disk()
        for (encoded,) in self._disk.execute("SELECT stretch FROM stretches ORDER BY series, calls_before"):
            yield _decode(encoded)

    def _move_to_disk(self) -> None:
        if self._disk is None:
            self._disk = scratch.database("CREATE TABLE stretches (series TEXT, calls_before INTEGER, stretch BLOB)")

        rows = [(stretch.series, stretch.calls_before, _encode(stretch)) for stretch in self._stretches]
        self._disk.executemany("INSERT INTO stretches VALUES (?, ?, ?)", rows)
        self._stretches.clear()
        self._latest_by_series.clear()


def _gap_before(stretch: _Stretch, calls: int, cost: int, end: int) -> _Gap:
    """Return the gap before a stretch, given the totals and the end of the series' calls before that gap."""
    missing_calls = stretch.calls_before - calls
    missing_cost = max(stretch.cost_before - cost, 0)

    latest = max(stretch.previous_end, 0)  # A span with no time would put it before 1970.
    earliest = min(max(end, stretch.series_start), latest)
    if missing_calls == 1:
        earliest = latest
    return _Gap(missing_calls, missing_cost, earliest, latest)
