"""The arithmetic of budgets: who may go ahead, and which alerts are due. `rules.lua` has the same rules."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from .._core.budget import DIMENSIONS, NOTHING, POSITIONS, TOOLS, Amounts, Budget, Limit, Need, counted
from .._core.errors import Cause

State = Literal["warning", "exhausted"]

_NO_CAUSES: frozenset[str] = frozenset()


class Override(NamedTuple):
    """A limit that an operator has set for one key, in place of the budget's."""

    dimension: str
    max: int
    until: float | None


def in_force(overrides: Iterable[Override], now: float) -> tuple[Override, ...]:
    return tuple(override for override in overrides if override.until is None or now < override.until)


@lru_cache(maxsize=1024)
def limits_for(budget: Budget, overrides: tuple[Override, ...] = ()) -> tuple[Limit, ...]:
    """The limits in force. Nothing else reads them from a budget."""
    maxima = {name: counted(name, value) for name in DIMENSIONS if (value := getattr(budget, name)) is not None}
    maxima |= {override.dimension: override.max for override in overrides}
    limits = []
    for dimension in filter(maxima.__contains__, DIMENSIONS):
        most = maxima[dimension]
        kept = 0 if dimension in TOOLS else _part(most, budget.keep_back)
        limits.append(Limit(dimension, most, max(1, _part(most, budget.warn_at)), most - kept))
    return tuple(limits)


def revision_of(changes: int, limits: Sequence[Limit]) -> str:
    """What alerts and refusals are remembered under, so that a new limit or a reset arms them again."""
    return f"{changes}:" + ",".join(f"{limit.dimension}={limit.max}" for limit in limits)


class BudgetCounter:
    """What one budget has used and reserved, for one key in one window."""

    __slots__ = (
        "alerted", "announced", "budget", "changes", "expires", "kept_until", "key", "known", "overrides", "refused",
        "reserved", "reserved_elsewhere", "stalled", "stalled_elsewhere", "used",
    )  # fmt: skip

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        self.expires = 0.0  # the date at which its window ends
        self.kept_until = 0.0  # the uptime at which it may be forgotten, unless it is used again
        self.known = True  # false for a shared one, until its store has answered
        self.used = self.reserved = self.reserved_elsewhere = NOTHING  # elsewhere: by other processes
        # The parts of those reservations that will not end soon, such as a stream's that nobody is reading.
        self.stalled = self.stalled_elsewhere = NOTHING
        self.overrides: tuple[Override, ...] = ()
        self.changes = 0  # by operators
        self.alerted: set[str] = set()  # each is STATE:REVISION
        self.announced = _NO_CAUSES  # of the refusals that have had their span, other than `spent`
        self.refused: str | None = None  # DIMENSION:REVISION of the latest refusal for want of room
        self.budget: Budget | None = None  # the variant that applied last


class Denial(NamedTuple):
    """The limit that has no room for a request, and why."""

    limit: Limit
    cause: Cause | Literal["earlier"]


class ReservationLine:
    """One budget's part of a reservation. Stores write their answers into it."""

    taken: Amounts | None = None  # until it is settled
    denial: Denial | None = None
    refused_under: str | None = None  # the revision of an earlier refusal, which stands until that changes

    def __init__(self, budget: Budget, counter: BudgetCounter, *, enforced: bool, wrapping_up: bool = False) -> None:
        self.budget, self.counter, self.enforced, self.wrapping_up = budget, counter, enforced, wrapping_up
        self._own_limits = limits_for(budget)
        self.alerts: list[tuple[State, Limit, int]] = []

    @property
    def limits(self) -> tuple[Limit, ...]:
        return limits_for(self.budget, self.counter.overrides) if self.counter.overrides else self._own_limits

    @property
    def revision(self) -> str:
        return revision_of(self.counter.changes, self.limits)

    def passed(self) -> Limit | None:
        for limit in self.limits:
            if self.counter.used.of(limit.dimension) > limit.max:
                return limit
        return None

    def alert_once(self, state: State, limit: Limit, used: int) -> None:
        if (mark := f"{state}:{self.revision}") not in self.counter.alerted:
            self.counter.alerted.add(mark)
            self.alerts.append((state, limit, used))


def reserve(lines: Sequence[ReservationLine], need: Need) -> bool:
    """Take what is expected from every counter or from none. Counts are used at once; the rest is reserved."""
    for line in lines:
        line.denial = judge(line, need) if line.enforced else None
    if any(line.denial for line in lines):
        return False
    for line in lines:
        take(line, need.expected)
    return True


# These two change a counter and its line in one assignment, which no interrupt can split. So whatever was taken can be
# settled afterwards, and settling again does no harm.


def take(line: ReservationLine, requested: Amounts) -> None:
    counter = line.counter
    reserved, used = counter.reserved.plus(requested.metered()), counter.used.plus(requested.counts())
    counter.reserved, counter.used, line.taken = reserved, used, requested


def settle(lines: Iterable[ReservationLine], spent: Amounts) -> None:
    """Replace what `reserve` took with what was really spent."""
    for line in lines:
        if (taken := line.taken) is not None:
            counter = line.counter
            reserved, used = counter.reserved.minus(taken.metered()), counter.used.plus(spent).minus(taken.counts())
            counter.reserved, counter.used, line.taken = reserved, used, None


def not_negative(used: Amounts) -> Amounts:
    """A call that never left gives its count back, though a reset may have taken that away already."""
    return used if min(used) >= 0 else Amounts(*(max(0, amount) for amount in used))


def review(lines: Sequence[ReservationLine]) -> None:
    """Add the alerts that the counters have come to."""
    for line in lines:
        counter = line.counter
        counter.budget = line.budget
        passed = None
        for limit in line.limits:
            used = counter.used.of(limit.dimension)
            if used >= limit.warn:
                line.alert_once("warning", limit, used)
            if used > limit.max and passed is None:
                passed = limit
        refusing = line.denial.limit if line.denial and line.denial.cause == "spent" else None
        if refusing:
            counter.refused = f"{refusing.dimension}:{line.revision}"
        exhausted = passed or refusing
        if exhausted:
            line.alert_once("exhausted", exhausted, counter.used.of(exhausted.dimension))


def is_free(limit: Limit, requested: Amounts) -> bool:
    """Whether this is a limit on cost, and the call is to a model whose tokens cost nothing."""
    return limit.dimension == "cost_usd" and not requested.cost_usd and requested.tokens > 0


def judge(line: ReservationLine, need: Need) -> Denial | None:
    counter, limits, blocked = line.counter, line.limits, None
    if line.refused_under and line.refused_under == line.revision:
        return Denial(limits[0], "earlier")
    for limit in limits:
        at, ceiling = POSITIONS[limit.dimension], limit.max if line.wrapping_up else limit.soft_max
        used, least = counter.used[at], need.least[at]
        # A last summary is still allowed after the tools have run over their own limit.
        passed = used > limit.max and (least or not line.wrapping_up) and not is_free(limit, need.least)
        if passed or (least and used + least > ceiling):
            return Denial(limit, "spent")
        reserved = counter.reserved[at] + counter.reserved_elsewhere[at]
        if least and reserved and used + reserved + need.expected[at] > ceiling:
            blocked = blocked or Denial(limit, "reserved")
    return blocked


def _part(whole: int, share: float) -> int:
    return math.ceil(round(whole * share, 6))
