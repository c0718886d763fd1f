"""The exceptions that spanledger can add to a call, and the values that go with them.

The classes are defined in the package's `__init__.py`, which says why. The rest of the package imports them from here.
"""

from typing import Literal

from .. import BudgetExhausted as BudgetExhausted
from .. import SpanledgerError as SpanledgerError
from .. import UsageMissing as UsageMissing

Cause = Literal["spent", "reserved", "outage", "missing_key", "unpriced", "bad_settings"]
"""Why a budget refused. The docstring of `BudgetExhausted` explains each value."""

STOPPED = SpanledgerError._NEUTRAL_MESSAGE
"""The only text about a refusal that a model is shown."""
