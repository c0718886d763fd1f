"""Serves the requests of aiohttp's server and of `http.server` in their callers' turns.

A handler of either can write its whole reply itself before it returns. So each joins its caller at once, and the caller
then waits a moment for the totals.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...._operations.tickets import TRACEPARENT
from ...._patching import Arguments, Keywords, Table, argument
from ...._recorder.handoffs import HEADER, Serving
from ...._support import Target
from . import incoming
from .incoming import READING

# While a handler of `http.server` works on one request, this attribute of it holds what ends with that request.
_EXIT_STACK = "_spanledger_exit_stack"


def _handle_aiohttp(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    serving = None
    with READING:
        headers = argument(args, kwargs, 0, "request").headers
        is_socket = headers.get("upgrade", "").lower() == "websocket"  # It can outlast its turn, and work for others.
        serving = incoming.begin(None if is_socket else headers.get(HEADER), headers.get(TRACEPARENT))
    if serving is None:
        return wrapped(*args, **kwargs)
    return _serve(serving, partial(wrapped, *args, **kwargs))


async def _serve(serving: Serving, handle: Callable[[], Awaitable[Any]]) -> Any:
    async with serving:
        return await handle()


def _handle_one_request(wrapped: Any, handler: Any, args: Arguments, kwargs: Keywords) -> Any:
    if hasattr(handler, "run_wsgi"):  # This is Flask's development server, and the hook on Flask sees the reply's end.
        return wrapped(*args, **kwargs)

    with ExitStack() as stack:
        setattr(handler, _EXIT_STACK, stack)
        stack.callback(delattr, handler, _EXIT_STACK)
        return wrapped(*args, **kwargs)


def _parse_request(wrapped: Any, handler: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Begin to serve a request of `http.server`, as soon as its headers have been read."""
    is_valid = wrapped(*args, **kwargs)
    stack = getattr(handler, _EXIT_STACK, None)
    if not is_valid or stack is None:
        return is_valid

    serving = None
    with READING:
        serving = incoming.begin(handler.headers.get(HEADER), handler.headers.get(TRACEPARENT))
    if serving is not None:
        del handler.headers[HEADER]
        stack.enter_context(serving)
        serving.join()
    return is_valid


_LOST = "its requests are outside their callers' turns"
TABLE: Table = {
    # The public way is a middleware, which cannot be added to an app that has started, nor taken off again.
    Target("aiohttp.web_app", "Application._handle", _LOST): _handle_aiohttp,
    Target("http.server", "BaseHTTPRequestHandler.handle_one_request", _LOST): _handle_one_request,
    Target("http.server", "BaseHTTPRequestHandler.parse_request", _LOST): _parse_request,
}
