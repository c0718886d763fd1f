"""Serves the requests of ASGI apps in their callers' turns.

The frameworks' hooks work under any server, and uvicorn's works for any app. The outermost of them takes the request.
"""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from ...._operations.tickets import TRACEPARENT
from ...._patching import Arguments, Keywords, Table
from ...._recorder.handoffs import HEADER, Serving
from ...._support import Target
from . import incoming
from .incoming import READING, ReplyLength

_Message = MutableMapping[str, Any]
_Send = Callable[[_Message], Awaitable[None]]

_HEADER = HEADER.encode()
_TRACEPARENT = TRACEPARENT.encode()


def _call_app(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Call an app. This is not async, so wrong arguments raise at once. uvicorn tells an app from a factory by that."""
    serving = None
    if len(args) == 3:
        with READING:
            serving = _begin(args[0])
    if serving is None:
        return wrapped(*args, **kwargs)
    return _serve(serving, wrapped, *args)


def _begin(scope: _Message) -> Serving | None:
    """Begin to serve a connection, and take our header out of its scope, so that the app cannot pass it on."""
    if scope.get("type") not in ("http", "websocket"):
        return None

    headers = _header_list(scope)
    header = _value_of(_HEADER, headers)
    if header is None:
        return incoming.begin(None, None)

    scope["headers"] = [(name, value) for name, value in headers if name != _HEADER]
    if scope["type"] == "websocket":  # A socket can outlast the turn that opened it, and then work for others.
        return incoming.begin(None, None)
    return incoming.begin(header, _value_of(_TRACEPARENT, headers))


async def _serve(serving: Serving, app: Any, scope: _Message, receive: object, send: _Send) -> Any:
    length = ReplyLength(scope.get("method"))

    async def finish_and_send(message: _Message) -> None:
        is_last = False
        with READING:
            is_last = _ends_the_reply(message, length)
        if is_last:
            await serving.finish_async()
        await send(message)

    async with serving:
        return await app(scope, receive, finish_and_send)


def _ends_the_reply(message: _Message, length: ReplyLength) -> bool:
    """Count a message of the app's, and return whether the client will have the whole reply with it."""
    if message["type"] == "http.response.start":
        length.count_start(message["status"], _value_of(b"content-length", _header_list(message)))
        return length.is_reached
    if message["type"] in ("http.response.body", "http.response.pathsend", "http.response.zerocopysend"):
        length.count(message.get("body", b""))
        return length.is_reached or not message.get("more_body")
    return False


def _header_list(message: _Message) -> Iterable[tuple[bytes, bytes]]:
    """Return the headers of a scope or a message. ASGI allows an iterator, which reading would use up."""
    headers: Iterable[tuple[bytes, bytes]] = message.get("headers", ())
    if not isinstance(headers, list | tuple):
        headers = list(headers)
        message["headers"] = headers
    return headers


def _value_of(wanted: bytes, headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    for name, value in headers:
        if name == wanted:
            return str(value, "latin-1")
    return None


_LOST = "its requests may be outside their callers' turns"
TABLE: Table = {
    # This is the outermost layer of every Starlette and FastAPI app.
    Target("starlette.middleware.errors", "ServerErrorMiddleware.__call__", _LOST): _call_app,
    Target("django.core.handlers.asgi", "ASGIHandler.__call__", _LOST): _call_app,
    # uvicorn puts this around every app, unless it is told not to. It loads the app, and so us, before it does that.
    Target("uvicorn.middleware.proxy_headers", "ProxyHeadersMiddleware.__call__", _LOST): _call_app,
}
