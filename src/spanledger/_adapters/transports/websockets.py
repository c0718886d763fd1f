"""Finds the sockets to models that websockets or aiohttp opens.

The wrappers for sending and receiving are put on those socket objects alone, so other sockets pay nothing for them.
"""

import re
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

from ..._core.providers import is_model_host
from ..._patching import Arguments, Keywords, Table, Wrapper, calls
from ..._recorder import enabled
from ..._support import Target, contained
from ..formats.openai_realtime import Realtime
from ..formats.openai_responses import Responses
from ..formats.unmetered import Unmetered
from ..http.calls import HttpExchange
from ..http.routes import Route, path_template
from ..http.stream_state import IncomingResponse
from .outgoing import endpoint_at, read_request
from .socket_session import SocketCall, SocketSession

_METERED_PATH = re.compile(r"/(?:v1|openai)/(realtime|responses)/?$")
_FINDING = contained("prepare a request")
_READING = contained("read usage", decides=True)


class _UnmeteredSocket(HttpExchange):
    """The opening of a socket to a provider whose messages we cannot read, such as one to Gemini's Live API."""

    def incoming(self, response: Any) -> IncomingResponse:
        return IncomingResponse(status=200, headers={})


def _begin_unmetered(url: str, args: Arguments, kwargs: Keywords) -> HttpExchange | None:
    """Begin an unmetered call if `url` is a provider's and we cannot read its messages. Otherwise return None."""
    parts = urlsplit(url)
    if not is_model_host(parts.hostname or "") or _METERED_PATH.search(parts.path):
        return None

    route = Route(Unmetered, path_template(parts.path))
    endpoint = endpoint_at(parts.scheme, parts.hostname, parts.port, "", Unmetered.provider)
    request = read_request(route, endpoint, {"model": _model_in_query(parts.query)})
    if request is None:
        return None
    return _UnmeteredSocket(Unmetered, request)


def _new_session(url: str) -> SocketSession | None:
    """Return a new session for a socket to `url`, or None if that is not the Realtime or the Responses API."""
    parts = urlsplit(url)
    match = _METERED_PATH.search(parts.path)
    if match is None or not enabled():
        return None

    wire_format = Realtime if match[1] == "realtime" else Responses
    base_path = parts.path[: match.start()]
    endpoint = endpoint_at(parts.scheme, parts.hostname, parts.port, base_path, Responses.provider)
    return SocketSession(wire_format, endpoint, _model_in_query(parts.query))


def _model_in_query(query: str) -> str | None:
    fields = parse_qs(query)
    values = fields.get("model") or fields.get("deployment")
    return values[0] if values else None


def _begin_call(session: SocketSession, args: Arguments, kwargs: Keywords) -> SocketCall | None:
    message = args[0] if args else kwargs.get("message", kwargs.get("data"))
    return session.sending(message)


_open, _open_async = calls(_begin_unmetered)
_send, _send_async = calls(_begin_call)


def _record_message(session: SocketSession, message: Any) -> None:
    with _READING:
        # aiohttp gives an object with a type and data. websockets gives the data itself.
        aiohttp_type = getattr(getattr(message, "type", None), "name", None)
        if not aiohttp_type:
            session.received(message)
        elif aiohttp_type == "ERROR":
            session.closed(message.data)
        elif aiohttp_type in ("CLOSE", "CLOSING", "CLOSED"):
            session.closed()
        else:
            session.received(message.data)


def _record_read_error(session: SocketSession, error: Exception) -> None:
    """Close the session if the error says that the socket has closed. A read that times out leaves it open."""
    with _READING:
        error_name = type(error).__name__
        if error_name == "ConnectionClosedOK":
            session.closed()
        elif error_name.startswith("ConnectionClosed"):
            session.closed(error)


def _receive(wrapped: Any, session: SocketSession, args: Arguments, kwargs: Keywords) -> Any:
    read_watch = session.read_watch
    try:
        read_watch.in_read = True
        read_watch.was_read = True
        message = wrapped(*args, **kwargs)
    except Exception as error:
        _record_read_error(session, error)
        raise
    finally:
        read_watch.in_read = False

    _record_message(session, message)
    return message


async def _receive_async(wrapped: Any, session: SocketSession, args: Arguments, kwargs: Keywords) -> Any:
    read_watch = session.read_watch
    try:
        read_watch.in_read = True
        read_watch.was_read = True
        message = await wrapped(*args, **kwargs)
    except Exception as error:
        _record_read_error(session, error)
        raise
    finally:
        read_watch.in_read = False

    _record_message(session, message)
    return message


def _close(wrapped: Any, session: SocketSession, args: Arguments, kwargs: Keywords) -> Any:
    with _READING:
        session.closed()
    return wrapped(*args, **kwargs)


def _wrap_socket(socket: object, url: str, wrappers: dict[str, Wrapper]) -> None:
    """Put `wrappers` on the methods that they name, if we can read the messages of a socket to `url`."""
    with _FINDING:
        session = _new_session(url)
        if session is None:
            return
        for name, wrapper in wrappers.items():
            method = getattr(socket, name)
            setattr(socket, name, partial(_call_wrapper, wrapper, method, session))


def _call_wrapper(wrapper: Wrapper, method: Any, session: SocketSession, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(method, session, args, kwargs)


def _url_of(connection: Any) -> str:
    """Return the URL of a connection of the websockets package, or an empty string after a fault."""
    with _FINDING:
        protocol = connection.protocol
        uri = protocol.uri if hasattr(protocol, "uri") else protocol.wsuri  # It is `wsuri` before websockets 15.
        scheme = "wss" if uri.secure else "ws"
        host = f"[{uri.host}]" if ":" in uri.host else uri.host
        return f"{scheme}://{host}:{uri.port}{uri.resource_name}"
    return ""


def _handshake(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    url = _url_of(connection)
    result = _open(wrapped, url, args, kwargs)
    _wrap_socket(connection, url, {"send": _send, "recv": _receive, "close": _close})
    return result


async def _handshake_async(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    url = _url_of(connection)
    result = await _open_async(wrapped, url, args, kwargs)
    _wrap_socket(connection, url, {"send": _send_async, "recv": _receive_async, "close": _close})
    return result


async def connect_aiohttp(wrapped: Any, url: str, args: Arguments, kwargs: Keywords) -> Any:
    """Open a socket to `url` with aiohttp's function `wrapped`, and meter the socket if it goes to a model."""
    socket = await _open_async(wrapped, url, args, kwargs)
    wrappers = {"send_str": _send_async, "send_bytes": _send_async, "receive": _receive_async, "close": _close}
    _wrap_socket(socket, url, wrappers)
    return socket


_UNTRACED = "realtime sessions are not traced, and no budget stops them"

PATCHES: Table = {
    Target("websockets.sync.client", "ClientConnection.handshake", _UNTRACED, since="11"): _handshake,
    Target("websockets.asyncio.client", "ClientConnection.handshake", _UNTRACED, since="13"): _handshake_async,
}
