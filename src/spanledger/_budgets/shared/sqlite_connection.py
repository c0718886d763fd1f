"""A connection to the SQLite file that notices when the files at its path are no longer those that it has open.

SQLite keeps two side files beside a database: the -wal, which holds the latest transactions until a checkpoint copies
them into the database, and the -shm, which is the -wal's index.
"""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from typing import NamedTuple

from . import sqlite_layout as layout
from . import sqlite_locks as locks
from .sqlite_layout import DatabaseHeader

_FOR_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_PRIMARY_CODE_MASK = 0xFF  # An extended result code of SQLite's has the primary code in its lowest byte.


class Disturbed(Exception):
    """Something has removed, replaced or damaged the files."""


class _SidePaths(NamedTuple):
    """The paths of a database's side files."""

    wal: str
    shm: str

    @classmethod
    def of(cls, database: str) -> "_SidePaths":
        return cls(wal=f"{database}-wal", shm=f"{database}-shm")


class OpenDatabase:
    """The database, its -wal and its -shm, as this process has them open. Use it under the `TransactionLock`."""

    db: sqlite3.Connection
    _database_status: os.stat_result  # as it was when its generation was last checked
    _side_statuses: dict[str, os.stat_result]  # by path, as they were last seen

    def __init__(self, path: str) -> None:
        self._path = path
        self._side_paths = _SidePaths.of(path)
        self._descriptors: list[int] = []  # those that hold our read locks, with the database's first
        try:
            self._open()
        except BaseException:
            self.abandon()
            raise

    def is_current(self) -> bool:
        """Return whether the connection may still be used. Raise `Disturbed` if the database is another one now."""
        try:
            status = os.stat(self._path)
        except PermissionError:  # The process has given up its rights, and can only go on with what it has open.
            return True

        known = self._database_status
        if status.st_ino != known.st_ino:
            raise Disturbed("the file was replaced")
        is_unchanged = status.st_mtime_ns == known.st_mtime_ns and status.st_size == known.st_size

        if not self._has_current_side_files():
            if is_unchanged and not os.path.exists(self._side_paths.wal):
                self._checkpoint()  # Only a process that has the removed -wal open can still save what was in it.
            return False

        if not is_unchanged:  # Either a checkpoint has changed it, or a backup was copied over it.
            self._check_generation()
            self._database_status = status
        return True

    def close(self) -> None:
        """Close a current connection. SQLite removes the -wal and the -shm if nobody else has them open."""
        if self.db.total_changes:
            self._checkpoint()  # If the -wal were lost later, no living worker would restore this worker's spend.
        self._close_descriptors()
        self.db.close()

    def abandon(self) -> None:
        """Close the connection without writing to the files or removing any.

        On Linux our own read locks keep SQLite from doing either, so they are released last.
        """
        if hasattr(self, "db"):
            if sys.version_info >= (3, 12):
                with suppress(sqlite3.Error):
                    self.db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            self.db.close()
        self._close_descriptors()

    def _open(self) -> None:
        wal, shm = self._side_paths
        has_wal = os.path.exists(wal)
        has_shm = os.path.exists(shm)
        if not _header_at(self._path).uses_wal:
            if has_wal or has_shm:
                raise Disturbed("the -wal or the -shm is left from another file")
            _set_up(self._path)
        elif has_shm and not has_wal:
            raise Disturbed("the -wal was removed")

        self._database_status = self._hold_read_lock(self._path, locks.IN_DATABASE)
        self.db = layout.connect(self._path)
        layout.check_owner(self.db)
        self.db.execute("PRAGMA synchronous = NORMAL")  # A power cut can lose the last calls, but not harm the file.
        self.db.execute("PRAGMA wal_autocheckpoint = 2000")  # This many pages are about 500 calls.

        wal_status = os.stat(wal)
        shm_status = self._hold_read_lock(shm, locks.IN_SHM)
        self._side_statuses = {wal: wal_status, shm: shm_status}
        self._check_generation(complete_schema=True)

    def _checkpoint(self) -> None:
        self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _hold_read_lock(self, path: str, locked: locks.ByteRange) -> os.stat_result:
        """Open a file and mark it as in use until this connection closes, and return the file's status."""
        descriptor = os.open(path, _FOR_READING)
        self._descriptors.append(descriptor)
        locks.mark_in_use(descriptor, locked)
        return os.fstat(descriptor)

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _has_current_side_files(self) -> bool:
        """Return whether the -wal and the -shm at the path are still those that the connection has open.

        A file that has shrunk is not current either, as reading the mapped -shm past its end would kill the process.
        """
        for path in self._side_paths:
            try:
                status = os.stat(path)
            except FileNotFoundError:
                return False
            known = self._side_statuses[path]
            if status.st_ino != known.st_ino or status.st_size < known.st_size:
                return False
            self._side_statuses[path] = status
        return True

    def _check_generation(self, *, complete_schema: bool = False) -> None:
        """Raise `Disturbed` unless the -wal belongs to the database, and otherwise keep it one generation ahead."""
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            header = DatabaseHeader.read(self._descriptors[0])
            if not (header.uses_wal and layout.wal_belongs(self.db, header)):
                raise Disturbed("the file was overwritten")
            if complete_schema:
                layout.complete_schema(self.db)
            layout.keep_wal_ahead(self.db, header)


def is_ours(path: str) -> bool:
    """Return whether the file at a path is our database, or is blank or missing."""
    return _header_at(path).is_ours


def repair(path: str) -> None:
    """Replace the database with a copy of what it holds without its -wal, or with an empty one if it is damaged.

    The result is a new file, so that whoever still has the old one open can neither lock it nor write to it. A damaged
    database is kept beside it, with `-damaged` after its name.
    """
    descriptor, copy = tempfile.mkstemp(dir=os.path.dirname(path), prefix=f"{os.path.basename(path)}-new")
    try:
        with open(descriptor, "wb") as target, suppress(FileNotFoundError), open(path, "rb") as source:
            locks.copy_access(path, descriptor)
            shutil.copyfileobj(source, target)

        is_sound = _is_sound(copy)
        if not is_sound:
            os.truncate(copy, 0)
        _set_up(copy)

        for side_path in _SidePaths.of(path):
            with suppress(FileNotFoundError):
                os.remove(side_path)
        if not is_sound:
            os.replace(path, f"{path}-damaged")
            os.replace(copy, path)
        elif os.path.exists(path):
            os.replace(copy, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(copy)


def is_busy(error: Exception) -> bool:
    """Return whether an error means only that another process has a lock."""
    if isinstance(error, locks.Busy):
        return True
    primary_code = _code_of(error) & _PRIMARY_CODE_MASK
    return primary_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def is_damage(error: Exception) -> bool:
    """Return whether an error means that the file is cut short, corrupt or no database."""
    code = _code_of(error)
    if code == sqlite3.SQLITE_IOERR_SHORT_READ:
        return True
    primary_code = code & _PRIMARY_CODE_MASK
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _header_at(path: str) -> DatabaseHeader:
    """Return the header of the database at a path. A missing file is taken for a blank one."""
    try:
        with open(path, "rb", buffering=0) as file:
            return DatabaseHeader.read(file.fileno())
    except FileNotFoundError:
        return DatabaseHeader(is_ours=True, uses_wal=False, generation=0)


def _set_up(path: str) -> None:
    try:
        with closing(layout.connect(path)) as db:
            layout.set_up(db)
    except sqlite3.OperationalError as error:
        if is_busy(error) and is_ours(path):  # Waiting would not help, as idle workers keep their locks for ever.
            raise Disturbed("the file was overwritten") from error
        raise


def _is_sound(path: str) -> bool:
    """Return whether a database passes SQLite's quick check."""
    try:
        with closing(layout.connect(path)) as db:
            (outcome,) = db.execute("PRAGMA quick_check(1)").fetchone()
            return bool(outcome == "ok")
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            return False
        raise
