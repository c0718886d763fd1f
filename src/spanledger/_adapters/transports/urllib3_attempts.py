"""Records urllib3's retries as attempts of the model call that is being sent, with urllib3 itself or with requests."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ..._patching import Arguments, Keywords, Table, Wrapper, argument, calls
from ..._recorder import Handle
from ..._support import Target, contained
from ..http.calls import HttpExchange, call_as_metered
from ..http.routes import Route
from .outgoing import Transport

# urllib3 raises these before the request has left. `ConnectTimeoutError` is also the base of `NewConnectionError`, and
# `ValueError` that of the errors for a bad address, header or certificate.
_NEVER_SENT = {
    "ConnectTimeoutError", "ProxyError", "EmptyPoolError", "ClosedPoolError", "HostChangedError", "ValueError",
    "TypeError",
}  # fmt: skip
_ATTEMPTING = contained("record an attempt")

_current_call: ContextVar[HttpExchange | None] = ContextVar("spanledger.urllib3_call", default=None)


class Urllib3Transport(Transport):
    """The adapter for a function that sends through urllib3, which may retry before the function returns."""

    def sync_wrapper(self) -> Wrapper:
        traced, _ = calls(self._begin_as_current)
        return self._wrapper(_call_in_own_scope, traced)

    def _begin_as_current(
        self, client_and_route: tuple[Any, Route], args: Arguments, kwargs: Keywords
    ) -> Handle[Any] | None:
        handle = self._begin(client_and_route, args, kwargs)
        if isinstance(handle, HttpExchange):
            _current_call.set(handle)
        return handle


def was_never_sent(error: Any) -> bool:
    """Return whether an error of urllib3 shows that the request did not leave."""
    if type(error).__name__ == "MaxRetryError":
        error = error.reason
    if type(error).__name__ == "SSLError" and error.args:  # This holds the error of `ssl`.
        error = error.args[0]
    return any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__)


def _call_in_own_scope(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function` as metered, and forget afterwards which call it has made the current one."""
    outer = _current_call.get()
    try:
        return call_as_metered(function, *args)
    finally:
        _current_call.set(outer)


def _increment(wrapped: Any, retry: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the method that counts a failed attempt or a redirect, and raises if no other may follow."""
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        call = _current_call.get()
        response = argument(args, kwargs, 2, "response")
        if call is not None and response is not None:
            with _ATTEMPTING:
                call.record_response(response.status, response.headers)
        raise


def _sleep(wrapped: Any, retry: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap the method that waits between a failed attempt and the next. It is not called for a redirect."""
    call = _current_call.get()
    if call is None:
        return wrapped(*args, **kwargs)

    with _ATTEMPTING:
        response = argument(args, kwargs, 0, "response")
        error = retry.history[-1].error if retry.history else None
        if response is not None:
            call.record_response(response.status, response.headers)
        elif was_never_sent(error):
            call.progress.not_sent()
        call.attempt_failed(error)

    result = wrapped(*args, **kwargs)
    call.admit()  # An attempt that may have been billed has used up the reservation, so a budget may refuse the next.
    return result


_NO_ATTEMPTS = "a retried attempt that may have been billed is not counted"

PATCHES: Table = {
    Target("urllib3.util.retry", "Retry.increment", _NO_ATTEMPTS): _increment,
    Target("urllib3.util.retry", "Retry.sleep", _NO_ATTEMPTS): _sleep,
}
