"""The temporary directory of a `spanledger run`. One that a killed run left behind is removed by the next run."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _LOCK = "spanledger-", "spanledger-run.lock"


@contextmanager
def run_directory() -> Iterator[str]:
    _remove_abandoned()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as directory,
        open(os.path.join(directory, _LOCK), "wb", buffering=0) as lock,
    ):
        if _take(lock):  # The system lets go of it however this process ends.
            lock.write(b"locked")
        yield directory


def _remove_abandoned() -> None:
    """An empty lock file belongs to a run that has yet to take it, or that cannot."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):
            if _is_ours(lock.parent) and lock.stat().st_size:
                with lock.open("r+b") as file:
                    if _take(file):
                        shutil.rmtree(lock.parent)


def _is_ours(directory: Path) -> bool:
    return hasattr(os, "geteuid") and directory.lstat().st_uid == os.geteuid()


def _take(lock: BinaryIO) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False
