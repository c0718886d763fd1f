"""The arithmetic of budgets: who may go ahead, and which alerts are due. `rules.lua` has the same rules."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add, sub
from typing import Literal, NamedTuple

from .._core.budget import COST, METERED, NOTHING, TOKENS, Amounts, Budget, Limit

State = Literal["warning", "exhausted"]


class Tally:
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


class Claim:
    """One operation's dealings with one tally. Stores write their answers into it."""

    __slots__ = ("alerts", "budget", "denial", "enforced", "taken", "tally", "wrapping_up")

    def __init__(self, budget: Budget, tally: Tally, *, enforced: bool, wrapping_up: bool = False) -> None:
        self.budget = budget
        self.tally = tally
        self.enforced = enforced
        self.wrapping_up = wrapping_up
        self.taken: Amounts | None = None  # until it is settled
        self.denial: Denial | None = None
        self.alerts: list[tuple[State, Limit, int]] = []

    def ceiling(self, limit: Limit) -> int:
        return limit.max if self.wrapping_up else limit.working

    def announce(self, state: State, limit: Limit) -> None:
        if state not in self.tally.announced:
            self.tally.announced.add(state)
            self.alerts.append((state, limit, self.tally.used[limit.dimension]))


def reserve(claims: Sequence[Claim], want: Amounts) -> bool:
    """Take `want` from every tally or from none. Counts are spent at once; the rest is held until `settle`."""
    for claim in claims:
        claim.denial = _judge(claim, want) if claim.enforced else None
    if any(claim.denial for claim in claims):
        return False
    for claim in claims:
        take(claim, want)
    return True


# These two change a tally and its claim in one assignment, which no interrupt can split. So whatever was taken can be
# settled afterwards, and settling again does no harm.


def take(claim: Claim, want: Amounts) -> None:
    tally = claim.tally
    held = [*map(add, tally.held, want)]
    used = [*tally.used[:METERED], *map(add, tally.used[METERED:], want[METERED:])]
    tally.held, tally.used, claim.taken = held, used, want


def settle(claims: Sequence[Claim], spent: Amounts) -> None:
    """Replace what `reserve` took with what was really spent."""
    for claim in claims:
        if (taken := claim.taken) is not None:
            tally = claim.tally
            held = [*map(sub, tally.held, taken)]
            used = [*map(add, tally.used, (*spent[:METERED], *map(sub, spent[METERED:], taken[METERED:])))]
            tally.held, tally.used, claim.taken = held, used, None


def review(claims: Sequence[Claim]) -> None:
    """Add the alerts that the tallies have come to, each once."""
    for claim in claims:
        used = claim.tally.used
        for limit in claim.budget._limits:
            if used[limit.dimension] >= limit.warn:
                claim.announce("warning", limit)
        for limit in claim.budget._limits:
            if used[limit.dimension] > limit.max:
                claim.announce("exhausted", limit)
        if claim.denial and claim.denial.cause == "spent":
            claim.announce("exhausted", claim.denial.limit)


def is_free(limit: Limit, want: Amounts) -> bool:
    """Whether this is a limit on cost, and the call is to a model whose tokens cost nothing."""
    return limit.dimension == COST and not want[COST] and want[TOKENS] > 0


def _judge(claim: Claim, want: Amounts) -> Denial | None:
    crowded = None
    for limit in claim.budget._limits:
        used, wanted = claim.tally.used[limit.dimension], want[limit.dimension]
        # A last summary is still allowed after the tools have run over their own limit.
        passed = used > limit.max and (wanted or not claim.wrapping_up) and not is_free(limit, want)
        if passed or (wanted and used + wanted > claim.ceiling(limit)):
            return Denial(limit, "spent")
        if wanted and used + claim.tally.reserved(limit.dimension) + wanted > claim.ceiling(limit):
            crowded = crowded or Denial(limit, "reserved")
    return crowded
