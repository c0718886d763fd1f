"""OpenTelemetry traces of model calls that equal the bill, with budgets.

The public names are those in `__all__`, `__version__`, and the modules `asgi`, `instrumentors` and `types`. Most are
loaded on first use, so that the command and the pytest plugin start quickly. Loading them patches nothing and imports
no client library.

The exceptions are defined in this file so that their module really is `spanledger`. That name appears in tracebacks,
in pickles and in a span's `error.type`, and `inspect.getsource` looks for a class in the module that it names.

PYTEST_DONT_REWRITE: without this marker, pytest warns that a package with a plugin was imported before pytest.
"""

# ruff: noqa: F403, F405
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable
    from datetime import datetime

    from . import asgi as asgi
    from . import instrumentors as instrumentors
    from . import types as types
    from ._core.errors import Cause
    from ._public import *

__version__ = "0.2.0"

__all__ = [
    "Account",
    "Budget",
    "BudgetExhausted",
    "BudgetSpanProcessor",
    "Failure",
    "Report",
    "SpanledgerError",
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

_PUBLIC_MODULES = ("asgi", "instrumentors", "types")

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _PUBLIC_MODULES:
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

        value = getattr(import_module("._public", __name__), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_PUBLIC_MODULES})


class SpanledgerError(RuntimeError):
    """The base class of `BudgetExhausted` and `UsageMissing`, the two exceptions that spanledger adds to a call.

    It is a `RuntimeError` because LangGraph's `RetryPolicy` does not retry those. While an agent framework might show
    the exception to a model, `str()` and `repr()` give a neutral sentence in place of the message.

    Args:
        message: What went wrong, and what would let the call through.
        report: The report of the turn that the exception stopped, if there is one.

    Example:
        try:
            agent.invoke(question)
        except spanledger.SpanledgerError as error:
            print(error.report)
    """

    # The neutral sentence names no budget and no figure, because a model may repeat what it reads.
    _NEUTRAL_MESSAGE = "This step was stopped before it finished. It can be tried again later."

    __slots__ = ("_is_withheld",)  # A slot is left out of pickles and copies.

    report: "Report | None" = None

    def __init__(self, message: str, *, report: "Report | None" = None) -> None:
        super().__init__(message)
        self.report = report

    def _withhold_while(self, condition: "Callable[[], bool]") -> None:
        """Show the neutral sentence in place of the message for as long as `condition` returns true."""
        self._is_withheld = condition

    def _reads_as_stopped(self) -> bool:
        """Return whether the message is being withheld at this moment."""
        return hasattr(self, "_is_withheld") and self._is_withheld()

    def __str__(self) -> str:
        if self._reads_as_stopped():
            return self._NEUTRAL_MESSAGE
        return super().__str__()

    def __repr__(self) -> str:
        if self._reads_as_stopped():
            return f"{type(self).__name__}({self._NEUTRAL_MESSAGE!r})"
        return super().__repr__()


class BudgetExhausted(SpanledgerError):
    """Raised when a budget with `action="stop"` refuses a model call or a tool, before that work begins.

    Each argument but `message` is also an attribute.

    Args:
        message: Why the budget refused, and what would let the call through.
        budget: The budget's name.
        per: What the budget is counted per, such as `turn` or `tenant.id`.
        key: The key that was refused, such as the tenant's id, or None if there is no key.
        dimension: The limit that refused, such as `cost_usd`.
        used: How much of that limit had been used, or None if the store has not said.
        max: The value of that limit.
        cause: Why the budget refused. It is `spent` if the limit is used up, `reserved` if calls in flight hold what is
            left, `outage` if the store is unavailable, `missing_key` if the work lacks the budget's key, `unpriced` if
            the call has no price, and `bad_settings` if the budgets could not be read.
        resets_at: When the budget's window ends, in UTC. It is None unless the budget has a window and is spent.
        report: The report of the turn that the budget stopped, if there is one.

    Example:
        try:
            agent.invoke(question)
        except spanledger.BudgetExhausted as error:
            print(f"{error.budget} allows {error.max} {error.dimension}")
    """

    _PLAIN_FIELDS = ("budget", "per", "key", "dimension", "used", "max", "cause")

    cause: "Cause" = "spent"
    resets_at: "datetime | None" = None

    # Unpickling passes only the message, so every other argument needs a default.
    def __init__(
        self,
        message: str,
        *,
        budget: str = "",
        per: str = "",
        key: str | None = None,
        dimension: str = "",
        used: float | None = None,
        max: float = 0,
        cause: "Cause" = "spent",
        resets_at: "datetime | None" = None,
        report: "Report | None" = None,
    ) -> None:
        super().__init__(message, report=report)
        self.budget = budget
        self.per = per
        self.key = key
        self.dimension = dimension
        self.used = used
        self.max = max
        self.cause = cause
        self.resets_at = resets_at
        if isinstance(message, dict):  # Celery makes an exception again from its positional arguments alone.
            self._restore(message)

    def _to_json_value(self) -> dict[str, Any]:
        """Return a value that JSON can hold. Passed as `message`, it makes this error again, without its report."""
        fields = {name: getattr(self, name) for name in self._PLAIN_FIELDS}
        fields["message"] = self.args[0]
        fields["resets_at"] = self.resets_at.isoformat() if self.resets_at else None
        return fields

    def _restore(self, fields: dict[str, Any]) -> None:
        """Take the message and the fields from a result of `_to_json_value`, which may be another release's."""
        from datetime import datetime

        self.args = (fields.get("message", fields),)
        for name in self._PLAIN_FIELDS:
            if name in fields:
                setattr(self, name, fields[name])
        if fields.get("resets_at"):
            self.resets_at = datetime.fromisoformat(fields["resets_at"])


class UsageMissing(SpanledgerError):
    """Raised under the setting `require_usage` when a model call finishes without reporting its usage.

    The turn's later model calls are refused with this exception too. Each argument but `message` is also an attribute.

    Args:
        message: Which call reported no usage.
        response: What the call returned. It is None for a stream, whose chunks were already delivered, and for a later
            call that was refused.
        report: The report of the call's turn, if there is one.
    """

    response: Any = None

    def __init__(self, message: str, *, response: Any = None, report: "Report | None" = None) -> None:
        super().__init__(message, report=report)
        self.response = response
