"""Adds to a run's `--total` what was spent for it by a callee that the run has not started, such as a service.

That callee cannot reach the total, so its calls count only once they are reported. They then stop the run's later work.
"""

from collections.abc import Collection, Sequence

from .._budgets.resolve import AppliedBudget
from .._budgets.routing_store import RunBudget
from .._core import metering
from .._core.budget import NOTHING, Amounts
from .._core.ledger import Sums
from .budgeted import BudgetedOperation
from .operation import Operation


class _OutsideSpend(BudgetedOperation):
    """What a callee has spent already, so that no budget can refuse it. It has no span of its own."""

    kind = "outside_spend"
    counts_as = NOTHING

    def __init__(self, caller: Operation, totals: Sequence[AppliedBudget], amounts: Amounts) -> None:
        super().__init__(self.kind, caller.inside(), {}, number=1, span=caller.span)
        self.discard()
        self._totals = totals
        self._amounts = amounts

    def charge(self) -> None:
        self.reserve(enforce=False)
        self._settle()

    def selected_budgets(self) -> Sequence[AppliedBudget]:
        return self._totals

    def _spent(self, reserved: Amounts) -> Amounts:
        return self._amounts


def charge_totals(caller: Operation, spend: Sums, callees_runs: Collection[str]) -> None:
    """Add a callee's spend to the total of each run that the caller is in, and the callee is not."""
    totals = [
        applied
        for applied in caller.budgets
        if isinstance(applied.budget, RunBudget) and applied.budget.run not in callees_runs
    ]
    amounts = metering.spent_in(spend)
    if totals and any(amounts):
        _OutsideSpend(caller, totals, amounts).charge()
