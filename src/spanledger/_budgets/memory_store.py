"""Tallies in this process."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from .._core.budget import METERED, Amounts, Budget, window_of
from .._support.faults import drop, warn_once
from .._support.lock import LOCK
from .._support.worker import Completion
from . import rules
from .rules import BudgetCounter, ReservationLine

MAX_KEYS = 50_000
OVERFLOW = "(overflow)"
TRACE_IDLE_S = 3600
IDLE_S = 30 * 86400
STORE_TIMEOUT_S = 5.0
"""How long a caller may have to wait for a store that answers, but slowly."""


class _Table:
    """One budget's tallies in one window, least recently used first."""

    def __init__(self, start: int, expires: float) -> None:
        self.start, self.expires = start, expires
        self.counters: OrderedDict[str | None, BudgetCounter] = OrderedDict()


class MemoryStore:
    def __init__(self, clock: Callable[[], float] = time.time, max_keys: int = MAX_KEYS) -> None:
        self.clock, self._max_keys = clock, max_keys
        self._tables: dict[tuple[str | None, str, str | None], _Table] = {}
        self._sweep_at = 16

    def tally(self, budget: Budget, key: str | None) -> BudgetCounter:
        """The tally that is in force now. A budget with no window forgets a key that has long been idle."""
        now = self.clock()
        with LOCK:
            table = self._table(budget, now)
            counters = table.counters
            while counters and (oldest := next(iter(counters.values()))).expires <= now:
                del counters[oldest.key]
            if key not in counters and len(counters) >= self._max_keys:
                key = self._make_room(budget, counters, key)
            if key not in counters:
                counters[key] = self._new_counter(budget, key, table.start)
            counters.move_to_end(key)
            counters[key].expires = table.expires
            return counters[key]

    def submit(self, job: Callable[[], object]) -> Completion | None:
        """Run a job that reserves or settles. A store that must wait for a server runs it later, and says when."""
        job()
        return None

    def reserve(self, lines: Sequence[ReservationLine], requested: Amounts) -> bool:
        with LOCK:
            granted = rules.reserve(lines, requested)
            rules.review(lines)
            return granted

    def publish(self, lines: Sequence[ReservationLine]) -> None:
        """Share tallies that were just settled, and find the alerts that are due."""
        with LOCK:
            rules.review(lines)

    def flush(self) -> None:
        """Finish what was submitted."""

    def after_fork(self) -> None:
        """A child goes on from its parent's figures, but has none of its calls in flight."""
        for table in self._tables.values():
            for counter in table.counters.values():
                counter.held = [0] * METERED

    def _new_counter(self, budget: Budget, key: str | None, start: int) -> BudgetCounter:
        return BudgetCounter(key)

    def _table(self, budget: Budget, now: float) -> _Table:
        idle = TRACE_IDLE_S if budget.per == "trace" else IDLE_S
        start, expires = window_of(budget.window, now) if budget.window else (0, now + idle)
        identity = (budget.name, budget.per, budget.window)
        table = self._tables.get(identity)
        if table is None or table.start < start:  # A clock that steps back does not reopen a window.
            if len(self._tables) >= self._sweep_at:
                self._tables = {name: kept for name, kept in self._tables.items() if kept.expires > now}
                self._sweep_at = max(16, 2 * len(self._tables))
            table = self._tables[identity] = _Table(start, expires)
        table.expires = max(table.expires, expires)
        return table

    def _make_room(
        self, budget: Budget, counters: OrderedDict[str | None, BudgetCounter], key: str | None
    ) -> str | None:
        drop("budget_keys")
        if budget.per in ("trace", "conversation") and not budget.window:
            # These come without end, and no window clears them: a shared bucket would soon refuse every new one.
            counters.popitem(last=False)
            return key
        warn_once(
            ("keys", budget.name), "budget %r has over %d keys; new ones share one bucket.", budget.name, self._max_keys
        )
        return OVERFLOW
