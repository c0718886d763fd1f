"""The values that name a counter in a store, show what it holds, and describe an operator's change to it."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from .._core.budget import LIMITS, NOTHING, Amounts, Budget, calendar_of
from .._core.windows import UTC_CALENDAR, Calendar, window_of
from .rules import Override

TRACE_IDLE_S = 3600
"""How long the counter of a trace is kept after its last use, if its budget has no window."""
IDLE_S = 30 * 86400
"""How long any other counter with no window is kept after its last use."""

_TERMS = (*LIMITS, "action", "warn_at", "keep_back", "timezone", "starts_on")


class CounterId(NamedTuple):
    """The name of a counter: one budget, in one window, for one key. A store does not keep the calendar in it."""

    name: str
    per: str
    window: str | None
    start: int  # the Unix time at which the window starts, or 0 if the budget has no window
    key: str | None
    calendar: Calendar = UTC_CALENDAR

    @classmethod
    def at(cls, budget: Budget, key: str | None, now: float) -> "CounterId":
        """Return the id of the counter that is in force for a budget and key at the date `now`."""
        calendar = calendar_of(budget)
        start, _ = period_of(budget.per, budget.window, now, calendar)
        return cls(str(budget.name), budget.per, budget.window, start, key, calendar)

    @property
    def account(self) -> "CounterId":
        """The id of the account, which is this budget and key through all windows and calendars. Its `start` is 0."""
        return CounterId(self.name, self.per, self.window, 0, self.key)

    @property
    def end(self) -> float:
        """The Unix time at which the window ends. With no window, it is how long an idle counter is kept."""
        _, end = period_of(self.per, self.window, self.start, self.calendar)
        return end

    @property
    def lifetime_s(self) -> float:
        """How long the counter is kept after its last use. That is a whole window, as the date may be wrong."""
        return self.end - self.start

    def in_window_at(self, now: float) -> "CounterId":
        """Return the id of the same account's counter that is in force at the date `now`."""
        start, _ = period_of(self.per, self.window, now, self.calendar)
        return self._replace(start=start)


StartFinder = Callable[[CounterId], int]
"""A function that returns the start of an account's current counter, given the account's id."""


def period_of(per: str, window: str | None, now: float, calendar: Calendar) -> tuple[int, float]:
    """Return the start and the end, in Unix time, of the counter that is in force at `now`.

    A counter with no window starts at 0, and ends when it may be forgotten if it is not used after `now`.
    """
    if window:
        return window_of(window, now, calendar)
    idle_s = TRACE_IDLE_S if per == "trace" else IDLE_S
    return 0, now + idle_s


class Record(NamedTuple):
    """A counter as its store has it. `BudgetCounter` describes the fields."""

    id: CounterId
    used: Amounts = NOTHING
    overrides: tuple[Override, ...] = ()
    changes: int = 0
    refused: str | None = None
    budget: Budget | None = None


class Change(NamedTuple):
    """An operator's change to an account: setting overrides, clearing them all, or resetting what was used."""

    verb: Literal["set", "clear", "reset"]
    overrides: tuple[Override, ...] = ()  # the overrides to set

    def applied_to(self, overrides: tuple[Override, ...]) -> tuple[Override, ...]:
        """Return the overrides that an account has after this change, given those that it had before."""
        if self.verb == "clear":
            return ()
        by_dimension = {override.dimension: override for override in (*overrides, *self.overrides)}
        return tuple(by_dimension.values())


@lru_cache(maxsize=1024)
def terms_of(budget: Budget) -> str:
    """Return a budget's terms, which are its limits, its action and its thresholds, as JSON.

    The terms are stored with a counter, so that an operator's command needs no copy of the app's settings.
    """
    terms = {}
    for name in _TERMS:
        value = getattr(budget, name)
        if value is not None:
            terms[name] = value
    return json.dumps(terms, separators=(",", ":"))


@lru_cache(maxsize=1024)
def budget_from(name: str, per: str, window: str | None, terms: str | None) -> Budget | None:
    """Return the budget that a counter's stored terms describe.

    Return None if this release cannot read the terms, or if there are none because only the first release has written
    the counter.
    """
    try:
        stored = json.loads(terms or "{}")
        fields = stored | {"name": name, "per": per, "window": window}
        return Budget(**fields)
    except (TypeError, ValueError):
        return None
