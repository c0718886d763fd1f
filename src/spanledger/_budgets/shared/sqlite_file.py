"""Runs transactions on the SQLite file: it waits for its turn, and starts over when the file has been disturbed."""

import os
import random
import sqlite3
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..._support import warn_once
from . import forks
from .sqlite_connection import Disturbed, OpenDatabase, is_busy, is_damage, is_ours, repair
from .sqlite_locks import TransactionLock
from .sqlite_place import Place

BUSY_S = 4.0  # how long the file may stay locked while nobody writes to it
CROWDED_S = 25.0  # how long it may while others do. This is less than a lease.
SETTLE_S = 0.2  # Whatever is removing or copying files gets this long to finish, before we make them anew.
FOLLOW_LOCK_S = 1.0  # Until a worker notices that the lock file alone was removed, SQLite's own locks serve.

_DISTURBED = (
    "the budget file %s was removed, replaced or damaged. Running workers add their own spend again, "
    "but limits that were set and the spend of workers that have ended may be lost."
)

T = TypeVar("T")

_chance = random.Random()  # The app's own random numbers must stay as they were.
_files: weakref.WeakValueDictionary[str, "SqliteFile"] = weakref.WeakValueDictionary()


def file_at(path: str) -> "SqliteFile":
    """Return this process's one `SqliteFile` for a path. A second connection would share a stale one's -shm."""
    path = os.path.realpath(path)
    return _files.setdefault(path, SqliteFile(path))


class SqliteFile:
    """Whichever database is at a path now. Any thread may use it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = TransactionLock(path)
        self._open: OpenDatabase | None = None
        self._follow_lock_at = 0.0
        self._was_ours = False
        self._place = Place(path)
        self._place.note()

    def run(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        """Run `work` in a transaction, which may be rolled back and tried again."""
        wait: _Wait | None = None
        may_repair = False
        while True:
            try:
                with forks.GATE:
                    return self._run_locked(work, writes, may_repair)
            except Exception as error:
                # We sleep with no lock held, so that forks and other greenlets go on.
                wait = wait or _Wait(self._path)
                if wait.is_over():
                    raise
                if is_busy(error):
                    wait.pause()
                elif isinstance(error, Disturbed):
                    if self._was_ours:  # Else a worker of an earlier release may only be setting it up.
                        self._warn()
                    time.sleep(SETTLE_S)
                    may_repair = True
                else:
                    raise

    def close(self) -> None:
        """The file is opened again when it is next used."""
        with forks.GATE:
            self._close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then the modules are gone. `forks` closes the file before that.
            self._close()  # Not under the gate, as the collector can strike while the process lock is held.

    def _run_locked(self, work: Callable[[sqlite3.Connection], T], writes: bool, may_repair: bool) -> T:
        try:
            self._acquire(may_repair)
            try:
                return self._transact(work, writes)
            except Disturbed:
                if not may_repair:
                    raise
            repair(self._path)
            result = self._transact(work, writes)
        finally:
            self._lock.release()
        self._warn()
        return result

    def _warn(self) -> None:
        warn_once(("disturbed", self._path), _DISTURBED, self._path)

    def _acquire(self, may_repair: bool) -> None:
        if self._open is None or time.monotonic() >= self._follow_lock_at:
            self._follow_lock_at = time.monotonic() + FOLLOW_LOCK_S
            self._lock.follow_path()
            forks.open_files.add(self)
        if may_repair:
            self._place.remake()
        try:
            self._lock.acquire()
        except FileNotFoundError as error:
            if not self._place.is_known:
                raise
            raise Disturbed("the folder was removed") from error

    def _transact(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        try:
            with self._connection() as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(db)
        except (Disturbed, FileNotFoundError, sqlite3.Error) as error:
            if is_busy(error):
                raise
            self._abandon()
            is_disturbance = not isinstance(error, sqlite3.Error) or is_damage(error)
            if is_disturbance and (self._was_ours or is_ours(self._path)):
                raise Disturbed(str(error)) from error
            raise sqlite3.DatabaseError(str(error)) from error

    def _connection(self) -> sqlite3.Connection:
        if self._open and not self._open.is_current():
            self._abandon()
        if self._open is None:
            self._open = OpenDatabase(self._path)
            self._was_ours = True
            self._place.note()
        return self._open.db

    def _close(self) -> None:
        try:
            with suppress(Exception):  # The file is in use or disturbed, and others will tidy up.
                if self._open:
                    self._lock.acquire()
                    if self._open.is_current():
                        self._open.close()
        finally:
            self._abandon()
            self._lock.close()

    def _abandon(self) -> None:
        abandoned = self._open
        self._open = None
        if abandoned:
            abandoned.abandon()


class _Wait:
    """One transaction's wait for its turn. A file that others keep writing to is crowded, and not out."""

    def __init__(self, path: str) -> None:
        self._wal = f"{path}-wal"
        self._began = self._looked_at = time.monotonic()
        self._written_at = self._last_write()

    def is_over(self) -> bool:
        now = time.monotonic()
        if now - self._looked_at < BUSY_S:
            return False
        written_at = self._last_write()
        is_stuck = written_at == self._written_at
        self._looked_at = now
        self._written_at = written_at
        return is_stuck or now - self._began > CROWDED_S

    def pause(self) -> None:
        """The pauses do not grow, as then whoever had waited longest would have the least chance."""
        time.sleep(_chance.uniform(0.0005, 0.004))

    def _last_write(self) -> int:
        try:
            return os.stat(self._wal).st_mtime_ns
        except OSError:
            return 0
