"""Folders in the temporary folder, which any user can write to."""

import os
import re
import secrets
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from ..._support import processes

_PREFIX = "spanledger-shared-"
_FOUNDER = re.compile(rf"{_PREFIX}(\d+\.\d+\.\d+)-\w+")
_MEMBER = re.compile(r"member-(\d+\.\d+\.\d+)")
# These helpers of `multiprocessing` end a moment after their parent, and would be too late to remove the folder.
_HELPER = re.compile(rb"from multiprocessing\.(resource_tracker|forkserver) import")


def temporary_folder() -> str:
    """Return the temporary folder. `tempfile` would write a file to find it, and keep its answer for the app."""
    candidates = [*filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp", "/var/tmp"]
    usable = (folder for folder in candidates if os.path.isdir(folder) and os.access(folder, os.W_OK))
    return os.path.abspath(next(usable, "/tmp"))


def is_own_folder(path: Path) -> bool:
    """Return whether this user owns a folder, which is no link and which no other user can write to."""
    try:
        status = path.lstat()
    except OSError:
        return False
    is_open = os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == processes.user_id() and not is_open


def create_file(path: Path, mode: int) -> None:
    """Create a file with this mode. One that exists is not opened, as closing it would drop SQLite's locks."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if hasattr(os, "fchmod"):
            os.fchmod(descriptor, mode)
        os.close(descriptor)


class SharedFolder(NamedTuple):
    """The folder of a SQLite file that lasts as long as the processes that count in it, which are its members.

    The first process to need it makes it, and the last to leave removes it. An app that is run as root may go on as
    any user. So anyone may then write to the inner folder, but only the app's processes know its name.
    """

    outer: str
    secret: str  # the inner folder's name, or empty if there is none

    @classmethod
    def new(cls) -> Self:
        """Return a folder that this process founds. It is not made yet."""
        name = f"{_PREFIX}{processes.name_of(os.getpid())}-{secrets.token_hex(6)}"
        return cls(os.path.join(temporary_folder(), name), secrets.token_hex(16))

    @classmethod
    def of_workers(cls, master: int) -> Self:
        """Return the folder on which the workers of a process agree, though it has told them nothing."""
        name = f"{_PREFIX}{processes.name_of(master)}-{processes.user_id()}"
        return cls(os.path.join(temporary_folder(), name), "")

    @property
    def path(self) -> Path:
        return Path(self.outer, self.secret)

    def exists(self) -> bool:
        outer = Path(self.outer)
        with suppress(OSError):
            if is_own_folder(outer):
                return self.path.is_dir()
            # Root and the user that it became trust each other's folder, as only they know the secret.
            is_related = processes.is_root() or outer.lstat().st_uid == 0
            return bool(self.secret) and is_related and self.path.is_dir()
        return False

    def prepare(self) -> str:
        """Become a member, and return the SQLite file's path. Raises `OSError` if the folder cannot be used."""
        if not self.exists():
            self._create()
        self._enrol(processes.name_of(os.getpid()))
        database = self.path / "budgets.db"
        create_file(database, 0o666)  # The folders keep others out. SQLite gives its further files the same mode.
        return str(database)

    def leave(self) -> None:
        """Leave the folder to this process's children, or remove it if no member is left."""
        with suppress(OSError):
            if not self.exists():
                return
            for child in processes.children():
                if not _HELPER.search(processes.command_line(child)):
                    self._enrol(processes.name_of(child))
            (self.path / f"member-{processes.name_of(os.getpid())}").unlink(missing_ok=True)
            if not _has_members(self.path):
                shutil.rmtree(self.path)
                os.rmdir(self.outer)

    def _create(self) -> None:
        outer = Path(self.outer)
        _remove_abandoned(outer.parent)
        outer.mkdir(0o700, exist_ok=True)
        if not is_own_folder(outer):
            raise PermissionError(f"{outer} is not this user's own")
        self.path.mkdir(0o700, exist_ok=True)
        if self.secret and processes.is_root():
            self.path.chmod(0o777)
            outer.chmod(0o711)
        founder = _FOUNDER.fullmatch(outer.name)
        if founder:
            self._enrol(founder[1])

    def _enrol(self, process: str) -> None:
        create_file(self.path / f"member-{process}", 0o600)


def _has_members(folder: Path) -> bool:
    members = (_MEMBER.fullmatch(path.name) for path in folder.rglob("member-*"))
    return any(not processes.has_ended(member[1]) for member in members if member)


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders whose last member was killed, or was another kind of program."""
    for outer in parent.glob(f"{_PREFIX}*"):
        founder = _FOUNDER.fullmatch(outer.name)
        with suppress(OSError):
            if founder and is_own_folder(outer) and processes.has_ended(founder[1]) and not _has_members(outer):
                shutil.rmtree(outer)
