"""Remembers the SQLite file's folders, modes and owners, to make them again as they were if they are removed."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path


class PathSnapshot:
    """A file and the folders above it, as this process last saw them. It never makes a path that it has not seen."""

    def __init__(self, path: str) -> None:
        self._file = Path(path)
        self._seen: dict[Path, os.stat_result] = {}  # from the root downwards

    @property
    def has_seen_folder(self) -> bool:
        """Whether the file's own folder has ever been seen to exist."""
        return self._file.parent in self._seen

    def update(self) -> None:
        """Look at the folders and the file again, as far down as they exist."""
        with suppress(OSError):
            for path in (*reversed(self._file.parents), self._file):
                self._seen[path] = path.stat()

    def restore(self) -> None:
        """Make the folders and the file that are missing.

        Raise `PermissionError` if another user has made one of the folders first, as anyone can in the temporary one.
        """
        for path, seen in self._seen.items():
            if not os.path.lexists(path):
                with suppress(FileExistsError):
                    _make_as_seen(path, seen)
            if path != self._file and _belongs_to_another_user(path, seen):
                raise PermissionError(f"{path} is now another user's")


def _make_as_seen(path: Path, seen: os.stat_result) -> None:
    if stat.S_ISDIR(seen.st_mode):
        path.mkdir(0o700)
    else:
        path.touch(0o600, exist_ok=False)

    path.chmod(stat.S_IMODE(seen.st_mode))
    if sys.platform != "win32" and os.geteuid() == 0:
        os.chown(path, seen.st_uid, seen.st_gid, follow_symlinks=False)


def _belongs_to_another_user(folder: Path, seen: os.stat_result) -> bool:
    """Return whether a folder's owner is none of its former owner, this user and root."""
    if sys.platform == "win32":
        return False
    return folder.lstat().st_uid not in (seen.st_uid, os.geteuid(), 0)
