"""Turns a store's records into what operators see, and checks the changes that they ask for.

An account is one budget and key, through all of the budget's windows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from .._core.budget import LIMITS, TOOL_REPEATS, Budget, Limit, calendar_of, limit_of, to_stored_unit, to_user_unit
from .._core.report import BudgetUse
from .._core.variants import Variants
from .._core.windows import window_of
from .._support import Completion, parsing
from .records import Change, Record
from .rules import Override, limits_for, revision_of
from .store import Store

_MAX_YEARS = 100  # how far ahead an override may end
_LONGEST_YEAR_S = 366 * 86400
_MAX_NAMES_LISTED = 15


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetStatus(BudgetUse):
    """One limit of one account, as the store has it. `Account.status()` returns one for each limit.

    Amounts are in the unit of the limit: dollars for `cost_usd`, and otherwise tokens, calls or rounds.

    Attributes:
        name: The budget's name.
        per: What the budget is counted per, such as `"tenant.id"` or `"all"`.
        key: The account's key, such as a tenant's id. It is None for a budget per `"all"`, and for the total of the
            work that lacks the budget's key.
        action: `"stop"` if the budget refuses work that does not fit, or `"alert"` if it only reports that.
        dimension: What is limited, such as `"cost_usd"` or `"model_calls"`.
        used: How much has been used in the current window. Estimates for calls in flight are not included.
        max: The limit in force.
        left: How much of the limit is left. It is never negative.
        exhausted: Whether the limit has been passed, or has refused work since the account was last changed.
        window: The budget's window, such as `"day"`, or None if it has none.
        timezone: The zone whose clocks the window follows, or None if the budget names none and so follows UTC.
        starts_on: The day of the month or of the week on which the window starts, or None if the budget names none.
        resets_at: When the current window ends, in UTC, or None if the budget has no window.
        overridden: Whether `max` was set for this account, in place of the budget's own limit.
        overridden_until: When that override ends, in UTC. It is None if there is no override, or it has no end.
    """

    used: float
    left: float
    window: str | None
    timezone: str | None = None
    starts_on: int | str | None = None
    resets_at: datetime | None
    overridden: bool
    overridden_until: datetime | None


def find(name: str, configured: Sequence[Variants], store: Store) -> Variants:
    """Return the variants of the budget with this name.

    A budget that the settings lack is rebuilt from the terms that its calls have left in the store.

    Raises:
        ValueError: If no budget has the name, if the budget is per turn, or if the store has several that differ in
            `per` or window.
    """
    for variants in configured:
        if variants[0].name != name:
            continue
        if variants[0].per == "turn":
            raise ValueError(f"budget {name!r} is per turn, so it keeps no accounts")
        if not _limited_dimensions(variants):
            raise ValueError(f"budget {name!r} limits only tool_repeats, so it keeps no accounts")
        return variants

    stored = [record.budget for record in store.scan(name) if record.budget]
    if not stored:
        raise ValueError(_unknown_name_message(name, configured, store))

    scopes = {(budget.per, budget.window) for budget in stored}
    if len(scopes) > 1:
        raise ValueError(f"the store has {len(scopes)} budgets named {name!r}. Name the settings that are in force")
    return tuple(dict.fromkeys(stored))


def _unknown_name_message(name: str, configured: Sequence[Variants], store: Store) -> str:
    names = {str(variants[0].name) for variants in configured if variants[0].per != "turn"}
    names.update(record.id.name for record in store.scan(None) if record.budget)

    by_lower_case = {known.lower(): known for known in names}
    guess = parsing.nearest(name.lower(), by_lower_case)
    hint = f"Did you mean {by_lower_case[guess]!r}? " if guess else ""

    if names:
        listing = "There are: " + ", ".join(sorted(names)[:_MAX_NAMES_LISTED])
    else:
        listing = "Neither the settings nor the store have one"
    return f"no budget is named {parsing.quote(name)}. {hint}{listing}"


def checked_key(variants: Variants, key: str | None) -> str | None:
    """Return the key, or raise `ValueError` if the budget takes none.

    For a budget that takes keys, None names the total of the work that lacks one.
    """
    if variants[0].per == "all" and key is not None:
        raise ValueError(f"budget {variants[0].name!r} has one total for all calls, so it takes no key")
    return key


def record_in(answer: Completion[Record | ConnectionError]) -> Record:
    """Return the record in a store's answer, or raise `ConnectionError` if the answer has none."""
    result = answer.result
    if isinstance(result, Record):
        return result
    if result is None:
        raise ConnectionError("the budget store gave no answer")
    raise result


def budget_for(record: Record, variants: Variants) -> Budget | None:
    """Return the variant whose limits to show for a record, or None if none is known.

    Which of several variants applies depends on the call. So this is the one that applied last, or else the most
    general one.
    """
    matching = [budget for budget in variants if budget.per == record.id.per and budget.window == record.id.window]
    if len(matching) == 1:
        return matching[0]
    if record.budget is not None:
        return record.budget
    return matching[-1] if matching else None


def is_exhausted(record: Record, limit: Limit, limits: Sequence[Limit]) -> bool:
    """Return whether one of the `limits` has been passed, or has refused work under the present revision."""
    if record.used.of(limit.dimension) > limit.max:
        return True
    if not record.refused:
        return False
    return record.refused == f"{limit.dimension}:{revision_of(record.changes, limits)}"


def statuses(record: Record, budget: Budget, now: float) -> Iterator[BudgetStatus]:
    """Yield the status of each limit that is in force for a record at the date `now`."""
    limits = limits_for(budget, record.overrides)
    override_ends = {override.dimension: override.until for override in record.overrides}

    resets_at = None
    if budget.window:
        _, end = window_of(budget.window, now, calendar_of(budget))
        resets_at = datetime.fromtimestamp(end, UTC)

    for limit in limits:
        dimension = limit.dimension
        used = record.used.of(dimension)
        until = override_ends.get(dimension)
        yield BudgetStatus(
            name=record.id.name,
            per=record.id.per,
            key=record.id.key,
            action=budget.action,
            dimension=dimension,
            used=to_user_unit(dimension, used),
            max=to_user_unit(dimension, limit.max),
            left=to_user_unit(dimension, max(0, limit.max - used)),
            exhausted=is_exhausted(record, limit, limits),
            window=budget.window,
            timezone=budget.timezone,
            starts_on=budget.starts_on,
            resets_at=resets_at,
            overridden=dimension in override_ends,
            overridden_until=datetime.fromtimestamp(until, UTC) if until else None,
        )


def change_for_limits(variants: Variants, limits: Mapping[str, object], until: object, now: float) -> Change:
    """Return the change that gives an account these limits, up to the moment `until` if that is not None.

    Raises:
        ValueError: If no limit is given, if a limit or `until` is not valid, or if the budget has no limit of that
            dimension to override.
    """
    limited = _limited_dimensions(variants)
    if not limits:
        raise ValueError(f"give a limit, such as {limited[0]}=100")

    end = None
    if until is not None:
        end = round(parsing.timestamp(until, now, "until"), 3)
        if not now < end < now + _MAX_YEARS * _LONGEST_YEAR_S:
            raise ValueError(f"until must be in the future, and within {_MAX_YEARS} years")

    overrides = []
    for name, value in limits.items():
        dimension = parsing.one_of(name, LIMITS, "limit")
        if dimension == TOOL_REPEATS:
            raise ValueError("tool_repeats is not kept in the store. To give a key its own, add a budget with `when`")
        # Workers ask the store only about work that a budget limits, so they could miss a limit of a new kind.
        if dimension not in limited:
            raise ValueError(f"budget {variants[0].name!r} has no limit on {dimension}, only on {', '.join(limited)}")
        maximum = to_stored_unit(dimension, limit_of(dimension, value))
        overrides.append(Override(dimension=dimension, max=maximum, until=end))
    return Change("set", tuple(overrides))


def _limited_dimensions(variants: Variants) -> list[str]:
    """Return the dimensions that any of the variants limits."""
    dimensions = []
    for budget in variants:
        for limit in limits_for(budget):
            if limit.dimension not in dimensions:
                dimensions.append(limit.dimension)
    return dimensions
