"""Keeps budget counters in a SQLite file, for the processes of one machine."""

import sqlite3
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..documents import DocumentRequest, Fields
from ..records import Change, CounterId, Record, StartFinder, budget_from
from ..rules import BudgetCounter, Override, ReservationLine
from . import sqlite_documents
from .backend import (
    CLAIM_S,
    STALLED,
    CounterUpdate,
    LineResult,
    ReservationRequest,
    ShardRequest,
    ShardResponse,
    WriterState,
    ttl_of,
)
from .connection import Driver
from .sqlite_file import SqliteFile, file_at
from .sqlite_layout import COUNTER_COLUMNS
from .sqlite_rows import CounterRow, amounts_from, counter_values, read_overrides, write_overrides
from .sqlite_sweep import ClockReading, Sweeper

_OPERATOR = "operator"  # the writer whose subtotal keeps a changed counter from being swept
_RECORD_COLUMNS = "used, changes, refused, terms"
_OF_BUDGET = "WHERE ?1 IS NULL OR name = ?1"


def driver(path: str) -> Driver:
    """Return the driver for the SQLite file at a path."""
    file = file_at(path)
    return Driver(
        name="SQLite",
        connect=partial(SqliteBackend, file),
        explain=lambda error: f"{path}: {error}",
        is_remote=False,
        close=file.hold(),
    )


class SqliteBackend:
    """The `Backend` for a file. Each method is one transaction.

    A caller's `now` picks its overrides, but never removes anything. That is left to the `Sweeper`.
    """

    def __init__(self, file: SqliteFile) -> None:
        self._file = file
        self._sweeper = Sweeper()

    def shard_of(self, counter: CounterId) -> Hashable:
        return None

    def execute(
        self, requests: Sequence[ShardRequest], sequence: int, now: float, lease_s: float
    ) -> Sequence[ShardResponse]:
        def transaction(db: sqlite3.Connection) -> list[ShardResponse]:
            clocks = self._sweeper.tick(db)
            return [_execute(db, request, now, clocks, lease_s) for request in requests]

        return self._file.run(transaction, writes=True)

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        query = f"SELECT {_RECORD_COLUMNS} FROM counters WHERE ({COUNTER_COLUMNS}) = (?, ?, ?, ?, ?)"

        def transaction(db: sqlite3.Connection) -> list[Record]:
            records = []
            for counter in counters:
                columns = db.execute(query, counter_values(counter)).fetchone()
                overrides = rules.in_force(read_overrides(db, counter), now)
                records.append(_record(counter, columns, overrides))
            return records

        return self._file.run(transaction, writes=False)

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        def transaction(db: sqlite3.Connection) -> None:
            row = CounterRow(db, counter, self._sweeper.tick(db), _OPERATOR)
            # A reset leaves the writers' subtotals, so that what they have already sent is not added again.
            row.note_change(is_reset=change.verb == "reset")
            row.set_subtotal(_OPERATOR, NOTHING)
            row.save(ttl_of(counter))
            write_overrides(db, counter, change.applied_to(row.overrides))

        self._file.run(transaction, writes=True)

    def scan(self, name: str | None, now: float, start_of: StartFinder) -> Iterable[Record]:
        def transaction(db: sqlite3.Connection) -> tuple[list[Any], list[Any]]:
            self._sweeper.tick(db)  # This keeps long idle keys out of the list.
            counters_query = f"SELECT {COUNTER_COLUMNS}, {_RECORD_COLUMNS} FROM counters {_OF_BUDGET}"
            counters = db.execute(counters_query, [name]).fetchall()
            overrides = db.execute(f"SELECT * FROM overrides {_OF_BUDGET}", [name]).fetchall()
            return counters, overrides

        counter_rows, override_rows = self._file.run(transaction, writes=True)
        overrides_by_id = _current_overrides(override_rows, now, start_of)
        for budget_name, per, window, key, start, *columns in counter_rows:
            id_ = _current_id(budget_name, per, window, key, start_of)
            if id_.start == start:
                yield _record(id_, columns, overrides_by_id.pop(id_, ()))

        # The remaining accounts have overrides, but have used nothing in this window.
        for id_, overrides in overrides_by_id.items():
            yield Record(id_, overrides=overrides)

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        stored_id = ascii(id_)

        def transaction(db: sqlite3.Connection) -> dict[str, str]:
            expires = self._sweeper.tick(db).date + CLAIM_S
            db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?)", (stored_id, part, value, expires))
            return dict(db.execute("SELECT part, value FROM claims WHERE id = ?", (stored_id,)))

        return self._file.run(transaction, writes=True)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        def transaction(db: sqlite3.Connection) -> list[str]:
            query = "SELECT 1 FROM claims WHERE id = ? AND part = ?"
            return [id_ for id_ in ids if db.execute(query, (ascii(id_), part)).fetchone()]

        return self._file.run(transaction, writes=False)

    def use_document(self, request: DocumentRequest) -> Fields | None:
        def transaction(db: sqlite3.Connection) -> Fields | None:
            return sqlite_documents.use(db, request, self._sweeper.tick(db).date)

        return self._file.run(transaction, writes=True)

    def probe(self) -> None:
        self._file.run(lambda db: None, writes=True)

    def close(self) -> None:
        self._file.close()


def _execute(
    db: sqlite3.Connection, request: ShardRequest, now: float, clocks: ClockReading, lease_s: float
) -> ShardResponse:
    """Load the request's counters, run `rules.py` on them, and save them."""
    rows_by_id: dict[CounterId, CounterRow] = {}  # Two copies in one process can name the same counter.
    rows: dict[BudgetCounter, CounterRow] = {}
    for counter, state in request.states.items():
        row = rows_by_id.get(state.id)
        if row is None:
            row = CounterRow(db, state.id, clocks, state.writer)
            if row.overrides:
                row.overrides = rules.in_force(row.overrides, now)
            rows_by_id[state.id] = row
        row.apply_state(state)
        rows[counter] = row

    taken: dict[BudgetCounter, Amounts] = {}
    results: list[LineResult] = []
    for index, reservation in enumerate(request.reservations):
        lines = _reserve(reservation, rows, taken)
        results += _results_of(index, lines)

    updates = []
    for counter, state in request.states.items():
        updates.append(_save(rows[counter], state, taken.get(counter), lease_s))
    return ShardResponse(1000 * clocks.age, updates, results)


def _reserve(
    reservation: ReservationRequest, rows: Mapping[BudgetCounter, CounterRow], taken: dict[BudgetCounter, Amounts]
) -> list[ReservationLine]:
    """Run one reservation on the stored rows, and return new lines that hold its denials and alerts.

    The room that is granted is added to `taken`, under the writer's copy of each counter.
    """
    stored_lines = [
        ReservationLine(
            line.budget,
            rows[line.counter],
            enforced=line.enforced,
            wrapping_up=line.wrapping_up,
            refused_under=line.refused_under,
        )
        for line in reservation.lines
    ]
    for line, stored_line in zip(reservation.lines, stored_lines, strict=True):
        stored_line.used_before = rows[line.counter].loaded_used  # The row already has the writer's new spend.

    need = reservation.need
    if need and rules.reserve(stored_lines, need):
        for line in reservation.lines:
            before = taken.get(line.counter)
            taken[line.counter] = before.plus(need.expected) if before else need.expected
    rules.review(stored_lines)
    return stored_lines


def _results_of(reservation_index: int, lines: Sequence[ReservationLine]) -> Iterator[LineResult]:
    """Yield the denials and alerts of one reservation's lines."""
    for line_index, line in enumerate(lines):
        if line.denial:
            yield LineResult(reservation_index, line_index, line.denial.cause, line.denial.limit.dimension, 0)
        for alert in line.alerts:
            yield LineResult(reservation_index, line_index, alert.kind, alert.limit.dimension, alert.used)

        # The writer also learns of the alerts that were raised before, so that it does not repeat them in an outage.
        if line.counter.alerted:
            for kind in ("warning", "exhausted", *rules.warning_kinds(line.budget)):
                if line.alert_id(kind) in line.counter.alerted:
                    yield LineResult(reservation_index, line_index, kind, None, 0)


def _save(row: CounterRow, state: WriterState, taken: Amounts | None, lease_s: float) -> CounterUpdate:
    """Save a row with a writer's subtotal and leases, which include the room just `taken`, and return the update."""
    spent = state.spent
    reserved = state.reserved
    if taken is not None:
        spent = spent.plus(taken.counts())
        reserved = reserved.plus(taken.metered())

    if any(state.stalled):
        reserved = reserved.minus(state.stalled)
        row.add_lease(state.writer + STALLED, state.stalled, lease_s)
    row.add_lease(state.writer, reserved, lease_s)
    row.set_subtotal(state.writer, spent)
    row.save(state.ttl_s)

    spent_elsewhere = row.used.minus(spent)
    return CounterUpdate(spent_elsewhere, row.reserved_elsewhere, row.stalled_elsewhere, row.changes, row.overrides)


def _current_overrides(
    rows: Iterable[Sequence[Any]], now: float, start_of: StartFinder
) -> dict[CounterId, tuple[Override, ...]]:
    """Return those rows of the `overrides` table that are in force, by the id of their account's current counter."""
    by_id: dict[CounterId, tuple[Override, ...]] = {}
    for name, per, window, key, dimension, maximum, until in rows:
        in_force = rules.in_force([Override(dimension, int(maximum), until)], now)
        if in_force:
            id_ = _current_id(name, per, window, key, start_of)
            by_id[id_] = by_id.get(id_, ()) + in_force
    return by_id


def _current_id(name: str, per: str, window: str, key: str, start_of: StartFinder) -> CounterId:
    """Return the id of a stored account's current counter. The file has an empty string for None."""
    account = CounterId(name, per, window or None, 0, key or None)
    return account._replace(start=start_of(account))


def _record(id_: CounterId, columns: Sequence[Any] | None, overrides: tuple[Override, ...]) -> Record:
    """Return the record for a counter's `_RECORD_COLUMNS`, which are None if the counter is not stored."""
    if columns is None:
        return Record(id_, overrides=overrides)
    used, changes, refused, terms = columns
    budget = budget_from(id_.name, id_.per, id_.window, terms)
    return Record(id_, amounts_from(used), overrides, changes, refused, budget)
