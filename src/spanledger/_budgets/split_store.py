"""A store of its own for one budget, as the total of `spanledger run --total` has."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from .._core.budget import NOTHING, Budget, Need
from .._support import LOCK, Completion
from . import rules
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine
from .store import Done, Store


class SplitStore:
    """A `Store` that keeps the budget called `name` in `own`, and all else in `rest`."""

    def __init__(self, name: str, own: Store, rest: Store) -> None:
        self._name, self._own, self._rest = name, own, rest
        self.clock: Callable[[], float] = lambda: rest.clock()

    def keeper_of(self, budget: Budget) -> Store:
        return self._for(budget.name).keeper_of(budget)

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return self._for(budget.name).counter(budget, key)

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        """The others come first, so a call that they refuse never takes the last room from one that they allow."""
        own, rest = self._split(lines)

        def after_own() -> None:
            if not any(line.denial for line in own):
                return done()
            with LOCK:
                rules.settle(rest, NOTHING)
            return self.publish(rest, done)

        def after_rest() -> None:
            if any(line.denial for line in rest):
                return done()
            return _reserve(self._own, own, need, after_own)

        _reserve(self._rest, rest, need, after_rest)

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        own, rest = self._split(lines)
        _publish(self._own, own, lambda: _publish(self._rest, rest, done))

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        own, rest = self._split(lines)
        self._own.refresh(own, lambda: self._rest.refresh(rest, done))

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        return self._for(counter.name).read(counter)

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        return self._for(counter.name).change(counter, change)

    def scan(self, name: str | None) -> Iterator[Record]:
        yield from self._own.scan(name)
        yield from self._rest.scan(name)

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        """In both, as either may be the one that the sender and the poller share."""
        known = self._rest.claim(id_, part, value, timeout_s)
        return known if known[part] != value else {**known, **self._own.claim(id_, part, value, timeout_s)}

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return [*{*self._rest.claimed(ids, part), *self._own.claimed(ids, part)}]

    def flush(self) -> None:
        self._own.flush()
        self._rest.flush()

    def after_fork(self) -> None:
        self._own.after_fork()
        self._rest.after_fork()

    def _for(self, name: str | None) -> Store:
        return self._own if name == self._name else self._rest

    def _split(self, lines: Sequence[ReservationLine]) -> tuple[list[ReservationLine], list[ReservationLine]]:
        own = [line for line in lines if line.budget.name == self._name]
        return own, [line for line in lines if line not in own]


def _reserve(store: Store, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
    if any(line.enforced for line in lines):
        return store.reserve(lines, need, done)
    with LOCK:
        rules.reserve(lines, need)
    _publish(store, lines, lambda: None)
    return done()


def _publish(store: Store, lines: Sequence[ReservationLine], done: Done) -> None:
    return store.publish(lines, done) if lines else done()
