"""Meters the model calls that are sent with httpx or httpx2."""

from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..formats.json_values import Json
from ..http import routes
from ..http.calls import HttpExchange
from ..http.response_stream import incoming_of
from ..http.stream_state import IncomingResponse
from . import internals
from .outgoing import Transport, parse_request_body


class _Httpx(Transport):
    """The adapter for `_send_handling_auth`, which returns a response unread even if the app asked for no stream."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> routes.Route | None:
        request = args[0] if args else kwargs["request"]
        return routes.find(request.method, request.url.host, request.url.path)

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        request = args[0] if args else kwargs["request"]
        return str(request.url)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        request = args[0] if args else kwargs["request"]
        form_fields = getattr(request.stream, "fields", None)
        if isinstance(form_fields, list):  # The body is a multipart form.
            return {field.name: getattr(field, "value", None) for field in form_fields}

        try:
            return parse_request_body(request.content)
        except RuntimeError:  # httpx raises `RequestNotRead` for a body that is streamed.
            return None

    def timeout(self, client: Any, args: Arguments, kwargs: Keywords) -> object:
        request = args[0] if args else kwargs["request"]
        return request.extensions.get("timeout")

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        return incoming_of(response)

    def failed(self, call: HttpExchange, error: BaseException) -> None:
        if type(error).__name__ == "HTTPStatusError":  # One of the app's event hooks has raised this.
            response = vars(error)["response"]
            call.record_response(response.status_code, response.headers)


_transport = _Httpx()

PATCHES: Table = {
    internals.httpx_send("httpx"): (_transport.sync_wrapper(), _transport.async_wrapper()),
    internals.httpx_send("httpx2"): (_transport.sync_wrapper(), _transport.async_wrapper()),
}
