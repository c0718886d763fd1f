"""Closes SQLite's connections at exit, and before a fork. In a child, the parent's locks could corrupt the file."""

import atexit
from typing import Protocol

from ..._support.lock import RLock


class _Closable(Protocol):
    """An open SQLite file."""

    def close(self) -> None: ...


GATE = RLock()
"""The lock that is held while a connection is used or closed, and across a fork. Neither ever takes `LOCK`."""

open_files: set[_Closable] = set()
"""The files that have been used since they were last closed. Use it under `GATE`."""


def close_all() -> None:
    """Acquire `GATE` and close every file, before a fork. The caller releases `GATE` after the fork.

    Each file is opened again when it is next used.
    """
    GATE.acquire()
    _close_files()


# This is registered on import, so that it runs after the exit handlers that still use a store.
@atexit.register
def _close_at_exit() -> None:
    if GATE.acquire(timeout=1):
        try:
            _close_files()
        finally:
            GATE.release()


def _close_files() -> None:
    for file in list(open_files):
        file.close()
