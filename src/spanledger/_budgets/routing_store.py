"""Sends each budget to the store that keeps it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from .._core.budget import NOTHING, Budget, Need
from .._support import LOCK, Completion
from . import rules
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine
from .store import Done, Store, claim_in_each, claimed_in_any

TOTAL = "total"

_Lines = Sequence[ReservationLine]
_Part = tuple[Store, _Lines]


@dataclass(frozen=True, kw_only=True)
class RunBudget(Budget):
    """The budget of a `spanledger run --total`. It equals no budget of the app's, whatever that is named."""

    run: str  # tells it from that of a run around it


class RoutingStore:
    """A `Store` made of one for budgets with a window, one for those with none, and one for each run's total."""

    def __init__(self, windowed: Store, windowless: Store, totals: Mapping[RunBudget, Store]) -> None:
        self.clock: Callable[[], float] = time.time
        self._windowed = windowed
        self._windowless = windowless
        self._by_run = {budget.run: store for budget, store in totals.items()}
        self._by_id = {CounterId.at(budget, None, 0): store for budget, store in totals.items()}
        self._stores = [*dict.fromkeys([windowless, windowed, *totals.values()])]

    def keeper_of(self, budget: Budget) -> Store:
        if type(budget) is RunBudget:
            return self._by_run[budget.run]
        return self._windowed if budget.window else self._windowless

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        if type(budget) is RunBudget:
            budget = _as_stored(budget)
        return self.keeper_of(budget).counter(budget, key)

    def reserve(self, lines: _Lines, need: Need, done: Done) -> None:
        keeper = self._only_keeper(lines)
        if keeper:
            keeper.reserve(lines, need, done)
            return
        # Budgets that only alert come last, so that they hear of no call that another refuses.
        parts = sorted(self._split(lines), key=lambda part: not _can_refuse(part[1]))
        _reserve(parts, 0, need, done)

    def publish(self, lines: _Lines, done: Done) -> None:
        keeper = self._only_keeper(lines)
        if keeper:
            keeper.publish(lines, done)
            return
        _publish(self._split(lines), done)

    def refresh(self, lines: _Lines, done: Done) -> None:
        _ask_each([(store.refresh, its_lines) for store, its_lines in self._split(lines)], done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        store, counter = self._find(counter)
        return store.read(counter)

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        store, counter = self._find(counter)
        return store.change(counter, change)

    def scan(self, name: str | None) -> Iterator[Record]:
        """Yield the records of the app's own budgets."""
        for store in dict.fromkeys([self._windowless, self._windowed]):
            yield from store.scan(name)

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        return claim_in_each(self._stores, id_, part, value, timeout_s)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return claimed_in_any(self._stores, ids, part)

    def flush(self) -> None:
        for store in self._stores:
            store.flush()

    def after_fork(self) -> None:
        for store in self._stores:
            store.after_fork()

    def _find(self, counter: CounterId) -> tuple[Store, CounterId]:
        """Return a counter's store and its id there. No budget in the settings has the name that a total has."""
        if counter in self._by_id:
            return self._by_id[counter], counter._replace(name=TOTAL)
        return self._windowed if counter.window else self._windowless, counter

    def _only_keeper(self, lines: _Lines) -> Store | None:
        """Return the store that has all of these lines, as one has for most calls, or else None."""
        keeper = None
        for line in lines:
            its_keeper = self.keeper_of(line.budget)
            if keeper and its_keeper is not keeper:
                return None
            keeper = its_keeper
        return keeper

    def _split(self, lines: _Lines) -> list[_Part]:
        """Totals come last, so a call that the app's budgets refuse never takes the last room from one they allow."""
        parts: dict[Store, list[ReservationLine]] = {}
        for line in lines:
            parts.setdefault(self.keeper_of(line.budget), []).append(line)
        return [(store, parts[store]) for store in self._stores if store in parts]


@lru_cache(maxsize=16)
def _as_stored(budget: RunBudget) -> RunBudget:
    """A total gets a number after its name in those processes whose settings have a namesake, but not in its store."""
    return replace(budget, name=TOTAL)


def _can_refuse(lines: _Lines) -> bool:
    return any(line.enforced for line in lines)


def _reserve(parts: Sequence[_Part], granted: int, need: Need, done: Done) -> None:
    """Ask the first store that has not granted the room yet. If it refuses, give back what the others granted."""
    if granted == len(parts):
        done()
        return
    store, lines = parts[granted]

    def answered() -> None:
        if not any(line.denial for line in lines):
            _reserve(parts, granted + 1, need, done)
            return
        with LOCK:
            for _, taken in parts[:granted]:
                rules.settle(taken, NOTHING)
        _publish(parts[:granted], done)

    if _can_refuse(lines):
        store.reserve(lines, need, answered)
        return
    with LOCK:
        rules.reserve(lines, need)
    store.publish(lines, lambda: None)
    answered()


def _publish(parts: Sequence[_Part], done: Done) -> None:
    _ask_each([(store.publish, lines) for store, lines in parts], done)


def _ask_each(requests: Sequence[tuple[Callable[[_Lines, Done], None], _Lines]], done: Done) -> None:
    """Make all requests at once, and call `done` when the last has its answer."""
    waiting = len(requests) + 1

    def answered() -> None:
        nonlocal waiting
        with LOCK:
            waiting -= 1
            is_last = waiting == 0
        if is_last:
            done()

    for request, lines in requests:
        request(lines, answered)
    answered()
