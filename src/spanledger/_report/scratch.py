"""Provides temporary SQLite databases for data that would not fit in memory."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .bad_input import BadInput

if TYPE_CHECKING:
    from sqlite3 import Connection

_PRAGMAS = "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;"


def database(schema: str) -> "Connection":
    """Open a private database in the temporary directory. SQLite removes its file however the process ends."""
    import sqlite3  # Imported here, so that a receipt works on a Python that was built without SQLite.

    connection = sqlite3.connect("")
    connection.executescript(f"{_PRAGMAS} {schema}")
    return connection


class TimedRows:
    """Encoded rows that come in any order, and leave in the order of time. They wait in a temporary database."""

    def __init__(self) -> None:
        self._disk = database("CREATE TABLE rows (start INTEGER, row BLOB)")

    def add(self, start: int, row: bytes) -> None:
        self._disk.execute("INSERT INTO rows VALUES (?, ?)", (start, row))

    def in_order(self, skip: int = 0) -> Iterator[bytes]:
        """Yield the rows in the order of time, without the first `skip`."""
        for (row,) in self._disk.execute("SELECT row FROM rows ORDER BY start, rowid LIMIT -1 OFFSET ?", [skip]):
            yield row

    def close(self) -> None:
        self._disk.close()


def raise_if_disk_error(error: object) -> None:
    """Raise `BadInput` if `error` is the failure of a temporary database, such as a full disk."""
    if "sqlite3" in sys.modules and isinstance(error, sys.modules["sqlite3"].OperationalError):
        raise BadInput(f"cannot use the temporary directory: {error}. TMPDIR names another.") from None
