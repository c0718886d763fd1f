"""A store that counts in this process until its counters have to be shared, and in a SQLite file from then on."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from .._core.budget import Budget, Need
from .._support import LOCK, Completion, warn_once
from .documents import Answer, DocumentRequest
from .memory_store import MemoryStore
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine
from .shared.copies import SharedCounter
from .store import STORE_TIMEOUT_S, Done, Store, claim_in_each, claimed_in_any

if TYPE_CHECKING:
    from .shared.store import SharedStore

_NO_FOLDER_WARNING = (
    "there is no folder to keep budgets in (%s), so each process counts for itself and forgets when it exits. "
    "Set TMPDIR or SPANLEDGER_STORE_URL."
)


class FileLocation(Protocol):
    """The location of a SQLite file, which need not exist until it is needed."""

    def exists(self) -> bool:
        """Return whether some process has prepared this location."""

    def prepare(self) -> str:
        """Make the file if it is missing, and return its path. Raise `OSError` if it cannot be made."""


class LazyStore:
    """A `Store` that touches no file until it has both been told to `share` and been used.

    Its counters in memory are already `SharedCounter`s, so calls in flight keep their counters when it moves to the
    file.
    """

    def __init__(self, location: FileLocation, open_file: Callable[[FileLocation], "SharedStore"]) -> None:
        self.clock: Callable[[], float] = time.time
        self._location = location
        self._open_file = open_file
        self._memory = MemoryStore(_new_counter)
        self._store: Store | None = None  # the store in use, which is chosen on first use
        self._is_shared = False
        self._expects_use = False
        self._move: Completion[None] | None = None  # the move from memory to the file, once that has begun

    def expect_use(self) -> None:
        """Note that a budget will be kept here, so that claims go to the file even before that budget's first call."""
        self._expects_use = True

    def share(self) -> None:
        """Count in the file from now on. What was spent and reserved so far is in the file when this returns."""
        with LOCK:
            must_move = self._store is self._memory and not self._is_shared
            self._is_shared = True
            if must_move:
                self._move = Completion()
            move = self._move

        if move is None:
            return
        if must_move:
            move.run("share budgets with a child process", self._move_to_file)
        else:
            move.wait(STORE_TIMEOUT_S)  # Another thread is starting a process too.

    def is_in_its_file(self) -> bool:
        """Return whether other processes can see what is stored here. If the store is shared, this opens the file."""
        return self._choose_store() is not self._memory

    def store_of(self, budget: Budget) -> "LazyStore":
        return self

    # The next three methods run for every model call, so they skip `_choose_store` once a store is chosen.

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        store = self._store or self._choose_store()
        return store.counter(budget, key)

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        store = self._store or self._choose_store()
        store.reserve(lines, need, done)

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        store = self._store or self._choose_store()
        store.publish(lines, done)

    def known_counters(self) -> list[BudgetCounter]:
        return self._store.known_counters() if self._store else []

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        self._choose_store().refresh(lines, done)

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        return self._choose_store().read(counter)

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        return self._choose_store().change(counter, change)

    def scan(self, name: str | None) -> Iterable[Record]:
        if not self._is_in_use():
            return ()
        return self._choose_store().scan(name)

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        return claim_in_each(self._stores_for_claims(), id_, part, value, timeout_s)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return claimed_in_any(self._stores_for_claims(), ids, part)

    def use_document(self, request: DocumentRequest) -> Completion[Answer]:
        if not (request.creates or self._is_in_use()):  # A look at a document must not make the file.
            return self._memory.use_document(request)
        return self._choose_store().use_document(request)

    def flush(self) -> None:
        if self._store:
            self._store.flush()

    def after_fork(self) -> None:
        self._move = None
        if self._store:
            self._store.after_fork()

    def _is_in_use(self) -> bool:
        """Return whether this process has used the store, or another process has made the file that they share."""
        return self._store is not None or (self._is_shared and self._location.exists())

    def _stores_for_claims(self) -> list[Store]:
        """Return the stores that may hold claims. Those made before a move stay in memory."""
        stores: list[Store] = [self._memory]
        if self._expects_use or self._is_in_use():
            chosen = self._choose_store()
            if chosen is not self._memory:
                stores.append(chosen)
        return stores

    def _choose_store(self) -> Store:
        """Return the store in use. On first use that becomes the file if it is shared and can be made, else memory."""
        with LOCK:
            if self._store is None and not self._is_shared:
                self._store = self._memory

        if self._store is None:
            opened = self._open() or self._memory
            with LOCK:
                if self._store is None:  # Another thread may have chosen meanwhile.
                    self._store = opened
        return self._store

    def _open(self) -> "SharedStore | None":
        """Return a store on the file, or warn and return None if the file cannot be made."""
        try:
            self._location.prepare()
        except OSError as error:
            warn_once("no folder for budgets", _NO_FOLDER_WARNING, error)
            return None
        return self._open_file(self._location)

    def _move_to_file(self) -> None:
        shared = self._open()
        if shared is None:
            return

        shared.start()
        with LOCK:
            shared.adopt(self._memory.current_counters(), self._memory.overrides_by_account())
            self._store = shared
        shared.flush()


def _new_counter(id_: CounterId) -> SharedCounter:
    """Return a counter that can be shared later. Its figures are known, as no other process adds to it yet."""
    return SharedCounter(id_, known=True)
