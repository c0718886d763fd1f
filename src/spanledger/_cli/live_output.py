"""Writes the lines of `--live` to stderr, without disturbing what the app writes to the same terminal.

The app keeps the real terminal, so we never see its output, and cannot know whether it is in the middle of a line. So
each of our rows is inserted above the row that the cursor is on. A half-written answer, a progress bar or a prompt
moves down by one row, and the cursor moves with it.
"""

import os
import sys
from collections import deque
from contextlib import suppress

from rich.console import Console
from rich.text import Text

from .._report.wording import printable

_STDERR = 2
_PREFIX = "spanledger: "
_MAX_HELD_LINES = 1000
_USUAL_COLUMNS = 80

# These are VT102's sequences, which every terminal emulator has.
_DOWN = "\x1bD"  # Unlike a newline, it keeps the column. It scrolls if the cursor is on the last row.
_UP = "\x1b[A"
_SAVE_CURSOR = "\x1b7"  # It saves the app's colours too.
_RESTORE_CURSOR = "\x1b8"
_INSERT_ROW = "\x1b[L"
_PLAIN = "\x1b[0m"
_FAINT = "\x1b[2m"


class LiveOutput:
    """The command's stderr, to which it writes plain lines unless that is a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._is_terminal = sys.platform != "win32" and os.isatty(_STDERR) and not self._console.is_dumb_terminal
        self._held: deque[str] = deque(maxlen=_MAX_HELD_LINES)

    def write(self, lines: list[str]) -> None:
        """Write some lines. While the app draws on the whole screen, the latest are held for a later call."""
        texts = [self._escape(_PREFIX + line) for line in lines]
        if not self._is_terminal:
            for text in texts:
                self._send(text + "\n")
            return

        if not texts and not self._held:
            return
        if _is_screen_taken():
            self._held.extend(texts)
        else:
            self._insert(texts)

    def close(self) -> None:
        """Write the lines that are still held."""
        with suppress(OSError):  # The terminal is gone.
            self._insert([])

    def _insert(self, texts: list[str]) -> None:
        """Insert the held lines and then these above the cursor's row."""
        texts = [*self._held, *texts]
        self._held.clear()
        for text in texts:
            # The terminal keeps one write in one piece, so the app cannot write while the cursor is away.
            self._send("".join(map(_inserted, self._rows_of(text))))

    def _rows_of(self, text: str) -> list[str]:
        """Break a line into rows. A row that the terminal wrapped by itself would run over the app's."""
        columns = os.get_terminal_size(_STDERR).columns or _USUAL_COLUMNS
        rows = Text(text).wrap(self._console, max(columns - 1, 2), overflow="fold")
        return [row.plain.rstrip() for row in rows]

    def _escape(self, text: str) -> str:
        """Spell out control characters, and the characters that stderr cannot encode."""
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)

    def _send(self, text: str) -> None:
        data = text.encode(self._console.encoding)
        while data:
            written = os.write(_STDERR, data)
            data = data[written:]


def _inserted(row: str) -> str:
    """Return the text that puts a row above the cursor's row, and leaves the cursor where it was in that row."""
    make_room = _DOWN + _UP
    style = "" if os.environ.get("NO_COLOR") else _FAINT
    return f"{make_room}{_SAVE_CURSOR}{_PLAIN}{_INSERT_ROW}\r{style}{row}{_PLAIN}{_RESTORE_CURSOR}{_DOWN}"


def _is_screen_taken() -> bool:
    """Return whether the app draws on the whole screen. curses shows that by turning off the newline's translation."""
    import termios

    try:
        output_flags = termios.tcgetattr(_STDERR)[1]
    except termios.error:  # The terminal is gone, as the write will find.
        return False
    return not (output_flags & termios.OPOST and output_flags & termios.ONLCR)
