"""Carries a refusal through a library that would catch it, retry it or raise something else for it."""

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
    """One call by the app into such a library. Its wrapper must catch `RefusalInTransit`, and then close it."""

    open = True

    def __init__(self) -> None:
        self.context = Context({**get_current(), _SCOPE: self})

    @staticmethod
    def is_inside() -> bool:
        return isinstance(scope := get_value(_SCOPE), RefusalScope) and scope.open

    def close(self) -> None:
        """Work that the library has left running then gets the refusal itself."""
        self.open, self.context = False, Context()


def is_refusal(error: BaseException) -> bool:
    """Whether the error is a refusal, or was raised for one. A pause that follows a refusal is neither."""
    refusal = classify.refusal_behind(error)
    if refusal is None:
        return False
    if refusal not in classify.causes(error) and not refusal._reads_as_stopped():
        return False  # The app is handling an earlier run's refusal, which is the context of any exception meanwhile.
    return classify.of_error(error, "tool").outcome in ("failed", "incomplete")


def refuse(refusal: SpanledgerError) -> NoReturn:
    with contained("withhold a refusal's message"):
        withhold(refusal)
    if RefusalScope.is_inside():
        raise RefusalInTransit(refusal) from refusal
    raise refusal
