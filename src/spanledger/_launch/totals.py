"""`spanledger run --total`: one budget for all of a command's processes, in a SQLite file that lasts for the run."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from .._budgets.shared import SQLITE
from .._config import values
from .._core.budget import Budget
from .._runtime import state
from .shared_file import is_root

_VARIABLE = "_SPANLEDGER_TOTALS"


def budget_of(limits: str) -> Budget:
    return Budget(**values.limits(limits), per="all", action="stop")


class RunTotal(NamedTuple):
    """One run's limits, and the folder in which its processes count."""

    limits: str
    folder: str

    @classmethod
    def create(cls, limits: str, parent: str) -> Self:
        """In the directory of a `Channel`, whose secret name is what keeps other users out of a run by root."""
        total = cls(limits, os.path.join(parent, "total"))
        os.mkdir(total.folder, 0o700)
        total._database.touch()
        if is_root():  # SQLite makes files beside its own, with the same mode.
            os.chmod(total.folder, 0o777)
            total._database.chmod(0o666)
        return total

    def environment(self) -> dict[str, str]:
        """A run inside another keeps to both totals."""
        return {_VARIABLE: json.dumps([*_received(), self])}

    @property
    def has_refused(self) -> bool:
        return self._marker.exists()

    def put_in_force(self) -> None:
        store = state.open_store(f"{SQLITE}{self._database}", "refuse")
        state.totals.append(state.Total(budget_of(self.limits), store, self._note_refusal))

    def _note_refusal(self) -> None:
        with suppress(OSError):  # Another user's process has made it, or this one has outlived the command.
            self._marker.touch()

    @property
    def _database(self) -> Path:
        return Path(self.folder, "total.db")

    @property
    def _marker(self) -> Path:
        return Path(self.folder, "refused")


def put_in_force() -> None:
    """In each of the app's processes."""
    for total in _received():
        total.put_in_force()


def _received() -> list[RunTotal]:
    return [RunTotal(*total) for total in json.loads(os.environ.get(_VARIABLE) or "[]")]
