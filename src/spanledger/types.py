"""The types that spanledger's functions return or pass, for an app's annotations and `isinstance` checks.

`Report`, `Failure`, `Turn` and `Account` are in `spanledger` itself.
"""

from ._api import TurnBlock
from ._budgets.accounts import BudgetStatus
from ._core.alert import BudgetAlert
from ._core.failure import Retry
from ._core.report import BudgetUse, Event, UsageTotals

__all__ = ["BudgetAlert", "BudgetStatus", "BudgetUse", "Event", "Retry", "TurnBlock", "UsageTotals"]
