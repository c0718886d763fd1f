"""Measures and formats spend in relation to the total of a page."""

from ..._core.facts import PICO
from ..money import decimals_for, format_cost
from ..spend import Spend

_MIN_TOTAL_FOR_WHOLE_CENTS = 5 * PICO
_ROUNDS_TO_ONE_PERCENT = 0.005


class SpendScale:
    """The scale that all figures and charts of a page share. Its unit is cost, or tokens if nothing has a cost."""

    def __init__(self, total: Spend) -> None:
        self.total = total
        self.by_cost = total.cost > 0
        self._decimals = 2 if total.cost >= _MIN_TOTAL_FOR_WHOLE_CENTS else decimals_for([total])

    def size(self, spend: Spend) -> int:
        """Return a spend's size in the scale's unit, which is picodollars or tokens."""
        return spend.cost if self.by_cost else spend.tokens

    def share(self, spend: Spend) -> float:
        """Return a spend's share of the total, from 0 to 1."""
        return self.size(spend) / (self.size(self.total) or 1)

    def format_share(self, spend: Spend) -> str:
        if self.by_cost and spend.cost_usd is None:
            return "?"

        share = self.share(spend)
        if 0 < share < _ROUNDS_TO_ONE_PERCENT:
            return "<1%"
        return f"{share:.0%}"

    def format_cost(self, spend: Spend) -> str:
        """Format a spend in dollars, whatever the scale's unit, with as many decimals as the total needs."""
        return format_cost(spend, self._decimals)

    def format_size(self, spend: Spend) -> str:
        """Format a spend in the scale's unit."""
        if self.by_cost:
            return self.format_cost(spend)
        return f"{spend.tokens:,} tokens"
