"""The two exceptions that spanledger can raise on the call path. Both are opt-in."""

from typing import Any

from .report import Report


class SpanledgerError(RuntimeError):
    """What the two have in common. It is a `RuntimeError`, because LangGraph's `RetryPolicy` does not retry one."""

    report: Report | None = None

    def __init__(self, message: str, **fields: Any) -> None:
        super().__init__(message)
        vars(self).update(fields)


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


class UsageMissing(SpanledgerError):
    """A call finished without reporting its usage, and usage is required."""

    __module__ = "spanledger"

    response: Any = None
    """What the call returned. `None` for a stream, whose chunks were delivered, and for a later call of the turn."""
