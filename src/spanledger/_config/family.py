"""Defines what a process shares with the processes that it starts. It tells them in one environment variable."""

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
"""Our start-up code traces any Python that has this variable. Another release may read it, so fields are only added."""


@dataclass
class Family:
    """A process and all the processes that it starts, at any depth. They share the budgets that have no window."""

    folder: SharedFolder  # where those budgets are kept
    working_folder: str  # the first process's working folder when its tracing began
    state_folder: str  # where the default file for budgets with a window is kept
    founder: int | None = None  # this process's id, if it is the family's first process
    is_alone: bool = False  # whether this process is known to be the family's only process so far

    @classmethod
    def find(cls) -> Self:
        """Return the family that this process was started in, or else a new family."""
        with suppress(KeyError, TypeError, ValueError):
            return cls._from_variable(os.environ[VARIABLE])

        master = processes.master_pid()
        if master is not None:
            # This is a server's worker. Gunicorn's and uvicorn's masters do not load the app, so they set no variable.
            return cls(SharedFolder.of_workers(master), _working_folder(), state_folder())
        return cls(SharedFolder.new(), _working_folder(), state_folder(), founder=os.getpid(), is_alone=True)

    @classmethod
    def _from_variable(cls, value: str) -> Self:
        inherited = json.loads(value)
        # This process's own XDG_STATE_HOME wins over the folder that it has inherited.
        state = state_folder() if os.environ.get("XDG_STATE_HOME") else inherited["state_folder"]
        return cls(
            folder=SharedFolder(*inherited["folder"]),
            working_folder=inherited["working_folder"],
            state_folder=state,
        )

    def environment(self) -> dict[str, str]:
        """Return the environment variable that makes a child process a member of this family."""
        fields = {
            "version": 1,
            "folder": self.folder,
            "working_folder": self.working_folder,
            "state_folder": self.state_folder,
        }
        return {VARIABLE: json.dumps(fields)}

    def app(self, settings: Settings) -> str:
        """Return the text that identifies this app, and so tells its default file from another app's."""
        return settings.app or f"folder {self.working_folder}"

    def default_file(self, settings: Settings) -> DefaultFile:
        """Return the SQLite file that keeps this app's budgets with a window, if no store is named."""
        return DefaultFile(self.app(settings), self.state_folder)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # The folder has been removed.
        return os.environ.get("PWD", "")
