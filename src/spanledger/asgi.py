"""Budgets for the requests of any ASGI app."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from ._core import classify
from ._core.errors import BudgetExhausted
from ._operations.operation import OPERATION_KEY
from ._operations.web_request import REQUEST_KEY, WebRequest
from ._preflight import Room
from ._support import contained

__all__ = ["BudgetMiddleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_Attributes = Mapping[str, object] | None

_CHECKING = contained("check a request's budgets")
_SOON_S = 1  # when calls in flight or an outage are the cause


class BudgetMiddleware:
    """Gives each request's model calls their keys, and answers 429 for a request that a budget refuses.

    `attributes` takes the ASGI scope and returns the keys, such as `{"tenant.id": "acme"}`. It may be async. If it
    returns `None`, the request is left alone.
    """

    def __init__(
        self,
        app: Callable[[Any, Any, Any], Awaitable[None]],
        *,
        attributes: Callable[[Any], _Attributes | Awaitable[_Attributes]] | None = None,
    ) -> None:
        if attributes is not None and not callable(attributes):
            raise TypeError('attributes must be a function of the scope, such as lambda scope: {"tenant.id": ...}')
        self.app, self._attributes = app, attributes

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        earlier = otel_context.get_value(REQUEST_KEY)
        if not isinstance(earlier, WebRequest) or earlier.open:
            return await self._serve(scope, receive, send)
        # A server that we do not know has let this request inherit the context of one before it.
        token = otel_context.attach(_without_owner(otel_context.get_current()))
        try:
            return await self._serve(scope, receive, send)
        finally:
            otel_context.detach(token)

    async def _serve(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        keys = await self._keys(scope)
        if keys is None:
            return await self.app(scope, receive, send)
        request = WebRequest(keys)
        token = otel_context.attach(otel_context.set_value(REQUEST_KEY, request))
        try:
            if scope["type"] == "websocket":
                return await self.app(scope, receive, send)
            response = _Response(request, send)
            try:
                await self.app(scope, receive, response.send)
            except Exception as error:
                if not await response.answer_for(error):
                    raise
            else:
                await response.release()
        finally:
            request.end()
            otel_context.detach(token)

    async def _keys(self, scope: _Message) -> _Attributes:
        given = self._attributes(scope) if self._attributes else {}
        keys = await given if inspect.isawaitable(given) else given
        if keys is not None and not isinstance(keys, Mapping):
            raise TypeError(f"attributes must return a dict or None, not {type(keys).__name__}")
        return keys


class _Response:
    """Passes the app's response on, or puts a 429 in its place while no headers have gone out.

    A stream sends its headers before its first model call. Near a limit they are held back until its first chunk.
    """

    def __init__(self, request: WebRequest, send: _Send) -> None:
        self._request, self._send = request, send
        self._held: tuple[_Message, Room] | None = None
        self._started = self._replaced = False

    async def send(self, message: _Message) -> None:
        if self._replaced:
            return
        if message["type"] == "http.response.start" and not self._started and not self._held:
            if message["status"] >= 500 and self._request.refusal:  # A framework has made this of the exception.
                await self._refuse(self._request.refusal)
                return
            if self._may_call_later(message) and (room := await self._tight_room()):
                self._held = message, room
                return
            self._started = True
        elif self._held and (refusal := await self._refusal_before(message, self._held[1])):
            await self._refuse(refusal)
            if message.get("more_body"):
                raise refusal  # The app must not stream on for nobody.
            return
        await self.release()
        await self._send(message)

    async def release(self) -> None:
        if self._held:
            (start, _), self._held, self._started = self._held, None, True
            await self._send(start)

    async def answer_for(self, error: Exception) -> bool:
        """False if the error is not a refusal, or has come too late, and so must go on to the server."""
        refusal = _refusal_in(error)
        if refusal is None or self._started:
            await self.release()
            return False
        if not self._replaced:
            await self._refuse(refusal)
        return True

    async def _refusal_before(self, first: _Message, room: Room) -> BudgetExhausted | None:
        if not first.get("more_body"):
            # A whole body is the app's own answer. An empty one is how some middleware ends a stream that has raised.
            return self._request.refusal if first["type"] == "http.response.body" and not first.get("body") else None
        if not (self._request.admitted or self._request.refusal):
            with _CHECKING:  # It opens with words of its own, so no call has shown yet whether there is room.
                refusal = await room.refusal()
                return None if self._request.admitted else refusal
        return None if self._request.admitted else self._request.refusal

    def _may_call_later(self, start: _Message) -> bool:
        if self._request.admitted or not 200 <= start["status"] < 204:
            return False
        start["headers"] = headers = list(start.get("headers", ()))  # Any iterable is allowed, and we use it up.
        return all(bytes(name).lower() != b"content-length" for name, _ in headers)

    async def _tight_room(self) -> Room | None:
        with _CHECKING:
            await (room := Room(self._request, otel_context.get_current())).read()
            return room if room.is_tight or self._request.refusal else None
        return None

    async def _refuse(self, refusal: BudgetExhausted) -> None:
        """The body has no figures or key: what a tenant costs is the operator's business."""
        self._held, self._replaced = None, True
        resets_at = refusal.resets_at and refusal.resets_at.isoformat()
        facts = {"error": "budget_exhausted", "budget": refusal.budget, "cause": refusal.cause, "resets_at": resets_at}
        body = json.dumps(facts).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if wait_s := _SOON_S if refusal.cause in ("reserved", "outage") else classify.seconds_to_reset(refusal):
            headers.append((b"retry-after", b"%d" % wait_s))
        await self._send({"type": "http.response.start", "status": 429, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})


def _without_owner(context: Context) -> Context:
    return Context({key: value for key, value in context.items() if key not in (REQUEST_KEY, OPERATION_KEY)})


def _refusal_in(error: BaseException) -> BudgetExhausted | None:
    """A task group's errors count only if all of them are refusals."""
    if isinstance(error, BaseExceptionGroup):
        found = [_refusal_in(member) for member in error.exceptions]
        return found[0] if all(found) else None
    return next((cause for cause in classify.causes(error) if isinstance(cause, BudgetExhausted)), None)
