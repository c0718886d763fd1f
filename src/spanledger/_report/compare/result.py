"""Defines the result of a comparison, and words its figures for the terminal and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from ..._core.facts import PICO
from .. import wording
from ..money import decimals_for, format_cost
from ..period import Period
from ..spend import Spend
from .comparison import TOOL_RESULT, Breakdown, Change

PART_MEANINGS = {
    "volume": "more or fewer turns",
    "tokens": "the tokens for each turn",
    "price": "the price of a token (model, tier and cache)",
}
_MIN_COST_FOR_WHOLE_CENTS = 5 * PICO
_ROWS_FOR_OTHER_KEYS = 3


class ComparisonResult(NamedTuple):
    """All that a comparison shows."""

    before: Period
    after: Period
    total: Change
    breakdowns: Sequence[Breakdown]  # That of `--by`, or those that explain most, best first.
    whole: bool  # The files reach into both periods, and show no sign of lost spans.
    notes: Sequence[str]

    def is_reliable(self, breakdown: Breakdown | None) -> bool:
        """Return whether any figure of a breakdown, or of the total, can be exact. Tools' results are estimated."""
        return self.whole and (breakdown is None or TOOL_RESULT not in breakdown.names)

    def is_exact(self, change: Change, breakdown: Breakdown | None = None) -> bool:
        return change.exact and self.is_reliable(breakdown)

    def shown(self, rows: int) -> list[tuple[Breakdown, list[Change]]]:
        """Return each breakdown with the changes that get a row. Only the first breakdown has as many as `rows`."""
        shown = []
        for breakdown in self.breakdowns:
            shown.append((breakdown, breakdown.changes[:rows]))
            rows = min(rows, _ROWS_FOR_OTHER_KEYS)
        return shown

    def headline(self) -> str:
        """Return a line such as "$1.20 in 2031-01-30, $2.40 in 2031-01-31: +$1.20 (+100%)"."""
        before = self.format_cost(self.total.before.spend)
        after = self.format_cost(self.total.after.spend)
        line = f"{before} in {self.before}, {after} in {self.after}: {self.format_amounts(self.total)[0]}"
        if self.total.is_known and self.total.before.spend.cost:
            line += f" ({self.total.amount / self.total.before.spend.cost:+,.0%})"
        return line

    def format_cost(self, spend: Spend) -> str:
        return format_cost(spend, self._decimals)

    def format_amounts(self, change: Change, breakdown: Breakdown | None = None) -> list[str]:
        """Format a change and its three parts. A `~` marks those that are not exact, and a `?` those unknown."""
        exact = self.is_exact(change, breakdown)
        return [self.format_amount(amount, exact=exact) for amount in change.amounts().values()]

    def format_amount(self, amount: int | None, *, exact: bool) -> str:
        if amount is None:
            return "?"

        size = abs(amount)
        if size * 10**self._decimals * 2 < PICO:  # It rounds to zero, which has no sign.
            text = self.format_cost(Spend())
        else:
            sign = "+" if amount > 0 else "-"
            text = f"{sign}${size / PICO:,.{self._decimals}f}"
        return text if exact else f"~{text}"

    def describe_rest(self, breakdown: Breakdown, shown: int) -> str | None:
        """Sum up a breakdown's changes after the first `shown`, or return None if it has no more."""
        rest = breakdown.changes[shown:]
        if not rest:
            return None

        exact = all(self.is_exact(change, breakdown) for change in rest)
        amount = self.format_amount(sum(change.amount for change in rest if change.is_known), exact=exact)
        unknown = sum(not change.is_known for change in rest)
        if unknown == len(rest):
            return f"... {len(rest):,} more, of unknown cost"
        return wording.listed(f"... {len(rest):,} more: {amount}", f"{unknown:,} of unknown cost" if unknown else None)

    @property
    def _decimals(self) -> int:
        spends = (self.total.before.spend, self.total.after.spend)
        if max(spend.cost for spend in spends) >= _MIN_COST_FOR_WHOLE_CENTS:
            return 2
        return decimals_for(spends)


def describe_turns(change: Change) -> str:
    """Describe the turns in both periods, as in "10 to 20". The text is empty if neither has one."""
    if not (change.before.turns or change.after.turns):
        return ""
    return f"{change.before.turns:,} to {change.after.turns:,}"


def describe_inexact_calls(change: Change) -> str:
    """Say why a change is not exact, as in "2 unpriced after". The text is empty for an exact change."""
    before = wording.inexact_calls(change.before.spend)
    after = wording.inexact_calls(change.after.spend)
    return wording.listed(before and f"{before} before", after and f"{after} after")
