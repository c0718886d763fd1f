"""Raises a refusal, and carries it through a library that would catch it, retry it or raise something else for it."""

from typing import NoReturn

from opentelemetry.context import Context, create_key, get_current, get_value

from .._core import classify
from .._core.errors import SpanledgerError
from .._support import contained
from .withholding import withhold

_SCOPE = create_key("spanledger.refusal_scope")


class RefusalInTransit(BaseException):
    """A refusal on its way to the edge of a `RefusalScope`. Like a cancellation, it passes `except Exception`."""

    def __init__(self, refusal: SpanledgerError) -> None:
        super().__init__(refusal)
        self.refusal = refusal


class RefusalScope:
    """One call by the app into a library that must not see refusals.

    The call's wrapper attaches `context`, catches `RefusalInTransit`, and then closes the scope.
    """

    open = True

    def __init__(self) -> None:
        self.context = Context({**get_current(), _SCOPE: self})

    @staticmethod
    def is_inside() -> bool:
        """Return whether the caller is in a scope that is still open."""
        scope = get_value(_SCOPE)
        return isinstance(scope, RefusalScope) and scope.open

    def close(self) -> None:
        """End the scope. Work that the library has left running gets plain refusals from now on."""
        self.open = False
        self.context = Context()


def is_refusal(error: BaseException) -> bool:
    """Return whether the error is a refusal, or was raised for one. A pause that follows a refusal is neither."""
    refusal = classify.refusal_behind(error)
    if refusal is None:
        return False
    if refusal not in classify.causes(error) and not refusal._reads_as_stopped():
        return False  # The app is handling an earlier run's refusal, which is the context of any exception meanwhile.
    return classify.of_error(error, "tool").outcome in ("failed", "incomplete")


def raise_refusal(refusal: SpanledgerError) -> NoReturn:
    """Raise a refusal in the form that is safe where the caller is."""
    with contained("withhold a refusal's message"):
        withhold(refusal)
    if RefusalScope.is_inside():
        raise RefusalInTransit(refusal) from refusal
    raise refusal
