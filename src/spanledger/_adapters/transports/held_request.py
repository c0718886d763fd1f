"""Keeps a request of `http.client` off the wire until its body is known, so that a budget can judge it and refuse it.

A connection writes the headers first, and then the body in any number of pieces, from bytes, a file or an iterator.
We stand in for its socket meanwhile. So the library reads the app's body as it always does, and we only see the bytes.
"""

import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from ..formats.json_values import Json
from .outgoing import MAX_REQUEST_BYTES, parse_request_body
from .wire_body import ChunkedWireBody, WireBody

Send = Callable[[Any, Json | None, Callable[[], None]], None]
"""A function of the connection, the body's fields if they are known, and a function that does the writing."""
SendHeaders = Callable[[Callable[[bytes], None], bytes], None]
"""A function that writes a request's headers. It is given the function that writes to the socket, and their bytes."""

_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length:\s*(\d{1,18})", re.IGNORECASE)
_IS_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[^\r]*chunked", re.IGNORECASE)
_EXPECTS_AN_ANSWER = re.compile(rb"\r\nexpect:", re.IGNORECASE)

# An app that calls one of these on the socket itself needs all that it wrote before to have left.
_DIRECT_USES = ("send", "sendfile", "sendmsg", "write", "recv", "recv_into", "read", "makefile", "fileno", "shutdown")


class HeldRequest:
    """A stand-in for a connection's socket. It collects one request, gives it to `send`, and puts the socket back."""

    def __init__(self, connection: Any, send: Send) -> None:
        self._connection = weakref.ref(connection)  # The connection refers to us, and must still close when dropped.
        self._socket = connection.sock  # This is None until the connection is made.
        self._send = send
        self._send_headers: SendHeaders | None = None
        self._is_holding = True
        self._written: list[bytes] = []
        self._written_bytes = 0
        self._wire_body: WireBody | None = None  # This is set once the headers have been written.
        self._content = bytearray()

    def __getattr__(self, name: str) -> Any:
        if name in _DIRECT_USES:
            self.release()
        return getattr(self._socket, name)

    def sendall(self, data: Any, *flags: int) -> None:
        if not self._is_holding:
            self._socket.sendall(data, *flags)
            return

        # The app may use its buffer again. For what is no buffer, `http.client` counts on the `TypeError`.
        piece = data if isinstance(data, bytes) else memoryview(data).tobytes()
        self._written.append(piece)
        self._written_bytes += len(piece)
        if self._written_bytes > MAX_REQUEST_BYTES or not self._is_more_awaited(piece):
            self.release()

    def close(self) -> None:
        """Close the socket. A request that is still held was never finished, and is dropped."""
        self._is_holding = False
        if self._socket is not None:
            self._socket.close()

    def send_headers_with(self, send_headers: SendHeaders) -> None:
        """Have this function write the headers, which it can then change once the request's call has begun."""
        self._send_headers = send_headers

    def headers_ended(self) -> None:
        """Make the connection if the request is still held, as the app counts on having one after `endheaders`."""
        connection = self._connection()
        if connection is None or not self._is_holding:
            return
        if not self._written:  # A subclass or a mock sends in some other way, which needs no socket.
            self._is_holding = False
            connection.sock = self._socket
            return
        if self._socket is not None:
            return

        connection.sock = None
        try:
            connection.connect()
        except BaseException as error:
            self._is_holding = False
            self._send(connection, None, partial(_raise, error))
        else:
            self._socket = connection.sock
            connection.sock = self

    def release(self) -> None:
        """Put the socket back, and have what was written so far sent. A budget's refusal is raised from here."""
        connection = self._connection()
        if connection is None or not self._is_holding:
            return
        self._is_holding = False
        connection.sock = self._socket

        fields = parse_request_body(self._content)
        is_whole = self._wire_body is not None and self._wire_body.is_complete
        if not (fields or is_whole):
            fields = None
        self._content = bytearray()
        self._send(connection, fields, partial(self._write, connection))

    def _is_more_awaited(self, piece: bytes) -> bool:
        """Read the next piece of the request, and return whether to wait for more of it."""
        if self._wire_body is None:
            headers, _, piece = piece.partition(b"\r\n\r\n")
            self._wire_body = _wire_body_after(headers)
            if _EXPECTS_AN_ANSWER.search(headers):  # The body is written only once the server has asked for it.
                return False

        self._content += self._wire_body.feed(piece)
        if self._wire_body.is_complete:
            return False

        # An upload of unknown length, such as live audio, must not be delayed. JSON is of no use until it is whole.
        is_json = bytes(self._content[:64]).lstrip()[:1] in (b"", b"{")
        return is_json or not isinstance(self._wire_body, ChunkedWireBody)

    def _write(self, connection: Any) -> None:
        pieces = self._written
        self._written = []
        if connection.sock is None:
            connection.connect()
        self._socket = connection.sock
        if pieces and self._send_headers:
            self._send_headers(self._socket.sendall, pieces.pop(0))
        for piece in pieces:
            self._socket.sendall(piece)


def _wire_body_after(headers: bytes) -> WireBody:
    """Return the body that a request's headers announce."""
    if _IS_CHUNKED.search(headers):
        return ChunkedWireBody()
    length = _CONTENT_LENGTH.search(headers)
    return WireBody(int(length[1]) if length else 0)


def _raise(error: BaseException) -> NoReturn:
    raise error
