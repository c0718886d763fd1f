"""OpenTelemetry traces of model calls that equal the bill, with budgets.

These and `asgi.BudgetMiddleware` are the only public names.
Importing them patches nothing and loads no client library.
"""

from . import asgi as asgi
from ._account import Account, account
from ._api import Turn, add_receipt, charge, current_turn, flush, report_of, set_effects, tool, turn
from ._core.budget import Budget
from ._core.errors import BudgetExhausted, UsageMissing
from ._core.failure import Failure
from ._core.report import Report
from ._instrument import instrument, uninstrument
from ._runtime.processor import BudgetSpanProcessor

__all__ = [
    "Account",
    "Budget",
    "BudgetExhausted",
    "BudgetSpanProcessor",
    "Failure",
    "Report",
    "Turn",
    "UsageMissing",
    "account",
    "add_receipt",
    "charge",
    "current_turn",
    "flush",
    "instrument",
    "report_of",
    "set_effects",
    "tool",
    "turn",
    "uninstrument",
]
