"""Watches what is sent on the connections to model hosts that no traced library has opened.

A sender is a socket, a TLS object or a stream's writer, of any library. The methods of its class are patched only while
some sender is being watched, so a process that has none pays nothing for its writes.
"""

import re
import weakref
from dataclasses import dataclass
from types import FunctionType, MethodDescriptorType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ..._core.providers import is_model_host
from ..._patching import Arguments, Keywords, Patches
from ..._recorder.unseen import is_traced, report_unseen
from ..._support import LOCK, contained
from ..._support.stack import modules_on_the_stack
from ..http.calls import already_metered
from . import hosts
from .internals import IN_PROCESS_SERVERS, SENDING_MODULES, TRIO_SEND, TRIO_SOCKET

_WRITING_METHODS = ("send", "sendall", "sendmsg", "write", "writelines")
_IS_IMMUTABLE = 1 << 8  # This is the flag of a class whose methods cannot be replaced.
_MAX_HEAD_BYTES = 4096
_MAX_HEAD_PIECES = 32
_TLS_HANDSHAKE = b"\x16\x03"
_REQUEST_LINE = re.compile(rb"([A-Z]{3,10}) ([!-~]+) HTTP/1\.[01]\r?\n")
_HOST_HEADER = re.compile(rb"\nhost:[ \t]*([!-~]+)", re.IGNORECASE)
_WATCHING = contained("watch a connection")


@dataclass(slots=True)
class _Connection:
    """What we know of the connection of a watched sender."""

    sender: weakref.ref[object]  # Its callback forgets this connection.
    host: str | None  # None if only its numeric address is a model host's, which other hosts may share
    has_sent: bool = False


class _Head(NamedTuple):
    """The start of an HTTP/1 request."""

    method: str
    path: str
    address: hosts.Address | None  # from its `Host` header


_watched: dict[int, _Connection] = {}  # by the sender's id, as an app's own class of socket may have no hash


def watch(sender: object, host: str | None) -> None:
    """Watch a sender, unless a traced library is opening it. `host` is None if only a request can confirm the host."""
    if is_traced(_sending_library()):
        return

    with LOCK:
        if host is not None or id(sender) not in _watched:
            _add(sender, host)


def hand_over(plain_socket: object, tls_socket: object) -> None:
    """Watch a TLS socket in place of the socket that it has taken over, if that was watched."""
    if _watched:
        with LOCK:
            connection = _watched.pop(id(plain_socket), None)
            if connection is not None:
                _add(tls_socket, connection.host)


def forget_all() -> None:
    with LOCK:
        _watched.clear()
        _PATCHES.remove()


def _add(sender: object, host: str | None) -> None:
    """Add a sender to `_watched`, and patch the methods by which its class writes."""
    key = id(sender)
    watched = _watched  # The callback may run at exit, when the module's names are gone.
    watched[key] = _Connection(weakref.ref(sender, lambda _: watched.pop(key, None)), host)

    if not _PATCHES.active:
        _PATCHES.apply()
    for base in type(sender).__mro__:
        if base.__flags__ & _IS_IMMUTABLE:
            continue
        for name in _WRITING_METHODS:
            if isinstance(vars(base).get(name), FunctionType | MethodDescriptorType):  # A test's mock is left alone.
                _PATCHES.wrap(base, name, _write)


def _write(wrapped: Any, sender: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)  # If this raises, as when the connection was refused, nothing has been sent.
    _after_write(sender, args, kwargs)
    return result


async def _write_on_trio(wrapped: Any, trio_socket: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = await wrapped(*args, **kwargs)
    _after_write(TRIO_SOCKET.read(trio_socket), args, kwargs)
    return result


def _after_write(sender: object, args: Arguments, kwargs: Keywords) -> None:
    with _WATCHING:
        connection = _watched.get(id(sender))
        if connection is not None:
            data = args[0] if args else kwargs.get("data", kwargs.get("buf"))
            _examine(sender, connection, _first_bytes(data))
        if not _watched:
            _remove_idle_patches()


def _remove_idle_patches() -> None:
    with LOCK:
        if not _watched:  # Another thread may have added a sender meanwhile.
            _PATCHES.remove()


def _first_bytes(data: Any) -> bytes:
    """Return the start of what was written, which is a buffer or a list of buffers."""
    if isinstance(data, list | tuple):
        pieces = map(_first_bytes, data[:_MAX_HEAD_PIECES])
        return b"".join(pieces)

    try:
        with memoryview(data) as view:
            return bytes(view.cast("B")[:_MAX_HEAD_BYTES])
    except TypeError:  # gevent's sockets take text too, and a stream takes buffers with gaps.
        return b""


def _examine(sender: object, connection: _Connection, data: bytes) -> None:
    """Report a write that may be a model call, or stop watching a sender whose first write shows that it makes none."""
    if not data:
        return

    head = _read_head(data)
    if head is not None:
        connection.host = _host_of_request(connection, head)

    if not connection.has_sent:
        connection.has_sent = True
        if not _is_worth_watching(connection, data, head):
            with LOCK:
                _watched.pop(id(sender), None)
            return

    host = connection.host
    if host is None or already_metered.get():
        return
    is_billable = is_model_host(host) if head is None else hosts.may_be_billed(host, head.method, head.path)
    if is_billable:
        library = _sending_library()
        if not is_traced(library):
            report_unseen(host, is_turned_off=library is not None)


def _is_worth_watching(connection: _Connection, first_data: bytes, head: _Head | None) -> bool:
    if connection.host is None or first_data.startswith(_TLS_HANDSHAKE):  # The TLS object above is watched instead.
        return False
    if head is None and not is_model_host(connection.host):  # We could never tell what is asked of this gateway.
        return False
    # An async library opens its connections in tasks of their own, so only a write shows whose they are.
    return not is_traced(_sending_library())


def _read_head(data: bytes) -> _Head | None:
    request_line = _REQUEST_LINE.match(data)
    if request_line is None:
        return None

    try:
        path = urlsplit(request_line[2].decode()).path  # A request to a proxy has a whole URL.
    except ValueError:
        path = ""

    headers = data.partition(b"\r\n\r\n")[0]
    header = _HOST_HEADER.search(headers)
    address = hosts.address_in(header[1].decode()) if header else None
    return _Head(request_line[1].decode(), path, address)


def _host_of_request(connection: _Connection, head: _Head) -> str | None:
    """Return the model host that a request goes to: the one that it names, or else that of its connection."""
    if head.address is not None and hosts.serves_models(*head.address):
        return head.address[0]
    return connection.host


def _sending_library() -> str | None:
    """Return the outermost library on the stack that we have an instrumentor for. It decides for those that it uses."""
    library = None
    for module in modules_on_the_stack():
        if module in IN_PROCESS_SERVERS:
            break
        library = SENDING_MODULES.get(module, library)
    return library


_PATCHES = Patches({TRIO_SEND: _write_on_trio})
