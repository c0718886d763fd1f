"""aiohttp's client."""

from functools import partial
from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..._support import Target
from ..formats.json_values import Json, as_dict
from ..http import routes
from ..http.calls import Exchange
from ..http.stream_state import Incoming, StreamState
from . import internals, websockets
from .outgoing import Transport, host_and_path, read_body
from .replayers import wrapping_a_replayer
from .taps import inflater, tap_aiohttp


class _Aiohttp(Transport):
    """Its response is always unread, unless the app's middleware has read it or it is replayed."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> routes.Route | None:
        address = host_and_path(self.url(client, args, kwargs))
        return routes.find((args[0] if args else kwargs["method"]).upper(), *address) if address else None

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return _absolute(client, args[1] if len(args) > 1 else kwargs["str_or_url"])

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        if (data := kwargs.get("data")) is None:
            return as_dict(kwargs.get("json"))
        if type(data).__name__ == "FormData":
            return internals.form_fields(data)
        return data if isinstance(data, dict) else read_body(data)

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> Incoming:
        body = internals.body_already_read(response)
        if body or response.content.at_eof():
            return Incoming(response.status, response.headers, body)
        decompresses = client.auto_decompress if (asked := kwargs.get("auto_decompress")) is None else asked
        compressed = not decompresses and response.headers.get("content-encoding", "identity") != "identity"
        return Incoming(response.status, response.headers, None, partial(_tap, response, compressed))

    def failed(self, call: Exchange, error: BaseException) -> None:
        if type(error).__name__ == "ClientResponseError":  # under `raise_for_status`
            call.saw(vars(error)["status"], vars(error)["headers"] or {})


def _absolute(session: Any, url: object) -> str:
    if "://" in (given := str(url)):
        return given
    try:
        return internals.absolute_url(session, url)
    except (ValueError, TypeError):  # aiohttp is about to say what is wrong with it.
        return given


def _tap(response: Any, compressed: bool, state: StreamState) -> None:
    if compressed:
        state.body.decompress_with(inflater())
    tap_aiohttp(response, state)


def _ws_connect(wrapped: Any, session: Any, args: Arguments, kwargs: Keywords) -> Any:
    return websockets.connect_aiohttp(wrapped, _absolute(session, args[0] if args else kwargs["url"]), args, kwargs)


_METHODS = Target(
    "aiohttp.client",
    "ClientSession.request ClientSession.get ClientSession.post",
    "a response that VCR.py replays is not counted",
)
_request = _Aiohttp().wrappers()[1]

PATCHES: Table = {
    internals.AIOHTTP_REQUEST: _request,
    internals.AIOHTTP_SOCKET: _ws_connect,
    _METHODS: wrapping_a_replayer(internals.AIOHTTP_REQUEST, _request),
}
