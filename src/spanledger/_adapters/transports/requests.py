"""Meters the model calls that are sent with requests."""

from functools import partial
from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..._support import Target
from ..formats.json_values import Json
from ..http.calls import HttpExchange
from ..http.routes import Route
from ..http.stream_state import IncomingResponse
from .file_tap import tap_file
from .outgoing import parse_request_body, route_for_url
from .replayers import wrapping_a_replayer
from .urllib3_attempts import Urllib3Transport, was_never_sent


class _Requests(Urllib3Transport):
    """The adapter for `Session.send`, which calls itself for a redirect, and reads the body unless told to stream."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        request = args[0] if args else kwargs["request"]
        return route_for_url(request.method, request.url or "")

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        request = args[0] if args else kwargs["request"]
        return str(request.url)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        request = args[0] if args else kwargs["request"]
        return parse_request_body(getattr(request, "body", None))

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        is_streamed = kwargs.get("stream", client.stream)
        if is_streamed and not getattr(response.raw, "closed", True):
            return IncomingResponse(response.status_code, response.headers, tap=partial(tap_file, response.raw))
        return IncomingResponse(response.status_code, response.headers, response.content or b"")

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        # requests raises the same `ConnectionError` for a connection that was never made and for one that broke.
        # The error of urllib3 that it wraps tells them apart.
        if error.args and was_never_sent(error.args[0]):
            call.progress.not_sent()
            return

        response = getattr(error, "response", None)
        if response is not None:  # One of the app's hooks has raised the error.
            call.record_response(response.status_code, response.headers)


_SEND = Target("requests.sessions", "Session.send", "model calls through it are not traced, and no budget stops them")
_REQUEST = Target("requests.sessions", "Session.request", "a response that requests-mock replays may not be counted")
_send = _Requests().sync_wrapper()

PATCHES: Table = {
    _SEND: _send,
    _REQUEST: wrapping_a_replayer(_SEND, _send),
}
