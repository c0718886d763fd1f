"""The arithmetic of budgets: who may go ahead, and which alerts are due. `rules.lua` has the same rules."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from .._core.budget import DIMENSIONS, NANO, NOTHING, TOOLS, Amounts, Budget, Limit

State = Literal["warning", "exhausted"]


@lru_cache(maxsize=1024)
def limits_for(budget: Budget) -> tuple[Limit, ...]:
    """The limits in force. Nothing else reads them from a budget."""
    limits = []
    for dimension in DIMENSIONS:
        if (value := getattr(budget, dimension)) is not None:
            most = round(value * NANO) if dimension == "cost_usd" else value
            kept = 0 if dimension in TOOLS else _part(most, budget.keep_back)
            limits.append(Limit(dimension, most, max(1, _part(most, budget.warn_at)), most - kept))
    return tuple(limits)


class BudgetCounter:
    """What one budget has used and reserved, for one key in one window."""

    __slots__ = ("alerted", "expires", "key", "reserved", "reserved_elsewhere", "used")

    def __init__(self, key: str | None = None) -> None:
        self.key, self.expires = key, 0.0
        self.used = self.reserved = self.reserved_elsewhere = NOTHING  # elsewhere: by other processes
        self.alerted: set[State] = set()


class Denial(NamedTuple):
    """The limit that has no room for a request, and why."""

    limit: Limit
    cause: Literal["spent", "reserved", "outage"]


class ReservationLine:
    """One budget's part of a reservation. Stores write their answers into it."""

    def __init__(self, budget: Budget, counter: BudgetCounter, *, enforced: bool, wrapping_up: bool = False) -> None:
        self.limits, self.counter, self.enforced, self.wrapping_up = limits_for(budget), counter, enforced, wrapping_up
        self.taken: Amounts | None = None  # until it is settled
        self.denial: Denial | None = None
        self.alerts: list[tuple[State, Limit, int]] = []

    def ceiling(self, limit: Limit) -> int:
        return limit.max if self.wrapping_up else limit.soft_max

    def passed(self) -> Limit | None:
        for limit in self.limits:
            if self.counter.used.of(limit.dimension) > limit.max:
                return limit
        return None

    def alert_once(self, state: State, limit: Limit) -> None:
        if state not in self.counter.alerted:
            self.counter.alerted.add(state)
            self.alerts.append((state, limit, self.counter.used.of(limit.dimension)))


def reserve(lines: Sequence[ReservationLine], requested: Amounts) -> bool:
    """Take `requested` from every counter or from none. Counts are used at once; the rest is reserved."""
    for line in lines:
        line.denial = _judge(line, requested) if line.enforced else None
    if any(line.denial for line in lines):
        return False
    for line in lines:
        take(line, requested)
    return True


# These two change a counter and its line in one assignment, which no interrupt can split. So whatever was taken can be
# settled afterwards, and settling again does no harm.


def take(line: ReservationLine, requested: Amounts) -> None:
    counter = line.counter
    reserved, used = counter.reserved.plus(requested.metered()), counter.used.plus(requested.counts())
    counter.reserved, counter.used, line.taken = reserved, used, requested


def settle(lines: Sequence[ReservationLine], spent: Amounts) -> None:
    """Replace what `reserve` took with what was really spent."""
    for line in lines:
        if (taken := line.taken) is not None:
            counter = line.counter
            reserved, used = counter.reserved.minus(taken.metered()), counter.used.plus(spent).minus(taken.counts())
            counter.reserved, counter.used, line.taken = reserved, used, None


def review(lines: Sequence[ReservationLine]) -> None:
    """Add the alerts that the counters have come to."""
    for line in lines:
        for limit in line.limits:
            if line.counter.used.of(limit.dimension) >= limit.warn:
                line.alert_once("warning", limit)
        if passed := line.passed():
            line.alert_once("exhausted", passed)
        elif line.denial and line.denial.cause == "spent":
            line.alert_once("exhausted", line.denial.limit)


def is_free(limit: Limit, requested: Amounts) -> bool:
    """Whether this is a limit on cost, and the call is to a model whose tokens cost nothing."""
    return limit.dimension == "cost_usd" and not requested.cost_usd and requested.tokens > 0


def _judge(line: ReservationLine, requested: Amounts) -> Denial | None:
    counter, blocked = line.counter, None
    for limit in line.limits:
        used, wanted = counter.used.of(limit.dimension), requested.of(limit.dimension)
        # A last summary is still allowed after the tools have run over their own limit.
        passed = used > limit.max and (wanted or not line.wrapping_up) and not is_free(limit, requested)
        if passed or (wanted and used + wanted > line.ceiling(limit)):
            return Denial(limit, "spent")
        reserved = counter.reserved.of(limit.dimension) + counter.reserved_elsewhere.of(limit.dimension)
        if wanted and used + reserved + wanted > line.ceiling(limit):
            blocked = blocked or Denial(limit, "reserved")
    return blocked


def _part(whole: int, share: float) -> int:
    return math.ceil(round(whole * share, 6))
