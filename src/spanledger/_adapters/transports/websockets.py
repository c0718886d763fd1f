"""Finds the sockets to models that websockets or aiohttp opens. Only those get wrappers, on the socket itself."""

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
from ..http.calls import Exchange
from ..http.routes import Route, template
from ..http.stream_state import Incoming
from .outgoing import endpoint_at, request_to
from .socket_session import Session

_ROUTE = re.compile(r"/(?:v1|openai)/(realtime|responses)/?$")
_FINDING, _READING = contained("prepare a request"), contained("read usage", decides=True)


class _UnmeteredSocket(Exchange):
    """Any other socket to a model's host, such as Gemini's Live API. Opening it is the call."""

    def incoming(self, response: Any) -> Incoming:
        return Incoming(200, {})


def _begin_unmetered(url: str, args: Arguments, kwargs: Keywords) -> Exchange | None:
    parts = urlsplit(url)
    if not is_model_host(parts.hostname or "") or _ROUTE.search(parts.path):
        return None
    endpoint = endpoint_at(parts.scheme, parts.hostname, parts.port, "", Unmetered.provider)
    request = request_to(Route(Unmetered, template(parts.path)), endpoint, {"model": _model_in(parts.query)})
    return _UnmeteredSocket(Unmetered, request) if request else None


def _session_at(url: str) -> Session | None:
    parts = urlsplit(url)
    if not (enabled() and (found := _ROUTE.search(parts.path))):
        return None
    endpoint = endpoint_at(parts.scheme, parts.hostname, parts.port, parts.path[: found.start()], Responses.provider)
    return Session(Realtime if found[1] == "realtime" else Responses, endpoint, _model_in(parts.query))


def _model_in(query: str) -> str | None:
    fields = parse_qs(query)
    return next(iter(fields.get("model") or fields.get("deployment") or ()), None)


def _begin_call(session: Session, args: Arguments, kwargs: Keywords) -> Any:
    return session.sending(args[0] if args else kwargs.get("message", kwargs.get("data")))


_opening, _opening_async = calls(_begin_unmetered)
_send, _send_async = calls(_begin_call)


def _saw(session: Session, message: Any) -> None:
    with _READING:
        kind = getattr(getattr(message, "type", None), "name", None)  # aiohttp's messages have one.
        if kind in ("CLOSE", "CLOSING", "CLOSED", "ERROR"):
            session.closed(message.data if kind == "ERROR" else None)
        else:
            session.received(message.data if kind else message)


def _failed(session: Session, error: Exception) -> None:
    """A read that times out leaves the socket open."""
    with _READING:
        if (kind := type(error).__name__).startswith("ConnectionClosed"):
            session.closed(None if kind == "ConnectionClosedOK" else error)


def _receive(wrapped: Any, session: Session, args: Arguments, kwargs: Keywords) -> Any:
    try:
        session.reader.in_read = session.reader.was_read = True
        message = wrapped(*args, **kwargs)
    except Exception as error:
        _failed(session, error)
        raise
    finally:
        session.reader.in_read = False
    _saw(session, message)
    return message


async def _receive_async(wrapped: Any, session: Session, args: Arguments, kwargs: Keywords) -> Any:
    try:
        session.reader.in_read = session.reader.was_read = True
        message = await wrapped(*args, **kwargs)
    except Exception as error:
        _failed(session, error)
        raise
    finally:
        session.reader.in_read = False
    _saw(session, message)
    return message


def _close(wrapped: Any, session: Session, args: Arguments, kwargs: Keywords) -> Any:
    with _READING:
        session.closed()
    return wrapped(*args, **kwargs)


def _follow(socket: object, url: str, wrappers: dict[str, Wrapper]) -> None:
    with _FINDING:
        if session := _session_at(url):
            for name, wrapper in wrappers.items():
                setattr(socket, name, partial(_call, wrapper, getattr(socket, name), session))


def _call(wrapper: Wrapper, method: Any, session: Session, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(method, session, args, kwargs)


def _url_of(connection: Any) -> str:
    with _FINDING:
        uri = connection.protocol.uri if hasattr(connection.protocol, "uri") else connection.protocol.wsuri  # before 15
        host = f"[{uri.host}]" if ":" in uri.host else uri.host
        return f"{'wss' if uri.secure else 'ws'}://{host}:{uri.port}{uri.resource_name}"
    return ""


def _handshake(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = _opening(wrapped, url := _url_of(connection), args, kwargs)
    _follow(connection, url, {"send": _send, "recv": _receive, "close": _close})
    return result


async def _handshake_async(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = await _opening_async(wrapped, url := _url_of(connection), args, kwargs)
    _follow(connection, url, {"send": _send_async, "recv": _receive_async, "close": _close})
    return result


async def connect_aiohttp(wrapped: Any, url: str, args: Arguments, kwargs: Keywords) -> Any:
    socket = await _opening_async(wrapped, url, args, kwargs)
    _follow(
        socket, url, {"send_str": _send_async, "send_bytes": _send_async, "receive": _receive_async, "close": _close}
    )
    return socket


_LOST = "realtime sessions are not traced, and no budget stops them"
PATCHES: Table = {
    Target("websockets.sync.client", "ClientConnection.handshake", _LOST, "11"): _handshake,
    Target("websockets.asyncio.client", "ClientConnection.handshake", _LOST, "13"): _handshake_async,
}
