"""What the budgets answer when they are asked for room or told what was spent, and how a refusal is worded."""

import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from .._core.budget import METERED_DIMENSIONS, TOOL_REPEATS, Budget, Limit, to_user_unit
from .._core.errors import BudgetExhausted, Cause
from .._core.outcome import format_amount, format_use
from .._core.report import BudgetUse
from .._support import Completion
from .routing_store import RunBudget
from .rules import AlertState

_REASONS = {
    "spent": "has no room for it",
    "reserved": "has the rest reserved for calls in flight",
    "outage": "cannot reach its store",
    "missing_key": "is counted per {per}, which this call lacks",
    "unpriced": "limits cost, and cannot count this call",
    "bad_settings": "stands in for settings that could not be read",
}
_CAUSES_WITH_FIGURES = ("spent", "reserved", "outage")


class Refusal(NamedTuple):
    """One budget's refusal of some work, with all that the app is told about it.

    Attributes:
        use: The figures of the limit that refused.
        limit: The limit that refused.
        cause: Why it refused.
        depth: The depth of the budget's owner. The turns from there down are stopped.
        until: The Unix time at which the refusal lapses, or None if it never does. That is the end of the window for
            a spent budget, and the moment of the refusal for any other cause.
        expected: The least that the first refused call needed of the limit.
        revision: The counter's revision, or None if no operator can lift the refusal by changing the counter.
        selective: Whether other models or tools may still be used.
        budget: The variant of the budget that refused.
        detail: What was in the way, and what would clear it. For `spent`, it is what `expected` was judged by.
    """

    use: BudgetUse
    limit: Limit
    cause: Cause
    depth: int
    until: float | None
    expected: int
    revision: str | None
    selective: bool
    budget: Budget
    detail: str = ""

    @property
    def is_of_total(self) -> bool:
        """Whether the budget is that of `spanledger run --total`."""
        return isinstance(self.budget, RunBudget)

    def error(self) -> BudgetExhausted:
        """Return a new exception that tells the app of this refusal."""
        sentences = [self._headline(), self._explanation(), self._remedy()]
        message = ". ".join(sentence for sentence in sentences if sentence)

        resets_at = None
        if self.cause == "spent" and self.until:
            resets_at = datetime.fromtimestamp(self.until, UTC)

        use = self.use
        return BudgetExhausted(
            message,
            budget=use.name,
            per=use.per,
            key=use.key,
            dimension=use.dimension,
            used=use.used,
            max=use.max,
            cause=self.cause,
            resets_at=resets_at,
        )

    def _headline(self) -> str:
        """Return the sentence that names the budget and the cause."""
        use = self.use
        reason = _REASONS[self.cause].format(per=use.per)
        headline = f"refused: budget {use.name!r} {reason}"
        if self.cause in _CAUSES_WITH_FIGURES:
            figures = format_use(use.used or 0, use.max, use.dimension)
            headline += f" ({use.dimension}: used {figures})"
        return headline

    def _explanation(self) -> str:
        """Return the sentence that says more about the cause, or an empty string."""
        use = self.use
        if self.cause != "spent":
            return self.detail
        if use.dimension == TOOL_REPEATS:
            return "The turn keeps asking for the same tool with the same arguments"
        if not (use.left and self.expected and use.dimension in METERED_DIMENSIONS):
            return ""

        # Without this sentence, a refusal with nothing used yet looks like a mistake.
        needed = format_amount(to_user_unit(use.dimension, self.expected), use.dimension)
        if self.detail:
            return f"A call needed {needed}, by {self.detail}"
        return f"A call needed {needed}"

    def _remedy(self) -> str:
        """Return the sentence that says how to get past the refusal, or an empty string."""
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
        setting = f"{use.dimension}=AMOUNT"
        if self.is_of_total:
            return f"To raise the limit, run with --total {setting}"
        if use.per == "turn" and use.name == "default":
            return (
                f"To raise the limit, set {setting} in --budget, SPANLEDGER_BUDGET or wherever this budget is defined"
            )

        advice = f"To raise the limit, set {setting} where this budget is defined"
        # No command reaches a counter that ends with the app's processes, or a limit that has no counter.
        if not self.budget.window or use.dimension == TOOL_REPEATS:
            return advice
        return f"{advice}, or change it in its store: spanledger budgets set {self._account_arguments()} {setting}"

    def _account_arguments(self) -> str:
        """Return the arguments that name the refused account to `spanledger budgets`, quoted for a shell."""
        use = self.use
        words = [use.name]
        if use.per != "all":
            words.append(use.key or "")

        words = [word if word.isprintable() else "KEY" for word in words]
        if any(word.startswith("-") for word in words):
            words.insert(0, "--")
        return shlex.join(words)


class Verdict(NamedTuple):
    """The budgets' answer, which the caller has to act on.

    Attributes:
        refusals: One refusal for each budget that refused the work.
        alerts: The alerts that have come due, each as its state and its limit's figures. An alert is in only one
            verdict.
        exhausted: Whether a budget has been passed, or has refused the work as `spent`.
        lifted: The depths of the owners whose last refusal has lapsed.
        pending: The store's part of the answer, which may come later.
        window_ends: For each alert's figures, the Unix time at which their window ends, if the budget has one.
    """

    refusals: Sequence[Refusal] = ()
    alerts: Sequence[tuple[AlertState, BudgetUse]] = ()
    exhausted: bool = False
    lifted: Sequence[int] = ()
    pending: "Completion[Verdict] | None" = None
    window_ends: Mapping[BudgetUse, float] = {}
