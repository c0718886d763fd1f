"""Implements `spanledger run --total`: one budget for all of a command's processes.

They count it in a SQLite file that lasts as long as any of them does. Ray and Spark can take a run to other machines,
so where one of them is installed and the command's settings name a Redis, they count it there.
"""

import importlib.util
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._budgets.documents import DocumentRequest, is_found
from .._budgets.routing_store import TOTAL, RunBudget
from .._budgets.shared import WITHHELD
from .._budgets.shared.folders import SharedFolder
from .._budgets.store import STORE_TIMEOUT_S, Store
from .._config import values
from .._config.handing_on import without_password
from .._config.loading import load
from .._config.portable import reaches_other_machines
from .._config.settings import Settings
from .._core.budget import Budget
from .._core.ledger import Entry
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._operations.stores import open_store, open_store_at
from .._support import warn_once

_VARIABLE = "_SPANLEDGER_TOTALS"
_ENGINES = ("ray", "pyspark")
_REFUSED = "refused"  # This names the file, and the document in Redis, that say that the total has refused a call.
_REFUSED_TTL_S = 7 * 86400


def budget_of(limits: str, run: str = "") -> RunBudget:
    """Return the stop budget for the text of a `--total` option. Malformed text raises `ValueError`."""
    return RunBudget(**values.limits(limits), name=TOTAL, per="all", action="stop", run=run)


class RunTotal(NamedTuple):
    """One run's limits, and the place in which its processes count."""

    limits: str
    folder: SharedFolder
    redis_url: str | None = None  # None if they count in the folder

    @classmethod
    def create(cls, limits: str, settings: Settings) -> Self:
        """Make the total of a new run, and its folder."""
        redis_url = None
        if reaches_other_machines(settings.store_url) and _has_an_engine():
            redis_url = settings.store_url

        total = cls(limits, SharedFolder.new(), redis_url)
        total.folder.prepare()
        return total

    def environment(self) -> dict[str, str]:
        """Return the variable that hands this total to the app. A run inside another run keeps to both totals."""
        handed_on = self
        if self.redis_url:
            handed_on = self._replace(redis_url=without_password(self.redis_url))
        return {_VARIABLE: json.dumps([*_received(), handed_on])}

    def put_in_force(self) -> None:
        """Enforce this total in the current process."""
        if self.redis_url:
            store = self._open_redis()
        else:
            with suppress(OSError):  # The first call meets the same error, and treats it as an outage.
                self.folder.prepare()
            store = open_store_at(self.folder, "refuse")

        budget = budget_of(self.limits, run=self.folder.outer)
        state.totals.append(state.Total(budget, store, self.folder, is_in_redis=bool(self.redis_url)))
        LISTENERS.append(_RefusalListener(self, store))

    @property
    def has_refused(self) -> bool:
        """Whether this total has refused a call in any of the run's processes."""
        if self._refusal_file.exists():
            return True
        if not self.redis_url:
            return False

        answer = self._open_redis().use_document(DocumentRequest(_REFUSED))
        answer.wait(STORE_TIMEOUT_S)
        return is_found(answer.result)

    def note_refusal(self, store: Store) -> None:
        """Leave word of a refusal for the command. `store` is the one that this total is counted in."""
        with suppress(OSError):  # Another user's process has made the file already, or it is on another machine.
            self._refusal_file.touch()
        if self.redis_url:
            store.use_document(DocumentRequest(_REFUSED, {_REFUSED: "1"}, ttl_s=_REFUSED_TTL_S, creates=True))

    @property
    def _refusal_file(self) -> Path:
        return self.folder.path / _REFUSED

    def _open_redis(self) -> Store:
        """Return the Redis, in a namespace of this run's own. A URL with a password comes from our own settings."""
        url = self.redis_url
        if url == WITHHELD:
            settings, _ = load()
            if reaches_other_machines(settings.store_url):
                url = settings.store_url
        return open_store(url, "refuse", namespace=os.path.basename(self.folder.outer))


class _RefusalListener(Listener):
    """Tells the command that its total has refused a call."""

    def __init__(self, total: RunTotal, store: Store) -> None:
        self._total = total
        self._store = store

    def on_refusal(self, budget: Budget) -> None:
        if isinstance(budget, RunBudget) and budget.run == self._total.folder.outer:
            self._total.note_refusal(self._store)


class _UncappedListener(Listener):
    """Warns at the first model call of a process that cannot reach its run's total."""

    def on_entry(self, operation: Any, entry: Entry) -> None:
        warn_once("far total", "--total is not in force on this machine, as `spanledger run` was given no Redis.")


def put_in_force() -> None:
    """Enforce the total of every run that this process is in."""
    for total in _received():
        total.put_in_force()


def keep_only_those_in_redis() -> None:
    """Take the totals that are counted in a file out of the environment, as this process is on another machine."""
    received = _received()
    kept = [total for total in received if total.redis_url]
    os.environ[_VARIABLE] = json.dumps(kept)
    if kept != received:
        LISTENERS.append(_UncappedListener())


def _has_an_engine() -> bool:
    """Return whether Ray or Spark is installed. `spark-submit` brings a PySpark of its own, from `SPARK_HOME`."""
    return "SPARK_HOME" in os.environ or any(map(importlib.util.find_spec, _ENGINES))


def _received() -> list[RunTotal]:
    """Return the totals that the environment hands to this process, outermost run first."""
    rows = json.loads(os.environ.get(_VARIABLE) or "[]")
    return [RunTotal(limits, SharedFolder(*folder), *rest) for limits, folder, *rest in rows]
