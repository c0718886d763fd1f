"""Names budgets, and chooses among variants: budgets of one name that differ in `when`, and share their totals."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from .._support import parsing
from .budget import MODEL, TOOL, Budget

Variants = tuple[Budget, ...]
"""The budgets of one name, in order. Most often there is only one."""

_MAX_STEM = 180  # This leaves room in a name for a window and a number.


def default_name(budget: Budget, per_turn: str) -> str:
    """Return a name for a budget that was given none. `per_turn` is the name for a budget per turn with no `when`."""
    if budget.when:
        parts = [budget.per]
        if budget.window:
            parts.append(budget.window)
        for key in budget.when:
            parts.extend(patterns(budget, key))
        return "-".join(parts)[:_MAX_STEM]

    if budget.per == "turn":
        return per_turn

    stem = budget.per[:_MAX_STEM]
    if budget.window:
        return f"{stem}-{budget.window}"
    return stem


def free_name(name: str, taken: Container[str | None]) -> str:
    """Return the first of `name`, `name-2`, `name-3` and so on that is not taken."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name[:_MAX_STEM]}-{number}"
    return candidate


def renaming_warning(name: str, number_name: str) -> str:
    """Return the warning for a budget that was renamed from `name` to `number_name`, because `name` was taken."""
    return (
        f"two budgets are named {name!r}, so one becomes {number_name!r} and has a total of its own. Both apply, and "
        "the totals change places if their order does. Give each its own name, or one name and a different `when`."
    )


def renamed(variants: Variants, name: str) -> Variants:
    """Return the variants under `name`."""
    budgets = []
    for budget in variants:
        if budget.name != name:
            budget = replace(budget, name=name)
        budgets.append(budget)
    return tuple(budgets)


def grouped(budgets: Iterable[Budget]) -> list[Variants]:
    """Group budgets by their names, and keep their order."""
    groups: dict[str | None, Variants] = {}
    for budget in budgets:
        earlier = groups.get(budget.name, ())
        groups[budget.name] = (*earlier, budget)
    return list(groups.values())


def is_variant(budget: Budget, namesakes: Sequence[Budget]) -> bool:
    """Return whether `budget` differs in `when` from each of `namesakes`, the earlier budgets of the same name.

    Raises:
        ValueError: It differs in `when`, but also in scope or window, so the budgets cannot share their totals.
    """
    if any(budget.when == other.when for other in namesakes):
        return False
    if any(budget.per != other.per or budget.window != other.window for other in namesakes):
        raise ValueError(f"the budgets named {budget.name!r} share their totals, so they need the same per and window")
    return True


def unreachable(variants: Variants) -> Iterator[str]:
    """Yield a warning for each variant that never applies, because an earlier variant matches all that it does."""
    for earlier, later in itertools.combinations(variants, 2):
        earlier_when = earlier.when or {}
        later_when = later.when or {}
        if all(later_when.get(key) == wanted for key, wanted in earlier_when.items()):
            yield f"budget {later.name!r} with when = {later.when} never applies: an earlier one matches. Put it first."


def is_selective(budget: Budget) -> bool:
    """Return whether the budget is only for some models or tools."""
    return budget.when is not None and (MODEL in budget.when or TOOL in budget.when)


def candidates(variants: Variants, value_of: Callable[[str], object]) -> Variants:
    """Return the variants that can apply to some work, whatever its model and tool. `value_of` reads its keys."""
    found: Variants = ()
    for budget in variants:
        keys = budget.when or ()
        if all(key in (MODEL, TOOL) or _matches(budget, key, value_of(key)) for key in keys):
            found += (budget,)
            if not is_selective(budget):
                break  # This variant takes every model and tool, so no later one can apply.
    return found


def choose(among: Variants, model: str | None, tool: str | None) -> Budget | None:
    """Return the first variant that is for this model and tool, or None. `among` is a result of `candidates`."""
    for budget in among:
        if _matches(budget, MODEL, model) and _matches(budget, TOOL, tool):
            return budget
    return None


def patterns(budget: Budget, key: str) -> tuple[str, ...]:
    """Return the patterns that the budget's `when` has for `key`."""
    conditions = budget.when or {}
    wanted = conditions[key]
    if isinstance(wanted, tuple):
        return wanted
    return (str(wanted),)


def _matches(budget: Budget, key: str, value: object) -> bool:
    """Return whether the budget's `when` accepts `value` for `key`. It accepts anything for a key that it lacks."""
    if budget.when is None or key not in budget.when:
        return True
    if value is None:
        return False

    text = str(getattr(value, "value", value)).strip()  # A plan is often an enum.
    return any(parsing.matches(text, pattern) for pattern in patterns(budget, key))
