"""Keeps a recursion from piling up copies of one budget, since a call draws on every budget in force."""

from collections.abc import Sequence

from .._budgets.resolve import AppliedBudget, BudgetOwner
from .._core.budget import DIMENSIONS
from .._core.variants import Variants
from .._support import count_dropped, warn_once

MAX_BUDGETS = 256
"""Past this number of budgets in force, a nested turn leaves out those that repeat another."""


def without_repeats(applied: Sequence[AppliedBudget], owner: BudgetOwner) -> list[AppliedBudget]:
    """Leave out each outer turn's budget that a turn further out has too. The one further out is spent first.

    `applied` is outermost first, and `owner` owns the budgets that begin at the nested turn.
    """
    kept = []
    seen: dict[object, list[Variants]] = {}  # by their limits, as a budget cannot always be hashed
    for each in applied:
        if each.own_counter is not None and each.enforced and each.owner is not owner:
            limits = tuple(getattr(each.budget, dimension) for dimension in DIMENSIONS)
            alike = seen.setdefault(limits, [])
            if each.variants in alike:
                continue
            alike.append(each.variants)
        kept.append(each)

    if len(kept) < len(applied):
        count_dropped("nested_budgets", len(applied) - len(kept))
        message = (
            "nested turns have more than %d budgets in force at once. A budget that repeats an outer turn's stops "
            "counting the deeper turns, which the outer one still limits. Totals are not affected."
        )
        warn_once("nested budgets", message, MAX_BUDGETS)
    return kept
