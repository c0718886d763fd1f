"""Opens a trace file, plain or gzip, and yields its lines."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path

MAX_LINE = 64 * 2**20  # bytes
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)

_BUFFER_BYTES = 2**18
_HEAD_BYTES = 4096
_LINES_BETWEEN_PROGRESS = 256
_GZIP_SIGNATURE = b"\x1f\x8b"
_RUN_OF_NULS = re.compile(rb"\x00+")


class OpenTraceFile:
    """A trace file that is being read. `head` has its first bytes, decompressed if the file is gzip."""

    def __init__(self, raw: BufferedReader) -> None:
        self._raw = raw
        self._content: BufferedReader | gzip.GzipFile = raw
        if raw.peek().startswith(_GZIP_SIGNATURE):
            self._content = gzip.GzipFile(fileobj=raw)
        self.head = self._content.peek(_HEAD_BYTES)[:_HEAD_BYTES]

    def lines(self, advance: Callable[[int], None]) -> Iterator[bytes | None]:
        """Yield each line, or None for a line that is too long.

        Now and then, `advance` is called with the number of bytes that have been read since its last call.
        """
        reported = 0
        read_line = partial(self._content.readline, MAX_LINE + 1)
        for number, line in enumerate(iter(read_line, b""), 1):
            if number % _LINES_BETWEEN_PROGRESS == 0 and self._raw.seekable():
                advance(self._raw.tell() - reported)
                reported = self._raw.tell()

            if len(line) <= MAX_LINE:
                yield line
            else:
                yield self._finish_long_line(line)

        if self._raw.seekable():
            advance(self._raw.tell() - reported)

    def _finish_long_line(self, start: bytes) -> bytes | None:
        """Read to the end of the line that begins with `start`. Return the line, or None if it is too long.

        A run of NUL bytes counts as one byte, as a rotation can leave a whole file's length of them.
        """
        line = bytearray()
        piece = start
        while piece:
            if len(line) <= MAX_LINE:
                line += _RUN_OF_NULS.sub(b"\0", piece)
            if piece.endswith(b"\n"):
                break
            piece = self._content.readline(MAX_LINE)

        if len(line) > MAX_LINE:
            return None
        return bytes(line)


@contextmanager
def open_trace_file(path: Path) -> Iterator[OpenTraceFile]:
    with path.open("rb", buffering=_BUFFER_BYTES) as raw:
        assert isinstance(raw, BufferedReader)
        yield OpenTraceFile(raw)
