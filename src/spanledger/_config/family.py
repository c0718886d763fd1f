"""What a process has in common with those that it starts, which it tells them in one variable."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from .._budgets.shared.default_file import DefaultFile, state_folder
from .._budgets.shared.folders import SharedFolder
from .._support import processes
from .settings import Settings

VARIABLE = "_SPANLEDGER_FAMILY"
"""The start-up code traces a Python that has it. Another release may read it, so fields are only ever added."""


@dataclass
class Family:
    """A process, and all that it starts at any depth."""

    folder: SharedFolder  # for their budgets that have no window
    working_folder: str  # of the first process, as it was when tracing began
    state_folder: str
    founder: int | None = None  # this process's id, if it is the first
    is_alone: bool = False  # whether this process is known to be the only one so far

    @classmethod
    def find(cls) -> Self:
        """Return the family that this process was started in, or else a new one."""
        with suppress(KeyError, TypeError, ValueError):
            told = json.loads(os.environ[VARIABLE])
            state = state_folder() if os.environ.get("XDG_STATE_HOME") else told["state_folder"]
            return cls(SharedFolder(*told["folder"]), told["working_folder"], state)
        master = processes.master()
        if master is not None:  # It has not loaded us, as gunicorn's and uvicorn's do not load the app.
            return cls(SharedFolder.of_workers(master), _working_folder(), state_folder())
        return cls(SharedFolder.new(), _working_folder(), state_folder(), founder=os.getpid(), is_alone=True)

    def environment(self) -> dict[str, str]:
        told = {"folder": self.folder, "working_folder": self.working_folder, "state_folder": self.state_folder}
        return {VARIABLE: json.dumps({"version": 1, **told})}

    def app(self, settings: Settings) -> str:
        """Return what tells this app's default file from another's."""
        return settings.app or f"folder {self.working_folder}"

    def default_file(self, settings: Settings) -> DefaultFile:
        return DefaultFile(self.app(settings), self.state_folder)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been removed.
        return os.environ.get("PWD", "")
