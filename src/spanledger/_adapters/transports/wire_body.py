"""Finds the body of an HTTP/1.1 message, and its end, in the bytes that follow the headers on the wire."""

import re

_CHUNK_SIZE = re.compile(rb"\s*([0-9a-fA-F]+)\s*(?:;|$)")
_MAX_LINE_BYTES = 1 << 16


class WireBody:
    """A body that has a known length, or else lasts until its connection closes."""

    def __init__(self, length: int | None) -> None:
        self._bytes_left = length
        self.is_complete = length == 0
        self.lasts_until_close = length is None

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes from the wire, and return those of them that are the body's."""
        if self._bytes_left is None:
            return data
        content = data[: self._bytes_left]
        self._bytes_left -= len(content)
        self.is_complete = self._bytes_left == 0
        return content


class ChunkedWireBody(WireBody):
    """A body with `Transfer-Encoding: chunked`. If the chunks are malformed, it gives no more and never completes."""

    def __init__(self) -> None:
        self.is_complete = False
        self.lasts_until_close = False
        self._left_in_chunk = 0
        self._partial_line = b""
        self._is_in_trailer = False
        self._is_malformed = False

    def feed(self, data: bytes) -> bytes:
        pieces = []
        position = 0
        while position < len(data) and not (self.is_complete or self._is_malformed):
            if self._left_in_chunk:
                piece = data[position : position + self._left_in_chunk]
                pieces.append(piece)
                self._left_in_chunk -= len(piece)
                position += len(piece)
                continue

            line_end = data.find(b"\n", position)
            if line_end < 0:
                self._partial_line += data[position:]
                self._is_malformed = len(self._partial_line) > _MAX_LINE_BYTES
                break
            line = self._partial_line + data[position:line_end]
            self._partial_line = b""
            self._read_line(line.strip())
            position = line_end + 1
        return b"".join(pieces)

    def _read_line(self, line: bytes) -> None:
        """Read a line outside the chunks: a chunk's size, the line end after a chunk, or part of the trailer."""
        if self._is_in_trailer:
            self.is_complete = not line
            return
        if not line:
            return

        match = _CHUNK_SIZE.match(line)
        if match is None:
            self._is_malformed = True
            return
        self._left_in_chunk = int(match[1], 16)
        self._is_in_trailer = self._left_in_chunk == 0
