"""OpenTelemetry traces of model calls that equal the bill, with budgets.

These and `asgi.BudgetMiddleware` are the only public names. They are loaded when one is first used, so that the
commands and the pytest plugin pay nothing for them. That patches nothing and loads no client library.

PYTEST_DONT_REWRITE: or pytest would warn that a package with a plugin was imported before it.
"""

# ruff: noqa: F403, F405
from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from . import asgi as asgi
    from ._public import *
else:

    def __getattr__(name: str) -> object:
        if name == "asgi":
            return import_module(".asgi", __name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module("._public", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "asgi"})
