"""Formats costs for people, with marks on those that are not exact."""

from collections.abc import Iterable

from .._core.facts import PICO
from .spend import Spend

USUAL_DECIMALS = 4
_DECIMALS_FOR_TINY_COSTS = 6
_TINY_COST = PICO // 10**USUAL_DECIMALS


def decimals_for(spends: Iterable[Spend]) -> int:
    """Return the number of decimals for costs that are shown together. It is higher if one of them is tiny."""
    if any(0 < spend.cost < _TINY_COST for spend in spends):
        return _DECIMALS_FOR_TINY_COSTS
    return USUAL_DECIMALS


def format_cost(spend: Spend, decimals: int) -> str:
    """Format a cost in dollars. A leading `~` marks an estimate, and a trailing `+` a sum that leaves something out."""
    dollars = spend.cost_usd
    if dollars is None:
        return "unpriced" if spend.unpriced_calls else "unmetered"

    text = f"${dollars:,.{decimals}f}"
    smallest_shown = 10**-decimals
    if 0 < dollars < smallest_shown:
        text = f"<${smallest_shown:.{decimals}f}"

    if spend.estimated_calls:
        text = "~" + text
    if spend.unpriced_calls or spend.uncertain_calls or spend.unmetered_calls:
        text += "+"
    return text
