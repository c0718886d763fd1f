"""Runs an ASGI app with a request's keys in the context, and with a 429 for a refusal."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._operations.operation import OPERATION_KEY
from .._operations.web_request import REQUEST_KEY, WebRequest
from .responses import Message, ResponseSender, Send

Receive = Callable[[], Awaitable[Message]]
App = Callable[[Any, Any, Any], Awaitable[None]]

REQUEST_TYPES = ("http", "websocket")
"""The types of ASGI scope that get keys. Any other, such as a lifespan, goes straight to the app."""


async def serve(request: WebRequest, app: App, scope: Message, receive: Receive, send: Send) -> None:
    """Run the app with the request's keys in the context, and then end the request."""
    token = otel_context.attach(otel_context.set_value(REQUEST_KEY, request))
    try:
        await answer_refusals(request, app, scope, receive, send)
    finally:
        request.end()
        otel_context.detach(token)


async def answer_refusals(request: WebRequest, app: App, scope: Message, receive: Receive, send: Send) -> None:
    """Run the app, and answer 429 in its place if a budget refuses the request. A websocket has no such answer."""
    if scope["type"] != "http":
        await app(scope, receive, send)
        return

    response = ResponseSender(request, send)
    try:
        await app(scope, receive, response.send)
    except Exception as error:
        handled = await response.handle_error(error)
        if not handled:
            raise
    else:
        await response.send_held_headers()


@contextmanager
def outside_other_requests() -> Iterator[None]:
    """Take a request that has ended or was superseded out of the context, for the length of a `with` block."""
    inherited = otel_context.get_value(REQUEST_KEY)
    if not isinstance(inherited, WebRequest) or (inherited.open and not inherited.superseded):
        yield
        return

    stale_keys = [REQUEST_KEY]
    if not inherited.open:
        # A server that we do not patch has let this request inherit the context of a request that has ended.
        stale_keys.append(OPERATION_KEY)

    entries = {key: value for key, value in otel_context.get_current().items() if key not in stale_keys}
    token = otel_context.attach(Context(entries))
    try:
        yield
    finally:
        otel_context.detach(token)
