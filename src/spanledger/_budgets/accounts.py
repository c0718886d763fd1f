"""Turns a store's records into what operators see, and checks what they ask for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

from .._core.budget import DIMENSIONS, Budget, Limit, counted, limit_of, shown, window_of
from .._core.report import BudgetUse
from .._core.variants import Variants
from .._support import Completion, parsing
from .records import Change, Record
from .rules import Override, limits_for, revision_of
from .store import Store

_MAX_YEARS = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetStatus(BudgetUse):
    """One limit of one account, as the store has it."""

    used: float
    left: float
    window: str | None
    resets_at: datetime | None
    overridden: bool  # whether `max` is the account's own, and not the budget's
    overridden_until: datetime | None


def find(name: str, configured: Sequence[Variants], store: Store) -> Variants:
    """The budget of that name. One that the settings lack is known by what its calls have left in the store."""
    if found := next((variants for variants in configured if variants[0].name == name), None):
        if found[0].per == "turn":
            raise ValueError(f"budget {name!r} is per turn, so it keeps no accounts")
        return found
    stored = tuple(dict.fromkeys(record.budget for record in store.scan(name) if record.budget))
    if len(scopes := {(budget.per, budget.window) for budget in stored}) > 1:
        raise ValueError(f"the store has {len(scopes)} budgets named {name!r}. Name the settings that are in force")
    if stored:
        return stored
    names = {str(variants[0].name) for variants in configured if variants[0].per != "turn"}
    names |= {record.id.name for record in store.scan(None) if record.budget}
    guess = parsing.nearest(name.lower(), by_case := {known.lower(): known for known in names})
    hint = f"Did you mean {by_case[guess]!r}? " if guess else ""
    known = f"There are: {', '.join(sorted(names)[:15])}" if names else "Neither the settings nor the store have one"
    raise ValueError(f"no budget is named {parsing.quote(name)}. {hint}{known}")


def checked_key(variants: Variants, key: str | None) -> str | None:
    """For a budget that has keys, `None` is the total of the work that lacks one."""
    if variants[0].per == "all" and key is not None:
        raise ValueError(f"budget {variants[0].name!r} has one total for all calls, so it takes no key")
    return key


def record_in(answer: Completion[Record | ConnectionError]) -> Record:
    if isinstance(answer.result, Record):
        return answer.result
    raise answer.result or ConnectionError("the budget store gave no answer")


def budget_for(record: Record, variants: Variants) -> Budget | None:
    """Which variant applies depends on the call, so it is the one that applied last, or else the most general."""
    alike = [budget for budget in variants if (budget.per, budget.window) == (record.id.per, record.id.window)]
    return alike[0] if len(alike) == 1 else record.budget or (alike[-1] if alike else None)


def is_exhausted(record: Record, limit: Limit, limits: Sequence[Limit]) -> bool:
    passed = record.used.of(limit.dimension) > limit.max
    return passed or (
        bool(record.refused) and record.refused == f"{limit.dimension}:{revision_of(record.changes, limits)}"
    )


def statuses(record: Record, budget: Budget) -> Iterator[BudgetStatus]:
    name, per, window, start, key = record.id
    limits, ends = limits_for(budget, record.overrides), {name: until for name, _, until in record.overrides}
    for limit in limits:
        dimension, used = limit.dimension, record.used.of(limit.dimension)
        yield BudgetStatus(
            name=name,
            per=per,
            key=key,
            action=budget.action,
            dimension=dimension,
            used=shown(dimension, used),
            max=shown(dimension, limit.max),
            left=shown(dimension, max(0, limit.max - used)),
            exhausted=is_exhausted(record, limit, limits),
            window=window,
            resets_at=_end_of(window, start) if window else None,
            overridden=dimension in ends,
            overridden_until=datetime.fromtimestamp(until, UTC) if (until := ends.get(dimension)) else None,
        )


def setting(variants: Variants, limits: Mapping[str, object], until: object, now: float) -> Change:
    own = list(limited_by(variants))
    if not limits:
        raise ValueError(f"give a limit, such as {own[0]}=100")
    end = None if until is None else round(parsing.moment(until, now, "until"), 3)
    if end is not None and not now < end < now + _MAX_YEARS * 366 * 86400:
        raise ValueError(f"until must be in the future, and within {_MAX_YEARS} years")
    overrides = []
    for name, value in limits.items():
        # Workers ask the store only about work that a budget limits, so they could miss a limit of a new kind.
        if (dimension := parsing.one_of(name, DIMENSIONS, "limit")) not in own:
            raise ValueError(f"budget {variants[0].name!r} has no limit on {dimension}, only on {', '.join(own)}")
        overrides.append(Override(dimension, counted(dimension, limit_of(dimension, value)), end))
    return Change("set", tuple(overrides))


def limited_by(variants: Variants) -> Iterable[str]:
    return {limit.dimension: None for budget in variants for limit in limits_for(budget)}


@lru_cache(maxsize=16)
def _end_of(window: str, start: int) -> datetime:
    return datetime.fromtimestamp(window_of(window, start)[1], UTC)
