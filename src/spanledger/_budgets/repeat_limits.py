"""Applies `tool_repeats`, the limit on how often one turn may ask for the same tool call again.

Unlike the other limits it adds nothing up. Each turn counts its own repeats, and the limit is on the count of any one
call. So it needs no counter in a store, and means the same whatever the budget's `per` is. The budget's owner keeps the
highest count so far, for the alerts and the report.
"""

from collections.abc import Iterator, Sequence

from .._core.budget import Limit
from .._core.report import BudgetUse
from .._core.variants import is_selective
from .._support import LOCK
from . import rules
from .resolve import AppliedBudget, RepeatMark
from .rules import AlertState
from .verdict import Refusal, Verdict

_Alerts = list[tuple[AlertState, BudgetUse]]


def judge(budgets: Sequence[AppliedBudget], repeats: int) -> Verdict | None:
    """Return the verdict that refuses a tool call which has been asked for `repeats` times before, or None."""
    refusals = []
    alerts: _Alerts = []
    with LOCK:
        for applied, limit in _limited(budgets):
            if repeats > limit.max and _stops(applied):
                mark = _mark_of(applied)
                refusals.append(_stop_owner(applied, limit, mark.highest))
                alerts += _exhaust(applied, limit, mark)
    return Verdict(refusals, alerts, exhausted=True) if refusals else None


def count(budgets: Sequence[AppliedBudget], repeats: int) -> Verdict:
    """Record that a tool call runs after `repeats` others like it, and return the alerts that are due.

    A tool that ran out of our sight can pass a stop limit. Its turn's next model call or tool is then refused.
    """
    alerts: _Alerts = []
    is_exhausted = False
    with LOCK:
        for applied, limit in _limited(budgets):
            mark = _mark_of(applied)
            if any(mark.highest < amount <= repeats for amount in rules.warning_amounts(applied.budget, limit)):
                alerts.append(("warning", applied.use(limit, repeats)))
            mark.highest = max(mark.highest, repeats)

            if repeats > limit.max:
                is_exhausted = True
                if _stops(applied):
                    _stop_owner(applied, limit, repeats)
                alerts += _exhaust(applied, limit, mark)
    return Verdict(alerts=alerts, exhausted=is_exhausted)


def is_limited(budgets: Sequence[AppliedBudget]) -> bool:
    """Return whether a variant of any of the budgets has `tool_repeats`."""
    for applied in budgets:
        if any(budget.tool_repeats is not None for budget in applied.candidates):
            return True
    return False


def _limited(budgets: Sequence[AppliedBudget]) -> Iterator[tuple[AppliedBudget, Limit]]:
    for applied in budgets:
        limit = rules.repeat_limit(applied.budget)
        if limit is not None:
            yield applied, limit


def _stops(applied: AppliedBudget) -> bool:
    return applied.enforced and applied.budget.action == "stop"


def _mark_of(applied: AppliedBudget) -> RepeatMark:
    return applied.owner.repeats.setdefault(applied.identity, RepeatMark())


def _exhaust(applied: AppliedBudget, limit: Limit, mark: RepeatMark) -> _Alerts:
    """Return the alert that the limit is exhausted, unless its owner has had that."""
    if mark.is_exhausted:
        return []
    mark.is_exhausted = True
    return [("exhausted", applied.use(limit, mark.highest))]


def _stop_owner(applied: AppliedBudget, limit: Limit, used: int) -> Refusal:
    """Return a refusal, and leave it with the budget's owner, where it refuses later work until the turn ends."""
    refusal = Refusal(
        use=applied.use(limit, used),
        limit=limit,
        cause="spent",
        depth=applied.owner.depth,
        until=None,
        expected=1,
        revision=None,
        selective=is_selective(applied.budget),
        budget=applied.budget,
    )
    applied.owner.keep(applied.identity, refusal)
    return refusal
