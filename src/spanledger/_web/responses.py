"""Passes an app's response on to the server, or answers 429 in its place if a budget has refused the request."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any, NamedTuple

from opentelemetry import context as otel_context

from .._core import classify
from .._core.errors import BudgetExhausted
from .._operations.web_request import WebRequest
from .._preflight import BudgetPreflight
from .._support import contained

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]

_CHECKING = contained("check a request's budgets")
_SHORT_RETRY_S = 1  # The `Retry-After` of a refusal that is caused by calls in flight or by an outage of the store.


class _HeldHeaders(NamedTuple):
    """The start of a response that has not been sent yet, and the budget check that was the reason to hold it."""

    message: Message
    preflight: BudgetPreflight


class ResponseSender:
    """Sends the app's response to the server, or replaces it with a 429 if no headers have gone out yet.

    A streaming response sends its headers before its first model call. So when a budget is near its limit, the headers
    are held back until the first chunk of the body.
    """

    def __init__(self, request: WebRequest, send: Send) -> None:
        self._request = request
        self._send = send
        self._held: _HeldHeaders | None = None
        self._started = False  # The app's headers have gone out.
        self._replaced = False  # A 429 has gone out in place of the app's response.

    async def send(self, message: Message) -> None:
        """Take one message from the app, in place of the server's `send`."""
        if self._replaced:
            return

        if self._request.superseded:
            await self._send(message)
        elif self._held is not None:
            await self._send_first_chunk(message, self._held.preflight)
        elif message["type"] == "http.response.start" and not self._started:
            await self._send_or_hold_headers(message)
        else:
            await self._send(message)

    async def send_held_headers(self) -> None:
        """Send the headers that are being held back, if there are any."""
        held = self._held
        if held is None:
            return
        self._held = None
        self._started = True
        await self._send(held.message)

    async def handle_error(self, error: Exception) -> bool:
        """Answer 429 for an exception that the app has raised, and return whether that dealt with the exception.

        An exception that is not a refusal, or that comes after the headers have gone out, must go on to the server.
        """
        refusal = _refusal_in(error)
        if refusal is None or self._started or self._request.superseded:
            await self.send_held_headers()
            return False

        if not self._replaced:
            await self._send_429(refusal)
        return True

    async def _send_or_hold_headers(self, start: Message) -> None:
        if start["status"] >= HTTPStatus.INTERNAL_SERVER_ERROR and self._request.refusal:
            # The web framework has turned the refusal into a server error.
            await self._send_429(self._request.refusal)
            return

        # A request can pass several senders, of which only the innermost reads the store.
        is_innermost = self._request.response_begins()
        if is_innermost and self._may_call_a_model_later(start):
            preflight = await self._preflight_if_refusal_is_likely()
            if preflight is not None:
                self._held = _HeldHeaders(start, preflight)
                return

        self._started = True
        await self._send(start)

    async def _send_first_chunk(self, chunk: Message, preflight: BudgetPreflight) -> None:
        """Send the held headers and the message that follows them, or a 429 in place of both."""
        refusal = await self._refusal_before(chunk, preflight)
        if refusal is None:
            await self.send_held_headers()
            await self._send(chunk)
            return

        await self._send_429(refusal)
        if chunk.get("more_body"):
            raise refusal  # The app must stop streaming, as nobody will get the rest.

    async def _refusal_before(self, first_chunk: Message, preflight: BudgetPreflight) -> BudgetExhausted | None:
        """Return the refusal to answer with in place of the response that begins with this chunk, or None."""
        if not first_chunk.get("more_body"):
            # A whole body is the app's own answer. An empty one is how some middleware ends a stream that has raised.
            is_empty_body = first_chunk["type"] == "http.response.body" and not first_chunk.get("body")
            return self._request.refusal if is_empty_body else None

        if not self._request.admitted and self._request.refusal is None:
            # The stream begins with text of the app's own, so no model call has shown yet whether there is room.
            with _CHECKING:
                refusal = await preflight.refusal()
                if self._request.admitted:  # A call was admitted while we waited for the store.
                    return None
                return refusal

        # A fault in the check leads here too, and a call may have been admitted or refused during that check.
        if self._request.admitted:
            return None
        return self._request.refusal

    def _may_call_a_model_later(self, start: Message) -> bool:
        """Return whether these headers begin a successful stream for which no model call has been admitted yet."""
        if self._request.admitted:
            return False
        if not HTTPStatus.OK <= start["status"] < HTTPStatus.NO_CONTENT:
            return False

        # ASGI allows any iterable of headers, and reading an iterator would use it up.
        headers = list(start.get("headers", ()))
        start["headers"] = headers
        return all(bytes(name).lower() != b"content-length" for name, _ in headers)

    async def _preflight_if_refusal_is_likely(self) -> BudgetPreflight | None:
        """Read the request's budgets. Return the result if a call has been refused or may well be, and else None."""
        with _CHECKING:
            preflight = BudgetPreflight(self._request, otel_context.get_current())
            await preflight.read()
            if preflight.refusal_is_likely or self._request.refusal:
                return preflight
        return None

    async def _send_429(self, refusal: BudgetExhausted) -> None:
        """Answer for a refusal. The body has no figures and no key, as only the operator may see a tenant's costs."""
        self._held = None
        self._replaced = True

        resets_at = refusal.resets_at.isoformat() if refusal.resets_at else None
        facts = {"error": "budget_exhausted", "budget": refusal.budget, "cause": refusal.cause, "resets_at": resets_at}
        body = json.dumps(facts).encode()

        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        retry_after_s = _retry_after_s(refusal)
        if retry_after_s:
            headers.append((b"retry-after", b"%d" % retry_after_s))

        await self._send({"type": "http.response.start", "status": 429, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})


def _retry_after_s(refusal: BudgetExhausted) -> int | None:
    """Return how many seconds the client should wait, or None if waiting would not help."""
    if refusal.cause in ("reserved", "outage"):
        return _SHORT_RETRY_S
    return classify.seconds_to_reset(refusal)


def _refusal_in(error: BaseException) -> BudgetExhausted | None:
    """Return the refusal that an exception is or was raised from, or None.

    An exception group counts as a refusal only if every one of its members does.
    """
    if isinstance(error, BaseExceptionGroup):
        refusals = [_refusal_in(member) for member in error.exceptions]
        return refusals[0] if all(refusals) else None

    for cause in classify.causes(error):
        if isinstance(cause, BudgetExhausted):
            return cause
    return None
