"""Bounds the number of budgets that nested turns pile up, since a call draws on every one of them."""

from collections.abc import Sequence

from .._budgets.resolve import AppliedBudget, BudgetOwner
from .._core.budget import DIMENSIONS
from .._core.variants import Variants
from .._support import count_dropped, warn_once

MAX_BUDGETS = 256


def within_the_bound(
    applied: Sequence[AppliedBudget], above: Sequence[AppliedBudget], owner: BudgetOwner
) -> list[AppliedBudget]:
    """Return the budgets that a nested turn keeps, when more than `MAX_BUDGETS` apply to it.

    Args:
        applied: All the budgets that apply to the turn, outermost first.
        above: The budgets of the operation above the turn.
        owner: The owner of the budgets that begin at the turn.
    """
    kept = _without_repeats(applied, owner)
    if len(kept) > MAX_BUDGETS:
        kept = [each for each in kept if not _adds_to(above, each, owner)]

    if len(kept) < len(applied):
        count_dropped("nested_budgets", len(applied) - len(kept))
        message = (
            "nested turns have more than %d budgets in force at once. A budget that repeats an outer turn's stops "
            "counting the deeper turns, which the outer one still limits. If that is not enough, the deeper turns' "
            "own budgets are not applied. Totals are not affected."
        )
        warn_once("nested budgets", message, MAX_BUDGETS)
    return kept


def _without_repeats(applied: Sequence[AppliedBudget], owner: BudgetOwner) -> list[AppliedBudget]:
    """Leave out each outer turn's budget that a turn further out has too. The one further out is spent first."""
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
    return kept


def _adds_to(above: Sequence[AppliedBudget], budget: AppliedBudget, owner: BudgetOwner) -> bool:
    """Return whether a budget begins at the turn, and does not just take the place of one above with another key."""
    if budget.owner is not owner:
        return False
    if budget.budget.per == "turn":
        return True

    outer = [each for each in above if each.variants is budget.variants]
    if budget.budget.per == "conversation":  # The conversation above is charged as well.
        return not outer or any(each.key is not None for each in outer)
    return not outer
