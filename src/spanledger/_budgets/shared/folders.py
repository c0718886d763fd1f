"""Makes and removes our folders in the temporary folder. Any user can write there, so owners are checked."""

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
# Each of these two captures a process's name, as `processes.name_of` gives it.
_FOUNDED_FOLDER = re.compile(rf"{_PREFIX}(?P<process>\d+\.\d+\.\d+)-\w+")
_MEMBER_FILE = re.compile(r"member-(?P<process>\d+\.\d+\.\d+)")
# These helpers of `multiprocessing` end a moment after their parent, and would be too late to remove the folder.
_HELPER_COMMAND = re.compile(rb"from multiprocessing\.(resource_tracker|forkserver) import")


def temporary_folder() -> str:
    """Return the temporary folder. `tempfile` would write a file to find it, and keep its answer for the app."""
    from_environment = [os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")]
    for folder in (*from_environment, "/tmp", "/var/tmp"):
        if folder and os.path.isdir(folder) and os.access(folder, os.W_OK):
            return os.path.abspath(folder)
    return os.path.abspath("/tmp")


def is_own_folder(path: Path) -> bool:
    """Return whether a path is a folder, and not a link, that this user owns and no other user can write to."""
    try:
        status = path.lstat()
    except OSError:
        return False
    others_can_write = os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == processes.user_id() and not others_can_write


def create_file(path: Path, mode: int) -> None:
    """Create a file with this mode. A file that exists is not opened, as closing it would drop SQLite's locks."""
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if hasattr(os, "fchmod"):
            os.fchmod(descriptor, mode)
        os.close(descriptor)


class SharedFolder(NamedTuple):
    """The folder of a SQLite file that lasts as long as the processes that count in it, which are its members.

    The first process to need the folder makes it, and the last to leave removes it. Each member has an empty file in
    it. An app that is started as root may go on as any user. So in that case anyone may write to the inner folder, but
    only the app's processes know its name.
    """

    outer: str  # the outer folder's path
    secret: str  # the inner folder's name, or empty if there is no inner folder

    @classmethod
    def new(cls) -> Self:
        """Return a folder that this process founds. It is not made yet."""
        name = f"{_PREFIX}{processes.name_of(os.getpid())}-{secrets.token_hex(6)}"
        return cls(outer=os.path.join(temporary_folder(), name), secret=secrets.token_hex(16))

    @classmethod
    def of_workers(cls, master: int) -> Self:
        """Return the folder on which the workers of the process `master` agree, though it has told them nothing."""
        name = f"{_PREFIX}{processes.name_of(master)}-{processes.user_id()}"
        return cls(outer=os.path.join(temporary_folder(), name), secret="")

    @property
    def path(self) -> Path:
        """The folder that holds the files."""
        return Path(self.outer, self.secret)

    def exists(self) -> bool:
        """Return whether the folder exists and can be trusted."""
        outer = Path(self.outer)
        with suppress(OSError):
            if is_own_folder(outer):
                return self.path.is_dir()
            # Root and the user that it became trust each other's folder, as only they know the secret.
            involves_root = processes.is_root() or outer.lstat().st_uid == 0
            return bool(self.secret) and involves_root and self.path.is_dir()
        return False

    def prepare(self) -> str:
        """Become a member, and return the SQLite file's path. Raise `OSError` if the folder cannot be used."""
        if not self.exists():
            self._create()
        self._add_member(processes.name_of(os.getpid()))

        database = self.path / "budgets.db"
        create_file(database, 0o666)  # The folders keep others out. SQLite gives its further files the same mode.
        return str(database)

    def leave(self) -> None:
        """Leave the folder to this process's children, or remove it if no member is left."""
        with suppress(OSError):
            if not self.exists():
                return

            for child in processes.children():
                if not _HELPER_COMMAND.search(processes.command_line(child)):
                    self._add_member(processes.name_of(child))
            self._member_file(processes.name_of(os.getpid())).unlink(missing_ok=True)

            if not _has_living_members(self.path):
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

        founder = _founder_of(outer)
        if founder:
            self._add_member(founder)

    def _add_member(self, process: str) -> None:
        create_file(self._member_file(process), 0o600)

    def _member_file(self, process: str) -> Path:
        return self.path / f"member-{process}"


def _founder_of(outer: Path) -> str | None:
    """Return the name of the process that an outer folder is named after, or None if its name has none."""
    match = _FOUNDED_FOLDER.fullmatch(outer.name)
    return match["process"] if match else None


def _has_living_members(folder: Path) -> bool:
    for path in folder.rglob("member-*"):
        match = _MEMBER_FILE.fullmatch(path.name)
        if match and not processes.has_ended(match["process"]):
            return True
    return False


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders whose last member was killed, or was another kind of program."""
    for outer in parent.glob(f"{_PREFIX}*"):
        founder = _founder_of(outer)
        with suppress(OSError):
            if founder and is_own_folder(outer) and processes.has_ended(founder) and not _has_living_members(outer):
                shutil.rmtree(outer)
