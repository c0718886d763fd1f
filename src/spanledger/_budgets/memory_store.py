"""Budget counters in this process."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

from .._core.budget import NOTHING, Budget, Need
from .._support import LOCK, Completion, drop
from . import rules
from .counters import Counters
from .records import Change, CounterId, Record, span_of
from .rules import BudgetCounter, Override, ReservationLine
from .store import INTERNAL, Done

MAX_CLAIMS = 50_000


class MemoryStore:
    """The `Store` for one process."""

    def __init__(self, make_counter: Callable[[CounterId], BudgetCounter] = lambda id_: BudgetCounter(id_.key)) -> None:
        self._make_counter = make_counter
        self.clock: Callable[[], float] = time.time
        self._counters = Counters(self._new_counter, are_copies=False)
        self._overrides: dict[CounterId, tuple[Override, ...]] = {}  # by account
        self._sweep_at = 16
        self._claims: OrderedDict[str, dict[str, str]] = OrderedDict()

    def keeper_of(self, budget: Budget) -> "MemoryStore":
        return self

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._counters.get(budget, key, self.clock())

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        with LOCK:
            rules.reserve(lines, need)
            rules.review(lines)
        done()

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        with LOCK:
            for line in lines:
                line.counter.used = rules.not_negative(line.counter.used)
            rules.review(lines)
        done()

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        done()

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        return Completion[Record | ConnectionError]().set(self._record(counter))

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        now = self.clock()
        with LOCK:
            overrides = change.applied_to(self._overrides.pop(counter.account, ()))
            if len(self._overrides) >= self._sweep_at:
                self._overrides = {id_: kept for id_, kept in self._overrides.items() if rules.in_force(kept, now)}
                self._sweep_at = max(16, 2 * len(self._overrides))
            if overrides:
                self._overrides[counter.account] = overrides
            if found := self._counters.find(counter, now):
                found.overrides, found.changes = overrides, found.changes + 1
                found.alerted.clear()
                if change.verb == "reset":
                    found.used = NOTHING
        return self.read(counter)

    def scan(self, name: str | None) -> Iterable[Record]:
        now = self.clock()
        with LOCK:
            accounts = {id_.account: None for id_, counter in self._counters.items() if counter.expires > now}
            accounts |= {id_: None for id_, overrides in self._overrides.items() if rules.in_force(overrides, now)}
        ids = (id_._replace(start=span_of(id_.per, id_.window, now)[0]) for id_ in accounts)
        return [self._record(id_) for id_ in ids if name in (None, id_.name) and not id_.name.startswith(INTERNAL)]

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
        for _, counter in self._counters.items():
            counter.reserved = counter.stalled = NOTHING

    def contents(self) -> tuple[dict[CounterId, BudgetCounter], dict[CounterId, tuple[Override, ...]]]:
        """Return the counters that are in force, and each account's overrides. Call it under the lock."""
        now = self.clock()
        counters = {id_: counter for id_, counter in self._counters.items() if counter.expires > now}
        return counters, dict(self._overrides)

    def _new_counter(self, id_: CounterId) -> BudgetCounter:
        counter = self._make_counter(id_)
        counter.overrides = self._overrides.get(id_.account, ())
        return counter

    def _record(self, id_: CounterId) -> Record:
        now = self.clock()
        with LOCK:
            counter = self._counters.find(id_, now) or BudgetCounter()
            overrides = rules.in_force(self._overrides.get(id_.account, ()), now)
            return Record(id_, counter.used, overrides, counter.changes, counter.refused, counter.budget)
