"""Runs a command on a real pseudo-terminal, and works out what a VT102 would show."""

import os
import re
import select
import sys
from contextlib import contextmanager

import pytest
from cli_apps import DEADLINE_S, started

_TOKEN = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x1b.|.", re.DOTALL)
# This makes the terminal the command's controlling terminal, as a shell's is.
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


class Screen:
    """A terminal's rows, with those that have scrolled off. A sequence that it does not know fails the test."""

    def __init__(self, output, *, rows, columns):
        self._columns = columns
        self._scrolled_off = []
        self._rows = [[] for _ in range(rows)]
        self._row = 0
        self._column = 0
        self._saved = None
        for token in _TOKEN.findall(output):
            self._take(token)

    @property
    def lines(self):
        text = "\n".join("".join(row) for row in self._scrolled_off + self._rows)
        return text.rstrip().splitlines()

    def _take(self, token):
        match token:
            case "\r":
                self._column = 0
            case "\n" | "\x1bD":
                self._down()
            case "\x1b[A":
                self._row = max(self._row - 1, 0)
            case "\x1b7":
                self._saved = (self._row, self._column)
            case "\x1b8":
                self._row, self._column = self._saved
            case "\x1b[L":
                self._rows.insert(self._row, [])
                assert not self._rows.pop(), "a row was pushed off the screen"
            case _ if not re.fullmatch(r"\x1b\[[\d;]*m", token):
                assert token.isprintable(), token
                self._put(token)

    def _down(self):
        if self._row + 1 < len(self._rows):
            self._row += 1
        else:
            self._scrolled_off.append(self._rows.pop(0))
            self._rows.append([])

    def _put(self, character):
        if self._column == self._columns:
            self._column = 0
            self._down()
        row = self._rows[self._row]
        row += " " * (self._column + 1 - len(row))
        row[self._column] = character
        self._column += 1


class Terminal:
    """The user's side of a pseudo-terminal."""

    def __init__(self, descriptor, rows, columns):
        self._descriptor = descriptor
        self._size = {"rows": rows, "columns": columns}
        self._output = b""

    @property
    def output(self):
        return self._output.decode(errors="replace")

    @property
    def lines(self):
        return Screen(self.output, **self._size).lines

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def wait_for(self, text):
        while text not in self.output:
            assert self._read(), self.output

    def wait_for_the_end(self):
        while self._read():
            pass

    def _read(self):
        assert select.select([self._descriptor], [], [], DEADLINE_S)[0], self.output
        try:
            data = os.read(self._descriptor, 1 << 16)
        except OSError:  # Linux reports the end so.
            return False
        self._output += data
        return bool(data)


@contextmanager
def on_a_terminal(*command, rows=24, columns=120, env=None):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (rows, columns))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = {"TERM": "xterm", **(env or {})}
    try:
        with started(sys.executable, "-c", _TAKE_TERMINAL, *command, env=env, **streams):
            os.close(theirs)
            yield Terminal(ours, rows, columns)
    finally:
        os.close(ours)
