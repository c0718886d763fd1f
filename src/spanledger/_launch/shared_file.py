"""A file that several processes append to, also after they have given up root."""

import math
import os
from contextlib import suppress
from pathlib import Path

from .._support.processes import is_root


class SharedFile:
    """A file that is opened for each write, so that it can be rotated and the app sees no descriptor of ours.

    Only a process that begins as root keeps one, for the time when it may no longer open the file.
    """

    full = False

    def __init__(
        self,
        path: str | Path,
        instead: "SharedFile | None" = None,
        limit: float = math.inf,
        *,
        is_temporary: bool = False,
    ) -> None:
        """`instead` takes what this process may not write at all. A file of `limit` bytes takes no more.

        Neither does one that `is_temporary`, once the command has ended and removed its folder.
        """
        self._path, self._instead, self._limit = path, instead, limit
        self._is_temporary = is_temporary
        self._kept: tuple[int, os.stat_result] | None = None
        if is_root():
            with suppress(OSError):
                descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
                self._kept = descriptor, os.fstat(descriptor)

    def append(self, data: bytes) -> None:
        """In one unbuffered write, so that lines from several processes do not mix."""
        try:
            with open(self._path, "ab", buffering=0) as file:
                self.full = file.tell() >= self._limit
                written = len(data) if self.full else file.write(data)
        except (PermissionError, FileNotFoundError) as error:
            if (descriptor := self._descriptor()) is not None:
                self.full = os.fstat(descriptor).st_size >= self._limit
                written = len(data) if self.full else os.write(descriptor, data)
            elif self._instead:
                return self._instead.append(data)
            elif self._is_temporary and isinstance(error, FileNotFoundError):
                self.full = True
                return None
            else:
                raise
        if written < len(data):
            raise OSError("the disk is full")
        return None

    def _descriptor(self) -> int | None:
        """A daemon closes every descriptor, and the number may then stand for a file of the app's."""
        with suppress(OSError):
            if self._kept and os.path.samestat(os.fstat(self._kept[0]), self._kept[1]):
                return self._kept[0]
        return None
