"""What is in the SQLite file: its marks, its tables and its generation."""

import os
import sqlite3
from typing import NamedTuple

APPLICATION_ID = int.from_bytes(b"SpLg")
VERSION = 1

ACCOUNT = "name, per, period, key"
COUNTER = f"{ACCOUNT}, start"

_COLUMNS = "name TEXT, per TEXT, period TEXT, key TEXT"
_TABLES = {
    "counters": f"{_COLUMNS}, start INTEGER, used TEXT, changes INTEGER, refused TEXT, terms TEXT, alerted TEXT, "
    f"reservations TEXT, expires REAL, PRIMARY KEY ({COUNTER})",
    "overrides": f"{_COLUMNS}, dimension TEXT, max TEXT, expires REAL, PRIMARY KEY ({ACCOUNT}, dimension)",
    "claims": "id TEXT, part TEXT, value TEXT, expires REAL, PRIMARY KEY (id, part)",
    # Earlier releases know only the tables above, and need their columns to stay as they are.
    "writers": f"{_COLUMNS}, start INTEGER, writer TEXT, spent TEXT, stated_at INTEGER, kept_until INTEGER, "
    f"PRIMARY KEY ({COUNTER}, writer)",
    "sweeps": "id INTEGER PRIMARY KEY, uptime INTEGER, age INTEGER, date REAL, date_age INTEGER, passed REAL",
}
# A trigger, so that it also holds when an earlier release sweeps. `REPLACE` does not fire it.
_WRITERS_GO_WITH_COUNTER = f"""
    CREATE TRIGGER IF NOT EXISTS writers_go_with_counter AFTER DELETE ON counters BEGIN
        DELETE FROM writers WHERE ({COUNTER}) = (old.name, old.per, old.period, old.key, old.start);
    END"""

# SQLite cannot tell whether a -wal belongs to the database beside it, and corrupts a restored backup with one that
# does not. So the header holds a generation. It is raised after each checkpoint, which leaves the -wal exactly one
# ahead of its database. It lies in the upper bits of the schema's change counter, as no field of the header is free.
_GENERATION = 1 << 10
_GENERATIONS = 1 << 21


class Header(NamedTuple):
    """What the database itself says, without its -wal."""

    is_ours: bool  # or nobody's yet
    uses_wal: bool
    generation: int

    @classmethod
    def read(cls, descriptor: int) -> "Header":
        os.lseek(descriptor, 0, os.SEEK_SET)
        data = os.read(descriptor, 100)
        is_database = data.startswith(b"SQLite format 3\0")
        schema_changes = int.from_bytes(data[40:44])
        is_blank = not data or (is_database and not schema_changes)
        return cls(
            is_ours=is_blank or int.from_bytes(data[68:72]) == APPLICATION_ID,
            uses_wal=is_database and data[18:19] == b"\2",
            generation=schema_changes // _GENERATION,
        )


def connect(path: str) -> sqlite3.Connection:
    """Return a connection that never waits for a lock, as SQLite's own waiting would hold up every greenlet."""
    # Not `sqlite3.connect`, which tracers wrap. The app's would export a span for each of our statements.
    return sqlite3.Connection(path, timeout=0, isolation_level=None, check_same_thread=False)


def check_owner(db: sqlite3.Connection) -> None:
    """Raise unless the database is ours, or empty."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    owner, version, tables = db.execute(query).fetchone()
    if not (owner or tables):
        return
    if owner != APPLICATION_ID:
        raise sqlite3.DatabaseError("the file is another program's database. Give spanledger one of its own")
    if version != VERSION:
        raise sqlite3.DatabaseError(f"the file has version {version}, and this release reads only {VERSION}")


def complete(db: sqlite3.Connection) -> None:
    """Add whatever the database lacks. The caller has begun a transaction."""
    for name, columns in _TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns}) WITHOUT ROWID")
    db.execute(_WRITERS_GO_WITH_COUNTER)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def set_up(db: sqlite3.Connection) -> None:
    """Make a database that nobody else has open ready for use, with a generation unlike any other file's."""
    db.execute("PRAGMA page_size = 2048")  # for a new file, as each transaction writes two whole pages
    check_owner(db)
    with db:
        db.execute("BEGIN IMMEDIATE")
        complete(db)
        _set_generation(db, int.from_bytes(os.urandom(4)))
    db.execute("PRAGMA journal_mode = WAL")


def wal_belongs(db: sqlite3.Connection, header: Header) -> bool:
    """Return whether the -wal goes on from the database with this header."""
    return (_generation(db) - header.generation) % _GENERATIONS <= 1


def keep_wal_ahead(db: sqlite3.Connection, header: Header) -> None:
    if _generation(db) == header.generation:
        _set_generation(db, header.generation + 1)


def _generation(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA schema_version").fetchone()[0]) // _GENERATION


def _set_generation(db: sqlite3.Connection, generation: int) -> None:
    db.execute(f"PRAGMA schema_version = {generation % _GENERATIONS * _GENERATION + 1}")
