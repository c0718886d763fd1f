"""Disk for what would not fit in memory."""

from typing import TYPE_CHECKING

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
