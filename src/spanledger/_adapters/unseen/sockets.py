"""Finds the connections to hosts that serve models, and hands them to `writes.py`.

TLS names the host, also through a proxy and under any event loop. For a plain connection we need the name that the app
has connected to, or has looked up. A lookup or a connection alone raises no alarm.
"""

import _socket
import socket
from typing import Any

from ..._patching import Arguments, Keywords, Table, argument
from ..._support import Target, contained
from ..http.calls import already_metered
from . import hosts, writes
from .internals import LOST

_MAX_LOOKUPS = 1024
_WATCHING = contained("watch a connection")

# The numeric addresses that the names of model hosts have resolved to. The table is emptied when it is full.
_looked_up: set[hosts.Address] = set()


def make_patchable() -> None:
    """Give the socket class its own reference to each method that it inherits from C, where none can be replaced."""
    for socket_class in _socket.socket.__subclasses__():
        if socket_class.__module__ != socket.__name__:
            continue
        for name in ("connect", "connect_ex", "send", "sendall", "sendmsg"):
            if hasattr(socket_class, name) and name not in vars(socket_class):
                setattr(socket_class, name, getattr(socket_class, name))


def forget_lookups() -> None:
    _looked_up.clear()


def _model_host(host: object, port: object) -> str | None:
    """Return the name of `host` if it serves models on this port and the caller is not in a traced call, or None."""
    if already_metered.get():
        return None

    name = hosts.host_name(host)
    if name is not None and hosts.serves_models(name, _port_number(port)):
        return name
    return None


def _port_number(port: object) -> int | None:
    """Return a port as a number, or None for a service's name or for no port."""
    if isinstance(port, str | bytes) and port.isascii() and port.isdigit():
        return int(port)
    if isinstance(port, int) and port:
        return port
    return None


def _remember(addresses: list[hosts.Address]) -> None:
    if len(_looked_up) >= _MAX_LOOKUPS:
        _looked_up.clear()
    _looked_up.update(addresses)


def _getaddrinfo(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    results = wrapped(*args, **kwargs)
    with _WATCHING:
        if _model_host(argument(args, kwargs, 0, "host"), argument(args, kwargs, 1, "port")):
            _remember([(address[0], address[1] or None) for *_, address in results])
    return results


def _gethostbyname(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    address = wrapped(*args, **kwargs)
    with _WATCHING:
        if _model_host(argument(args, kwargs, 0, "hostname"), None):
            _remember([(address, None)])
    return address


def _connect(wrapped: Any, sock: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Watch a socket before it connects, as one that does not block raises here and connects later."""
    with _WATCHING:
        address = argument(args, kwargs, 0, "address")
        if isinstance(address, tuple) and len(address) > 1 and not already_metered.get():
            host = _model_host(address[0], address[1])
            if host or _was_looked_up(address[0], address[1]):
                writes.watch(sock, host)
    return wrapped(*args, **kwargs)


def _was_looked_up(address: object, port: object) -> bool:
    if not (_looked_up and isinstance(address, str) and isinstance(port, int)):
        return False
    return (address, port) in _looked_up or (address, None) in _looked_up


def _create_connection(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Watch a socket under the name that the app gave, whichever resolver the app has put in place."""
    sock = wrapped(*args, **kwargs)
    with _WATCHING:
        address = argument(args, kwargs, 0, "address")
        host = _model_host(address[0], address[1])
        if host:
            writes.watch(sock, host)
    return sock


async def _open_connection(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Watch a stream itself, as uvloop uses no Python socket below it."""
    streams = await wrapped(*args, **kwargs)
    with _WATCHING:
        host = _model_host(argument(args, kwargs, 0, "host"), argument(args, kwargs, 1, "port"))
        if host:
            writes.watch(streams[1], host)
    return streams


def _wrap_socket(wrapped: Any, context: Any, args: Arguments, kwargs: Keywords) -> Any:
    tls_socket = wrapped(*args, **kwargs)
    with _WATCHING:
        writes.hand_over(argument(args, kwargs, 0, "sock"), tls_socket)
        _watch_tls(tls_socket)
    return tls_socket


def _wrap_bio(wrapped: Any, context: Any, args: Arguments, kwargs: Keywords) -> Any:
    tls_object = wrapped(*args, **kwargs)
    with _WATCHING:
        _watch_tls(tls_object)
    return tls_object


def _name_server(wrapped: Any, tls: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Watch a connection of pyOpenSSL, which is told its host after it has been made."""
    result = wrapped(*args, **kwargs)
    with _WATCHING:
        host = _model_host(argument(args, kwargs, 0, "name"), None)
        if host:
            writes.watch(tls, host)
    return result


def _watch_tls(tls: object) -> None:
    host = _model_host(getattr(tls, "server_hostname", None), None)
    if host:
        writes.watch(tls, host)


PATCHES: Table = {
    Target("asyncio", "open_connection", LOST): _open_connection,
    Target("ssl", "SSLContext.wrap_socket", LOST): _wrap_socket,
    Target("ssl", "SSLContext.wrap_bio", LOST): _wrap_bio,
    Target("socket", "getaddrinfo", LOST): _getaddrinfo,
    Target("socket", "gethostbyname", LOST): _gethostbyname,
    Target("socket", "create_connection", LOST): _create_connection,
    Target("socket", "socket.connect socket.connect_ex", LOST): _connect,
    Target("OpenSSL.SSL", "Connection.set_tlsext_host_name", LOST): _name_server,
    # gevent and eventlet put these in the place of the standard library's.
    Target("gevent.ssl", "SSLContext.wrap_socket", LOST): _wrap_socket,
    Target("gevent.socket", "getaddrinfo", LOST): _getaddrinfo,
    Target("gevent.socket", "create_connection", LOST): _create_connection,
    Target("gevent.socket", "socket.connect socket.connect_ex", LOST): _connect,
    Target("eventlet.green.ssl", "GreenSSLContext.wrap_socket", LOST): _wrap_socket,
    Target("eventlet.green.socket", "getaddrinfo", LOST): _getaddrinfo,
    Target("eventlet.green.socket", "create_connection", LOST): _create_connection,
    Target("eventlet.greenio.base", "GreenSocket.connect GreenSocket.connect_ex", LOST): _connect,
}
