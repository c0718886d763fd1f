"""Meters the model calls that are sent with aiohttp's client."""

from functools import partial
from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..._support import Target
from ..formats.json_values import Json, as_dict
from ..http import routes
from ..http.calls import HttpExchange
from ..http.stream_state import IncomingResponse, StreamState
from . import internals, websockets
from .decompression import decompress_as_it_arrives
from .outgoing import Transport, parse_request_body, route_for_url
from .replayers import wrapping_a_replayer
from .taps import tap_aiohttp


class _Aiohttp(Transport):
    """The adapter for `ClientSession._request`.

    That method returns a response unread, unless the app's middleware has read it or a test library has replayed it.
    """

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> routes.Route | None:
        method = args[0] if args else kwargs["method"]
        return route_for_url(method.upper(), self.url(client, args, kwargs))

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        url = args[1] if len(args) > 1 else kwargs["str_or_url"]
        return _absolute_url(client, url)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        data = kwargs.get("data")
        if data is None:
            return as_dict(kwargs.get("json"))
        if type(data).__name__ == "FormData":
            return internals.form_fields(data)
        if isinstance(data, dict):
            return data
        return parse_request_body(data)

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        content = internals.body_already_read(response)
        if content or response.content.at_eof():
            return IncomingResponse(response.status, response.headers, content)

        decompresses = kwargs.get("auto_decompress")
        if decompresses is None:
            decompresses = client.auto_decompress
        is_compressed = not decompresses and response.headers.get("content-encoding", "identity") != "identity"
        return IncomingResponse(response.status, response.headers, tap=partial(_tap, response, is_compressed))

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        if type(error).__name__ == "ClientResponseError":  # The option `raise_for_status` raises this.
            details = vars(error)
            call.record_response(details["status"], details["headers"] or {})


def _absolute_url(session: Any, url: object) -> str:
    """Return `url` as text, joined to the session's base URL if it is relative."""
    url_text = str(url)
    if "://" in url_text:
        return url_text
    try:
        return internals.absolute_url(session, url)
    except (ValueError, TypeError):  # aiohttp is about to tell the app what is wrong with the URL.
        return url_text


def _tap(response: Any, is_compressed: bool, state: StreamState) -> None:
    if is_compressed:
        decompress_as_it_arrives(state.body, response.headers["content-encoding"])
    tap_aiohttp(response, state)


def _ws_connect(wrapped: Any, session: Any, args: Arguments, kwargs: Keywords) -> Any:
    url = args[0] if args else kwargs["url"]
    return websockets.connect_aiohttp(wrapped, _absolute_url(session, url), args, kwargs)


_PUBLIC_METHODS = Target(
    "aiohttp.client",
    "ClientSession.request ClientSession.get ClientSession.post",
    "a response that VCR.py replays is not counted",
)
_request = _Aiohttp().async_wrapper()

PATCHES: Table = {
    internals.AIOHTTP_REQUEST: _request,
    internals.AIOHTTP_SOCKET: _ws_connect,
    _PUBLIC_METHODS: wrapping_a_replayer(internals.AIOHTTP_REQUEST, _request),
}
