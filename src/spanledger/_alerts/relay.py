"""Carries a child process's alerts to a process that has the webhook's URL or the app's function.

A child is given neither: the URL is a secret, and a function cannot be put in a variable. Yet the child may be the one
process that raises an alert. So before a process starts another, it opens an inbox for each receiver, in the folder
that its family shares. A child leaves each alert there as a file.
"""

import json
import os
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from .._budgets.shared.folders import SharedFolder
from .._core.alert import BudgetAlert
from .._support import processes
from .outbox import MAX_WAITING, Undelivered


class Relay:
    """The receiver of a child process, which leaves each alert in another process's inbox for the same setting."""

    def __init__(self, folder: SharedFolder, setting: str) -> None:
        self._folder = folder
        self._setting = setting

    def __call__(self, alert: BudgetAlert) -> None:
        for inbox in self._open_inboxes():
            with suppress(OSError):  # The inbox has just been closed.
                _leave_in(inbox, alert)
                return
        raise Undelivered(f"a child process is not given {self._setting}, and no process that has it is running")

    def _open_inboxes(self) -> list[Path]:
        """Return the inboxes of the processes that are running, with the parent's first."""
        if not self._folder.exists():
            return []

        by_owner = {}
        for inbox in self._folder.path.glob(f"{self._setting}-*"):
            _, _, owner = inbox.name.partition("-")
            if not processes.has_ended(owner):
                by_owner[owner] = inbox
        by_owner.pop(processes.name_of(os.getpid()), None)  # Nobody reads one that was opened before an `exec`.

        parent = processes.name_of(os.getppid())
        owners = sorted(by_owner, key=lambda owner: owner != parent)
        return [by_owner[owner] for owner in owners]


class Inbox:
    """The folder in which other processes leave the alerts for one of this process's receivers."""

    def __init__(self, folder: SharedFolder, setting: str) -> None:
        self._folder = folder
        self._path = folder.path / f"{setting}-{processes.name_of(os.getpid())}"

    def open(self) -> None:
        """Make the folder unless it exists. Raise `OSError` if it cannot be made."""
        if not self._path.is_dir():
            self._folder.prepare()
            self._path.mkdir(exist_ok=True)
            shutil.copymode(self._folder.path, self._path)  # A child of root may go on as another user.

    def take(self) -> list[BudgetAlert]:
        """Remove and return the alerts that have come, oldest first."""
        return _take_from(self._path)

    def close(self) -> list[BudgetAlert]:
        """Return the last alerts, and take no more. A child that comes too late learns so, as the folder is gone."""
        closed = self._path.with_name(f"closed-{self._path.name}")
        with suppress(OSError):
            self._path.rename(closed)
        alerts = _take_from(closed)
        shutil.rmtree(closed, ignore_errors=True)
        return alerts


def _leave_in(inbox: Path, alert: BudgetAlert) -> None:
    if len(os.listdir(inbox)) >= MAX_WAITING:
        raise Undelivered("the parent process has too many waiting", retry_after_s=0)

    # The file gets its suffix last, so that it is never read half written.
    draft = inbox / f"{time.time_ns()}-{secrets.token_hex(4)}"
    draft.write_text(json.dumps(asdict(alert), default=datetime.isoformat), encoding="ascii")
    draft.chmod(0o644)
    draft.rename(draft.with_suffix(".json"))


def _take_from(inbox: Path) -> list[BudgetAlert]:
    alerts = []
    with suppress(FileNotFoundError):  # The folder has been removed.
        for file in sorted(inbox.glob("*.json")):
            with suppress(FileNotFoundError):  # Of two threads, only the one that removes a file has its alert.
                content = file.read_bytes()
                file.unlink()
                alerts.append(_parse(content))
    return alerts


def _parse(content: bytes) -> BudgetAlert:
    fields = json.loads(content)
    if fields["resets_at"]:
        fields["resets_at"] = datetime.fromisoformat(fields["resets_at"])
    return BudgetAlert(**fields)
