"""This process's copies of shared counters: what it states of them, and how it takes in the store's answers."""

import uuid
from collections.abc import Mapping
from typing import cast

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import CounterId
from ..rules import BudgetCounter, Denial, ReservationLine
from .backend import Answer, Exchange, Finding, Statement, ttl_of


class SharedCounter(BudgetCounter):
    """A copy of a counter in the store, to which this process is one writer among others."""

    __slots__ = ("acknowledged", "acknowledged_at", "id", "outage_start", "spent_elsewhere", "ttl_s", "writer")

    def __init__(self, id_: CounterId) -> None:
        super().__init__(id_.key)
        self.id, self.writer, self.known = id_, uuid.uuid4().hex, False
        self.spent_elsewhere = self.acknowledged = NOTHING
        self.acknowledged_at = 0
        self.ttl_s = ttl_of(id_)
        self.outage_start: Amounts | None = None  # what was used and reserved when the store went out

    @property
    def spent(self) -> Amounts:
        """By this writer alone."""
        return self.used.minus(self.spent_elsewhere) if any(self.spent_elsewhere) else self.used

    def statement(self) -> Statement:
        stalled = self.stalled
        if any(stalled):  # A reservation can be settled before its stall is taken back.
            stalled = rules.not_negative(Amounts(*map(min, stalled, self.reserved)))
        known = self.acknowledged, self.acknowledged_at
        return Statement(self.id, self.writer, self.spent, self.reserved, stalled, *known, self.ttl_s, [*self.alerted])


def copy_of(line: ReservationLine) -> SharedCounter:
    return line.counter  # type: ignore[return-value]


def absorb(exchange: Exchange, answer: Answer) -> None:
    """Under the lock. What was settled while the answer was on its way is kept."""
    statements = cast(Mapping[SharedCounter, Statement], exchange.statements)
    for (counter, statement), figures in zip(statements.items(), answer.figures, strict=True):
        if figures.spent_elsewhere != counter.spent_elsewhere:
            counter.used = counter.spent.plus(figures.spent_elsewhere)
        if figures.changes != counter.changes:
            counter.alerted.clear()
        counter.spent_elsewhere = figures.spent_elsewhere
        counter.reserved_elsewhere = figures.reserved_elsewhere
        counter.stalled_elsewhere = figures.stalled_elsewhere
        counter.changes = figures.changes
        counter.overrides = figures.overrides
        counter.acknowledged, counter.acknowledged_at, counter.known = statement.spent, answer.at_ms, True
        if counter.outage_start is not None:
            counter.outage_start = None
            counter.announced -= {"outage"}
    for finding in answer.findings:
        _note(exchange.asks[finding.ask].lines[finding.line], finding)
    for lines, need, tentative in exchange.asks:
        if need and not (answer.findings and any(line.denial for line in lines)):
            for line in lines:
                counter = copy_of(line)
                if tentative:
                    counter.reserved = counter.reserved.plus(need.expected)
                else:
                    rules.take(line, need.expected)
                    counter.acknowledged = counter.acknowledged.plus(need.expected.counts())


def _note(line: ReservationLine, finding: Finding) -> None:
    limit = next((limit for limit in line.limits if limit.dimension == finding.dimension), None)
    match finding.what:
        case _ if limit is None:
            line.counter.alerted.add(f"{finding.what}:{line.revision}")
        case "warning" | "exhausted" as state:
            line.alert_once(state, limit, finding.used)
        case "spent" | "reserved" | "earlier" as cause:
            line.denial = Denial(limit, cause)
