"""Meters the model calls that are sent with lm15, which is DSPy's own engine and speaks HTTP over its own sockets."""

from functools import partial
from typing import Any

from ...._patching import Arguments, Keywords, Table, argument
from ...formats.json_values import Json
from ...http.calls import HttpExchange
from ...http.response_stream import ResponseStream
from ...http.routes import Route
from ...http.stream_state import IncomingResponse, StreamState
from ..outgoing import Transport, parse_request_body, route_for_url
from .internals import BUNDLED, STANDALONE, Internals

# lm15 raises its plain `TransportError` for a pool that is full or closed, and `ValueError` for a bad address.
_NEVER_SENT_ERRORS = ("TransportError", "ValueError")


class _Lm15(Transport):
    """The adapter for lm15's transports. They return every response unread, and decompress it as it is read."""

    def __init__(self, internals: Internals) -> None:
        self._internals = internals

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        request = argument(args, kwargs, 0, "request")
        return route_for_url(request.method.upper(), request.url)

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        request = argument(args, kwargs, 0, "request")
        return str(request.url)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        request = argument(args, kwargs, 0, "request")
        return parse_request_body(request.body)

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        request = argument(args, kwargs, 0, "request")
        return request.read_timeout or self._internals.read_timeout.read(client)

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        headers = {name.lower(): value for name, value in response.headers}
        return IncomingResponse(response.status, headers, tap=partial(self._tap, response))

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        if type(error).__name__ in _NEVER_SENT_ERRORS:
            call.progress.not_sent()

    def _tap(self, response: Any, state: StreamState) -> None:
        """Tell `state` what the app reads from a response, and when the app closes it."""
        self._internals.wrap_body(
            response,
            wrap_chunks=lambda chunks: ResponseStream(chunks, state, is_compressed=False),
            on_release=state.closed,
        )


def _patches(internals: Internals) -> Table:
    transport = _Lm15(internals)
    return {
        internals.send: transport.sync_wrapper(),
        internals.send_async: transport.async_wrapper(),
    }


PATCHES: Table = {**_patches(BUNDLED), **_patches(STANDALONE)}
