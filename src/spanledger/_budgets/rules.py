"""The arithmetic of budgets: who may go ahead, and which alerts are due. `rules.lua` has the same rules."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add, sub
from typing import Literal, NamedTuple

from .._core.budget import COST, METERED, NOTHING, TOKENS, Amounts, Budget, Limit

State = Literal["warning", "exhausted"]


class BudgetCounter:
    """What one budget has used and reserved, for one key in one window."""

    __slots__ = ("announced", "expires", "held", "key", "used")

    def __init__(self, key: str | None = None, expires: float = 0) -> None:
        self.key = key
        self.expires = expires
        self.used = list(NOTHING)
        self.held = [0] * METERED
        self.announced: set[State] = set()

    def reserved(self, dimension: int) -> int:
        return self.held[dimension] if dimension < METERED else 0


class Denial(NamedTuple):
    limit: Limit
    cause: Literal["spent", "reserved", "outage"]


class ReservationLine:
    """One operation's dealings with one tally. Stores write their answers into it."""

    __slots__ = ("alerts", "budget", "counter", "denial", "enforced", "taken", "wrapping_up")

    def __init__(self, budget: Budget, counter: BudgetCounter, *, enforced: bool, wrapping_up: bool = False) -> None:
        self.budget = budget
        self.counter = counter
        self.enforced = enforced
        self.wrapping_up = wrapping_up
        self.taken: Amounts | None = None  # until it is settled
        self.denial: Denial | None = None
        self.alerts: list[tuple[State, Limit, int]] = []

    def ceiling(self, limit: Limit) -> int:
        return limit.max if self.wrapping_up else limit.working

    def announce(self, state: State, limit: Limit) -> None:
        if state not in self.counter.announced:
            self.counter.announced.add(state)
            self.alerts.append((state, limit, self.counter.used[limit.dimension]))


def reserve(lines: Sequence[ReservationLine], requested: Amounts) -> bool:
    """Take `requested` from every tally or from none. Counts are spent at once; the rest is held until `settle`."""
    for line in lines:
        line.denial = _judge(line, requested) if line.enforced else None
    if any(line.denial for line in lines):
        return False
    for line in lines:
        take(line, requested)
    return True


# These two change a tally and its claim in one assignment, which no interrupt can split. So whatever was taken can be
# settled afterwards, and settling again does no harm.


def take(line: ReservationLine, requested: Amounts) -> None:
    counter = line.counter
    held = [*map(add, counter.held, requested)]
    used = [*counter.used[:METERED], *map(add, counter.used[METERED:], requested[METERED:])]
    counter.held, counter.used, line.taken = held, used, requested


def settle(lines: Sequence[ReservationLine], spent: Amounts) -> None:
    """Replace what `reserve` took with what was really spent."""
    for line in lines:
        if (taken := line.taken) is not None:
            counter = line.counter
            held = [*map(sub, counter.held, taken)]
            used = [*map(add, counter.used, (*spent[:METERED], *map(sub, spent[METERED:], taken[METERED:])))]
            counter.held, counter.used, line.taken = held, used, None


def review(lines: Sequence[ReservationLine]) -> None:
    """Add the alerts that the tallies have come to, each once."""
    for line in lines:
        used = line.counter.used
        for limit in line.budget._limits:
            if used[limit.dimension] >= limit.warn:
                line.announce("warning", limit)
        for limit in line.budget._limits:
            if used[limit.dimension] > limit.max:
                line.announce("exhausted", limit)
        if line.denial and line.denial.cause == "spent":
            line.announce("exhausted", line.denial.limit)


def is_free(limit: Limit, requested: Amounts) -> bool:
    """Whether this is a limit on cost, and the call is to a model whose tokens cost nothing."""
    return limit.dimension == COST and not requested[COST] and requested[TOKENS] > 0


def _judge(line: ReservationLine, requested: Amounts) -> Denial | None:
    blocked = None
    for limit in line.budget._limits:
        used, wanted = line.counter.used[limit.dimension], requested[limit.dimension]
        # A last summary is still allowed after the tools have run over their own limit.
        passed = used > limit.max and (wanted or not line.wrapping_up) and not is_free(limit, requested)
        if passed or (wanted and used + wanted > line.ceiling(limit)):
            return Denial(limit, "spent")
        if wanted and used + line.counter.reserved(limit.dimension) + wanted > line.ceiling(limit):
            blocked = blocked or Denial(limit, "reserved")
    return blocked
