"""The protocol between a process and the database in which its counters are shared.

Each process is a writer to the counters that it uses. It sends its whole state on a counter, never an increment, and
the database keeps each writer's subtotal beside the counter's total. So a request that is repeated counts once, and a
database that has lost its data gets it back from the writers that are still running.

A writer's reservations are stored as a lease, which expires unless the writer renews it. So the room that a killed
process held becomes free again.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..._core.budget import Amounts, Need
from ..documents import DocumentRequest, Fields
from ..records import Change, CounterId, Record, StartFinder
from ..rules import BudgetCounter, Override, ReservationLine

GRACE_S = 3600
"""How long a counter outlives its window, for the sake of calls in flight and of clocks that differ."""
CLAIM_S = 90 * 86400
"""How long a claim is kept. That is longer than providers keep a response or a batch's results."""
STALLED = ":stalled"
"""The suffix, after a writer's name, of the separate lease that holds the stalled part of its reservations.

Workers of earlier releases add that lease up like any other.
"""


def ttl_of(counter: CounterId) -> int:
    """Return for how many seconds a store keeps a counter after a write. It depends on no writer's clock."""
    return round(counter.lifetime_s) + GRACE_S


class WriterState(NamedTuple):
    """All that one writer has spent and holds on one counter. `rules.lua` reads the fields after `id` by position."""

    id: CounterId
    writer: str
    spent: Amounts
    reserved: Amounts
    stalled: Amounts  # the part of `reserved` that will not end soon
    acknowledged: Amounts  # how much of `spent` the store had at its last response
    acknowledged_at: int  # the `at_ms` of that response
    ttl_s: int
    alerted: Sequence[str]  # the alerts that the writer knows to have been raised


class ReservationRequest(NamedTuple):
    """A request for room on those lines of one reservation that lie on one shard."""

    lines: Sequence[ReservationLine]
    need: Need | None = None  # With None, no room is taken, and the request only looks for alerts.
    tentative: bool = False  # If so, even its counts are only reserved, as another shard may still refuse the work.


class ShardRequest(NamedTuple):
    """What one shard is to do atomically: take in the writer's states, and then answer the reservations in order."""

    states: dict[BudgetCounter, WriterState]  # includes the counter of each of the reservations' lines
    reservations: list[ReservationRequest]


class CounterUpdate(NamedTuple):
    """What other writers and operators have done to one counter, as it stands after the reservations."""

    spent_elsewhere: Amounts
    reserved_elsewhere: Amounts
    stalled_elsewhere: Amounts
    changes: int
    overrides: tuple[Override, ...]


class LineResult(NamedTuple):
    """A denial or an alert for one line of one reservation. Most reservations have none."""

    reservation: int  # an index into `ShardRequest.reservations`
    line: int  # an index into that reservation's lines
    kind: str  # a denial's cause or an alert's kind
    dimension: str | None  # None for an alert that has already been raised, which is only to be remembered
    used: int


class ShardResponse(NamedTuple):
    """The response to a `ShardRequest`. A reservation with no denial among the results was granted."""

    at_ms: int  # by the store's own clock
    updates: Sequence[CounterUpdate]  # one for each of the request's states, in their order
    results: Sequence[LineResult]


class Backend(Protocol):
    """An open connection to a database of shared counters, for one thread at a time.

    Its methods block, and may raise any exception if the database cannot be used. `SharedStore` treats that as an
    outage. `now` is the caller's Unix time, which picks the overrides that are in force.
    """

    def shard_of(self, counter: CounterId) -> Hashable:
        """Return a value that is equal for counters which can be changed in one atomic step."""

    def execute(
        self, requests: Sequence[ShardRequest], sequence: int, now: float, lease_s: float
    ) -> Sequence[ShardResponse]:
        """Carry out each shard's request by the rules of `rules.py`, and return the responses in the same order.

        `sequence` grows with each call, so that a request which arrives after a later one can be ignored. `lease_s`
        is how long the writer's reservations are to be kept unless it renews them.
        """

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        """Return a record for each counter, in order. A counter that is not stored has used nothing."""

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        """Apply an operator's change to a counter and its account."""

    def scan(self, name: str | None, now: float, start_of: StartFinder) -> Iterable[Record]:
        """Return the current records of the budget with this name, or of all budgets if `name` is None."""

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        """Set one part of an id's claims unless that part is already set, and return all the parts that are set."""

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        """Return those of the ids for which this part has been claimed."""

    def use_document(self, request: DocumentRequest) -> Fields | None:
        """Carry out a request, and return the wanted fields, or None if there is no such document."""

    def probe(self) -> None:
        """Raise unless the database could serve a reservation now. Nothing is changed."""

    def close(self) -> None: ...
