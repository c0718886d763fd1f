"""File locks that belong to a descriptor, which make up for a weakness of SQLite's own.

SQLite's locks belong to the process, which loses them all when it closes any descriptor of the file. An app does that
whenever it reads or copies the folder. On Windows they belong to the handle, and nothing here is needed.
"""

import errno
import os
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl


class ByteRange(NamedTuple):
    """The bytes of a file that a lock covers."""

    start: int
    length: int


# Every SQLite connection holds a read lock on these two ranges while it is open.
IN_DATABASE = ByteRange(start=0x40000002, length=510)
"""The range in the database. A closing connection that can lock it for writing deletes the -wal and the -shm."""
IN_SHM = ByteRange(start=128, length=1)
"""The range in the -shm. An opening connection that can lock it for writing empties the -shm."""

_FLOCK_STRUCT = "hhqqi4x"  # Linux's `struct flock`: type, whence, start, length and pid


class Busy(Exception):
    """Another process has a lock that is needed."""


class TransactionLock:
    """The lock on the `-lock` file, which a worker holds while it does anything with the database."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._path = f"{database}-lock"
        self._descriptor: int | None = None
        self._inode = 0

    def acquire(self) -> None:
        """Take the lock without waiting. Raise `Busy` if another process holds it."""
        if sys.platform == "win32":
            return
        if self._descriptor is None:
            self._descriptor = self._open()
            self._inode = os.fstat(self._descriptor).st_ino

        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy("database is locked") from None

    def close_if_replaced(self) -> None:
        """Close a lock file that has been removed or replaced, so that `acquire` opens the one that others use."""
        try:
            if os.stat(self._path).st_ino != self._inode:
                self.close()
        except FileNotFoundError:
            self.close()
        except PermissionError:
            pass  # The process has given up its rights, and can only go on with what it has open.

    def release(self) -> None:
        if sys.platform != "win32" and self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()  # A child that is about to run another program may still share the descriptor.
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        except FileExistsError:
            return os.open(self._path, os.O_RDONLY)
        copy_access(self._database, descriptor)
        return descriptor


def mark_in_use(descriptor: int, locked: ByteRange) -> None:
    """Hold a read lock that every SQLite program respects, until the descriptor is closed. Only Linux has these."""
    if sys.platform != "linux":
        return

    request = struct.pack(_FLOCK_STRUCT, fcntl.F_RDLCK, os.SEEK_SET, locked.start, locked.length, 0)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # Any other error means that this kernel has no such locks.
            raise Busy("database is locked") from None


def copy_access(database: str, descriptor: int) -> None:
    """Give a new file the database's mode and owner, as SQLite does for its own, so that other users can share it."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        status = os.stat(database)
        os.fchmod(descriptor, status.st_mode & 0o777)
        os.fchown(descriptor, status.st_uid, status.st_gid)
