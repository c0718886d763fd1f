"""The public functions and classes, which the package loads together when the first of them is used."""

from ._account import Account as Account
from ._account import account as account
from ._api import Turn as Turn
from ._api import add_receipt as add_receipt
from ._api import charge as charge
from ._api import current_turn as current_turn
from ._api import flush as flush
from ._api import report_of as report_of
from ._api import set_effects as set_effects
from ._api import tool as tool
from ._api import turn as turn
from ._core.budget import Budget as Budget
from ._core.failure import Failure as Failure
from ._core.report import Report as Report
from ._instrument import instrument as instrument
from ._instrument import uninstrument as uninstrument
from ._operations.foreign_spans import BudgetSpanProcessor as BudgetSpanProcessor
from ._process.install import install_basics

# Turns and budgets need the fork and exit handlers even in an app that never calls `instrument()`.
install_basics()
