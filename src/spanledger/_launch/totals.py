"""`spanledger run --total`: one budget for all of a command's processes, in a SQLite file that lasts as they do."""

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
    return RunBudget(**values.limits(limits), name=TOTAL, per="all", action="stop", run=run)


class RunTotal(NamedTuple):
    """One run's limits, and the folder in which its processes count."""

    limits: str
    folder: SharedFolder

    @classmethod
    def create(cls, limits: str) -> Self:
        total = cls(limits, SharedFolder.new())
        total.folder.prepare()
        return total

    def environment(self) -> dict[str, str]:
        """A run inside another keeps to both totals."""
        return {_VARIABLE: json.dumps([*_received(), self])}

    @property
    def has_refused(self) -> bool:
        return self._marker.exists()

    def put_in_force(self) -> None:
        with suppress(OSError):  # The first call meets the same error, as an outage.
            self.folder.prepare()
        budget = budget_of(self.limits, self.folder.outer)
        store = open_store_at(self.folder, "refuse")
        state.totals.append(state.Total(budget, store, self.folder))
        LISTENERS.append(_RefusalListener(self))

    def note_refusal(self) -> None:
        with suppress(OSError):  # Another user's process has made it.
            self._marker.touch()

    @property
    def _marker(self) -> Path:
        return self.folder.path / "refused"


class _RefusalListener(Listener):
    """Tells the command that its total has refused a call."""

    def __init__(self, total: RunTotal) -> None:
        self._total = total

    def on_refusal(self, budget: Budget) -> None:
        if isinstance(budget, RunBudget) and budget.run == self._total.folder.outer:
            self._total.note_refusal()


def put_in_force() -> None:
    """In each of the app's processes."""
    for total in _received():
        total.put_in_force()


def _received() -> list[RunTotal]:
    return [RunTotal(limits, SharedFolder(*folder)) for limits, folder in json.loads(os.environ.get(_VARIABLE) or "[]")]
