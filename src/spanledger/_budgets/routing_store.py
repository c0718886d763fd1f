"""Sends each budget to the store that keeps it.

A reservation whose budgets lie in several stores asks them one after another. Each store takes the room outright, and
gets it back if a later store refuses. The stores are independent: each has its own thread and its own outages, and the
memory store answers at once. A reservation across the shards of one store works differently: see
`shared/round_trips.py`.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from .._core.budget import NOTHING, Budget, Need
from .._support import LOCK, Completion
from . import rules
from .documents import Answer, DocumentRequest
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine
from .store import Done, Store, claim_in_each, claimed_in_any

TOTAL = "total"
"""The name of the budget of `spanledger run --total`."""


@dataclass(frozen=True, kw_only=True)
class RunBudget(Budget):
    """The budget of a `spanledger run --total`. It equals no budget of the app's, whatever that is named."""

    run: str  # identifies the run, as one run can be started inside another


class _StoreLines(NamedTuple):
    """The lines of one reservation whose counters are in one store."""

    store: Store
    lines: Sequence[ReservationLine]

    def can_refuse(self) -> bool:
        return any(line.enforced for line in self.lines)


class RoutingStore:
    """A `Store` made of one store for budgets with a window, one for those with none, and one for each run's total."""

    def __init__(self, windowed: Store, windowless: Store, totals: Mapping[RunBudget, Store]) -> None:
        self.clock: Callable[[], float] = time.time
        self._windowed = windowed
        self._windowless = windowless
        self._totals_by_run = {budget.run: store for budget, store in totals.items()}
        self._totals_by_id = {CounterId.at(budget, key=None, now=0): store for budget, store in totals.items()}
        # Stores are asked in this order. Totals come last, so that a call which the app's budgets refuse never takes
        # the last room of a total from a call which they allow.
        self._stores = list(dict.fromkeys([windowless, windowed, *totals.values()]))

    def store_of(self, budget: Budget) -> Store:
        if type(budget) is RunBudget:
            return self._totals_by_run[budget.run]
        return self._windowed if budget.window else self._windowless

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        if type(budget) is RunBudget:
            budget = _as_stored(budget)
        return self.store_of(budget).counter(budget, key)

    def known_counters(self) -> list[BudgetCounter]:
        counters = []
        for store in self._stores:
            counters += store.known_counters()
        return counters

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        store = self._only_store(lines)
        if store:
            store.reserve(lines, need, done)
            return

        # Budgets that only alert come last, so that they count no call that another budget refuses.
        groups = sorted(self._group_by_store(lines), key=_StoreLines.can_refuse, reverse=True)
        _reserve_in_order(groups, 0, need, done)

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        store = self._only_store(lines)
        if store:
            store.publish(lines, done)
        else:
            _publish_each(self._group_by_store(lines), done)

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        groups = self._group_by_store(lines)
        one_done = _countdown(len(groups), done)
        for group in groups:
            group.store.refresh(group.lines, one_done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        store, stored_id = self._locate(counter)
        return store.read(stored_id)

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        store, stored_id = self._locate(counter)
        return store.change(stored_id, change)

    def scan(self, name: str | None) -> Iterator[Record]:
        """Yield the records of the app's own budgets, and not those of a run's total."""
        yield from self._windowless.scan(name)
        if self._windowed is not self._windowless:
            yield from self._windowed.scan(name)

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        return claim_in_each(self._stores, id_, part, value, timeout_s)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return claimed_in_any(self._stores, ids, part)

    def use_document(self, request: DocumentRequest) -> Completion[Answer]:
        store = self._windowed if request.lasts else self._windowless
        return store.use_document(request)

    def flush(self) -> None:
        for store in self._stores:
            store.flush()

    def after_fork(self) -> None:
        for store in self._stores:
            store.after_fork()

    def _locate(self, counter: CounterId) -> tuple[Store, CounterId]:
        """Return a counter's store, and its id in that store."""
        if counter in self._totals_by_id:  # No budget in the settings has the name that a total has.
            return self._totals_by_id[counter], counter._replace(name=TOTAL)
        if counter.window:
            return self._windowed, counter
        return self._windowless, counter

    def _only_store(self, lines: Sequence[ReservationLine]) -> Store | None:
        """Return the store that has the counters of all the lines, or None if they lie in several. Most lie in one."""
        only_store = None
        for line in lines:
            store = self.store_of(line.budget)
            if only_store and store is not only_store:
                return None
            only_store = store
        return only_store

    def _group_by_store(self, lines: Sequence[ReservationLine]) -> list[_StoreLines]:
        """Return the lines of each store that has any, in the order in which the stores are asked."""
        by_store: dict[Store, list[ReservationLine]] = {}
        for line in lines:
            by_store.setdefault(self.store_of(line.budget), []).append(line)
        return [_StoreLines(store, by_store[store]) for store in self._stores if store in by_store]


@lru_cache(maxsize=16)
def _as_stored(budget: RunBudget) -> RunBudget:
    """Return a run's total under the name that its store knows it by.

    In a process whose settings have another budget of that name, the total has a number after its name.
    """
    return replace(budget, name=TOTAL)


def _reserve_in_order(groups: Sequence[_StoreLines], granted: int, need: Need, done: Done) -> None:
    """Ask the next store for room, given how many have `granted` it. If it refuses, give back what they granted."""
    if granted == len(groups):
        done()
        return
    group = groups[granted]

    def answered() -> None:
        if any(line.denial for line in group.lines):
            _give_back(groups[:granted], done)
        else:
            _reserve_in_order(groups, granted + 1, need, done)

    if group.can_refuse():
        group.store.reserve(group.lines, need, answered)
        return

    # These budgets only count the work, so nobody waits for their store.
    with LOCK:
        rules.reserve(group.lines, need)
    group.store.publish(group.lines, lambda: None)
    answered()


def _give_back(groups: Sequence[_StoreLines], done: Done) -> None:
    with LOCK:
        for group in groups:
            rules.settle(group.lines, NOTHING)
    _publish_each(groups, done)


def _publish_each(groups: Sequence[_StoreLines], done: Done) -> None:
    """Publish to all the stores at once, and call `done` when the last has answered."""
    one_done = _countdown(len(groups), done)
    for group in groups:
        group.store.publish(group.lines, one_done)


def _countdown(count: int, done: Done) -> Done:
    """Return a callback that calls `done` when it has been called `count` times. For 0, `done` is called at once."""
    remaining = count

    def one_done() -> None:
        nonlocal remaining
        with LOCK:
            remaining -= 1
            is_last = remaining == 0
        if is_last:
            done()

    if count == 0:
        done()
    return one_done
