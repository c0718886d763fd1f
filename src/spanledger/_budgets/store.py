"""What a store of budget counters does. A budget per turn needs none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from .._core.budget import Budget, Need
from .._support import Completion, contained
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine

USE_STORE = "use the budget store"
USING_STORE = contained(USE_STORE)
STORE_TIMEOUT_S = 5.0  # how long a caller may have to wait for a store that answers, but slowly
ON_A_LOOP_S = 0.25  # how long an event loop may be held up, for an answer that is needed at once and seldom
INTERNAL = "spanledger."  # begins the names of our own counters, which no `scan` shows

Done = Callable[[], None]


class Store(Protocol):
    """A store calls `done` when it has written its answer into the lines: at once, or later from its own thread."""

    clock: Callable[[], float]

    def keeper_of(self, budget: Budget) -> "Store":
        """Return the store that holds this budget's counters: this one, or one of those that it is made of."""

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        """The one that is in force now, with its last known figures."""

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        """As `rules.reserve` and then `rules.review` do. At least one line is enforced."""

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        """Share counters that have changed here, and find the alerts that are due."""

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        """Bring the figures of their counters up to date, and raise no alert."""

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        """From the store itself, and not the last known figures."""

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        """The result is the record after the change."""

    def scan(self, name: str | None) -> Iterable[Record]:
        """Those of one budget, or of all, that are in force now. It waits for the store, and can raise."""

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        """Set a part of an id's record unless it is set, and return the record. See `claims.py`."""

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        """Those whose record has the part."""

    def flush(self) -> None:
        """Finish what was asked."""

    def after_fork(self) -> None:
        """Called in the child, which has none of its parent's calls in flight."""


def claim_in_each(stores: Iterable[Store], id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
    """Claim in one store after another until one has an earlier claim, as any may be the one that a poller shares."""
    known: dict[str, str] = {}
    for store in stores:
        known |= store.claim(id_, part, value, timeout_s)
        if known[part] != value:
            break
    return known


def claimed_in_any(stores: Iterable[Store], ids: Sequence[str], part: str) -> Sequence[str]:
    return [*{id_ for store in stores for id_ in store.claimed(ids, part)}]
