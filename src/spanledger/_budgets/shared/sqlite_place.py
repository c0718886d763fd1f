"""Remembers the SQLite file's folders and modes, to make them again as they were."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path


class Place:
    """A file and the folders above it, as this process last saw them. What it has never seen it does not make."""

    def __init__(self, path: str) -> None:
        self._file = Path(path)
        self._seen: dict[Path, os.stat_result] = {}

    @property
    def is_known(self) -> bool:
        return self._file.parent in self._seen

    def note(self) -> None:
        with suppress(OSError):
            for path in (*reversed(self._file.parents), self._file):
                self._seen[path] = path.stat()

    def remake(self) -> None:
        """Make what is missing. Raise if another user has made a folder first, as anyone can in the temporary one."""
        for path, seen in self._seen.items():
            if not os.path.lexists(path):
                with suppress(FileExistsError):
                    _make(path, seen)
            if path != self._file and _is_a_strangers(path, seen):
                raise PermissionError(f"{path} is now another user's")


def _make(path: Path, seen: os.stat_result) -> None:
    if stat.S_ISDIR(seen.st_mode):
        path.mkdir(0o700)
    else:
        path.touch(0o600, exist_ok=False)
    path.chmod(stat.S_IMODE(seen.st_mode))
    if sys.platform != "win32" and os.geteuid() == 0:
        os.chown(path, seen.st_uid, seen.st_gid, follow_symlinks=False)


def _is_a_strangers(folder: Path, seen: os.stat_result) -> bool:
    return sys.platform != "win32" and folder.lstat().st_uid not in (seen.st_uid, os.geteuid(), 0)
