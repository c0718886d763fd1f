"""The arithmetic of budgets: which work may go ahead, and which alerts are due.

Work passes through three functions. `reserve` takes room from its counters before it begins, `settle` replaces that
room with what it really spent, and `review` finds the alerts after either step. The caller makes each step atomic,
with the process lock or a transaction.

A dimension is a field of `Amounts`, and is of one of two kinds. A metered dimension (cost or tokens) is only an
estimate until the call has ended, so it is reserved first and used afterwards. A count (of calls or rounds) is known
beforehand, so it is used at once.

`shared/rules.lua` has the same rules for Redis, so a change here must be made there too. To add a limit:

1. Add its dimension to `Budget` and to `Amounts`, in `_core/budget.py`. It goes last in `Amounts`, because the stores
   keep amounts by position. `Amounts.metered` and `Amounts.counts` go by position too, so extend both, and list a
   metered dimension in `METERED_DIMENSIONS` or a tool's count in `TOOL_DIMENSIONS`.
2. Fill it in where the work's `Need` and its spend are worked out. The functions here take it up from `DIMENSIONS`.
3. Add it to `shared/rules.lua`, which spells out the dimensions, their number and their kinds.

`tool_repeats` is not a sum, and has its own rules in `repeat_limits.py`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from .._core.budget import (
    DIMENSIONS,
    NOTHING,
    POSITIONS,
    TOOL_DIMENSIONS,
    TOOL_REPEATS,
    Amounts,
    Budget,
    Limit,
    Need,
    to_stored_unit,
    warning_shares,
)
from .._core.errors import Cause

AlertState = Literal["warning", "exhausted"]
"""What an alert says: that a budget has reached a share in `warn_at`, or has been passed or has refused work."""

_NO_CAUSES: frozenset[str] = frozenset()
_NO_KINDS: Mapping[str, float] = {}


class Override(NamedTuple):
    """A limit that an operator has set for one key, in place of the budget's."""

    dimension: str
    max: int  # in the unit of `Amounts`
    until: float | None  # the Unix time at which it ends, or None if it does not end


def in_force(overrides: Iterable[Override], now: float) -> tuple[Override, ...]:
    """Return the overrides that have not ended by `now`."""
    return tuple(override for override in overrides if override.until is None or now < override.until)


@lru_cache(maxsize=1024)
def limits_for(budget: Budget, overrides: tuple[Override, ...] = ()) -> tuple[Limit, ...]:
    """Return a budget's limits with the overrides applied, in the order of `DIMENSIONS`.

    These are the limits that a counter is held to. A budget that has only `tool_repeats` has none.
    """
    overridden = {override.dimension: override.max for override in overrides}
    limits = []
    for dimension in DIMENSIONS:
        configured = getattr(budget, dimension)
        if dimension in overridden:
            maximum = overridden[dimension]
        elif configured is not None:
            maximum = to_stored_unit(dimension, configured)
        else:
            continue

        warn = _warning_amount(maximum, warning_shares(budget)[0])
        kept_back = 0 if dimension in TOOL_DIMENSIONS else _share_of(maximum, budget.keep_back)
        limits.append(Limit(dimension=dimension, max=maximum, warn=warn, soft_max=maximum - kept_back))
    return tuple(limits)


def repeat_limit(budget: Budget) -> Limit | None:
    """Return a budget's limit on repeated tool calls, or None if it has none."""
    maximum = budget.tool_repeats
    if maximum is None:
        return None
    warn = _warning_amount(maximum, warning_shares(budget)[0])
    return Limit(dimension=TOOL_REPEATS, max=maximum, warn=warn, soft_max=maximum)


def warning_amounts(budget: Budget, limit: Limit) -> list[int]:
    """Return the amount of a limit at which each of a budget's shares in `warn_at` is reached."""
    return [_warning_amount(limit.max, share) for share in warning_shares(budget)]


def warning_kinds(budget: Budget) -> Mapping[str, float]:
    """Return each share of a budget that has several, lowest first, under its kind of alert, such as `warning@0.5`.

    A budget with one share has none of these. Its warning's kind is the bare state, as an exhaustion's is.
    """
    if isinstance(budget.warn_at, tuple):
        return _kinds_of(budget.warn_at)
    return _NO_KINDS


def revision_of(changes: int, limits: Sequence[Limit]) -> str:
    """Return a counter's revision: a text made of the number of changes by operators and the limits in force.

    Alerts and refusals are remembered under the revision, so a new limit or a reset lets them happen again.
    """
    maxima = ",".join(f"{limit.dimension}={limit.max}" for limit in limits)
    return f"{changes}:{maxima}"


class BudgetCounter:
    """What one budget has used and reserved, for one key in one window.

    Attributes:
        key: The key that it counts for, such as a tenant's id, or None.
        budget: The variant of the budget that applied last, or None before any work has been counted.
        expires: The Unix time at which its window ends.
        kept_until: The uptime at which it may be forgotten, unless it is used again.
        known: Whether its figures mean anything. A shared counter's do not until its store has answered.
        used: What has been spent, by all processes.
        reserved: What this process has reserved for its calls in flight.
        reserved_elsewhere: What other processes have reserved for theirs.
        stalled: The part of `reserved` that will not end soon, such as that of a stream which nobody is reading.
        stalled_elsewhere: The part of `reserved_elsewhere` that will not end soon.
        overrides: The limits that an operator has set for its key.
        changes: How many times operators have changed it.
        alerted: The alerts that have been raised, each as `KIND:REVISION`. See `warning_kinds`.
        announced: The causes, other than `spent`, for which a refusal has had its span.
        refused: The latest refusal for lack of room, as `DIMENSION:REVISION`, or None.
    """

    __slots__ = (
        "alerted", "announced", "budget", "changes", "expires", "kept_until", "key", "known", "overrides", "refused",
        "reserved", "reserved_elsewhere", "stalled", "stalled_elsewhere", "used",
    )  # fmt: skip

    def __init__(self, key: str | None = None) -> None:
        self.key = key
        self.budget: Budget | None = None
        self.expires = 0.0
        self.kept_until = 0.0
        self.known = True

        self.used = NOTHING
        self.reserved = NOTHING
        self.reserved_elsewhere = NOTHING
        self.stalled = NOTHING
        self.stalled_elsewhere = NOTHING

        self.overrides: tuple[Override, ...] = ()
        self.changes = 0
        self.alerted: set[str] = set()
        self.announced = _NO_CAUSES
        self.refused: str | None = None

    def claim_announcement(self, cause: Cause) -> bool:
        """Return True for only the first refusal with this cause, which is the one that gets a span.

        The caller holds the process lock.
        """
        if cause in self.announced:
            return False
        self.announced |= {cause}
        return True

    def note_change(self, *, is_reset: bool) -> None:
        """Record that an operator has changed this counter, after which its alerts can be raised again."""
        self.changes += 1
        self.alerted.clear()
        if is_reset:
            self.used = NOTHING


class Denial(NamedTuple):
    """The limit that has no room for some work, and why.

    The cause is `spent` if the limit has too little left, and `reserved` if only calls in flight are in the way. It is
    `earlier` if an earlier refusal still stands, and `outage` if the store cannot be reached.
    """

    limit: Limit
    cause: Cause | Literal["earlier"]


class Alert(NamedTuple):
    """An alert that has come due, with the limit that caused it and how much of that limit was used."""

    state: AlertState
    limit: Limit
    used: int
    kind: str  # the state, or one of `warning_kinds`


class ReservationLine:
    """One budget's part of a reservation. The rules and the stores write their answers into it.

    Attributes:
        budget: The variant of the budget that applies to the work.
        counter: The counter that the work draws on.
        enforced: Whether the budget may deny the work. If not, it only counts the work.
        wrapping_up: Whether the work may spend the part of each limit that is kept back.
        refused_under: The revision of an earlier refusal, which stands until the revision changes, or None.
        used_before: What the counter had used before this work.
        taken: What was taken from the counter, from when the room is granted until it is settled.
        denial: Why the budget has no room, or None.
        alerts: The alerts that have come due and that the caller has yet to collect.
    """

    taken: Amounts | None = None
    denial: Denial | None = None

    def __init__(
        self,
        budget: Budget,
        counter: BudgetCounter,
        *,
        enforced: bool,
        wrapping_up: bool = False,
        refused_under: str | None = None,
    ) -> None:
        self.budget = budget
        self.counter = counter
        self.enforced = enforced
        self.wrapping_up = wrapping_up
        self.refused_under = refused_under
        self.used_before = counter.used
        self.alerts: list[Alert] = []
        self._budget_limits = limits_for(budget)

    @property
    def limits(self) -> tuple[Limit, ...]:
        """The limits in force: the budget's, with the counter's overrides applied."""
        if self.counter.overrides:
            return limits_for(self.budget, self.counter.overrides)
        return self._budget_limits

    @property
    def revision(self) -> str:
        """The counter's revision under these limits. See `revision_of`."""
        return revision_of(self.counter.changes, self.limits)

    def is_over_a_limit(self) -> bool:
        """Return whether the counter has used more than one of the limits allows."""
        for limit in self.limits:
            if self.counter.used.of(limit.dimension) > limit.max:
                return True
        return False

    def alert_id(self, kind: str) -> str:
        """Return the text under which the counter remembers an alert of this kind."""
        return f"{kind}:{revision_of(self.counter.changes, self.limits)}"

    def alert_once(self, kind: str, limit: Limit, used: int) -> None:
        """Add an alert, unless the counter has already raised one of this kind under its present revision."""
        alert_id = self.alert_id(kind)
        if alert_id not in self.counter.alerted:
            self.counter.alerted.add(alert_id)
            state: AlertState = "exhausted" if kind == "exhausted" else "warning"
            self.alerts.append(Alert(state, limit, used, kind))


def reserve(lines: Sequence[ReservationLine], need: Need) -> bool:
    """Take the expected amounts from the counters of all the lines or of none, and return whether they were taken.

    Each enforced line that has no room gets its `denial`.
    """
    granted = True
    for line in lines:
        line.denial = judge(line, need) if line.enforced else None
        if line.denial:
            granted = False

    if granted:
        for line in lines:
            take(line, need.expected)
    return granted


def judge(line: ReservationLine, need: Need) -> Denial | None:
    """Return why a line's counter has no room for some work, or None if it has room. Nothing is changed.

    Work is denied as `spent` if a limit has been passed, or if even the least that it needs does not fit. Otherwise it
    is denied as `reserved` if what it is expected to need does not fit beside the reservations of calls in flight.
    """
    counter = line.counter
    limits = line.limits
    if line.refused_under and line.refused_under == line.revision:
        return Denial(limits[0], "earlier")

    blocked = None
    for limit in limits:
        position = POSITIONS[limit.dimension]
        ceiling = limit.max if line.wrapping_up else limit.soft_max
        used = counter.used[position]
        least = need.least[position]

        if used > limit.max:
            # A last summary is still allowed after the tools have run over their own limit.
            is_exempt = line.wrapping_up and not least
            if not is_exempt and not is_free(limit, need.least):
                return Denial(limit, "spent")
        if not least:
            continue
        if used + least > ceiling:
            return Denial(limit, "spent")

        reserved = counter.reserved[position] + counter.reserved_elsewhere[position]
        if blocked is None and reserved and used + reserved + need.expected[position] > ceiling:
            blocked = Denial(limit, "reserved")
    return blocked


def take(line: ReservationLine, requested: Amounts) -> None:
    """Take room from a line's counter without judging it. Counts are used at once, and the rest is reserved."""
    counter = line.counter
    reserved = counter.reserved.plus(requested.metered())
    used = counter.used.plus(requested.counts())
    # This is one assignment so that no interrupt can split it. Whatever was taken can then be settled.
    counter.reserved, counter.used, line.taken = reserved, used, requested


def settle(lines: Iterable[ReservationLine], spent: Amounts) -> None:
    """Replace what was taken for each line with what was really spent. A line that holds nothing is left alone."""
    for line in lines:
        taken = line.taken
        if taken is None:
            continue
        counter = line.counter
        reserved = counter.reserved.minus(taken.metered())
        used = counter.used.plus(spent).minus(taken.counts())
        # This is one assignment so that no interrupt can split it. Settling again then does no harm.
        counter.reserved, counter.used, line.taken = reserved, used, None


def review(lines: Sequence[ReservationLine]) -> None:
    """Add the alerts that are due to each line, and record its budget and any refusal on its counter."""
    for line in lines:
        counter = line.counter
        counter.budget = line.budget

        warning_limit = None
        exhausted_limit = None
        for limit in line.limits:
            used = counter.used.of(limit.dimension)
            if used >= limit.warn and warning_limit is None:
                warning_limit = limit
            if used > limit.max and exhausted_limit is None:
                exhausted_limit = limit

        if warning_limit is not None:
            if isinstance(line.budget.warn_at, tuple):
                _warn_at_highest_share(line)
            else:
                line.alert_once("warning", warning_limit, counter.used.of(warning_limit.dimension))

        denial = line.denial
        if denial and denial.cause == "spent":
            counter.refused = f"{denial.limit.dimension}:{line.revision}"
            if exhausted_limit is None:
                exhausted_limit = denial.limit

        if exhausted_limit is not None:
            line.alert_once("exhausted", exhausted_limit, counter.used.of(exhausted_limit.dimension))


def not_negative(amounts: Amounts) -> Amounts:
    """Return the amounts with each negative one raised to zero.

    A total can fall below zero when a call that was never sent gives its count back after a reset.
    """
    if min(amounts) >= 0:
        return amounts
    return Amounts(*(max(0, amount) for amount in amounts))


def is_free(limit: Limit, requested: Amounts) -> bool:
    """Return whether the limit is on cost, and the call is to a model whose tokens cost nothing."""
    return limit.dimension == "cost_usd" and not requested.cost_usd and requested.tokens > 0


def _warn_at_highest_share(line: ReservationLine) -> None:
    """Warn once at the highest of several shares that a line's counter has reached. The lower ones count as told."""
    counter = line.counter
    reached = _shares_reached(line, counter.used)
    highest = next(reversed(reached))
    if line.alert_id(highest) in counter.alerted:
        return

    # A warning under a single share does not say which that was. It stands for all that had been reached before.
    has_plain_warning = line.alert_id("warning") in counter.alerted
    knows_shares = any(line.alert_id(kind) in counter.alerted for kind in warning_kinds(line.budget))
    was_told = has_plain_warning and not knows_shares and highest in _shares_reached(line, line.used_before)
    if not was_told:
        limit = reached[highest]
        line.alert_once(highest, limit, counter.used.of(limit.dimension))

    # The plain warning is remembered too, so that a worker with a single share does not repeat this one.
    counter.alerted.update(line.alert_id(kind) for kind in ("warning", *reached))


def _shares_reached(line: ReservationLine, used: Amounts) -> dict[str, Limit]:
    """Return the kind of each share that these amounts reach, lowest first, with the first limit that reaches it."""
    reached: dict[str, Limit] = {}
    for kind, share in warning_kinds(line.budget).items():
        for limit in line.limits:
            if used.of(limit.dimension) >= _warning_amount(limit.max, share):
                reached.setdefault(kind, limit)
    return reached


@lru_cache(maxsize=1024)
def _kinds_of(shares: tuple[float, ...]) -> Mapping[str, float]:
    return {f"warning@{share}": share for share in shares}


@lru_cache(maxsize=1024)
def _warning_amount(maximum: int, share: float) -> int:
    """Return the amount of a limit at which a share of it is reached. Nothing is reached before the first use."""
    return max(1, _share_of(maximum, share))


def _share_of(whole: int, share: float) -> int:
    """Return a share of a whole, rounded up. The first rounding keeps a float's error from adding one."""
    return math.ceil(round(whole * share, 6))
