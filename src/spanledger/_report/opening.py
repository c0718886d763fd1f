"""Opens a trace file, plain or gzip, and reads it as UTF-8, by lines or by blocks."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader, TextIOWrapper
from pathlib import Path

MAX_LINE = 32 * 2**20  # A line of more bytes is not decoded in one piece.
BLOCK_BYTES = 2**18
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)

_HEAD_BYTES = 4096
_LINES_BETWEEN_PROGRESS = 256
_GZIP_SIGNATURE = b"\x1f\x8b"
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_RUN_OF_NULS = re.compile(rb"\x00+")


class _Utf16AsUtf8:
    """A file in UTF-16, as Windows PowerShell's `>` writes it, that reads as UTF-8."""

    def __init__(self, content: BufferedReader | gzip.GzipFile) -> None:
        self._text = TextIOWrapper(content, "utf-16", errors="replace")

    def read1(self, size: int) -> bytes:
        return self._text.read(size).encode()

    def readline(self, size: int) -> bytes:
        return self._text.readline(size).encode()


class OpenTraceFile:
    """A trace file that is being read. `head` has the first bytes of its text.

    Now and then, `advance` is called with the number of bytes that have been read since its last call.
    """

    def __init__(self, raw: BufferedReader, advance: Callable[[int], None]) -> None:
        self._raw = raw
        self._advance = advance
        self._reported_bytes = 0

        unpacked: BufferedReader | gzip.GzipFile = raw
        if raw.peek().startswith(_GZIP_SIGNATURE):
            unpacked = gzip.GzipFile(fileobj=raw)
        self.head = unpacked.peek(_HEAD_BYTES)[:_HEAD_BYTES]

        self._content: BufferedReader | gzip.GzipFile | _Utf16AsUtf8 = unpacked
        if self.head.startswith(_UTF_16_MARKS):
            self.head = self.head.decode("utf-16", "replace").encode()
            self._content = _Utf16AsUtf8(unpacked)

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its number. Of a long line, yield only the start, for `finish_line` or `blocks`."""
        read_line = partial(self._content.readline, BLOCK_BYTES)
        for number, line in enumerate(iter(read_line, b""), 1):
            if number % _LINES_BETWEEN_PROGRESS == 0:
                self._report_progress()
            yield number, line
        self._report_progress()

    def finish_line(self, start: bytes) -> bytes:
        """Return the line that begins with `start`, or as much of it as shows that it is longer than `MAX_LINE`.

        A run of NUL bytes counts as one byte, as a rotation can leave a whole file's length of them.
        """
        pieces = []
        length = 0
        piece = start
        while piece:
            if b"\0" in piece:
                piece = _RUN_OF_NULS.sub(b"\0", piece)
            pieces.append(piece)
            length += len(piece)
            if piece.endswith(b"\n") or length > MAX_LINE:
                break
            piece = self._content.readline(BLOCK_BYTES)

        self._report_progress()
        return b"".join(pieces)

    def blocks(self, start: bytes) -> Iterator[bytes]:
        """Yield `start`, which has been read already, and then the rest of the file, in blocks."""
        for offset in range(0, len(start), BLOCK_BYTES):
            yield start[offset : offset + BLOCK_BYTES]
        for block in iter(partial(self._content.read1, BLOCK_BYTES), b""):
            self._report_progress()
            yield block

    def _report_progress(self) -> None:
        if self._raw.seekable():
            position = self._raw.tell()
            self._advance(position - self._reported_bytes)
            self._reported_bytes = position


@contextmanager
def open_trace_file(path: Path, advance: Callable[[int], None] = lambda size: None) -> Iterator[OpenTraceFile]:
    with path.open("rb", buffering=BLOCK_BYTES) as raw:
        assert isinstance(raw, BufferedReader)
        yield OpenTraceFile(raw, advance)
