"""The two exceptions that spanledger can raise on the call path. Both are opt-in."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from .report import Report

Cause = Literal["spent", "reserved", "outage", "missing_key", "unpriced", "bad_settings"]

STOPPED = "This step was stopped before it finished. It can be tried again later."
"""All that a model is told of a refusal. It names no budget and no figure, as a model may repeat what it reads."""


class SpanledgerError(RuntimeError):
    """What the two have in common. It is a `RuntimeError`, because LangGraph's `RetryPolicy` does not retry one."""

    __slots__ = ("_is_withheld",)  # A slot is left out of pickles and copies.

    report: Report | None = None

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message)
        vars(self).update(fields)

    def _withhold_while(self, condition: Callable[[], bool]) -> None:
        """Read as `STOPPED` for as long as `condition` is true."""
        self._is_withheld = condition

    def _reads_as_stopped(self) -> bool:
        return hasattr(self, "_is_withheld") and self._is_withheld()

    def __str__(self) -> str:
        if self._reads_as_stopped():
            return STOPPED
        return super().__str__()

    def __repr__(self) -> str:
        if self._reads_as_stopped():
            return f"{type(self).__name__}({STOPPED!r})"
        return super().__repr__()


class BudgetExhausted(SpanledgerError):
    """A budget with `action="stop"` refused a model call or a tool before it began."""

    __module__ = "spanledger"

    budget: str
    """The budget's name."""
    per: str
    key: str | None
    dimension: str
    """The limit that refused, such as `cost_usd`."""
    used: float
    max: float
    cause: Cause = "spent"
    resets_at: datetime | None = None
    """When the window ends, if the budget has one and is spent."""


class UsageMissing(SpanledgerError):
    """A call finished without reporting its usage, and usage is required."""

    __module__ = "spanledger"

    response: Any = None
    """What the call returned. `None` for a stream, whose chunks were delivered, and for a later call of the turn."""
