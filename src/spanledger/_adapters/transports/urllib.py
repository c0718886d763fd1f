"""Meters the model calls that are sent with `urllib.request`."""

from typing import Any

from ..._patching import Arguments, Keywords, Table, argument
from ..._support import Target
from ..formats.json_values import Json
from ..http.calls import HttpExchange
from ..http.routes import Route
from ..http.stream_state import IncomingResponse
from .outgoing import Transport, is_in_memory, parse_request_body, route_for_url
from .wire_tap import incoming_of


class _Urllib(Transport):
    """The adapter for `OpenerDirector.open`, which calls itself for a redirect, and returns the response unread.

    It takes a URL or a `Request`, and a body that replaces the request's own.
    """

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        request: Any = args[0] if args else kwargs.get("fullurl")
        content = _content(args, kwargs)
        url = getattr(request, "full_url", request)
        if not isinstance(url, str):  # urllib is about to tell the app.
            return None

        method = "GET" if content is None else "POST"
        if hasattr(request, "get_method") and (request.data is content or hasattr(request, "method")):
            method = request.get_method()

        route = route_for_url(method, url)
        if route is None or not is_in_memory(content):
            return None
        return route

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        request = argument(args, kwargs, 0, "fullurl")
        return str(getattr(request, "full_url", request))

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        return parse_request_body(_content(args, kwargs))

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        return argument(args, kwargs, 2, "timeout")

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        return incoming_of(response)

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        details = vars(error)
        if "code" in details and "hdrs" in details:  # This is an `HTTPError`.
            call.record_response(details["code"], details["hdrs"] or {})
        elif type(error).__name__ in ("URLError", "InvalidURL") or isinstance(error, TypeError | ValueError):
            # urllib raises these until all of the request has left, and the socket's own errors afterwards.
            call.progress.not_sent()


def _content(args: Arguments, kwargs: Keywords) -> object:
    """Return the body that `open` will send, or None."""
    content = args[1] if len(args) > 1 else kwargs.get("data")
    if content is not None:
        return content
    request = args[0] if args else kwargs.get("fullurl")
    return getattr(request, "data", None)


_OPEN = Target("urllib.request", "OpenerDirector.open", "a reply that follows a redirect is not counted")

PATCHES: Table = {_OPEN: _Urllib().sync_wrapper()}
