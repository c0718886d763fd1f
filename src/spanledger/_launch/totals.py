"""Implements `spanledger run --total`: one budget for all of a command's processes.

They count it in a SQLite file that lasts as long as any of them does.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from .._budgets.routing_store import TOTAL, RunBudget
from .._budgets.shared.folders import SharedFolder
from .._config import values
from .._core.budget import Budget
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._operations.stores import open_store_at

_VARIABLE = "_SPANLEDGER_TOTALS"


def budget_of(limits: str, run: str = "") -> RunBudget:
    """Return the stop budget for the text of a `--total` option. Malformed text raises `ValueError`."""
    return RunBudget(**values.limits(limits), name=TOTAL, per="all", action="stop", run=run)


class RunTotal(NamedTuple):
    """One run's limits, and the folder in which its processes count."""

    limits: str
    folder: SharedFolder

    @classmethod
    def create(cls, limits: str) -> Self:
        """Make the total of a new run, and its folder."""
        total = cls(limits, SharedFolder.new())
        total.folder.prepare()
        return total

    def environment(self) -> dict[str, str]:
        """Return the variable that hands this total to the app. A run inside another run keeps to both totals."""
        totals = [*_received(), self]
        return {_VARIABLE: json.dumps(totals)}

    def put_in_force(self) -> None:
        """Enforce this total in the current process."""
        with suppress(OSError):  # The first call meets the same error, and treats it as an outage.
            self.folder.prepare()

        budget = budget_of(self.limits, run=self.folder.outer)
        store = open_store_at(self.folder, "refuse")
        state.totals.append(state.Total(budget, store, self.folder))
        LISTENERS.append(_RefusalListener(self))

    @property
    def has_refused(self) -> bool:
        """Whether this total has refused a call in any of the run's processes."""
        return self._refusal_file.exists()

    def note_refusal(self) -> None:
        with suppress(OSError):  # Another user's process has made the file already.
            self._refusal_file.touch()

    @property
    def _refusal_file(self) -> Path:
        return self.folder.path / "refused"


class _RefusalListener(Listener):
    """Tells the command that its total has refused a call."""

    def __init__(self, total: RunTotal) -> None:
        self._total = total

    def on_refusal(self, budget: Budget) -> None:
        if isinstance(budget, RunBudget) and budget.run == self._total.folder.outer:
            self._total.note_refusal()


def put_in_force() -> None:
    """Enforce the total of every run that this process is in."""
    for total in _received():
        total.put_in_force()


def _received() -> list[RunTotal]:
    """Return the totals that the environment hands to this process, outermost run first."""
    rows = json.loads(os.environ.get(_VARIABLE) or "[]")
    return [RunTotal(limits, SharedFolder(*folder)) for limits, folder in rows]
