"""The protocol of the stores that keep budget counters. A budget per turn keeps its own counter, and needs no store.

There are four implementations:

- `MemoryStore` counts in this process.
- `SharedStore` counts in Redis or a SQLite file, together with other processes.
- `LazyStore` begins in memory, and moves to a SQLite file when its counters have to be shared.
- `RoutingStore` passes each budget on to one of several other stores.

To support another database, implement `shared.backend.Backend` and not `Store`. `SharedStore` then provides the
background thread, the batching, the renewal of leases and the behaviour in an outage.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from .._core.budget import Budget, Need
from .._support import Completion, contained
from .documents import Answer, DocumentRequest
from .records import Change, CounterId, Record
from .rules import BudgetCounter, ReservationLine

STORE_STEP = "use the budget store"
"""The name under which a fault in a store is counted and logged."""
USING_STORE = contained(STORE_STEP)
"""The fault guard to put around a use of a store."""
STORE_TIMEOUT_S = 5.0
"""How long a caller may have to wait for a store that answers, but slowly."""
INTERNAL_PREFIX = "spanledger."
"""The start of the names of our own counters, which `Store.scan` leaves out. See `markers.py`."""

Done = Callable[[], None]
"""The callback by which a store says that it has finished a request."""


class Store(Protocol):
    """Keeps the counters of the budgets that outlast a turn. Any thread may use it.

    Each call and tool goes through `counter`, `reserve` and `publish`. These never wait for the database, because the
    caller may be on an event loop. The store writes its answer into the reservation lines and their counters, and then
    calls `done`: either at once, or later from its own thread. It calls `done` even if its database cannot be reached.

    `read`, `change` and `scan` serve operators, who look at accounts and change their limits. `claim` and `claimed`
    let processes agree on which of them charges a response's usage. `use_document` lets them leave each other notes.
    """

    clock: Callable[[], float]
    """Returns the Unix time, which picks a budget's window and ends overrides. Tests replace it."""

    def store_of(self, budget: Budget) -> "Store":
        """Return the store that holds a budget's counters: this store, or one of the stores that it is made of."""

    def counter(self, budget: Budget, key: str | None) -> BudgetCounter:
        """Return the counter of a budget and key in the current window, with its last known figures."""

    def known_counters(self) -> list[BudgetCounter]:
        """Return the current counters that this process has used, with their last known figures."""

    def reserve(self, lines: Sequence[ReservationLine], need: Need, done: Done) -> None:
        """Take room from the counters of all the lines or of none, and find the alerts that are due.

        The effect is that of `rules.reserve` followed by `rules.review`: either each line's `taken` is set, or at
        least one line's `denial` is. The caller passes at least one enforced line.
        """

    def publish(self, lines: Sequence[ReservationLine], done: Done) -> None:
        """Share the lines' counters, which this process has changed, and add the alerts that are due to the lines.

        The caller has already changed the counters, with `rules.reserve` or `rules.settle`.
        """

    def refresh(self, lines: Sequence[ReservationLine], done: Done) -> None:
        """Bring the figures of the lines' counters up to date, without raising any alert."""

    def read(self, counter: CounterId) -> Completion[Record | ConnectionError]:
        """Read a counter from the store itself, and not from the last known figures.

        The result is a `ConnectionError` if the store cannot be reached.
        """

    def change(self, counter: CounterId, change: Change) -> Completion[Record | ConnectionError]:
        """Apply an operator's change to a counter. The result is as for `read`, after the change."""

    def scan(self, name: str | None) -> Iterable[Record]:
        """Return the current records of the budget with this name, or of all budgets if `name` is None.

        This waits for the store, and raises `ConnectionError` if the store cannot be reached.
        """

    def claim(self, id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
        """Set one part of an id's claims unless that part is already set, and return all the parts that are set.

        The caller was the first to claim the part if it gets its own `value` back. A store that does not answer
        within `timeout_s` returns only what this process has claimed. See `claims.py`.
        """

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        """Return those of the ids for which this part has been claimed."""

    def use_document(self, request: DocumentRequest) -> Completion[Answer]:
        """Write and read a document, without waiting for the database. Requests are carried out in their order."""

    def flush(self) -> None:
        """Wait, for a limited time, until the requests made so far are finished."""

    def after_fork(self) -> None:
        """Forget the parent's calls in flight. This is called in the child process after a fork."""


def claim_in_each(stores: Iterable[Store], id_: str, part: str, value: str, timeout_s: float) -> Mapping[str, str]:
    """Claim a part in one store after another, until one has an earlier claim, and return all the parts found.

    Every store is asked because another process that polls the same id may share any one of them.
    """
    parts: dict[str, str] = {}
    for store in stores:
        parts.update(store.claim(id_, part, value, timeout_s))
        if parts[part] != value:
            break
    return parts


def claimed_in_any(stores: Iterable[Store], ids: Sequence[str], part: str) -> Sequence[str]:
    """Return those of the ids for which this part has been claimed in any of the stores."""
    found: set[str] = set()
    for store in stores:
        found.update(store.claimed(ids, part))
    return list(found)
