"""This process's copies of shared counters: the state that it sends for each, and how a response updates them."""

import uuid
from collections.abc import Mapping
from typing import cast

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import CounterId
from ..rules import BudgetCounter, Denial, ReservationLine
from .backend import CounterUpdate, LineResult, ShardRequest, ShardResponse, WriterState, ttl_of


class SharedCounter(BudgetCounter):
    """A copy of a counter in a shared store, to which this process is one writer among others.

    Attributes:
        id: The counter's name in the store.
        writer: The random name under which the store keeps this copy's subtotal and lease.
        ttl_s: How long the store keeps the counter after a write.
        spent_elsewhere: The part of `used` that is not this writer's.
        acknowledged: How much of this writer's spend the store had at its last response.
        acknowledged_at: The time of that response by the store's clock, in milliseconds.
        outage_start: What was used and reserved when the present outage began, or None if there is no outage.
    """

    __slots__ = ("acknowledged", "acknowledged_at", "id", "outage_start", "spent_elsewhere", "ttl_s", "writer")

    def __init__(self, id_: CounterId, *, known: bool = False) -> None:
        super().__init__(id_.key)
        self.known = known
        self.become_a_writer(id_)

    def become_a_writer(self, id_: CounterId) -> None:
        """Make this a new writer to the stored counter `id_`, with all that it has used as its own spend."""
        self.id = id_
        self.writer = uuid.uuid4().hex
        self.ttl_s = ttl_of(id_)
        self.spent_elsewhere = NOTHING
        self.acknowledged = NOTHING
        self.acknowledged_at = 0
        self.outage_start: Amounts | None = None

    @property
    def spent(self) -> Amounts:
        """The amounts that this writer alone has spent."""
        if any(self.spent_elsewhere):
            return self.used.minus(self.spent_elsewhere)
        return self.used

    def writer_state(self) -> WriterState:
        """Return the state to send to the store."""
        stalled = self.stalled
        if any(stalled):  # A reservation can be settled before its stall is taken back.
            within_reserved = Amounts(*map(min, stalled, self.reserved))
            stalled = rules.not_negative(within_reserved)

        return WriterState(
            self.id,
            self.writer,
            self.spent,
            self.reserved,
            stalled,
            self.acknowledged,
            self.acknowledged_at,
            self.ttl_s,
            list(self.alerted),
        )

    def apply_update(self, update: CounterUpdate, sent: WriterState, at_ms: int) -> None:
        """Take in the store's response to a state. What was settled here since that state was `sent` is kept."""
        if update.spent_elsewhere != self.spent_elsewhere:
            self.used = self.spent.plus(update.spent_elsewhere)
        if update.changes != self.changes:
            self.alerted.clear()

        self.spent_elsewhere = update.spent_elsewhere
        self.reserved_elsewhere = update.reserved_elsewhere
        self.stalled_elsewhere = update.stalled_elsewhere
        self.changes = update.changes
        self.overrides = update.overrides
        self.acknowledged = sent.spent
        self.acknowledged_at = at_ms
        self.known = True

        if self.outage_start is not None:
            self.outage_start = None
            self.announced -= {"outage"}


def copy_of(line: ReservationLine) -> SharedCounter:
    """Return a line's counter, which in a shared store is always a `SharedCounter`."""
    return line.counter  # type: ignore[return-value]


def apply_response(request: ShardRequest, response: ShardResponse) -> None:
    """Write a shard's response into the request's counters and lines. The caller holds the process lock."""
    states = cast("Mapping[SharedCounter, WriterState]", request.states)
    for (counter, sent), update in zip(states.items(), response.updates, strict=True):
        counter.apply_update(update, sent, response.at_ms)

    for result in response.results:
        line = request.reservations[result.reservation].lines[result.line]
        _apply_result(line, result)

    # The room that the store has granted is taken from the copies too.
    for lines, need, tentative in request.reservations:
        if need is None:
            continue
        if response.results and any(line.denial for line in lines):
            continue
        for line in lines:
            counter = copy_of(line)
            if tentative:
                counter.reserved = counter.reserved.plus(need.expected)
            else:
                rules.take(line, need.expected)
                counter.acknowledged = counter.acknowledged.plus(need.expected.counts())


def _apply_result(line: ReservationLine, result: LineResult) -> None:
    limits = {limit.dimension: limit for limit in line.limits}
    if result.dimension not in limits:  # The alert has been raised already, and is only to be remembered.
        line.counter.alerted.add(line.alert_id(result.kind))
        return

    limit = limits[result.dimension]
    match result.kind:
        case "spent" | "reserved" | "earlier" as cause:
            line.denial = Denial(limit, cause)
        case kind:
            line.alert_once(kind, limit, result.used)
