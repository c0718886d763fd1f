"""A budget: its limits, whom they apply to, for how long, and what happens at the limit."""

from __future__ import annotations

import calendar
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import add, sub
from typing import Literal, NamedTuple

from .._support import parsing

NANO = 10**9
"""Budgets count money in nanodollars, which Redis's scripts hold exactly up to nine million dollars."""

SCOPES = ("turn", "trace", "conversation", "all")
SCOPES_WITHOUT_KEY = ("turn", "trace", "all")
ACTIONS = ("alert", "stop")
WINDOWS = ("minute", "hour", "day", "week", "month")
MODEL, TOOL = "gen_ai.request.model", "gen_ai.tool.name"
_SECONDS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_A_MONDAY = 4 * 86400
_PREFIXES = ("baggage", "attribute")
_MAX_NAME = 200
_MAX_CONDITIONS = 100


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
        return self[POSITIONS[dimension]]

    def plus(self, other: Amounts) -> Amounts:
        return tuple.__new__(Amounts, map(add, self, other))

    def minus(self, other: Amounts) -> Amounts:
        return tuple.__new__(Amounts, map(sub, self, other))

    def metered(self) -> Amounts:
        """The part that is only an estimate until the call has ended."""
        return tuple.__new__(Amounts, (*self[:4], 0, 0, 0))

    def counts(self) -> Amounts:
        return tuple.__new__(Amounts, (0, 0, 0, 0, *self[4:]))


NOTHING, DIMENSIONS = Amounts(), Amounts._fields
POSITIONS = {dimension: position for position, dimension in enumerate(DIMENSIONS)}
METERED = ("cost_usd", "tokens", "input_tokens", "output_tokens")
TOOLS = ("tool_calls", "tool_rounds")


class Need(NamedTuple):
    """The room that some work asks for. The two differ for a call whose reply has no cap."""

    expected: Amounts  # what is reserved for it
    least: Amounts  # It is not refused for good while this much is left.


class Limit(NamedTuple):
    """A budget's limit on one dimension, in the unit of `Amounts`. A budget that version 1 pickled names this class."""

    dimension: str
    max: int
    warn: int
    soft_max: int  # `max`, less what is kept back for wrapping up


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on spending. Reaching a limit is fine; passing it, or being refused, exhausts the budget.

    `per` is `turn`, `trace`, `conversation`, `all`, a key such as `tenant.id`, or `baggage:KEY`. `when` narrows it to
    work whose keys, model or tool match; of several budgets with one name, the first that matches applies.
    `keep_back` is the share of each limit on model calls that only `Turn.wrap_up()` may spend.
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
    window: Literal["minute", "hour", "day", "week", "month"] | None = None
    when: Mapping[str, object] | None = field(default=None, hash=False)
    on_missing_key: Literal["share", "refuse", "skip"] = "share"

    def __post_init__(self) -> None:
        clean = {name: limit_of(name, value) for name in DIMENSIONS if (value := getattr(self, name)) is not None}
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
            when=None if self.when is None else _conditions(self.when) or None,
            on_missing_key=parsing.one_of(self.on_missing_key, ("share", "refuse", "skip"), "on_missing_key"),
        )
        if self.window and self.per == "turn":
            raise ValueError('a budget per turn has no window. Set per = "all" or a key, or leave window out')


def shown(dimension: str, amount: int) -> float:
    """An amount in the unit in which its limit was given."""
    return amount / NANO if dimension == "cost_usd" else amount


def counted(dimension: str, limit: float) -> int:
    """The opposite of `shown`."""
    return round(limit * NANO) if dimension == "cost_usd" else int(limit)


def window_of(window: str, now: float) -> tuple[int, int]:
    """The start and end of the UTC window that holds `now`."""
    if window in _SECONDS:
        start = int(now) - (int(now) - _A_MONDAY) % _SECONDS[window]
        return start, start + _SECONDS[window]
    year, month = time.gmtime(now)[:2]
    start = calendar.timegm((year, month, 1, 0, 0, 0))
    return start, start + calendar.monthrange(year, month)[1] * 86400


def limit_of(name: str, value: object) -> float:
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
    if per.lower() in WINDOWS and per.lower() != "week":  # which released settings may use as a key
        raise ValueError(f"{per!r} is a window, not a scope. Write window = {per.lower()!r}, with per = 'all' or a key")
    prefix, colon, key = per.partition(":")
    if colon and parsing.nearest(prefix.strip().lower(), _PREFIXES, 0.75):
        return f"{parsing.one_of(prefix, _PREFIXES, 'prefix')}:{_text('the key in per', key)}"
    # Any word could be a key, but a typing slip would silently put all calls in one bucket.
    if per.isalpha() and (guess := parsing.nearest(per.lower(), SCOPES, 0.75)):
        raise ValueError(f"unknown scope {per!r}. Did you mean {guess!r}? For a key, write 'attribute:{per}'")
    return per


def _conditions(when: object) -> dict[str, object]:
    """Each key with its pattern, or with a tuple of them."""
    if not isinstance(when, Mapping):
        raise ValueError(f'when must be a table such as {{"plan": "free"}}, not {parsing.quote(when)}')
    given, conditions = list(when.items()), dict[str, object]()
    for number, (name, value) in enumerate(given):
        if number >= _MAX_CONDITIONS:
            raise ValueError(f"when has more than {_MAX_CONDITIONS} keys")
        if isinstance(value, Mapping):  # as TOML reads a dotted key that has no quotes
            given += [(f"{name}.{inner}", item) for inner, item in value.items()]
            continue
        key = _scope(_text("a key in when", name))
        if key in SCOPES_WITHOUT_KEY:
            raise ValueError(f"when matches keys, and {key!r} is a scope. For a key, write 'attribute:{key}'")
        # A slip here would leave a budget that never applies.
        if key not in (MODEL, TOOL) and (guess := _subject_like(key)):
            raise ValueError(f"unknown key {key!r} in when. Did you mean {guess!r}? For a key, write 'attribute:{key}'")
        values = value if isinstance(value, list | tuple) else [value]
        if not 0 < len(values) <= _MAX_CONDITIONS:
            raise ValueError(f"{key} in when needs 1 to {_MAX_CONDITIONS} values")
        patterns = [_text(f"{key} in when", str(item) if isinstance(item, int | float) else item) for item in values]
        conditions[key] = patterns[0] if len(patterns) == 1 else tuple(patterns)
    return conditions


def _subject_like(key: str) -> str | None:
    if key.lower().startswith(("gen_ai.request.", "gen_ai.response.", "gen_ai.provider.")):
        return MODEL
    return {"model": MODEL, "tool": TOOL}.get(key.lower()) or parsing.nearest(key.lower(), (MODEL, TOOL), 0.87)
