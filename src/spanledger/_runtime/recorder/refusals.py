"""Carries a refusal through a library that would catch it, retry it or raise something else for it."""

from typing import NoReturn

from opentelemetry.context import Context, create_key, get_current, get_value

from ..._core.errors import SpanledgerError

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


def refuse(refusal: SpanledgerError) -> NoReturn:
    if RefusalScope.is_inside():
        raise RefusalInTransit(refusal) from refusal
    raise refusal
