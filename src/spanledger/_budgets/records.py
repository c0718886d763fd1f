"""What a store keeps of one budget and key, as operators read and change it."""

import json
from functools import lru_cache
from typing import Literal, NamedTuple

from .._core.budget import DIMENSIONS, NOTHING, Amounts, Budget, window_of
from .rules import Override

TRACE_IDLE_S = 3600
IDLE_S = 30 * 86400


class CounterId(NamedTuple):
    """One budget, window and key. With a `start` of 0 it also names the account, which outlasts its windows."""

    name: str
    per: str
    window: str | None
    start: int
    key: str | None

    @classmethod
    def at(cls, budget: Budget, key: str | None, now: float) -> "CounterId":
        return cls(str(budget.name), budget.per, budget.window, span_of(budget.per, budget.window, now)[0], key)

    @property
    def account(self) -> "CounterId":
        return CounterId(self.name, self.per, self.window, 0, self.key)


def span_of(per: str, window: str | None, now: float) -> tuple[int, float]:
    """When the counter that is in force began, and when it may be forgotten."""
    return window_of(window, now) if window else (0, now + (TRACE_IDLE_S if per == "trace" else IDLE_S))


def lifetime_of(per: str, window: str | None, start: int) -> float:
    """Return how long a counter is kept after its last use. That is a whole window, as the date may be wrong."""
    return span_of(per, window, start)[1] - start


class Record(NamedTuple):
    """A counter as its store has it. The fields are those of `BudgetCounter`."""

    id: CounterId
    used: Amounts = NOTHING
    overrides: tuple[Override, ...] = ()
    changes: int = 0
    refused: str | None = None
    budget: Budget | None = None


class Change(NamedTuple):
    """Something that an operator does to an account."""

    verb: Literal["set", "clear", "reset"]
    overrides: tuple[Override, ...] = ()

    def applied_to(self, overrides: tuple[Override, ...]) -> tuple[Override, ...]:
        merged = {override.dimension: override for override in (*overrides, *self.overrides)}
        return () if self.verb == "clear" else tuple(merged.values())


@lru_cache(maxsize=1024)
def terms_of(budget: Budget) -> str:
    """Stored with a counter, so that an operator's command needs no copy of the app's settings."""
    terms = {name: getattr(budget, name) for name in (*DIMENSIONS, "action", "warn_at", "keep_back")}
    return json.dumps({name: value for name, value in terms.items() if value is not None}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def budget_from(name: str, per: str, window: str | None, terms: str | None) -> Budget | None:
    """`None` for a counter that only the first release has written, or whose terms this release cannot read."""
    try:
        return Budget(**json.loads(terms or "{}") | {"name": name, "per": per, "window": window})
    except (TypeError, ValueError):
        return None
