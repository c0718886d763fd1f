"""Hooks the HTTP libraries, at the step that sends one request to one host.

Redirects, retries, authentication and the app's own hooks all come above that step. So each hop is checked anew, and
our headers are on no object that the app keeps. A test client's request, which stays in the process, never gets here.

requests, urllib3, urllib and botocore all send through `http.client`.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ...._config.services import DEFAULT_PORTS
from ...._operations.progress import was_never_sent
from ...._patching import Arguments, Keywords, Patches, argument
from ...._support import Target
from .outgoing import PREPARING, OutgoingRequest, request_to

_ENCODING = "latin-1"  # It turns any bytes into text and back.
_LINE_BREAK = re.compile(r"\r\n(?![ \t])")  # A line that begins with a space continues the header before it.
_LOST = "its requests carry no turn to the app's services"


def _send_httpx(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    prepared = _prepare_httpx(argument(args, kwargs, 0, "request"))
    if prepared is None:
        return wrapped(*args, **kwargs)

    outgoing, request = prepared
    outgoing.wait()
    with _withdrawn_if_never_sent(outgoing):
        return wrapped(request)


def _send_httpx_async(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    prepared = _prepare_httpx(argument(args, kwargs, 0, "request"))
    if prepared is None:
        return wrapped(*args, **kwargs)

    async def send(outgoing: OutgoingRequest, request: Any) -> Any:
        await outgoing.wait_async()
        with _withdrawn_if_never_sent(outgoing):
            return await wrapped(request)

    return send(*prepared)


def _prepare_httpx(request: Any) -> tuple[OutgoingRequest, Any] | None:
    """Begin a request of httpx, and return it with a copy that has the headers to send, or None if they stay."""
    with PREPARING:
        url = request.url
        outgoing = request_to(url.raw_host.decode(), url.port or DEFAULT_PORTS.get(url.scheme))
        if outgoing is None:
            return None

        given = [(name.decode(_ENCODING), value.decode(_ENCODING)) for name, value in request.headers.raw]
        headers = [(name.encode(_ENCODING), value.encode(_ENCODING)) for name, value in outgoing.headers(given)]
        copy = object.__new__(type(request))  # `copy.copy` would leave the body's stream out.
        vars(copy).update(vars(request))
        copy.headers = type(request.headers)(headers)
        return outgoing, copy
    return None


@contextmanager
def _withdrawn_if_never_sent(outgoing: OutgoingRequest) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with PREPARING:
            if was_never_sent(error):
                outgoing.withdraw()
        raise


def _send_aiohttp(wrapped: Any, request: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Send a request of aiohttp, which has made its connection by now."""
    outgoing = None
    with PREPARING:
        if request.method != "CONNECT":  # That request is for a proxy, although it has the service's URL.
            outgoing = request_to(request.url.raw_host or "", request.url.port)
    if outgoing is None:
        return wrapped(*args, **kwargs)
    return _send_with_headers(outgoing, request.headers, partial(wrapped, *args, **kwargs))


async def _send_with_headers(outgoing: OutgoingRequest, headers: Any, send: Callable[[], Awaitable[Any]]) -> Any:
    """Change the headers of a request of aiohttp while it is sent. Its response shows the app the same object."""
    await outgoing.wait_async()
    added = []
    with PREPARING:
        given = list(headers.items())
        to_send = outgoing.headers(given)
        added = [name for name, value in to_send if (name, value) not in given]
        headers.clear()
        headers.extend(to_send)
    try:
        return await send()
    finally:
        for name in added:
            headers.pop(name, None)


# A connection of `http.client` has this attribute from the start of a request until its headers are sent.
_TARGET = "_spanledger_target"
_TUNNEL_HOST = Target("http.client", "HTTPConnection._tunnel_host", "a request through a proxy carries no turn")
_TUNNEL_PORT = Target("http.client", "HTTPConnection._tunnel_port", "a request through a proxy carries no turn")


def _putrequest(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    with PREPARING:
        setattr(connection, _TARGET, argument(args, kwargs, 1, "url") or "/")
    return result


def _send(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Write bytes to a connection of `http.client`. The first after `putrequest` are the request's headers."""
    data = argument(args, kwargs, 0, "data")
    if _TARGET not in vars(connection) or not isinstance(data, bytes) or data.startswith(b"CONNECT "):
        return wrapped(*args, **kwargs)

    with PREPARING:
        send_headers = partial(_send_headers, *_destination(connection, vars(connection).pop(_TARGET)))
        if hasattr(connection.sock, "send_headers_with"):  # A `HeldRequest` sends them when its model call has begun.
            connection.sock.send_headers_with(send_headers)
        else:
            wrapped = partial(send_headers, wrapped)
    return wrapped(data)


def _destination(connection: Any, target: str) -> tuple[str, int | None]:
    """Return the host and the port that a request is for, even if it goes through a proxy."""
    tunnel_host = _TUNNEL_HOST.read(connection)
    if tunnel_host:
        return tunnel_host, _TUNNEL_PORT.read(connection)
    if target.startswith(("http://", "https://")):
        url = urlsplit(target)
        return url.hostname or "", url.port or DEFAULT_PORTS[url.scheme]
    return connection.host, connection.port


def _send_headers(host: str, port: int | None, write: Callable[[bytes], None], data: bytes) -> None:
    """Write the start of a request, with our headers. botocore has the body in `data` too."""
    outgoing = None
    with PREPARING:
        outgoing = request_to(host, port)
        if outgoing is not None:
            data = _with_our_headers(outgoing, data)
    if outgoing is None:
        write(data)
        return

    outgoing.wait()
    try:
        write(data)  # This also makes the connection, if there is none.
    except Exception:
        outgoing.withdraw()
        raise


def _with_our_headers(outgoing: OutgoingRequest, data: bytes) -> bytes:
    head, blank_line, body = data.partition(b"\r\n\r\n")
    request_line, *lines = _LINE_BREAK.split(head.decode(_ENCODING))

    given = []
    for line in lines:
        name, _, value = line.partition(": ")
        given.append((name, value))

    lines = [f"{name}: {value}" for name, value in outgoing.headers(given)]
    return "\r\n".join([request_line, *lines]).encode(_ENCODING) + blank_line + body


def _httpx_target(package: str) -> Target:
    return Target(package, "HTTPTransport.handle_request AsyncHTTPTransport.handle_async_request", _LOST)


def _http_client_target(module: str) -> Target:
    return Target(module, "HTTPConnection.putrequest HTTPConnection.send", _LOST)


PATCHES = Patches({
    _httpx_target("httpx"): (_send_httpx, _send_httpx_async),
    _httpx_target("httpx2"): (_send_httpx, _send_httpx_async),
    Target("aiohttp.client_reqrep", "ClientRequest.send", _LOST): _send_aiohttp,
    _http_client_target("http.client"): (_putrequest, _send),
    _http_client_target("eventlet.green.http.client"): (_putrequest, _send),
})  # fmt: skip
"""These are applied once the settings list a service, or a request has come with a ticket."""
