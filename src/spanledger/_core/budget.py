"""A budget: its limits, whom they apply to, for how long, and what happens at the limit."""

from __future__ import annotations

import calendar
import itertools
import re
import time
from collections.abc import Container
from dataclasses import dataclass
from operator import add, sub
from typing import Literal, NamedTuple

from .._support import parsing

NANO = 10**9
"""Budgets count money in nanodollars, which Redis's scripts hold exactly up to nine million dollars."""

SCOPES = ("turn", "trace", "conversation", "all")
ACTIONS = ("alert", "stop")
WINDOWS = ("minute", "hour", "day", "month")
_SECONDS = {"minute": 60, "hour": 3600, "day": 86400}
_PREFIXES = ("baggage", "attribute")
_MAX_NAME = 200
_MAX_STEM = 180  # leaves room in a name for a window and a number


class Amounts(NamedTuple):
    """A figure for each dimension that a budget can limit. Redis stores them in this order."""

    cost_usd: int = 0  # in nanodollars
    tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    tool_rounds: int = 0

    def of(self, dimension: str) -> int:
        return int(getattr(self, dimension))

    def plus(self, other: Amounts) -> Amounts:
        return Amounts(*map(add, self, other))

    def minus(self, other: Amounts) -> Amounts:
        return Amounts(*map(sub, self, other))

    def metered(self) -> Amounts:
        """The part that is only an estimate until the call has ended."""
        return Amounts(self.cost_usd, self.tokens, self.input_tokens, self.output_tokens)

    def counts(self) -> Amounts:
        return Amounts(model_calls=self.model_calls, tool_calls=self.tool_calls, tool_rounds=self.tool_rounds)


NOTHING, DIMENSIONS = Amounts(), Amounts._fields
METERED = ("cost_usd", "tokens", "input_tokens", "output_tokens")
TOOLS = ("tool_calls", "tool_rounds")


class Limit(NamedTuple):
    """A budget's limit on one dimension, in the unit of `Amounts`. A budget that version 1 pickled names this class."""

    dimension: str
    max: int
    warn: int
    soft_max: int  # `max`, less what is kept back for wrapping up


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on spending. Reaching a limit is fine; passing it, or being refused, exhausts the budget.

    `per` is `turn`, `trace`, `conversation`, `all`, a key of the turn's attributes or LangChain's metadata, or
    `baggage:KEY`. `keep_back` is the share of each limit on model calls that only `Turn.wrap_up()` may spend.
    """

    cost_usd: float | None = None
    tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    model_calls: int | None = None
    tool_calls: int | None = None
    tool_rounds: int | None = None
    action: Literal["alert", "stop"] = "alert"
    warn_at: float = 0.8
    keep_back: float = 0.0
    name: str | None = None
    per: str = "turn"
    window: Literal["minute", "hour", "day", "month"] | None = None

    def __post_init__(self) -> None:
        clean = {name: _limit(name, getattr(self, name)) for name in DIMENSIONS if getattr(self, name) is not None}
        if not clean:
            raise ValueError(f"a budget needs a limit: one of {', '.join(DIMENSIONS)}")
        vars(self).update(
            clean,
            action=parsing.one_of(self.action, ACTIONS, "action"),
            warn_at=_share("warn_at", self.warn_at),
            keep_back=_share("keep_back", self.keep_back),
            name=None if self.name is None else _text("name", self.name),
            per=_scope(self.per),
            window=None if self.window is None else parsing.one_of(self.window, WINDOWS, "window"),
        )
        if self.window and self.per == "turn":
            raise ValueError('a budget per turn has no window. Set per = "all" or a key, or leave window out')


def shown(dimension: str, amount: int) -> float:
    """An amount in the unit in which its limit was given."""
    return amount / NANO if dimension == "cost_usd" else amount


def default_name(budget: Budget) -> str:
    return "default" if budget.per == "turn" else "-".join(filter(None, (budget.per[:_MAX_STEM], budget.window)))


def free_name(name: str, taken: Container[str | None]) -> str:
    """`name`, or else the first of `name-2`, `name-3` and so on that is not taken."""
    numbered = (f"{name[:_MAX_STEM]}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def window_of(window: str, now: float) -> tuple[int, int]:
    """The start and end of the UTC window that holds `now`."""
    if window in _SECONDS:
        start = int(now) // _SECONDS[window] * _SECONDS[window]
        return start, start + _SECONDS[window]
    year, month = time.gmtime(now)[:2]
    start = calendar.timegm((year, month, 1, 0, 0, 0))
    return start, start + calendar.monthrange(year, month)[1] * 86400


def _limit(name: str, value: object) -> float:
    limit = parsing.number(value, name)
    if name == "cost_usd":
        return float(limit)
    # In much of the world 20.000 is twenty thousand.
    if limit != int(limit) or re.fullmatch(r"\d+\.000", str(value).strip()):
        raise ValueError(f"{name} must be a whole number with no point, such as 20000, not {parsing.quote(value)}")
    return int(limit)


def _share(name: str, value: object) -> float:
    share = float(parsing.number(value, name))
    if share > 1:
        raise ValueError(f"{name} is a share of the limit, from 0 to 1, not {parsing.quote(value)}")
    return share


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value.strip()) <= _MAX_NAME or not value.strip().isprintable():
        raise ValueError(f"{name} must be printable text of 1 to {_MAX_NAME} characters, not {parsing.quote(value)}")
    return value.strip()


def _scope(value: object) -> str:
    per = _text("per", value)
    if per.lower() in SCOPES:
        return per.lower()
    if per.lower() in WINDOWS:
        raise ValueError(f"{per!r} is a window, not a scope. Write window = {per.lower()!r}, with per = 'all' or a key")
    prefix, colon, key = per.partition(":")
    if colon and parsing.nearest(prefix.strip().lower(), _PREFIXES, 0.75):
        return f"{parsing.one_of(prefix, _PREFIXES, 'prefix')}:{_text('the key in per', key)}"
    # Any word could be a key, but a typing slip would silently put all calls in one bucket.
    if per.isalpha() and (guess := parsing.nearest(per.lower(), SCOPES, 0.75)):
        raise ValueError(f"unknown scope {per!r}. Did you mean {guess!r}? For a key, write 'attribute:{per}'")
    return per
