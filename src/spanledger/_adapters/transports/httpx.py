"""httpx and httpx2."""

from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..formats.json_values import Json
from ..http import routes
from ..http.calls import Exchange
from ..http.response_stream import incoming_of
from ..http.stream_state import Incoming
from . import internals
from .outgoing import Transport, read_body


class _Httpx(Transport):
    """Its response is still unread, also where the app did not ask for a stream."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> routes.Route | None:
        request = args[0] if args else kwargs["request"]
        return routes.find(request.method, request.url.host, request.url.path)

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return str((args[0] if args else kwargs["request"]).url)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        request = args[0] if args else kwargs["request"]
        if isinstance(fields := getattr(request.stream, "fields", None), list):  # a multipart form
            return {field.name: getattr(field, "value", None) for field in fields}
        try:
            return read_body(request.content)
        except RuntimeError:  # `RequestNotRead`
            return None

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        return (args[0] if args else kwargs["request"]).extensions.get("timeout")

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> Incoming:
        return incoming_of(response)

    def failed(self, call: Exchange, error: BaseException) -> None:
        if type(error).__name__ == "HTTPStatusError":  # from one of the app's event hooks
            response = vars(error)["response"]
            call.saw(response.status_code, response.headers)


PATCHES: Table = {internals.httpx_send(package): _Httpx().wrappers() for package in ("httpx", "httpx2")}
