"""Defines what is in the SQLite file: the marks that identify it as ours, its tables and its generation.

SQLite cannot tell whether a -wal file belongs to the database beside it, and corrupts a restored backup with one that
does not. So the database's header holds a number that we call its generation. We raise the generation after each
checkpoint, which leaves the -wal exactly one ahead of its database.
"""

import os
import sqlite3
from typing import NamedTuple

APPLICATION_ID = int.from_bytes(b"SpLg")
VERSION = 1

ACCOUNT_COLUMNS = "name, per, period, key"
"""The columns that name an account. `period` holds the budget's window."""
COUNTER_COLUMNS = f"{ACCOUNT_COLUMNS}, start"
"""The columns that name a counter."""

_TYPED_ACCOUNT_COLUMNS = "name TEXT, per TEXT, period TEXT, key TEXT"
_TABLES = {
    "counters": (
        f"{_TYPED_ACCOUNT_COLUMNS}, start INTEGER, used TEXT, changes INTEGER, refused TEXT, terms TEXT, alerted TEXT, "
        f"reservations TEXT, expires REAL, PRIMARY KEY ({COUNTER_COLUMNS})"
    ),
    "overrides": (
        f"{_TYPED_ACCOUNT_COLUMNS}, dimension TEXT, max TEXT, expires REAL, PRIMARY KEY ({ACCOUNT_COLUMNS}, dimension)"
    ),
    "claims": "id TEXT, part TEXT, value TEXT, expires REAL, PRIMARY KEY (id, part)",
    # Earlier releases know only the tables above, and need their columns to stay as they are.
    "writers": (
        f"{_TYPED_ACCOUNT_COLUMNS}, start INTEGER, writer TEXT, spent TEXT, stated_at INTEGER, kept_until INTEGER, "
        f"PRIMARY KEY ({COUNTER_COLUMNS}, writer)"
    ),
    "documents": "id TEXT PRIMARY KEY, expires REAL",
    "document_fields": "id TEXT, name TEXT, value TEXT, PRIMARY KEY (id, name)",
    "sweeps": "id INTEGER PRIMARY KEY, uptime INTEGER, age INTEGER, date REAL, date_age INTEGER, passed REAL",
}
# This is a trigger so that it also runs when an earlier release sweeps. `REPLACE` does not fire it.
_DELETE_WRITERS_WITH_COUNTER = f"""
    CREATE TRIGGER IF NOT EXISTS writers_go_with_counter AFTER DELETE ON counters BEGIN
        DELETE FROM writers WHERE ({COUNTER_COLUMNS}) = (old.name, old.per, old.period, old.key, old.start);
    END"""

# No field of the header is free, so the generation lies in the upper bits of the schema's change counter.
_GENERATION_STEP = 1 << 10
_GENERATION_COUNT = 1 << 21

# These are parts of the header, as SQLite's file format defines them.
_HEADER_SIZE = 100
_MAGIC = b"SQLite format 3\0"
_WRITE_VERSION_BYTES = slice(18, 19)
_SCHEMA_CHANGES_BYTES = slice(40, 44)
_APPLICATION_ID_BYTES = slice(68, 72)
_WAL_WRITE_VERSION = b"\2"


class DatabaseHeader(NamedTuple):
    """What the database file itself says, without its -wal."""

    is_ours: bool  # also true of a blank file, which is nobody's yet
    uses_wal: bool
    generation: int

    @classmethod
    def read(cls, descriptor: int) -> "DatabaseHeader":
        os.lseek(descriptor, 0, os.SEEK_SET)
        data = os.read(descriptor, _HEADER_SIZE)

        is_database = data.startswith(_MAGIC)
        schema_changes = int.from_bytes(data[_SCHEMA_CHANGES_BYTES])
        is_blank = not data or (is_database and not schema_changes)
        return cls(
            is_ours=is_blank or int.from_bytes(data[_APPLICATION_ID_BYTES]) == APPLICATION_ID,
            uses_wal=is_database and data[_WRITE_VERSION_BYTES] == _WAL_WRITE_VERSION,
            generation=schema_changes // _GENERATION_STEP,
        )


def connect(path: str) -> sqlite3.Connection:
    """Return a connection that never waits for a lock, as SQLite's own waiting would hold up every greenlet."""
    # Tracers wrap `sqlite3.connect`, and the app's tracer would then export a span for each of our statements.
    return sqlite3.Connection(path, timeout=0, isolation_level=None, check_same_thread=False)


def check_owner(db: sqlite3.Connection) -> None:
    """Raise `sqlite3.DatabaseError` unless the database is empty, or is ours and of the version that we read."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application_id, version, table_count = db.execute(query).fetchone()
    if not application_id and not table_count:
        return
    if application_id != APPLICATION_ID:
        raise sqlite3.DatabaseError("the file is another program's database. Give spanledger one of its own")
    if version != VERSION:
        raise sqlite3.DatabaseError(f"the file has version {version}, and this release reads only {VERSION}")


def complete_schema(db: sqlite3.Connection) -> None:
    """Add whatever tables and marks the database lacks. The caller has begun a transaction."""
    for name, columns in _TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns}) WITHOUT ROWID")
    db.execute(_DELETE_WRITERS_WITH_COUNTER)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def set_up(db: sqlite3.Connection) -> None:
    """Make a database that nobody else has open ready for use, with a generation unlike any other file's."""
    db.execute("PRAGMA page_size = 2048")  # A new file gets small pages, as each transaction writes two whole ones.
    check_owner(db)
    with db:
        db.execute("BEGIN IMMEDIATE")
        complete_schema(db)
        _set_generation(db, int.from_bytes(os.urandom(4)))
    db.execute("PRAGMA journal_mode = WAL")


def wal_belongs(db: sqlite3.Connection, header: DatabaseHeader) -> bool:
    """Return whether the -wal continues the database that has this header."""
    ahead_by = (_generation(db) - header.generation) % _GENERATION_COUNT
    return ahead_by <= 1


def keep_wal_ahead(db: sqlite3.Connection, header: DatabaseHeader) -> None:
    """Raise the generation in the -wal, if a checkpoint has brought the database level with it."""
    if _generation(db) == header.generation:
        _set_generation(db, header.generation + 1)


def _generation(db: sqlite3.Connection) -> int:
    """Return the generation that a connection sees, which includes the changes in the -wal."""
    (schema_changes,) = db.execute("PRAGMA schema_version").fetchone()
    return int(schema_changes) // _GENERATION_STEP


def _set_generation(db: sqlite3.Connection, generation: int) -> None:
    schema_changes = (generation % _GENERATION_COUNT) * _GENERATION_STEP + 1
    db.execute(f"PRAGMA schema_version = {schema_changes}")
