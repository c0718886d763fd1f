"""Provides temporary SQLite databases for data that would not fit in memory."""

import sys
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


def raise_if_disk_error(error: object) -> None:
    """Raise `BadInput` if `error` is the failure of a temporary database, such as a full disk."""
    if "sqlite3" in sys.modules and isinstance(error, sys.modules["sqlite3"].OperationalError):
        raise BadInput(f"cannot use the temporary directory: {error}. TMPDIR names another.") from None
