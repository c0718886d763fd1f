"""A connection to the SQLite file that notices when the files at its path are no longer those that it has open."""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress

from . import sqlite_layout as layout
from . import sqlite_locks as locks
from .sqlite_layout import Header

_FOR_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Disturbed(Exception):
    """Something has removed, replaced or damaged the files."""


class OpenDatabase:
    """The database, its -wal and its -shm, as this process has them open. Use it under the `TransactionLock`."""

    db: sqlite3.Connection
    _database: os.stat_result  # as it was when its generation was last checked

    def __init__(self, path: str) -> None:
        self._path = path
        self._side_paths = _side_paths(path)
        self._descriptors: list[int] = []
        try:
            self._open()
        except BaseException:
            self.abandon()
            raise

    def is_current(self) -> bool:
        """Return whether the connection may still be used. Raise `Disturbed` if the database is another one now."""
        try:
            found = os.stat(self._path)
        except PermissionError:  # The process has given up its rights, and can only go on with what it has open.
            return True
        if found.st_ino != self._database.st_ino:
            raise Disturbed("the file was replaced")
        is_unchanged = found.st_mtime_ns == self._database.st_mtime_ns and found.st_size == self._database.st_size
        if not self._has_current_side_files():
            if is_unchanged and not os.path.exists(self._side_paths[0]):
                self.checkpoint()  # Only those who have the -wal open can still save what was in it.
            return False
        if not is_unchanged:  # by a checkpoint, or by a backup that was copied over it
            self._check_generation()
            self._database = found
        return True

    def checkpoint(self) -> None:
        self.db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def close(self) -> None:
        """Close a current connection. SQLite removes the -wal and the -shm if nobody else has them open."""
        if self.db.total_changes:
            self.checkpoint()  # No living worker would restore this one's share if the -wal were lost.
        self._close_descriptors()
        self.db.close()

    def abandon(self) -> None:
        """Close without writing to the files or removing any. On Linux our own marks of use keep SQLite from that."""
        if hasattr(self, "db"):
            if sys.version_info >= (3, 12):
                with suppress(sqlite3.Error):
                    self.db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
            self.db.close()
        self._close_descriptors()

    def _open(self) -> None:
        has_wal, has_index = map(os.path.exists, self._side_paths)
        if not _header_at(self._path).uses_wal:
            if has_wal or has_index:
                raise Disturbed("the -wal or the -shm is left from another file")
            _set_up(self._path)
        elif has_index and not has_wal:
            raise Disturbed("the -wal was removed")
        self._database = self._keep_open(self._path, locks.IN_DATABASE)
        self.db = layout.connect(self._path)
        layout.check_owner(self.db)
        self.db.execute("PRAGMA synchronous = NORMAL")  # A power cut can lose the last calls, but not harm the file.
        self.db.execute("PRAGMA wal_autocheckpoint = 2000")  # pages, which is about 500 calls
        self._side_files = [os.stat(self._side_paths[0]), self._keep_open(self._side_paths[1], locks.IN_INDEX)]
        self._check_generation(complete=True)

    def _keep_open(self, path: str, span: tuple[int, int]) -> os.stat_result:
        descriptor = os.open(path, _FOR_READING)
        self._descriptors.append(descriptor)
        locks.mark_in_use(descriptor, span)
        return os.fstat(descriptor)

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _has_current_side_files(self) -> bool:
        """A file that has shrunk is not current either: reading the mapped -shm past its end would kill the process."""
        for number, path in enumerate(self._side_paths):
            try:
                found = os.stat(path)
            except FileNotFoundError:
                return False
            known = self._side_files[number]
            if found.st_ino != known.st_ino or found.st_size < known.st_size:
                return False
            self._side_files[number] = found
        return True

    def _check_generation(self, *, complete: bool = False) -> None:
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            header = Header.read(self._descriptors[0])
            if not (header.uses_wal and layout.wal_belongs(self.db, header)):
                raise Disturbed("the file was overwritten")
            if complete:
                layout.complete(self.db)
            layout.keep_wal_ahead(self.db, header)


def is_ours(path: str) -> bool:
    return _header_at(path).is_ours


def repair(path: str) -> None:
    """Go on from what the database holds without its -wal, or from nothing if it is damaged.

    It becomes a new file, so that whoever still has the old one open can neither lock this one nor write to it.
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
        for side_path in _side_paths(path):
            with suppress(FileNotFoundError):
                os.remove(side_path)
        if not is_sound:
            os.replace(path, f"{path}-damaged")
        if os.path.exists(path) or not is_sound:
            os.replace(copy, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(copy)


def is_busy(error: Exception) -> bool:
    return isinstance(error, locks.Busy) or _code_of(error) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def is_damage(error: Exception) -> bool:
    code = _code_of(error)
    return code == sqlite3.SQLITE_IOERR_SHORT_READ or code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _side_paths(path: str) -> tuple[str, str]:
    return f"{path}-wal", f"{path}-shm"


def _header_at(path: str) -> Header:
    try:
        with open(path, "rb", buffering=0) as file:
            return Header.read(file.fileno())
    except FileNotFoundError:
        return Header(is_ours=True, uses_wal=False, generation=0)


def _set_up(path: str) -> None:
    try:
        with closing(layout.connect(path)) as db:
            layout.set_up(db)
    except sqlite3.OperationalError as error:
        if is_busy(error) and is_ours(path):  # Idle workers would keep their locks on it for ever.
            raise Disturbed("the file was overwritten") from error
        raise


def _is_sound(path: str) -> bool:
    try:
        with closing(layout.connect(path)) as db:
            return bool(db.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            return False
        raise
