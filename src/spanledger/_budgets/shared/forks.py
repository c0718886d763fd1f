"""Closes SQLite's connections at exit, and for a fork: in a child, the parent's locks could corrupt the file."""

import atexit
import weakref
from typing import Protocol

from ..._support.lock import RLock


class _Closes(Protocol):
    def close(self) -> None: ...


GATE = RLock()
"""Held while a connection is in use, and across a fork. The process lock is never taken under it."""

open_files: weakref.WeakSet[_Closes] = weakref.WeakSet()


def close_all() -> None:
    """Before a fork. Each opens again when it is next used."""
    GATE.acquire()
    for file in list(open_files):
        file.close()


# Registered on import, so that it runs after the exit handlers that still use a store.
@atexit.register
def _close_at_exit() -> None:
    if GATE.acquire(timeout=1):
        try:
            for file in list(open_files):
                file.close()
        finally:
            GATE.release()
