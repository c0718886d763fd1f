"""What the budgets answer when they are asked for room, or told what was spent."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from .._core.budget import METERED, Budget, Limit, shown
from .._core.errors import BudgetExhausted, Cause
from .._core.outcome import amount, used_of
from .._core.report import BudgetUse
from .._support import Completion
from .routing_store import RunBudget
from .rules import State

_WHY = {
    "spent": "has no room for it",
    "reserved": "has the rest reserved for calls in flight",
    "outage": "cannot reach its store",
    "missing_key": "is counted per {per}, which this call lacks",
    "unpriced": "limits cost, and cannot count this call",
    "bad_settings": "stands in for settings that could not be read",
}
_CAUSES_WITH_FIGURES = ("spent", "reserved", "outage")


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
    budget: Budget
    detail: str = ""  # what was in the way, and what would clear it. For `spent`, what `expected` was judged by.

    @property
    def is_of_total(self) -> bool:
        """Whether the budget is that of `spanledger run --total`."""
        return isinstance(self.budget, RunBudget)

    def error(self) -> BudgetExhausted:
        use = self.use
        why = f"refused: budget {use.name!r} {_WHY[self.cause].format(per=use.per)}"
        if self.cause in _CAUSES_WITH_FIGURES:
            why += f" ({use.dimension}: used {used_of(use.used or 0, use.max, use.dimension)})"
        sentences = why, self._explanation(), self._remedy()
        return BudgetExhausted(
            ". ".join(filter(None, sentences)),
            budget=use.name,
            per=use.per,
            key=use.key,
            dimension=use.dimension,
            used=use.used,
            max=use.max,
            cause=self.cause,
            resets_at=datetime.fromtimestamp(self.until, UTC) if self.cause == "spent" and self.until else None,
        )

    def _explanation(self) -> str:
        use = self.use
        if self.cause != "spent":
            return self.detail
        if not (use.left and self.expected and use.dimension in METERED):
            return ""
        # Without this, a refusal with nothing used yet looks like a mistake.
        needed = f"A call needed {amount(shown(use.dimension, self.expected), use.dimension)}"
        return f"{needed}, by {self.detail}" if self.detail else needed

    def _remedy(self) -> str:
        match self.cause:
            case "spent" | "reserved":
                return self._how_to_raise()
            case "outage" if self.is_of_total:
                return "Check that the folder in TMPDIR can be written, as --total is counted there"
            case "outage":
                return "Bring the store back, or set SPANLEDGER_ON_OUTAGE=local to let each process spend the rest"
            case "missing_key":
                return (
                    "Give the call's turn or request that key, or set the budget's on_missing_key to 'share' or 'skip'"
                )
            case _:
                return ""

    def _how_to_raise(self) -> str:
        use = self.use
        more = f"{use.dimension}=AMOUNT"
        if self.is_of_total:
            return f"To raise the limit, run with --total {more}"
        if use.per == "turn" and use.name == "default":
            return f"To raise the limit, set {more} in --budget, SPANLEDGER_BUDGET or wherever this budget is defined"
        if not self.budget.window:  # It may end with the app's processes, where no command reaches it.
            return f"To raise the limit, set {more} where this budget is defined"
        words = [use.name] if use.per == "all" else [use.name, use.key or ""]
        words = [word if word.isprintable() else "KEY" for word in words]
        if any(word.startswith("-") for word in words):
            words.insert(0, "--")
        command = f"spanledger budgets set {shlex.join(words)} {more}"
        return f"To raise the limit, set {more} where this budget is defined, or change it in its store: {command}"


class Verdict(NamedTuple):
    """What the caller has to act on. Each alert is in one verdict only."""

    refusals: Sequence[Refusal] = ()
    alerts: Sequence[tuple[State, BudgetUse]] = ()
    exhausted: bool = False
    lifted: Sequence[int] = ()  # the depths of owners whose last refusal has lapsed
    pending: "Completion[Verdict] | None" = None  # the store's part, which may come later
