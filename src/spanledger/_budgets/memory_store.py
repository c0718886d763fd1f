"""Budget counters in this process."""

import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

from .._core.budget import NOTHING, Amounts, Budget, window_of
from .._support import LOCK, Completion, drop, warn_once
from . import rules
from .rules import BudgetCounter, ReservationLine
from .store import T

MAX_KEYS = MAX_CLAIMS = 50_000
OVERFLOW = "(overflow)"
TRACE_IDLE_S = 3600
IDLE_S = 30 * 86400

NewCounter = Callable[[Budget, str | None, int], BudgetCounter]
"""Makes the counter for a budget, a key and the start of a window."""


class _Table:
    """One budget's counters in one window, least recently used first."""

    def __init__(self, start: int, expires: float) -> None:
        self.start, self.expires = start, expires
        self.counters: OrderedDict[str | None, BudgetCounter] = OrderedDict()


class MemoryStore:
    """The default `Store`. A budget with no window forgets a key that has long been idle."""

    def __init__(self, new_counter: NewCounter = lambda budget, key, start: BudgetCounter(key)) -> None:
        self.clock: Callable[[], float] = time.time
        self._new_counter, self._sweep_at = new_counter, 16
        self._tables: dict[tuple[str | None, str, str | None], _Table] = {}
        self._claims: OrderedDict[str, dict[str, str]] = OrderedDict()

    def counter(self, budget: Budget, key: str | None, now: float | None = None) -> BudgetCounter:
        now = now or self.clock()
        with LOCK:
            table = self._table(budget, now)
            counters = table.counters
            while counters and (oldest := next(iter(counters.values()))).expires <= now:
                del counters[oldest.key]
            if key not in counters and len(counters) >= MAX_KEYS:
                key = _make_room(budget, counters, key)
            if key not in counters:
                counters[key] = self._new_counter(budget, key, table.start)
            counters.move_to_end(key)
            counters[key].expires = table.expires
            return counters[key]

    def submit(self, job: Callable[[], T]) -> Completion[T]:
        done: Completion[T] = Completion()
        done.run("use the budget store", job)
        return done

    def reserve(self, lines: Sequence[ReservationLine], requested: Amounts) -> bool:
        with LOCK:
            granted = rules.reserve(lines, requested)
            rules.review(lines)
            return granted

    def publish(self, lines: Sequence[ReservationLine]) -> None:
        with LOCK:
            rules.review(lines)

    def claim(self, id_: str, part: str, value: str, timeout_s: float = 0) -> Mapping[str, str]:
        with LOCK:
            record = self._claims.setdefault(id_, {})
            record.setdefault(part, value)
            self._claims.move_to_end(id_)
            if len(self._claims) > MAX_CLAIMS:
                drop("charged_ids")
                self._claims.popitem(last=False)
            return dict(record)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return [id_ for id_ in ids if part in self._claims.get(id_, ())]

    def flush(self) -> None:
        pass

    def after_fork(self) -> None:
        for table in self._tables.values():
            for counter in table.counters.values():
                counter.reserved = NOTHING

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


def _make_room(budget: Budget, counters: OrderedDict[str | None, BudgetCounter], key: str | None) -> str | None:
    drop("budget_keys")
    if budget.per in ("trace", "conversation") and not budget.window:
        # These come without end, and no window clears them: a shared bucket would soon refuse every new one.
        counters.popitem(last=False)
        return key
    warn_once(("keys", budget.name), "budget %r has over %d keys; new ones share one bucket.", budget.name, MAX_KEYS)
    return OVERFLOW
