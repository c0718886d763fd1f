"""A store that counts in this process until its counters have to be shared, and in a SQLite file from then on."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from .._core.budget import Budget, Need
from .._support import LOCK, Completion, warn_once
from .memory_store import MemoryStore
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine
from .shared.copies import SharedCounter
from .store import STORE_TIMEOUT_S, Done, Store, claim_in_each, claimed_in_any

if TYPE_CHECKING:
    from .shared.store import SharedStore

_NO_FILE = (
    "there is no folder to keep budgets in (%s), so each process counts for itself and forgets when it exits. "
    "Set TMPDIR or SPANLEDGER_STORE_URL."
)


class Place(Protocol):
    """Where a SQLite file is, or will be once it is needed."""

    def exists(self) -> bool: ...

    def prepare(self) -> str:
        """Make the file if it is missing, and return its path. Raises `OSError` if it cannot be made."""


class LazyStore:
    """A `Store` that touches no file until it is both told to `share` and used.

    Its counters in memory are fit to be copies of shared ones, so calls in flight keep theirs when it moves.
    """

    def __init__(self, place: Place, open_file: Callable[[Place], "SharedStore"]) -> None:
        self.clock: Callable[[], float] = time.time
        self._place = place
        self._open_file = open_file
        self._memory = MemoryStore(_own_counter)
        self._store: Store | None = None  # until it is first used
        self._shares = False
        self._is_expected = False
        self._moved: Completion[None] | None = None

    def expect_use(self) -> None:
        """Note that a budget will be kept here, so that claims go to the file also before its first call."""
        self._is_expected = True

    def share(self) -> None:
        """Count in the file from now on. What was spent and reserved so far is there when this returns."""
        with LOCK:
            must_move = self._store is self._memory and not self._shares
            self._shares = True
            if must_move:
                self._moved = Completion()
            moved = self._moved
        if moved and must_move:
            moved.run("share budgets with a child process", self._move)
        elif moved:
            moved.wait(STORE_TIMEOUT_S)  # Another thread is starting a process too.

    def keeper_of(self, budget: Budget) -> "LazyStore":
        return self

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        return (self._store or self._choose()).counter(budget, key)

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        (self._store or self._choose()).reserve(lines, need, done)

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        (self._store or self._choose()).publish(lines, done)

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        self._choose().refresh(lines, done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        return self._choose().read(counter)

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        return self._choose().change(counter, change)

    def scan(self, name: str | None) -> Iterable[Record]:
        return self._choose().scan(name) if self._is_in_use() else ()

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        return claim_in_each(self._claim_keepers(), id_, part, value, timeout_s)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return claimed_in_any(self._claim_keepers(), ids, part)

    def flush(self) -> None:
        if self._store:
            self._store.flush()

    def after_fork(self) -> None:
        self._moved = None
        if self._store:
            self._store.after_fork()

    def _is_in_use(self) -> bool:
        return self._store is not None or (self._shares and self._place.exists())

    def _claim_keepers(self) -> list[Store]:
        if self._is_expected or self._is_in_use():
            return [*dict.fromkeys([self._memory, self._choose()])]
        return [self._memory]

    def _choose(self) -> Store:
        with LOCK:
            if self._store is None and not self._shares:
                self._store = self._memory
        if self._store is None:
            opened = self._open() or self._memory
            with LOCK:
                self._store = self._store or opened
        return self._store

    def _open(self) -> "SharedStore | None":
        try:
            self._place.prepare()
        except OSError as error:
            warn_once("no folder for budgets", _NO_FILE, error)
            return None
        return self._open_file(self._place)

    def _move(self) -> None:
        shared = self._open()
        if shared is None:
            return
        shared.start()
        with LOCK:
            shared.adopt(*self._memory.contents())
            self._store = shared
        shared.flush()


def _own_counter(id_: CounterId) -> SharedCounter:
    counter = SharedCounter(id_)
    counter.known = True
    return counter
