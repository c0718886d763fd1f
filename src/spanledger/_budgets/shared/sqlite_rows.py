"""A counter's row in the SQLite file, with its overrides, its leases and its writers' lines."""

import math
import sqlite3
from typing import Any

import msgspec

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import CounterId, terms_of
from ..rules import BudgetCounter, Override
from .backend import STALLED, Statement
from .sqlite_layout import ACCOUNT, COUNTER
from .sqlite_sweep import FORGOTTEN, Moment

MAX_LEASE_S = 120  # A lease that ends later than this is from before a restart, or from a clock that was ahead.

_IS_ACCOUNT = "(?1, ?2, ?3, ?4)"
_IS_COUNTER = "(?1, ?2, ?3, ?4, ?5)"
_LINE = f"FROM writers WHERE ({COUNTER}) = {_IS_COUNTER} AND writer = ?6"
_LOAD = f"""
    SELECT used, changes, refused, terms, alerted, reservations, expires, (SELECT spent {_LINE}),
        EXISTS (SELECT 1 FROM overrides WHERE ({ACCOUNT}) = {_IS_ACCOUNT})
    FROM counters WHERE ({COUNTER}) = {_IS_COUNTER}"""
_NEW = ("[]", 0, None, None, "[]", "{}", 0, None, True)

_decode = msgspec.json.decode
_encode = msgspec.json.encode


class Row(BudgetCounter):
    """A counter during a transaction. Its `overrides` are all that are stored, also those that have ended."""

    __slots__ = ("_db", "_id", "_leases", "_lines", "_now", "_stored", "_stored_lines", "_terms")
    _terms: str | None

    def __init__(self, db: sqlite3.Connection, counter: CounterId, now: Moment, writer: str = FORGOTTEN) -> None:
        super().__init__()
        self._db = db
        self._id = values_of(counter)
        self._now = now
        found = db.execute(_LOAD, (*self._id, writer)).fetchone() or _NEW
        used, self.changes, self.refused, self._terms, alerted, leases, _, line, has_overrides = found
        self._stored = found[:7]
        self._stored_lines: dict[str, str | None] = {writer: line}
        self._lines: dict[str, str | None] = {}
        self.used = amounts_from(used)
        self.alerted = set(_decode(alerted))
        # Each is its date of expiry and its amounts. Its name is HOLDER@UPTIME, with the uptime at which it expires.
        self._leases: dict[str, list[int]] = _decode(leases)
        if has_overrides:
            self.overrides = overrides_of(db, counter)

    def take_in(self, statement: Statement) -> None:
        counted = self._counted(statement)
        if counted != statement.spent:
            self.used = rules.not_negative(self.used.plus(statement.spent).minus(counted))
        self.alerted.update(statement.alerted)
        if any(statement.reserved):
            self.reserved = self.reserved.plus(statement.reserved)
        self.reserved_elsewhere = self.stalled_elsewhere = NOTHING
        for name, (date, *amounts) in list(self._leases.items()):
            holder, _, ends = name.partition("@")
            left_s = int(ends) - self._now.uptime if ends else date - self._now.date  # An earlier release's has no @.
            if holder.removesuffix(STALLED) == statement.writer or not 0 < left_s <= MAX_LEASE_S:
                del self._leases[name]
                continue
            self.reserved_elsewhere = self.reserved_elsewhere.plus(Amounts(*amounts))
            if holder.endswith(STALLED):
                self.stalled_elsewhere = self.stalled_elsewhere.plus(Amounts(*amounts))

    def lease(self, holder: str, amounts: Amounts, lease_s: float) -> None:
        if any(amounts):
            seconds = math.ceil(lease_s) + 1  # as part of this second has gone
            self._leases[f"{holder}@{self._now.uptime + seconds}"] = [self._now.date + seconds, *amounts]

    def note_line(self, writer: str, spent: Amounts) -> None:
        """Record how much of a writer's spend the total now holds."""
        self._lines[writer] = _json_of(spent)

    def save(self, ttl_s: int) -> None:
        """Times are whole seconds, so calls that only wait for room seldom write anything."""
        terms = terms_of(self.budget) if self.budget else self._terms
        alerted = _json_of(sorted(self.alerted))
        leases = _json_of(self._leases)
        values = _json_of(self.used), self.changes, self.refused, terms, alerted, leases, self._now.date + ttl_s
        if values == self._stored and self._lines == self._stored_lines:
            return
        self._db.execute("REPLACE INTO counters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", self._id + values)
        for writer, spent in self._lines.items():
            line = writer, spent, self._now.age, self._now.age + ttl_s
            self._db.execute("REPLACE INTO writers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self._id + line)

    def _counted(self, statement: Statement) -> Amounts:
        """Return how much of the writer's spend the total holds. After a loss that is less than was acknowledged."""
        if statement.writer not in self._stored_lines:  # A process has two writers when a key was evicted and is back.
            self._stored_lines[statement.writer] = self._of_line("spent", statement.writer)
        line = self._stored_lines[statement.writer]
        if line is not None:
            return amounts_from(line)
        if any(statement.acknowledged):
            forgotten_until = self._of_line("stated_at", FORGOTTEN)
            if forgotten_until is not None and statement.acknowledged_at <= 1000 * forgotten_until:
                return statement.acknowledged
        return NOTHING

    def _of_line(self, column: str, writer: str) -> Any:
        return self._db.execute(f"SELECT (SELECT {column} {_LINE})", (*self._id, writer)).fetchone()[0]


def values_of(counter: CounterId) -> tuple[object, ...]:
    return counter.name, counter.per, counter.window or "", counter.key or "", counter.start


def overrides_of(db: sqlite3.Connection, counter: CounterId) -> tuple[Override, ...]:
    query = f"SELECT dimension, max, expires FROM overrides WHERE ({ACCOUNT}) = (?, ?, ?, ?)"
    stored = db.execute(query, values_of(counter)[:4])
    return tuple(Override(dimension, int(most), until) for dimension, most, until in stored)


def amounts_from(text: str) -> Amounts:
    return Amounts(*_decode(text))


def _json_of(value: object) -> str:
    return _encode(value).decode()
