"""Budget counters in a SQLite file, for the processes of one machine."""

import sqlite3
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import Change, CounterId, Record, budget_from, span_of
from ..rules import Override, ReservationLine
from .backend import CLAIM_S, STALLED, Answer, Ask, Exchange, Figures, Finding, ttl_of
from .connection import Driver
from .sqlite_file import SqliteFile, file_at
from .sqlite_layout import ACCOUNT, COUNTER
from .sqlite_rows import Row, amounts_from, overrides_of, values_of
from .sqlite_sweep import Moment, Sweeper

_OPERATOR = "operator"  # the writer whose line keeps a counter that has been changed
_TOTALS = "used, changes, refused, terms"


def driver(path: str) -> Driver:
    connect = partial(SqliteBackend, file_at(path))
    return Driver("SQLite", connect, lambda error: f"{path}: {error}", is_remote=False)


class SqliteBackend:
    """The `Backend` for a file. A caller's `now` picks its window and its overrides, and never removes anything."""

    def __init__(self, file: SqliteFile) -> None:
        self._file = file
        self._sweeper = Sweeper()

    def shard_of(self, counter: CounterId) -> Hashable:
        return None

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        def answer(db: sqlite3.Connection) -> list[Answer]:
            moment = self._sweeper.now(db)
            return [_exchange(db, exchange, now, moment, lease_s) for exchange in exchanges]

        return self._file.run(answer, writes=True)

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        def read_one(db: sqlite3.Connection, counter: CounterId) -> Record:
            query = f"SELECT {_TOTALS} FROM counters WHERE ({COUNTER}) = (?, ?, ?, ?, ?)"
            totals = db.execute(query, values_of(counter)).fetchone()
            return _record(counter, totals, rules.in_force(overrides_of(db, counter), now))

        return self._file.run(lambda db: [read_one(db, counter) for counter in counters], writes=False)

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        def make(db: sqlite3.Connection) -> None:
            row = Row(db, counter, self._sweeper.now(db), _OPERATOR)
            row.changes += 1
            row.alerted.clear()
            if change.verb == "reset":
                row.used = NOTHING  # The writers' lines stay, so that what they have stated is not added again.
            row.note_line(_OPERATOR, NOTHING)
            row.save(ttl_of(counter))
            account = values_of(counter)[:4]
            db.execute(f"DELETE FROM overrides WHERE ({ACCOUNT}) = (?, ?, ?, ?)", account)
            overrides = [(*account, name, str(most), until) for name, most, until in change.applied_to(row.overrides)]
            db.executemany("INSERT INTO overrides VALUES (?, ?, ?, ?, ?, ?, ?)", overrides)

        self._file.run(make, writes=True)

    def scan(self, name: str | None, now: float) -> Iterable[Record]:
        def fetch(db: sqlite3.Connection) -> tuple[list[Any], list[Any]]:
            self._sweeper.now(db)  # so that keys which have long been idle are not listed
            of_budget = "WHERE ?1 IS NULL OR name = ?1"
            counters = db.execute(f"SELECT {COUNTER}, {_TOTALS} FROM counters {of_budget}", [name]).fetchall()
            return counters, db.execute(f"SELECT * FROM overrides {of_budget}", [name]).fetchall()

        counters, stored = self._file.run(fetch, writes=True)
        overrides: dict[CounterId, tuple[Override, ...]] = {}
        for *account, dimension, most, until in stored:
            in_force = rules.in_force([Override(dimension, int(most), until)], now)
            if in_force:
                id_ = _current(account, now)
                overrides[id_] = overrides.get(id_, ()) + in_force
        for row in counters:
            id_ = _current(row[:4], now)
            if id_.start == row[4]:
                yield _record(id_, row[5:], overrides.pop(id_, ()))
        yield from (Record(id_, overrides=found) for id_, found in overrides.items())

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        def make(db: sqlite3.Connection) -> dict[str, str]:
            claim = ascii(id_), part, value, self._sweeper.now(db).date + CLAIM_S
            db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?)", claim)
            return dict(db.execute("SELECT part, value FROM claims WHERE id = ?", claim[:1]))

        return self._file.run(make, writes=True)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        def find(db: sqlite3.Connection) -> list[str]:
            query = "SELECT 1 FROM claims WHERE id = ? AND part = ?"
            return [id_ for id_ in ids if db.execute(query, (ascii(id_), part)).fetchone()]

        return self._file.run(find, writes=False)

    def probe(self) -> None:
        self._file.run(lambda db: None, writes=True)

    def close(self) -> None:
        self._file.close()


def _exchange(db: sqlite3.Connection, exchange: Exchange, now: float, moment: Moment, lease_s: float) -> Answer:
    """Run `rules.py` on the stored rows."""
    stored: dict[CounterId, Row] = {}
    rows: dict[object, Row] = {}
    for counter, statement in exchange.statements.items():
        row = stored.get(statement.id)
        if row is None:
            row = stored[statement.id] = Row(db, statement.id, moment, statement.writer)
            if row.overrides:
                row.overrides = rules.in_force(row.overrides, now)
        row.take_in(statement)
        rows[counter] = row
    taken: dict[object, Amounts] = {}
    findings = [found for number, ask in enumerate(exchange.asks) for found in _answer(number, ask, rows, taken)]
    figures = []
    for counter, statement in exchange.statements.items():
        row = rows[counter]
        spent = statement.spent
        reserved = statement.reserved
        if counter in taken:
            spent = spent.plus(taken[counter].counts())
            reserved = reserved.plus(taken[counter].metered())
        if any(statement.stalled):
            reserved = reserved.minus(statement.stalled)
            row.lease(statement.writer + STALLED, statement.stalled, lease_s)
        row.lease(statement.writer, reserved, lease_s)
        row.note_line(statement.writer, spent)
        row.save(statement.ttl_s)
        others = row.used.minus(spent)
        figures.append(Figures(others, row.reserved_elsewhere, row.stalled_elsewhere, row.changes, row.overrides))
    return Answer(1000 * moment.age, figures, findings)


def _answer(number: int, ask: Ask, rows: Mapping[object, Row], taken: dict[object, Amounts]) -> Iterator[Finding]:
    lines = []
    for asked in ask.lines:
        line = ReservationLine(
            asked.budget, rows[asked.counter], enforced=asked.enforced, wrapping_up=asked.wrapping_up
        )
        line.refused_under = asked.refused_under
        lines.append(line)
    if ask.need and rules.reserve(lines, ask.need):
        for asked in ask.lines:
            before = taken.get(asked.counter)
            taken[asked.counter] = before.plus(ask.need.expected) if before else ask.need.expected
    rules.review(lines)
    for place, line in enumerate(lines):
        if line.denial:
            yield Finding(number, place, line.denial.cause, line.denial.limit.dimension, 0)
        yield from (Finding(number, place, state, limit.dimension, used) for state, limit, used in line.alerts)
        for state in ("warning", "exhausted") if line.counter.alerted else ():
            if f"{state}:{line.revision}" in line.counter.alerted:  # So an outage will not repeat it.
                yield Finding(number, place, state, None, 0)


def _current(account: Sequence[str], now: float) -> CounterId:
    name, per, window, key = account
    return CounterId(name, per, window or None, span_of(per, window, now)[0], key or None)


def _record(id_: CounterId, totals: Sequence[Any] | None, overrides: tuple[Override, ...]) -> Record:
    if totals is None:
        return Record(id_, overrides=overrides)
    used, changes, refused, terms = totals
    budget = budget_from(id_.name, id_.per, id_.window, terms)
    return Record(id_, amounts_from(used), overrides, changes, refused, budget)
