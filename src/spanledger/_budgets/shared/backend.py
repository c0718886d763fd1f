"""What a process and its shared store say to each other."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..._core.budget import Amounts, Need
from ..records import Change, CounterId, Record, lifetime_of
from ..rules import Override, ReservationLine

GRACE_S = 3600  # a counter outlives its window, for calls in flight and clocks that differ
CLAIM_S = 90 * 86400  # longer than providers keep a response or a batch's results
# The stalled part of a writer's reservations is a lease of its own, under the writer's name with this ending.
# Workers of earlier releases add it up like any other.
STALLED = ":stalled"


def ttl_of(counter: CounterId) -> int:
    """Return for how many seconds a store keeps a counter after a write. No writer's clock has a part in it."""
    return round(lifetime_of(counter.per, counter.window, counter.start)) + GRACE_S


class Statement(NamedTuple):
    """All that one writer has spent and holds on a counter. It is never a change, so it can be repeated."""

    id: CounterId
    writer: str
    spent: Amounts
    reserved: Amounts
    stalled: Amounts  # the part of `reserved` that will not end soon
    acknowledged: Amounts  # how much of `spent` the store had at its last answer
    acknowledged_at: int  # by the store's clock, in milliseconds
    ttl_s: int
    alerted: Sequence[str]


class Ask(NamedTuple):
    """One reservation's lines on one shard. With no `need` it only looks for alerts."""

    lines: Sequence[ReservationLine]
    need: Need | None = None
    tentative: bool = False  # Its counts are reserved and not yet used, as another shard may still refuse it.


class Exchange(NamedTuple):
    """What one shard is to do at once: take in the statements, then answer the asks in order."""

    statements: Mapping[object, Statement]  # by the counter of the asks' lines
    asks: Sequence[Ask]


class Figures(NamedTuple):
    """The answer to a statement, after the asks."""

    spent_elsewhere: Amounts
    reserved_elsewhere: Amounts
    stalled_elsewhere: Amounts
    changes: int
    overrides: tuple[Override, ...]


class Finding(NamedTuple):
    """A denial or an alert for one line of one ask. Most asks have none."""

    ask: int
    line: int
    what: str  # a denial's cause or an alert's state
    dimension: str | None  # `None` for an alert that another writer has raised
    used: int


class Answer(NamedTuple):
    """The answer to an `Exchange`."""

    at_ms: int
    figures: Sequence[Figures]
    findings: Sequence[Finding]


class Backend(Protocol):
    """An open connection to a shared store, for one thread at a time. Each method raises if the store is out."""

    def shard_of(self, counter: CounterId) -> Hashable:
        """Counters on one shard can be changed together."""

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        """`sequence` grows with each call, so that a request which arrives late can be ignored."""

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]: ...

    def change(self, counter: CounterId, change: Change, now: float) -> None: ...

    def scan(self, name: str | None, now: float) -> Iterable[Record]: ...

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]: ...

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]: ...

    def probe(self) -> None:
        """Try what a call would need, and change nothing."""

    def close(self) -> None: ...
