"""Follows a feed: a file to which the app's processes append lines, for the command to print as they come.

A file never makes a writer wait, as a pipe would when the command's own output is slow.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._support import contained

ROTATE_AT_BYTES = 8 << 20
_POLL_S = 0.05
_BATCH_BYTES = 1 << 16
_PRINTING = contained("print what the app's processes report")

Consumer = Callable[[list[bytes]], None]


@contextmanager
def followed(path: Path, consume: Consumer) -> Iterator[None]:
    """Pass the feed's new lines to `consume`, soon after they come and at the latest as the block ends.

    `consume` is also called with no lines at each poll, so that it can do what it has put off.
    """
    feed = _Feed(path)
    ended = threading.Event()

    def poll() -> None:
        with _PRINTING, suppress(OSError):  # The terminal may be gone, which must not end the run.
            feed.read(consume)

    def watch() -> None:
        while not ended.wait(_POLL_S):
            poll()

    thread = threading.Thread(target=watch, name="spanledger-feed", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        poll()
        feed.close()


class _Feed:
    """The reader of a feed. It replaces a file that has grown large, so that a long run does not fill the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._current = _Tail(path)
        self._previous: _Tail | None = None  # A writer may have opened this file just before it was replaced.

    def read(self, consume: Consumer) -> None:
        """Pass on the lines that have come since the last call."""
        for tail in (self._previous, self._current):
            if tail is not None:
                for lines in tail.new_lines():
                    consume(lines)
        consume([])

        if self._current.position >= ROTATE_AT_BYTES:
            self._rotate()

    def close(self) -> None:
        self._current.close()
        if self._previous is not None:
            self._previous.close()

    def _rotate(self) -> None:
        """Put an empty file in the feed's place. Windows refuses that for an open file, so there the feed grows."""
        empty = self._path.with_suffix(".new")
        empty.touch()
        shutil.copymode(self._path, empty)
        os.replace(empty, self._path)

        if self._previous is not None:
            self._previous.close()
        self._previous = self._current
        self._current = _Tail(self._path)


class _Tail:
    """An open file, of which each whole line is read once."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.position = 0

    def new_lines(self) -> Iterator[list[bytes]]:
        """Yield the lines that are in the file now and have not been read, in batches."""
        size = os.fstat(self._file.fileno()).st_size
        while self.position < size:
            self._file.seek(self.position)
            lines = self._file.readlines(_BATCH_BYTES)
            if lines and not lines[-1].endswith(b"\n"):  # Its writer has yet to finish it.
                lines.pop()
            if not lines:
                return
            self.position += sum(map(len, lines))
            yield lines

    def close(self) -> None:
        self._file.close()
