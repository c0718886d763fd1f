"""What the budgets answer when they are asked for room, or told what was spent."""

from collections.abc import Sequence
from typing import NamedTuple

from .._core.budget import METERED, shown
from .._core.errors import BudgetExhausted
from .._core.outcome import amount, used_of
from .._core.report import BudgetUse
from .._support import Completion
from .rules import Denial, State

_WHY = {
    "spent": "has no room for it",
    "reserved": "has the rest reserved for calls in flight",
    "outage": "cannot reach its store",
}


class Refusal(NamedTuple):
    """One budget's no, with all that the app is told of it."""

    use: BudgetUse
    denial: Denial
    depth: int  # of the budget's owner. The turns from there down are stopped.
    until: float | None  # the end of the budget's window
    expected: int  # what the first refused call was expected to use of the limit

    def error(self) -> BudgetExhausted:
        use, cause = self.use, self.denial.cause
        used = used_of(use.used, use.max, use.dimension)
        message = f"refused: budget {use.name!r} {_WHY[cause]} ({use.dimension}: used {used})"
        if cause == "spent" and use.left and self.expected and use.dimension in METERED:
            # Without this, a refusal with nothing used yet looks like a mistake.
            need = amount(shown(use.dimension, self.expected), use.dimension)
            message += f". A call needed {need}, by its prompt and its output cap"
        return BudgetExhausted(
            message, budget=use.name, per=use.per, key=use.key, dimension=use.dimension, used=use.used, max=use.max
        )


class Verdict(NamedTuple):
    """What the caller has to act on. Each alert is in one verdict only."""

    refusals: Sequence[Refusal] = ()
    alerts: Sequence[tuple[State, BudgetUse]] = ()
    exhausted: bool = False
    lifted: Sequence[int] = ()  # the depths of owners whose last refusal has run out with its window
    pending: "Completion[Verdict] | None" = None  # the store's part, which may come later
