"""Defines `Budget`, checks its arguments, and defines the amounts that budgets count."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import add, sub
from typing import Literal, NamedTuple

from .._support import parsing, zones
from .windows import WINDOWS, Calendar, calendar_for, parse_starts_on

NANO = 10**9
"""Budgets count money in nanodollars, which Redis's scripts hold exactly up to nine million dollars."""

SCOPES = ("turn", "trace", "conversation", "all")
SCOPES_WITHOUT_KEY = ("turn", "trace", "all")
ACTIONS = ("alert", "stop")

# These keys in a budget's `when` match the model or the tool that is called.
MODEL = "gen_ai.request.model"
TOOL = "gen_ai.tool.name"

ERROR_PREFIX = "Budget: "
"""Begins the message of the `ValueError` for a wrong argument to `Budget`."""

_MISSING_KEY_POLICIES = ("share", "refuse", "skip")
_KEY_PREFIXES = ("baggage", "attribute")
# One word and one colon read as a prefix. A URL, a URN and a name such as `com.acme:tenant` do not.
_PREFIXED_KEY = re.compile(r"[\w -]+:(?!//)[^:]*")
_MAX_TEXT_LENGTH = 200
_MAX_CONDITIONS = 100
_MAX_SHARES = 20

# A word that is at least this similar to a known one, from 0 to 1, is taken for a misspelling of it.
_SCOPE_SIMILARITY = 0.75
_KEY_SIMILARITY = 0.87


class Amounts(NamedTuple):
    """A figure for each dimension that a budget can limit. Redis stores the figures in this order.

    The methods call `tuple.__new__` because it is faster than the class's own constructor.
    """

    cost_usd: int = 0  # in nanodollars
    tokens: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    tool_rounds: int = 0

    def of(self, dimension: str) -> int:
        """Return the figure for the named dimension."""
        return self[POSITIONS[dimension]]

    def plus(self, other: Amounts) -> Amounts:
        return tuple.__new__(Amounts, map(add, self, other))

    def minus(self, other: Amounts) -> Amounts:
        return tuple.__new__(Amounts, map(sub, self, other))

    def metered(self) -> Amounts:
        """Return only the cost and the tokens, which are estimates until the call has ended."""
        return tuple.__new__(Amounts, (*self[:4], 0, 0, 0))

    def counts(self) -> Amounts:
        """Return only the counts of model calls, tool calls and tool rounds."""
        return tuple.__new__(Amounts, (0, 0, 0, 0, *self[4:]))


NOTHING = Amounts()
DIMENSIONS = Amounts._fields
POSITIONS = {dimension: position for position, dimension in enumerate(DIMENSIONS)}
METERED_DIMENSIONS = ("cost_usd", "tokens", "input_tokens", "output_tokens")
TOOL_REPEATS = "tool_repeats"
"""The one limit that is not on a sum, and so has no place in `Amounts`."""
TOOL_DIMENSIONS = ("tool_calls", "tool_rounds", TOOL_REPEATS)
LIMITS = (*DIMENSIONS, TOOL_REPEATS)
"""The names of all the limits that a budget can have."""


class Need(NamedTuple):
    """The room that some work asks of its budgets. The two amounts differ for a call whose reply has no cap."""

    expected: Amounts  # what is reserved for the work
    least: Amounts  # The work is not refused for good while this much is left.
    repeats: int = 0  # for a tool call, how often its turn has asked for the same one before


class Limit(NamedTuple):
    """A budget's limit on one dimension, in the unit of `Amounts`.

    Budgets that version 1 pickled name this class, so it keeps its name.
    """

    dimension: str
    max: int
    warn: int  # the amount at which the budget first warns
    soft_max: int  # `max`, less what is kept back for wrapping up


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on what a turn, a conversation, a tenant or a whole fleet may spend.

    Give a budget to `turn()` or to `instrument()`. It needs at least one limit. Reaching a limit is fine: the budget
    is exhausted when spending passes a limit, or when it refuses something. A budget is frozen, and all its arguments
    are keyword-only.

    Args:
        cost_usd: The limit on cost in US dollars, for model calls and the app's own charges.
        tokens: The limit on input and output tokens together. A call that reports no usage counts by its estimate.
        input_tokens: The limit on input tokens, which include cached tokens.
        output_tokens: The limit on output tokens.
        model_calls: The limit on model calls, including failed ones. Cache hits, embeddings and a client's own
            retries do not count.
        tool_calls: The limit on tools that run.
        tool_rounds: The limit on replies whose tools run.
        tool_repeats: The limit on how often one turn may ask again for the same tool with the same arguments. With 3,
            a call may run four times. Each call and each nested turn has its own count, whatever `per` is.
        action: `"alert"` only reports that a limit is near or passed. `"stop"` also refuses a model call or a tool
            that has no room, before it begins, by raising `BudgetExhausted`.
        warn_at: The share of a limit, from 0 to 1, at which the budget warns, or a list such as `[0.5, 0.8]` to warn
            at each. A call that passes several shares gives one warning.
        keep_back: The share of each limit on cost, tokens and model calls, from 0 to 1, that only calls inside
            `Turn.wrap_up()` may spend.
        name: The name on spans and in reports. Budgets with the same name, scope and window share their totals. By
            default, a budget that outlasts a turn is named for its scope, window and `when`, as in `tenant.id-day`.
        per: Whose spending counts together: `"turn"`, `"trace"`, `"conversation"`, `"all"`, or each value of a key
            such as `"tenant.id"`. Write `"attribute:KEY"` for a key that looks like a scope or a window, or has a
            colon, and `"baggage:KEY"` for a key in OpenTelemetry's baggage. Any other prefix is an error.
        window: The period, by the clock, after which the totals start again from zero: `"minute"`, `"hour"`, `"day"`,
            `"week"` or `"month"`. A budget per turn cannot have one.
        timezone: The IANA name of the zone whose clocks the window follows, such as `"Europe/Berlin"`. The default is
            UTC. A window that is running keeps what it has spent when this or `starts_on` changes.
        starts_on: The day on which the window starts. For a month it is 1 (the default) to 31, and a shorter month
            uses its last day. For a week it is a name such as `"sunday"`, and the default is Monday.
        when: Narrows the budget to work that matches every key, as in `{"plan": ["free", "trial"]}`. It takes the
            keys that `per` does, `gen_ai.request.model` and `gen_ai.tool.name`. Values match in any case, with `*` and
            `?` as wildcards. Of several budgets with one name, the first that matches applies.
        on_missing_key: What happens to work that lacks the key in `per`. `"share"` counts all such work in one total,
            `"refuse"` refuses it whatever `action` is, and `"skip"` does not count it.

    Raises:
        ValueError: No limit is given, an argument's value is not valid, or two arguments do not go together.
        TypeError: An argument is unknown, or is given by position.

    Example:
        >>> import spanledger
        >>> per_turn = spanledger.Budget(cost_usd=0.50, model_calls=20, action="stop")
        >>> per_tenant = spanledger.Budget(cost_usd=20, per="tenant.id", window="day")
        >>> with spanledger.turn("support", budget=[per_turn, per_tenant], attributes={"tenant.id": "acme"}):
        ...     pass  # Model calls and tools in this block draw on both budgets.
    """

    cost_usd: float | None = None
    tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    model_calls: int | None = None
    tool_calls: int | None = None
    tool_rounds: int | None = None
    tool_repeats: int | None = None
    action: Literal["alert", "stop"] = "alert"
    warn_at: float | Sequence[float] = 0.8
    keep_back: float = 0.0
    name: str | None = None
    per: str = "turn"
    window: Literal["minute", "hour", "day", "week", "month"] | None = None
    timezone: str | None = None
    starts_on: int | str | None = None
    when: Mapping[str, object] | None = field(default=None, hash=False)
    on_missing_key: Literal["share", "refuse", "skip"] = "share"

    def __post_init__(self) -> None:
        try:
            _check_and_normalize(self)
        except ValueError as error:
            if type(self) is not Budget:
                raise  # Our subclass is built from a command's option, whose user has written no `Budget`.
            raise ValueError(f"{ERROR_PREFIX}{error}") from None


def arguments_of(budget: Budget) -> dict[str, object]:
    """Return the arguments that make an equal budget: its action, and each field that differs from its default."""
    arguments: dict[str, object] = {"action": budget.action}
    for each in fields(Budget):
        value = getattr(budget, each.name)
        if value != each.default:
            arguments[each.name] = value
    return arguments


def calendar_of(budget: Budget) -> Calendar:
    """Return the calendar by which a budget's windows are cut."""
    return calendar_for(budget.window, budget.timezone, budget.starts_on)


def warning_shares(budget: Budget) -> Sequence[float]:
    """Return the shares of a limit at which a budget warns, lowest first."""
    if isinstance(budget.warn_at, int | float):
        return (budget.warn_at,)
    return budget.warn_at


def to_user_unit(dimension: str, amount: int) -> float:
    """Convert an amount from the unit of `Amounts` to the unit that users see, which for cost is dollars."""
    if dimension == "cost_usd":
        return amount / NANO
    return amount


def to_stored_unit(dimension: str, limit: float) -> int:
    """Convert a limit from the unit that users see to the unit of `Amounts`, which for cost is nanodollars."""
    if dimension == "cost_usd":
        return round(limit * NANO)
    return int(limit)


def limit_of(name: str, value: object) -> float:
    """Parse `value` as a limit on the dimension `name`, or raise `ValueError`. Only a cost may have a fraction."""
    limit = parsing.number(value, name)
    if name == "cost_usd":
        return float(limit)

    # In much of the world 20.000 is twenty thousand.
    if limit != int(limit) or re.fullmatch(r"\d+\.000", str(value).strip()):
        raise ValueError(f"{name} must be a whole number with no point, such as 20000, not {parsing.quote(value)}")
    return int(limit)


def _check_and_normalize(budget: Budget) -> None:
    """Replace each field of a new budget with its normal form, or raise `ValueError` for the first that is wrong."""
    normal: dict[str, object] = {}
    for dimension in LIMITS:
        limit = getattr(budget, dimension)
        if limit is not None:
            normal[dimension] = limit_of(dimension, limit)
    if not normal:
        raise ValueError(f"a budget needs a limit: one of {', '.join(LIMITS)}")
    limits_only_repeats = list(normal) == [TOOL_REPEATS]

    normal["action"] = parsing.one_of(budget.action, ACTIONS, "action")
    normal["warn_at"] = _parse_warning_shares(budget.warn_at)
    normal["keep_back"] = _parse_share("keep_back", budget.keep_back)
    if budget.name is not None:
        normal["name"] = _parse_text("name", budget.name)
    normal["per"] = _parse_scope(budget.per)
    if budget.window is not None:
        normal["window"] = parsing.one_of(budget.window, WINDOWS, "window")
    if budget.timezone is not None:
        normal["timezone"] = zones.parse_name(budget.timezone, "timezone")
    if budget.starts_on is not None:
        normal["starts_on"] = parse_starts_on(budget.starts_on, normal.get("window"))
    if budget.when is not None:
        normal["when"] = _parse_conditions(budget.when) or None
    normal["on_missing_key"] = parsing.one_of(budget.on_missing_key, _MISSING_KEY_POLICIES, "on_missing_key")
    vars(budget).update(normal)  # The class is frozen, so its fields cannot be assigned.

    if budget.window and budget.per == "turn":
        raise ValueError('a budget per turn has no window. Set per = "all" or a key, or leave window out')
    if limits_only_repeats and budget.window:
        raise ValueError("tool_repeats is counted within each turn, so a window would have no effect. Leave it out")
    if limits_only_repeats and budget.keep_back:
        raise ValueError("keep_back is a share of cost, tokens and model calls, and not of tool_repeats. Leave it out")
    if budget.timezone and not budget.window:
        raise ValueError('timezone needs a window, such as window = "day"')


def _parse_share(name: str, value: object) -> float:
    if isinstance(value, str):
        share = parsing.share(value, name)
    else:
        share = float(parsing.number(value, name))

    if share > 1:
        raise ValueError(f"{name} is a share of the limit, from 0 to 1, not {parsing.quote(value)}")
    return share


def _parse_warning_shares(value: object) -> float | tuple[float, ...]:
    """Return the normal form of `warn_at`, which is one share, or a tuple of several with the lowest first."""
    if isinstance(value, str):
        items: Sequence[object] = value.strip("[]() ").replace(",", " ").split()
    elif isinstance(value, Sequence):
        items = value
    else:
        items = [value]
    if not 0 < len(items) <= _MAX_SHARES:
        raise ValueError(f"warn_at needs 1 to {_MAX_SHARES} shares, such as 0.8 or [0.5, 0.8]")

    # In much of the world 0,8 is one number.
    if len(items) > 1 and _parse_share("warn_at", items[0]) == 0:
        raise ValueError(f"warn_at begins a list with 0 in {parsing.quote(value)}. Write a point for decimals")

    shares = sorted({_parse_share("warn_at", item) for item in items})
    if len(shares) == 1:
        return shares[0]
    return tuple(shares)


def _parse_text(name: str, value: object) -> str:
    if isinstance(value, str):
        text = value.strip()
        if 0 < len(text) <= _MAX_TEXT_LENGTH and text.isprintable():
            return text
    raise ValueError(f"{name} must be printable text of 1 to {_MAX_TEXT_LENGTH} characters, not {parsing.quote(value)}")


def _parse_scope(value: object) -> str:
    """Return the normal form of a scope or a key, as `per` takes them."""
    per = _parse_text("per", value)
    lower = per.lower()
    if lower in SCOPES:
        return lower

    # Settings that were written for an earlier release may use `week` as a key.
    if lower in WINDOWS and lower != "week":
        raise ValueError(f"{per!r} is a window, not a scope. Write window = {lower!r}, with per = 'all' or a key")

    prefix, colon, key = per.partition(":")
    if colon and parsing.nearest(prefix.strip().lower(), _KEY_PREFIXES, _SCOPE_SIMILARITY):
        prefix = parsing.one_of(prefix, _KEY_PREFIXES, "prefix")
        key = _parse_text("the key in per", key)
        return f"{prefix}:{key}"

    # No work would have a key such as `header:x-tenant`, so all of it would silently share one total.
    if _PREFIXED_KEY.fullmatch(per):
        raise ValueError(
            f"unknown prefix {prefix!r} in {per!r}. The prefixes are 'attribute:' and 'baggage:', and most keys need "
            f"none. If the colon is part of the key's name, write 'attribute:{per}'"
        )

    # Any word could be a key, but a misspelt scope would silently put all calls in one total.
    if per.isalpha():
        guess = parsing.nearest(lower, SCOPES, _SCOPE_SIMILARITY)
        if guess:
            raise ValueError(f"unknown scope {per!r}. Did you mean {guess!r}? For a key, write 'attribute:{per}'")
    return per


def _parse_conditions(when: object) -> dict[str, object]:
    """Return the normal form of `when`, which maps each key to one pattern or to a tuple of patterns."""
    if not isinstance(when, Mapping):
        raise ValueError(f'when must be a table such as {{"plan": "free"}}, not {parsing.quote(when)}')

    conditions: dict[str, object] = {}
    pairs = list(when.items())
    for index, (name, value) in enumerate(pairs):
        if index >= _MAX_CONDITIONS:
            raise ValueError(f"when has more than {_MAX_CONDITIONS} keys")

        if isinstance(value, Mapping):
            # TOML reads a dotted key that has no quotes as a nested table. The loop goes on to the pairs added here.
            for inner_name, inner_value in value.items():
                pairs.append((f"{name}.{inner_name}", inner_value))
        else:
            key = _parse_condition_key(name)
            conditions[key] = _parse_patterns(key, value)
    return conditions


def _parse_condition_key(name: object) -> str:
    key = _parse_scope(_parse_text("a key in when", name))
    if key in SCOPES_WITHOUT_KEY:
        raise ValueError(f"when matches keys, and {key!r} is a scope. For a key, write 'attribute:{key}'")

    # A misspelt key for the model or the tool would leave a budget that never applies.
    if key not in (MODEL, TOOL):
        guess = _guess_model_or_tool_key(key)
        if guess:
            raise ValueError(f"unknown key {key!r} in when. Did you mean {guess!r}? For a key, write 'attribute:{key}'")
    return key


def _parse_patterns(key: str, value: object) -> str | tuple[str, ...]:
    """Return the pattern that `when` gives for `key`, or a tuple if it gives several."""
    items = value if isinstance(value, list | tuple) else [value]
    if not 0 < len(items) <= _MAX_CONDITIONS:
        raise ValueError(f"{key} in when needs 1 to {_MAX_CONDITIONS} values")

    patterns = []
    for item in items:
        if isinstance(item, int | float):
            item = str(item)
        patterns.append(_parse_text(f"{key} in when", item))

    if len(patterns) == 1:
        return patterns[0]
    return tuple(patterns)


def _guess_model_or_tool_key(key: str) -> str | None:
    """Return `MODEL` or `TOOL` if `key` looks like a mistake for one of them, or else None."""
    lower = key.lower()
    if lower == "model" or lower.startswith(("gen_ai.request.", "gen_ai.response.", "gen_ai.provider.")):
        return MODEL
    if lower == "tool":
        return TOOL
    return parsing.nearest(lower, (MODEL, TOOL), _KEY_SIMILARITY)
