"""Reads and writes a counter's row in the SQLite file, with its overrides, its leases and its writers' subtotals."""

import math
import sqlite3
from collections.abc import Iterable
from typing import Any

import msgspec

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import CounterId, terms_of
from ..rules import BudgetCounter, Override
from .backend import STALLED, WriterState
from .sqlite_layout import ACCOUNT_COLUMNS, COUNTER_COLUMNS
from .sqlite_sweep import FORGOTTEN, ClockReading

MAX_LEASE_S = 120
"""A lease with more time left than this is from before a restart, or from a clock that was ahead, and is dropped."""

# The parameters of these are a counter's `counter_values`, and then a writer's name.
_OF_ACCOUNT = f"({ACCOUNT_COLUMNS}) = (?1, ?2, ?3, ?4)"
_OF_COUNTER = f"({COUNTER_COLUMNS}) = (?1, ?2, ?3, ?4, ?5)"
_FROM_WRITER = f"FROM writers WHERE {_OF_COUNTER} AND writer = ?6"
_LOAD = f"""
    SELECT used, changes, refused, terms, alerted, reservations, expires, (SELECT spent {_FROM_WRITER}),
        EXISTS (SELECT 1 FROM overrides WHERE {_OF_ACCOUNT})
    FROM counters WHERE {_OF_COUNTER}"""
# This stands for the result of `_LOAD` if the counter is not stored. Its account may still have overrides.
_NEW_COUNTER = ("[]", 0, None, None, "[]", "{}", 0, None, True)

_decode = msgspec.json.decode
_encode = msgspec.json.encode


class CounterRow(BudgetCounter):
    """A stored counter during one transaction. It is loaded when it is made, and `save` writes it back.

    Its `overrides` begin as all that are stored, including those that have ended.
    """

    __slots__ = (
        "_clocks", "_db", "_id_values", "_leases", "_loaded_columns", "_loaded_subtotals", "_subtotals", "_terms",
        "loaded_used",
    )  # fmt: skip

    def __init__(self, db: sqlite3.Connection, counter: CounterId, clocks: ClockReading, writer: str) -> None:
        """Load a counter, and in the same query the subtotal of this writer."""
        super().__init__()
        self._db = db
        self._clocks = clocks
        self._id_values = counter_values(counter)

        found = db.execute(_LOAD, (*self._id_values, writer)).fetchone() or _NEW_COUNTER
        used, changes, refused, terms, alerted, leases, expires, subtotal, may_have_overrides = found
        self._loaded_columns = (used, changes, refused, terms, alerted, leases, expires)
        # Subtotals are kept as their JSON, by writer.
        self._loaded_subtotals: dict[str, str | None] = {writer: subtotal}
        self._subtotals: dict[str, str | None] = {}

        self.used = amounts_from(used)
        self.loaded_used = self.used
        self.changes = changes
        self.refused = refused
        self.alerted = set(_decode(alerted))
        self._terms: str | None = terms
        # A lease's name is HOLDER@UPTIME, with the uptime at which it expires. Its value is the date at which it
        # expires, followed by its amounts.
        self._leases: dict[str, list[int]] = _decode(leases)
        if may_have_overrides:
            self.overrides = read_overrides(db, counter)

    def apply_state(self, state: WriterState) -> None:
        """Take in a writer's state, and add up the other writers' leases.

        This removes the leases that have expired, and also this writer's own, which the caller adds again.
        """
        counted = self._already_counted(state)
        if counted != state.spent:
            self.used = rules.not_negative(self.used.plus(state.spent).minus(counted))
        self.alerted.update(state.alerted)
        if any(state.reserved):
            self.reserved = self.reserved.plus(state.reserved)

        self.reserved_elsewhere = NOTHING
        self.stalled_elsewhere = NOTHING
        for name, lease in list(self._leases.items()):
            holder, _, end_uptime = name.partition("@")
            end_date, *amounts = lease
            # The lease of an earlier release has only the date.
            left_s = int(end_uptime) - self._clocks.uptime if end_uptime else end_date - self._clocks.date

            is_own = holder.removesuffix(STALLED) == state.writer
            if is_own or not 0 < left_s <= MAX_LEASE_S:
                del self._leases[name]
                continue

            leased = Amounts(*amounts)
            self.reserved_elsewhere = self.reserved_elsewhere.plus(leased)
            if holder.endswith(STALLED):
                self.stalled_elsewhere = self.stalled_elsewhere.plus(leased)

    def add_lease(self, holder: str, amounts: Amounts, lease_s: float) -> None:
        """Reserve amounts for a holder during `lease_s`. Nothing is stored if they are all zero."""
        if not any(amounts):
            return
        seconds = math.ceil(lease_s) + 1  # Part of the present second has already gone.
        name = f"{holder}@{self._clocks.uptime + seconds}"
        self._leases[name] = [self._clocks.date + seconds, *amounts]

    def set_subtotal(self, writer: str, spent: Amounts) -> None:
        """Record how much of a writer's spend the total holds."""
        self._subtotals[writer] = _json_of(spent)

    def save(self, ttl_s: int) -> None:
        """Write the counter and the subtotals that were set, unless nothing has changed.

        Times are whole seconds, so calls that only wait for room seldom write anything.
        """
        terms = terms_of(self.budget) if self.budget else self._terms
        columns = (
            _json_of(self.used),
            self.changes,
            self.refused,
            terms,
            _json_of(sorted(self.alerted)),
            _json_of(self._leases),
            self._clocks.date + ttl_s,
        )
        if columns == self._loaded_columns and self._subtotals == self._loaded_subtotals:
            return

        self._db.execute("REPLACE INTO counters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", self._id_values + columns)
        age = self._clocks.age
        for writer, spent in self._subtotals.items():
            values = (*self._id_values, writer, spent, age, age + ttl_s)
            self._db.execute("REPLACE INTO writers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    def _already_counted(self, state: WriterState) -> Amounts:
        """Return how much of a writer's spend the total holds. After a loss of data, that is less than acknowledged."""
        # A process is two writers to one counter when its key was evicted and has come back.
        if state.writer not in self._loaded_subtotals:
            self._loaded_subtotals[state.writer] = self._read_writer_column("spent", state.writer)
        subtotal = self._loaded_subtotals[state.writer]
        if subtotal is not None:
            return amounts_from(subtotal)

        # The writer has no subtotal. If that is because it was forgotten, its acknowledged spend is still in the total.
        if any(state.acknowledged):
            forgotten_until = self._read_writer_column("stated_at", FORGOTTEN)
            if forgotten_until is not None and state.acknowledged_at <= 1000 * forgotten_until:
                return state.acknowledged
        return NOTHING

    def _read_writer_column(self, column: str, writer: str) -> Any:
        """Return one column of a writer's row for this counter, or None if it has no row."""
        query = f"SELECT (SELECT {column} {_FROM_WRITER})"
        (value,) = self._db.execute(query, (*self._id_values, writer)).fetchone()
        return value


def counter_values(counter: CounterId) -> tuple[object, ...]:
    """Return a counter's values for `COUNTER_COLUMNS`. The file has an empty string for None."""
    return counter.name, counter.per, counter.window or "", counter.key or "", counter.start


def _account_values(counter: CounterId) -> tuple[object, ...]:
    """Return a counter's values for `ACCOUNT_COLUMNS`, which leave out its start."""
    return counter_values(counter)[:-1]


def read_overrides(db: sqlite3.Connection, counter: CounterId) -> tuple[Override, ...]:
    """Return all the stored overrides of a counter's account, including those that have ended."""
    query = f"SELECT dimension, max, expires FROM overrides WHERE ({ACCOUNT_COLUMNS}) = (?, ?, ?, ?)"
    rows = db.execute(query, _account_values(counter))
    return tuple(Override(dimension, int(maximum), until) for dimension, maximum, until in rows)


def write_overrides(db: sqlite3.Connection, counter: CounterId, overrides: Iterable[Override]) -> None:
    """Replace the stored overrides of a counter's account."""
    account = _account_values(counter)
    db.execute(f"DELETE FROM overrides WHERE ({ACCOUNT_COLUMNS}) = (?, ?, ?, ?)", account)
    rows = [(*account, override.dimension, str(override.max), override.until) for override in overrides]
    db.executemany("INSERT INTO overrides VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def amounts_from(text: str) -> Amounts:
    """Return the amounts that are stored as this JSON list."""
    return Amounts(*_decode(text))


def _json_of(value: object) -> str:
    return _encode(value).decode()
