"""What the budgets answer when they are asked for room, or told what was spent."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from .._core.budget import METERED, Limit, shown
from .._core.errors import BudgetExhausted, Cause
from .._core.outcome import amount, used_of
from .._core.report import BudgetUse
from .._support import Completion
from .rules import State

_WHY = {
    "spent": "has no room for it",
    "reserved": "has the rest reserved for calls in flight",
    "outage": "cannot reach its store",
    "missing_key": "is counted per {per}, which this call lacks",
    "unpriced": "limits cost, and this model has no price. Give it one under [prices]",
}


class Refusal(NamedTuple):
    """One budget's no, with all that the app is told of it."""

    use: BudgetUse
    limit: Limit
    cause: Cause
    depth: int  # of the budget's owner. The turns from there down are stopped.
    until: float | None  # when it lapses: for a spent budget, at the end of its window
    expected: int  # what the first refused call was expected to use of the limit
    revision: str | None  # of the limits, if an operator can change them
    selective: bool  # whether other models or tools may still be used

    def error(self) -> BudgetExhausted:
        use, cause = self.use, self.cause
        message = f"refused: budget {use.name!r} {_WHY[cause].format(per=use.per)}"
        if cause not in ("missing_key", "unpriced"):
            message += f" ({use.dimension}: used {used_of(use.used or 0, use.max, use.dimension)})"
        if cause == "spent" and use.left and self.expected and use.dimension in METERED:
            # Without this, a refusal with nothing used yet looks like a mistake.
            need = amount(shown(use.dimension, self.expected), use.dimension)
            message += f". A call needed {need}, by its prompt and its output cap"
        resets_at = datetime.fromtimestamp(self.until, UTC) if cause == "spent" and self.until else None
        whose = {"budget": use.name, "per": use.per, "key": use.key, "dimension": use.dimension}
        return BudgetExhausted(message, **whose, used=use.used, max=use.max, cause=cause, resets_at=resets_at)


class Verdict(NamedTuple):
    """What the caller has to act on. Each alert is in one verdict only."""

    refusals: Sequence[Refusal] = ()
    alerts: Sequence[tuple[State, BudgetUse]] = ()
    exhausted: bool = False
    lifted: Sequence[int] = ()  # the depths of owners whose last refusal has lapsed
    pending: "Completion[Verdict] | None" = None  # the store's part, which may come later
