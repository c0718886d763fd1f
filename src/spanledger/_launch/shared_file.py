"""A file that several processes append to, also after they have given up root."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._support.processes import is_root


class _KeptDescriptor(NamedTuple):
    """A file descriptor, and the status of the file that it stood for when it was opened."""

    number: int
    status: os.stat_result


class SharedFile:
    """A file that is opened for each write, so that it can be rotated and the app sees no descriptor of ours.

    Only a process that begins as root keeps a descriptor, for the time when it may no longer open the file.

    Args:
        path: The file's path.
        fallback: The file that takes the data if this process cannot write to `path` at all.
        limit: The size in bytes at which the file takes no more.
        is_temporary: Whether the command removes the file's folder as it ends. The file then takes no more either.
    """

    full = False

    def __init__(
        self,
        path: str | Path,
        fallback: "SharedFile | None" = None,
        limit: float = math.inf,
        *,
        is_temporary: bool = False,
    ) -> None:
        self._path = path
        self._fallback = fallback
        self._limit = limit
        self._is_temporary = is_temporary

        self._kept: _KeptDescriptor | None = None
        if is_root():
            with suppress(OSError):
                descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
                self._kept = _KeptDescriptor(descriptor, os.fstat(descriptor))

    def append(self, data: bytes) -> None:
        """Append the data in one unbuffered write, so that lines from several processes do not mix."""
        try:
            with open(self._path, "ab", buffering=0) as file:
                self.full = file.tell() >= self._limit
                if self.full:
                    return
                written = file.write(data)
        except (PermissionError, FileNotFoundError) as error:
            descriptor = self._usable_descriptor()
            if descriptor is not None:
                self.full = os.fstat(descriptor).st_size >= self._limit
                if self.full:
                    return
                written = os.write(descriptor, data)
            elif self._fallback is not None:
                self._fallback.append(data)
                return
            elif self._is_temporary and isinstance(error, FileNotFoundError):
                self.full = True
                return
            else:
                raise

        if written < len(data):
            raise OSError("the disk is full")

    def _usable_descriptor(self) -> int | None:
        """Return the kept descriptor if it still stands for our file, or else None.

        A daemon closes every descriptor, and the number may then stand for a file of the app's.
        """
        if self._kept is None:
            return None
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._kept.number), self._kept.status):
                return self._kept.number
        return None
