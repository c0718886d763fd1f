"""Runs transactions on the SQLite file. Each waits while the file is locked, and starts over if it is disturbed.

The file is disturbed when something removes, replaces or damages it or the files beside it.
"""

import os
import random
import sqlite3
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..._support import LOCK, warn_once
from . import forks
from .sqlite_connection import Disturbed, OpenDatabase, is_busy, is_damage, is_ours, repair
from .sqlite_locks import TransactionLock
from .sqlite_paths import PathSnapshot

BUSY_S = 4.0
"""How long a transaction waits for a locked file to which nobody is writing."""
CROWDED_S = 25.0
"""How long a transaction waits while other processes keep writing to the file. This is less than a lease."""
SETTLE_S = 0.2
"""How long whatever is removing or copying the files gets to finish, before we make them anew."""
LOCK_CHECK_S = 1.0
"""How often a worker checks whether the lock file alone was removed. Until it notices, SQLite's own locks serve."""

_MIN_PAUSE_S = 0.0005
_MAX_PAUSE_S = 0.004
_DISTURBED_WARNING = (
    "the budget file %s was removed, replaced or damaged. Running workers add their own spend again, "
    "but limits that were set and the spend of workers that have ended may be lost."
)

T = TypeVar("T")

_random = random.Random()  # This leaves the app's own random numbers as they were.
_files: weakref.WeakValueDictionary[str, "SqliteFile"] = weakref.WeakValueDictionary()


def file_at(path: str) -> "SqliteFile":
    """Return this process's only `SqliteFile` for a path. A second connection would share a stale one's -shm."""
    path = os.path.realpath(path)
    new_file = SqliteFile(path)
    with LOCK:
        return _files.setdefault(path, new_file)


class SqliteFile:
    """The database at a path, which is opened again whenever another file takes its place. Any thread may use it.

    It is closed only under `GATE`, because SQLite crashes if one thread closes a connection that another is using.
    So it has no `__del__`, which cannot wait for a lock, and `forks.open_files` keeps it alive until it is closed.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = TransactionLock(path)
        self._next_lock_check = 0.0
        self._database: OpenDatabase | None = None
        self._has_been_opened = False
        self._snapshot = PathSnapshot(path)
        self._snapshot.update()
        self._holders: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()  # An unused store just drops its hold.

    def hold(self) -> Callable[[], None]:
        """Note that one more store uses the file, and return the function by which that store lets go of it.

        Only the last one to let go closes the file, as a process that has given up its rights cannot open it again.
        """

        def let_go() -> None:
            self._holders.discard(let_go)
            if not self._holders:
                self.close()

        self._holders.add(let_go)
        return let_go

    def run(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> T:
        """Run `work` in a transaction and return its result. The work may be rolled back and run again."""
        wait: _Wait | None = None
        may_repair = False
        while True:
            try:
                with forks.GATE:
                    return self._run_locked(work, writes=writes, may_repair=may_repair)
            except Exception as error:
                if wait is None:
                    wait = _Wait(self._path)
                if wait.is_over():
                    raise

                # We sleep with no lock held, so that forks and other greenlets go on.
                if is_busy(error):
                    wait.pause()
                elif isinstance(error, Disturbed):
                    # If we have never opened the file, a worker of an earlier release may just be setting it up.
                    if self._has_been_opened:
                        self._warn_of_disturbance()
                    time.sleep(SETTLE_S)
                    may_repair = True
                else:
                    raise

    def close(self) -> None:
        """Close the file. It is opened again when it is next used."""
        with forks.GATE:
            try:
                with suppress(Exception):  # If the file is in use or disturbed, other processes will tidy up.
                    self._close_database()
            finally:
                self._abandon()
                self._lock.close()
                forks.open_files.discard(self)

    def _run_locked(self, work: Callable[[sqlite3.Connection], T], *, writes: bool, may_repair: bool) -> T:
        """Run `work` under the transaction lock. With `may_repair`, repair a disturbed file and run it once more."""
        try:
            self._acquire_lock(may_repair)
            try:
                return self._transact(work, writes)
            except Disturbed:
                if not may_repair:
                    raise
            repair(self._path)
            result = self._transact(work, writes)
        finally:
            self._lock.release()

        self._warn_of_disturbance()
        return result

    def _warn_of_disturbance(self) -> None:
        warn_once(("disturbed", self._path), _DISTURBED_WARNING, self._path)

    def _acquire_lock(self, may_repair: bool) -> None:
        if self._database is None or time.monotonic() >= self._next_lock_check:
            self._next_lock_check = time.monotonic() + LOCK_CHECK_S
            self._lock.close_if_replaced()
            forks.open_files.add(self)
        if may_repair:
            self._snapshot.restore()

        try:
            self._lock.acquire()
        except FileNotFoundError as error:
            if not self._snapshot.has_seen_folder:
                raise
            raise Disturbed("the folder was removed") from error

    def _transact(self, work: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        """Run `work` in one transaction. Raise `Disturbed` for an error that repairing our own file could cure."""
        try:
            with self._connection() as db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(db)
        except (Disturbed, FileNotFoundError, sqlite3.Error) as error:
            if is_busy(error):
                raise
            self._abandon()
            is_disturbance = not isinstance(error, sqlite3.Error) or is_damage(error)
            if is_disturbance and (self._has_been_opened or is_ours(self._path)):
                raise Disturbed(str(error)) from error
            raise sqlite3.DatabaseError(str(error)) from error

    def _connection(self) -> sqlite3.Connection:
        """Return a connection to the files that are at the path now."""
        if self._database and not self._database.is_current():
            self._abandon()
        if self._database is None:
            self._database = OpenDatabase(self._path)
            self._has_been_opened = True
            self._snapshot.update()
        return self._database.db

    def _close_database(self) -> None:
        """Close the connection in good order, if it is still to the files that are at the path."""
        if self._database:
            self._lock.acquire()
            if self._database.is_current():
                self._database.close()

    def _abandon(self) -> None:
        """Drop the connection without writing to the files."""
        abandoned = self._database
        self._database = None
        if abandoned:
            abandoned.abandon()


class _Wait:
    """One transaction's wait for the file. It is longer while others keep writing, as the file is then only crowded."""

    def __init__(self, path: str) -> None:
        self._wal = f"{path}-wal"
        self._began_at = time.monotonic()
        self._checked_at = self._began_at
        self._written_at = self._last_write()

    def is_over(self) -> bool:
        """Return whether to give up, as nobody has written for `BUSY_S` or the wait has lasted for `CROWDED_S`."""
        now = time.monotonic()
        if now - self._checked_at < BUSY_S:
            return False

        written_at = self._last_write()
        is_stuck = written_at == self._written_at
        self._checked_at = now
        self._written_at = written_at
        return is_stuck or now - self._began_at > CROWDED_S

    def pause(self) -> None:
        """Sleep briefly. The pauses do not grow, as whoever had waited longest would then have the least chance."""
        time.sleep(_random.uniform(_MIN_PAUSE_S, _MAX_PAUSE_S))

    def _last_write(self) -> int:
        try:
            return os.stat(self._wal).st_mtime_ns
        except OSError:
            return 0
