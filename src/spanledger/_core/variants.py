"""Budgets' names, and their variants: budgets of one name that differ in `when`, and share their totals."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace

from .._support import parsing
from .budget import MODEL, TOOL, Budget

Variants = tuple[Budget, ...]
"""The budgets of one name, in order. Most often there is one."""

_MAX_STEM = 180  # leaves room in a name for a window and a number


def default_name(budget: Budget, per_turn: str) -> str:
    """`per_turn` is the name of a budget that is per turn and has no `when`."""
    if budget.when:
        parts = (budget.per, budget.window, *(pattern for key in budget.when for pattern in patterns(budget, key)))
        return "-".join(filter(None, parts))[:_MAX_STEM]
    return per_turn if budget.per == "turn" else "-".join(filter(None, (budget.per[:_MAX_STEM], budget.window)))


def free_name(name: str, taken: Container[str | None]) -> str:
    """`name`, or else the first of `name-2`, `name-3` and so on that is not taken."""
    numbered = (f"{name[:_MAX_STEM]}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([name], numbered) if free not in taken)


def numbered(name: str, number_name: str) -> str:
    """The warning for a budget that has got a number after its name."""
    return (
        f"two budgets are named {name!r}, so one becomes {number_name!r} and has a total of its own. Both apply, and "
        "the totals change places if their order does. Give each its own name, or one name and a different `when`."
    )


def renamed(variants: Variants, name: str) -> Variants:
    return tuple(budget if budget.name == name else replace(budget, name=name) for budget in variants)


def grouped(budgets: Iterable[Budget]) -> list[Variants]:
    groups: dict[str | None, Variants] = {}
    for budget in budgets:
        groups[budget.name] = (*groups.get(budget.name, ()), budget)
    return list(groups.values())


def is_variant(budget: Budget, namesakes: Sequence[Budget]) -> bool:
    """False if one of those that come before it has the same `when`."""
    if any(budget.when == other.when for other in namesakes):
        return False
    if any((budget.per, budget.window) != (other.per, other.window) for other in namesakes):
        raise ValueError(f"the budgets named {budget.name!r} share their totals, so they need the same per and window")
    return True


def unreachable(variants: Variants) -> Iterator[str]:
    """A warning for each variant that an earlier one hides."""
    for earlier, later in itertools.combinations(variants, 2):
        if all((later.when or {}).get(key) == wanted for key, wanted in (earlier.when or {}).items()):
            yield f"budget {later.name!r} with when = {later.when} never applies: an earlier one matches. Put it first."


def is_selective(budget: Budget) -> bool:
    """Whether it is only for some models or tools."""
    return budget.when is not None and (MODEL in budget.when or TOOL in budget.when)


def candidates(variants: Variants, value_of: Callable[[str], object]) -> Variants:
    """Those that can apply to work with these keys, whatever its model and tool."""
    found: Variants = ()
    for budget in variants:
        if all(key in (MODEL, TOOL) or _meets(budget, key, value_of(key)) for key in budget.when or ()):
            found += (budget,)
            if not is_selective(budget):
                break
    return found


def choose(among: Variants, model: str | None, tool: str | None) -> Budget | None:
    """The first of `candidates` that is for this model and tool."""
    return next((budget for budget in among if _meets(budget, MODEL, model) and _meets(budget, TOOL, tool)), None)


def _meets(budget: Budget, key: str, value: object) -> bool:
    if budget.when is None or key not in budget.when:
        return True
    text = str(getattr(value, "value", value)).strip()  # A plan is often an enum.
    return value is not None and any(parsing.matches(text, pattern) for pattern in patterns(budget, key))


def patterns(budget: Budget, key: str) -> tuple[str, ...]:
    wanted = (budget.when or {})[key]
    return wanted if isinstance(wanted, tuple) else (str(wanted),)
