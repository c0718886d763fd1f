"""Locates the SQLite file in which an app that names no store keeps its budgets that have a window."""

import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from ..._support import processes, warn_once
from .folders import create_file, is_own_folder, temporary_folder

_MAX_WORD_LENGTH = 40
_DIGEST_LENGTH = 16
_FALLBACK_WARNING = (
    "the state folder %r cannot be written, so budgets are kept in %s, which the system may clear. "
    "Set XDG_STATE_HOME or SPANLEDGER_STORE_URL."
)


def state_folder() -> str:
    """Return the user's state folder by the XDG rules, which ignore a relative path. It is empty if there is none."""
    for folder in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(folder):
            return folder
    return ""


class DefaultFile:
    """The file of one app on this host, in the state folder or else in the temporary folder."""

    def __init__(self, app: str, state: str) -> None:
        self.app = app
        self._state_folder = state
        self._temporary_folder = temporary_folder()
        self._host = socket.gethostname()
        self._is_used = False

    def rename(self, app: str) -> None:
        """Become the file of another app, unless this file has been used, as its totals would be left behind."""
        if not self._is_used:
            self.app = app

    @property
    def path(self) -> Path:
        """The file that `prepare` would choose now."""
        usual = Path(self._state_folder, "spanledger", self._name)
        if self._state_folder and _can_write(usual) and _can_write(usual.parent):
            return usual
        return self._fallback

    def exists(self) -> bool:
        """Return whether the file exists. In the temporary folder, it counts only if its folder is this user's own."""
        path = self.path
        if not os.path.isfile(path):
            return False
        return path != self._fallback or is_own_folder(path.parent)

    def prepare(self) -> str:
        """Make the file if it is missing, and return its path. Raise `OSError` if neither folder can be used."""
        self._is_used = True
        path = self.path
        if path != self._fallback:
            with suppress(OSError):
                os.makedirs(self._state_folder, 0o700, exist_ok=True)
                path.parent.mkdir(0o700, exist_ok=True)
                create_file(path, 0o600)
                return str(path)

        path = self._fallback
        path.parent.mkdir(0o700, exist_ok=True)
        if not is_own_folder(path.parent):
            raise PermissionError(f"{path.parent} is not this user's own")
        create_file(path, 0o600)
        warn_once("state folder", _FALLBACK_WARNING, self._state_folder, path)
        return str(path)

    @property
    def _fallback(self) -> Path:
        return Path(self._temporary_folder, f"spanledger-state-{processes.user_id()}", self._name)

    @property
    def _name(self) -> str:
        """The file's name: two words that are for people, and a digest that tells files apart.

        Users lose their totals if a release changes any part of it.
        """
        _, _, app_location = self.app.partition(" ")
        app_word = _as_word(os.path.basename(app_location))
        host_word = _as_word(self._host)
        digest = hashlib.sha256(os.fsencode(f"{self._host}\n{self.app}")).hexdigest()
        return f"{app_word}-{host_word}-{digest[:_DIGEST_LENGTH]}.db"


def _as_word(text: str) -> str:
    """Return a text in a short form that is safe in a file's name."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:_MAX_WORD_LENGTH]


def _can_write(path: Path) -> bool:
    """Return whether a file or a folder can be written to, or else be made."""
    nearest_existing = path
    for candidate in (path, *path.parents):
        if os.path.lexists(candidate):
            nearest_existing = candidate
            break

    if nearest_existing != path and not os.path.isdir(nearest_existing):
        return False
    return os.access(nearest_existing, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
