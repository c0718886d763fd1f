"""Makes the temporary directory of a `spanledger run`, and removes those that killed runs have left behind."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX = "spanledger-"
_LOCK_NAME = "spanledger-run.lock"


@contextmanager
def run_directory() -> Iterator[str]:
    """Yield a new private directory. A lock in it tells other runs that it is in use."""
    _remove_abandoned()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as directory,
        open(os.path.join(directory, _LOCK_NAME), "wb", buffering=0) as lock_file,
    ):
        if _try_to_lock(lock_file):  # The system releases the lock however this process ends.
            lock_file.write(b"locked")
        yield directory


def _remove_abandoned() -> None:
    """Remove each of this user's run directories whose lock was once taken and is free again."""
    for lock_path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK_NAME}"):
        directory = lock_path.parent
        with suppress(OSError):
            # An empty lock file belongs to a run that has yet to take the lock, or that cannot.
            if not _is_this_users(directory) or lock_path.stat().st_size == 0:
                continue
            with lock_path.open("r+b") as lock_file:
                if _try_to_lock(lock_file):
                    shutil.rmtree(directory)


def _is_this_users(directory: Path) -> bool:
    return hasattr(os, "geteuid") and directory.lstat().st_uid == os.geteuid()


def _try_to_lock(file: BinaryIO) -> bool:
    """Lock a file without waiting, and return whether that worked. On Windows it never does."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False
