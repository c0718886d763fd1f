"""Disk for what would not fit in memory."""

import sys
from typing import TYPE_CHECKING

from .bad_input import BadInput

if TYPE_CHECKING:
    from sqlite3 import Connection


def database(schema: str) -> "Connection":
    """A private file in the temporary directory, which SQLite removes however the process ends."""
    import sqlite3  # Only here, so that a receipt works on a Python that was built without it.

    connection = sqlite3.connect("")
    connection.executescript(
        f"PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000; {schema}"
    )
    return connection


def explain(error: object) -> None:
    """Raises `BadInput` in place of such a database's error, as for a full disk."""
    if "sqlite3" in sys.modules and isinstance(error, sys.modules["sqlite3"].OperationalError):
        raise BadInput(f"cannot use the temporary directory: {error}. TMPDIR names another.") from None
