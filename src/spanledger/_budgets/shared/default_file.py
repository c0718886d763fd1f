"""The SQLite file in which an app that names no store keeps its budgets that have a window."""

import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from ..._support import processes, warn_once
from .folders import create_file, is_own_folder, temporary_folder

_MAX_WORD = 40


def state_folder() -> str:
    """Return the user's state folder by the XDG rules, which ignore a relative path. It is empty if there is none."""
    candidates = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")
    return next(filter(os.path.isabs, candidates), "")


class DefaultFile:
    """The file of one app on this host, in the state folder or else in the temporary one."""

    def __init__(self, app: str, state: str) -> None:
        self.app = app
        self._state = state
        self._temporary = temporary_folder()
        self._host = socket.gethostname()
        self._is_used = False

    def rename(self, app: str) -> None:
        """Become the file of another app, unless totals would be left behind in this one."""
        if not self._is_used:
            self.app = app

    @property
    def path(self) -> Path:
        """The file that `prepare` would choose now."""
        usual = Path(self._state, "spanledger", self._name)
        if self._state and _can_write(usual) and _can_write(usual.parent):
            return usual
        return self._fallback

    def exists(self) -> bool:
        path = self.path
        return os.path.isfile(path) and (path != self._fallback or is_own_folder(path.parent))

    def prepare(self) -> str:
        """Make the file if it is missing, and return its path. Raises `OSError` if neither folder can be used."""
        self._is_used = True
        path = self.path
        if path != self._fallback:
            with suppress(OSError):
                os.makedirs(self._state, 0o700, exist_ok=True)
                path.parent.mkdir(0o700, exist_ok=True)
                create_file(path, 0o600)
                return str(path)
        path = self._fallback
        path.parent.mkdir(0o700, exist_ok=True)
        if not is_own_folder(path.parent):
            raise PermissionError(f"{path.parent} is not this user's own")
        create_file(path, 0o600)
        message = (
            "the state folder %r cannot be written, so budgets are kept in %s, which the system may clear. "
            "Set XDG_STATE_HOME or SPANLEDGER_STORE_URL."
        )
        warn_once("state folder", message, self._state, path)
        return str(path)

    @property
    def _fallback(self) -> Path:
        return Path(self._temporary, f"spanledger-state-{processes.user_id()}", self._name)

    @property
    def _name(self) -> str:
        """The words are for people, and the digest tells files apart. Totals are lost if a release changes either."""
        digest = hashlib.sha256(os.fsencode(f"{self._host}\n{self.app}")).hexdigest()[:16]
        words = (os.path.basename(self.app.partition(" ")[2]), self._host)
        return "-".join([*(re.sub(r"[^A-Za-z0-9_.]+", "-", word)[:_MAX_WORD] for word in words), digest]) + ".db"


def _can_write(path: Path) -> bool:
    """Return whether a file or a folder can be written to, or else be made."""
    nearest = next((place for place in (path, *path.parents) if os.path.lexists(place)), path)
    if nearest != path and not os.path.isdir(nearest):
        return False
    return os.access(nearest, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
