"""Meters the model calls that are sent with the standard library's `http.client`.

No single function there sends a request and returns its response, so a call takes four steps:

1. `putrequest` shows the address. A request that has no route is left alone from here on.
2. `endheaders` starts the writing. A `HeldRequest` collects it until the body is known.
3. The call begins, and the budgets admit or refuse it. Only then is the request sent.
4. `getresponse` gives the response. If the connection is closed or dropped before that, the call is abandoned.

urllib and urllib3 have adapters of their own, which see a request's redirects and retries as one call. They leave a
body that is a file or an iterator to this one.
"""

from functools import partial
from typing import Any

from ..._patching import Arguments, Keywords, Patches, Table
from ..._recorder import Handle, enabled
from ..._support import Target, contained
from ..formats.json_values import Json
from ..http.calls import already_metered
from ..http.routes import Route
from ..http.stream_state import IncomingResponse
from . import internals
from .held_request import HeldRequest
from .outgoing import (
    Transport,
    is_sent_by_botocore,
    is_sent_by_untraced_package,
    parse_request_body,
    route_for_target,
    route_for_url,
    url_of,
)
from .pending_call import PendingCall
from .wire_tap import incoming_of

# A connection has the first attribute from step 1 to step 2, and the second from then on.
_NEXT_CALL = "_spanledger_next_call"
_LATEST_CALL = "_spanledger_latest_call"

_HTTPS_PORT = 443
_ROUTING = contained("prepare a request")

_later_steps = Patches({})
"""The wrappers for steps 2 and 4, which only a process that has made a model call in this way pays for.

They are never removed, because a request that is held or in flight needs them. They act only where step 1 has.
"""


def _putrequest(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    if already_metered.get():
        return result

    with _ROUTING:
        method = args[0] if args else kwargs["method"]
        target = args[1] if len(args) > 1 else kwargs["url"]
        route = route_for_target(method, internals.tunnel_host(connection) or connection.host, target or "/")
        if route is not None:
            _follow(connection, route, target or "/")
    return result


def _follow(connection: Any, route: Route, target: str) -> None:
    """Have the later steps meter the request that `connection` has started, unless that is another adapter's job."""
    if not enabled() or internals.is_replaying(connection) or is_sent_by_untraced_package() or is_sent_by_botocore():
        return

    # A subclass may have overridden any of the methods, and eventlet has a copy of the whole module.
    base_class = next(base for base in reversed(type(connection).__mro__) if "putrequest" in vars(base))
    _later_steps.apply()
    _later_steps.wrap(base_class, "endheaders", _endheaders)
    _later_steps.wrap(base_class, "getresponse", _getresponse)
    _later_steps.wrap(base_class, "close", _close)

    scheme = "https" if connection.default_port == _HTTPS_PORT else "http"
    host, port = internals.destination(connection)
    setattr(connection, _NEXT_CALL, PendingCall(route, url_of(scheme, host, port, target)))


def _endheaders(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    call = vars(connection).pop(_NEXT_CALL, None)
    if call is None or (connection.sock is None and not connection.auto_open):
        return wrapped(*args, **kwargs)

    setattr(connection, _LATEST_CALL, call)
    held = HeldRequest(connection, call.send)
    connection.sock = held
    result = wrapped(*args, **kwargs)
    held.headers_ended()
    return result


def _getresponse(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    call = getattr(connection, _LATEST_CALL, None)
    if call is None:
        return wrapped(*args, **kwargs)

    if isinstance(connection.sock, HeldRequest):  # The body is shorter than its headers say.
        connection.sock.release()
    return call.fetch(partial(wrapped, *args, **kwargs))


def _close(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    vars(connection).pop(_NEXT_CALL, None)
    call = getattr(connection, _LATEST_CALL, None)
    if call is not None:
        call.abandon()
    return wrapped(*args, **kwargs)


class _Replaying(Transport):
    """The adapter for the connection that VCR.py puts in the real one's place. It sends only in `getresponse`."""

    def route(self, client: Any, args: Arguments, kwargs: Keywords) -> Route | None:
        request = internals.request_to_replay(client)
        if request is None:
            return None
        route = route_for_url(request.method, request.uri)
        if route is None or is_sent_by_botocore():
            return None
        return route

    def url(self, client: Any, args: Arguments, kwargs: Keywords) -> str:
        return str(internals.request_to_replay(client).uri)

    def body(self, args: Arguments, kwargs: Keywords) -> Json | None:
        content = args[0].body
        return parse_request_body(content.read() if hasattr(content, "read") else content)  # The file is a new copy.

    def incoming(self, client: Any, response: Any, kwargs: Keywords) -> IncomingResponse:
        return incoming_of(response)

    def _begin(self, client_and_route: tuple[Any, Route], args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
        request = internals.request_to_replay(client_and_route[0])
        return super()._begin(client_and_route, (request,), kwargs)


_UNTRACED = "model calls through it are not traced, and no budget stops them"
_NOT_REPLAYED = "a response that VCR.py replays may not be counted"

PATCHES: Table = {
    Target("http.client", "HTTPConnection.putrequest", _UNTRACED): _putrequest,
    Target("eventlet.green.http.client", "HTTPConnection.putrequest", _UNTRACED): _putrequest,
    # While a cassette is in use, the real class goes only by this name.
    Target("vcr.stubs", "HTTPConnection.putrequest", _UNTRACED): _putrequest,
    Target("vcr.stubs", "VCRConnection.getresponse", _NOT_REPLAYED): _Replaying().sync_wrapper(),
}
