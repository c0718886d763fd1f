"""Budget counters in a SQLite file, for the processes of one machine."""

import json
import sqlite3
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..._core.budget import NOTHING, Amounts
from .. import rules
from ..records import Change, CounterId, Record, budget_from, span_of, terms_of
from ..rules import BudgetCounter, Override, ReservationLine
from . import forks
from .backend import CLAIM_S, GRACE_S, STALLED, Answer, Ask, Exchange, Figures, Finding, Statement
from .connection import Driver

APPLICATION_ID, VERSION = int.from_bytes(b"SpLg"), 1
BUSY_S = 4.0
SWEEP_S = 3600

_ACCOUNT = "name = ? AND per = ? AND period = ? AND key = ?"
_COUNTER = f"{_ACCOUNT} AND start = ?"
_COLUMNS = "name TEXT, per TEXT, period TEXT, key TEXT"
_TABLES = {
    "counters": f"{_COLUMNS}, start INTEGER, used TEXT, changes INTEGER, refused TEXT, terms TEXT, alerted TEXT, "
    "reservations TEXT, expires REAL, PRIMARY KEY (name, per, period, key, start)",
    "overrides": f"{_COLUMNS}, dimension TEXT, max TEXT, expires REAL, PRIMARY KEY (name, per, period, key, dimension)",
    "claims": "id TEXT, part TEXT, value TEXT, expires REAL, PRIMARY KEY (id, part)",
}


def driver(path: str) -> Driver:
    return Driver("SQLite", partial(SqliteBackend, path), lambda error: f"{path}: {error}")


class _Row(BudgetCounter):
    """A counter during a transaction."""

    __slots__ = ("reservations", "terms")
    terms: str | None

    def __init__(self, stored: Sequence[Any] | None) -> None:
        super().__init__()
        used, self.changes, self.refused, self.terms, alerted, reservations = stored or (
            "[]",
            0,
            None,
            None,
            "[]",
            "{}",
        )
        self.used, self.alerted = Amounts(*json.loads(used)), set(json.loads(alerted))
        # By writer: when its lease ends, then its amounts.
        self.reservations: dict[str, list[Any]] = json.loads(reservations)


class SqliteBackend:
    """The `Backend` for a file. No answer is ever lost, so it need not remember what each writer has stated."""

    def __init__(self, path: str) -> None:
        self._path, self._sweep_at = path, 0.0
        self._db: sqlite3.Connection | None = None

    def shard_of(self, counter: CounterId) -> Hashable:
        return None

    def exchange(self, exchanges: Sequence[Exchange], sequence: int, now: float, lease_s: float) -> Sequence[Answer]:
        with self._transaction("IMMEDIATE") as db:
            if now >= self._sweep_at:
                self._sweep_at = now + SWEEP_S
                for table in _TABLES:
                    db.execute(f"DELETE FROM {table} WHERE expires <= ?", [now])
            return [_exchange(db, exchange, now, lease_s) for exchange in exchanges]

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        with self._transaction() as db:
            rows = [(counter, _load(db, counter, now)) for counter in counters]
        return [_record(id_, row.used, row.overrides, row.changes, row.refused, row.terms) for id_, row in rows]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        with self._transaction("IMMEDIATE") as db:
            row, account = _load(db, counter, now), _values(counter)[:4]
            row.changes, row.alerted = row.changes + 1, set()
            if change.verb == "reset":
                row.used = NOTHING
            _save(db, counter, row, span_of(counter.per, counter.window, now)[1] + GRACE_S)
            db.execute(f"DELETE FROM overrides WHERE {_ACCOUNT}", account)
            overrides = [(*account, name, str(most), until) for name, most, until in change.applied_to(row.overrides)]
            db.executemany("INSERT INTO overrides VALUES (?, ?, ?, ?, ?, ?, ?)", overrides)

    def scan(self, name: str | None, now: float) -> Iterable[Record]:
        live = "WHERE (:name IS NULL OR name = :name) AND (expires IS NULL OR expires > :now)"
        with self._transaction() as db:
            given = {"name": name, "now": now}
            columns = "name, per, period, key, start, used, changes, refused, terms"
            counters = db.execute(f"SELECT {columns} FROM counters {live}", given).fetchall()
            stored = db.execute(f"SELECT * FROM overrides {live}", given).fetchall()
        overrides: dict[CounterId, tuple[Override, ...]] = {}
        for *account, dimension, most, until in stored:
            id_ = _current(account, now)
            overrides[id_] = (*overrides.get(id_, ()), Override(dimension, int(most), until))
        for *account, start, used, changes, refused, terms in counters:
            if (id_ := _current(account, now)).start == start:
                yield _record(id_, Amounts(*json.loads(used)), overrides.pop(id_, ()), changes, refused, terms)
        yield from (Record(id_, overrides=found) for id_, found in overrides.items())

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        with self._transaction("IMMEDIATE") as db:
            claim = ascii(id_), part, value, time.time() + CLAIM_S
            db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?, ?)", claim)
            return dict(db.execute("SELECT part, value FROM claims WHERE id = ?", claim[:1]))

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        with self._transaction() as db:
            query = "SELECT 1 FROM claims WHERE id = ? AND part = ?"
            return [id_ for id_ in ids if db.execute(query, (ascii(id_), part)).fetchone()]

    def probe(self) -> None:
        with self._transaction("IMMEDIATE"):
            pass

    def close(self) -> None:
        with forks.GATE:
            if self._db:
                self._db.close()
            self._db = None

    def __del__(self) -> None:
        if self._db:  # Not under the gate, as the collector can strike while the process lock is held.
            self._db.close()

    @contextmanager
    def _transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with forks.GATE, self._db or self._open() as db:
            db.execute(f"BEGIN {mode}")
            yield db

    def _open(self) -> sqlite3.Connection:
        # Not `connect`, which tracers wrap. The app's would export a span for each of our statements.
        db = sqlite3.Connection(self._path, timeout=BUSY_S, isolation_level=None, check_same_thread=False)
        self._db = db
        forks.open_files.add(self)
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        owner, version, tables = db.execute(query).fetchone()
        if not (owner or tables):
            _create(db)
        elif owner != APPLICATION_ID:
            raise sqlite3.DatabaseError("the file is another program's database. Give spanledger one of its own")
        elif version != VERSION:
            raise sqlite3.DatabaseError(f"the file has version {version}, and this release reads only {VERSION}")
        db.execute("PRAGMA synchronous = NORMAL")  # A power cut can lose the last calls, but not harm the file.
        return db


def _create(db: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_S
    while True:  # Workers start together, and SQLite does not wait for its turn to change the journal mode.
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    tables = "".join(f"CREATE TABLE IF NOT EXISTS {name} ({text}) WITHOUT ROWID;" for name, text in _TABLES.items())
    marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};"
    db.executescript(f"BEGIN IMMEDIATE; {tables} {marks} COMMIT")


def _exchange(db: sqlite3.Connection, exchange: Exchange, now: float, lease_s: float) -> Answer:
    """Runs `rules.py` on the stored rows."""
    stored = {statement.id: _load(db, statement.id, now) for statement in exchange.statements.values()}
    rows = {counter: stored[statement.id] for counter, statement in exchange.statements.items()}
    for counter, statement in exchange.statements.items():
        _take_in(rows[counter], statement)
    taken = dict.fromkeys(rows, NOTHING)
    findings = [found for number, ask in enumerate(exchange.asks) for found in _answer(number, ask, rows, taken)]
    figures = []
    for counter, statement in exchange.statements.items():
        row, spent = rows[counter], statement.spent.plus(taken[counter].counts())
        reserved = statement.reserved.plus(taken[counter].metered())
        elsewhere = row.used.minus(spent), row.reserved_elsewhere, row.stalled_elsewhere
        figures.append(Figures(*elsewhere, row.changes, row.overrides))
        leases = {statement.writer: reserved.minus(statement.stalled), statement.writer + STALLED: statement.stalled}
        for holder, amounts in leases.items():
            if any(amounts):
                row.reservations[holder] = [time.time() + lease_s, *amounts]
        _save(db, statement.id, row, now + statement.ttl_s)
    return Answer(round(now * 1000), figures, findings)


def _take_in(row: _Row, statement: Statement) -> None:
    row.used = rules.not_negative(row.used.plus(statement.spent).minus(statement.acknowledged))
    row.alerted.update(statement.alerted)
    row.reserved_elsewhere = row.stalled_elsewhere = NOTHING
    for holder, (ends, *amounts) in list(row.reservations.items()):
        if holder.removesuffix(STALLED) == statement.writer or ends <= time.time():
            del row.reservations[holder]
            continue
        row.reserved_elsewhere = row.reserved_elsewhere.plus(Amounts(*amounts))
        if holder.endswith(STALLED):
            row.stalled_elsewhere = row.stalled_elsewhere.plus(Amounts(*amounts))
    row.reserved = row.reserved.plus(statement.reserved)


def _answer(number: int, ask: Ask, rows: Mapping[object, _Row], taken: dict[object, Amounts]) -> Iterator[Finding]:
    lines = []
    for asked in ask.lines:
        line = ReservationLine(
            asked.budget, rows[asked.counter], enforced=asked.enforced, wrapping_up=asked.wrapping_up
        )
        line.refused_under = asked.refused_under
        lines.append(line)
    if ask.need and rules.reserve(lines, ask.need):
        for asked in ask.lines:
            taken[asked.counter] = taken[asked.counter].plus(ask.need.expected)
    rules.review(lines)
    for place, line in enumerate(lines):
        if line.denial:
            yield Finding(number, place, line.denial.cause, line.denial.limit.dimension, 0)
        yield from (Finding(number, place, state, limit.dimension, used) for state, limit, used in line.alerts)
        for state in ("warning", "exhausted") if line.counter.alerted else ():
            if f"{state}:{line.revision}" in line.counter.alerted:  # So an outage will not repeat it.
                yield Finding(number, place, state, None, 0)


def _values(counter: CounterId) -> tuple[object, ...]:
    return counter.name, counter.per, counter.window or "", counter.key or "", counter.start


def _current(account: Sequence[str], now: float) -> CounterId:
    name, per, window, key = account
    return CounterId(name, per, window or None, span_of(per, window, now)[0], key or None)


def _load(db: sqlite3.Connection, counter: CounterId, now: float) -> _Row:
    values = _values(counter)
    query = (
        f"SELECT used, changes, refused, terms, alerted, reservations FROM counters WHERE {_COUNTER} AND expires > ?"
    )
    row = _Row(db.execute(query, (*values, now)).fetchone())
    stored = db.execute(f"SELECT dimension, max, expires FROM overrides WHERE {_ACCOUNT}", values[:4])
    row.overrides = rules.in_force((Override(dimension, int(most), until) for dimension, most, until in stored), now)
    return row


def _save(db: sqlite3.Connection, counter: CounterId, row: _Row, expires: float) -> None:
    terms = terms_of(row.budget) if row.budget else row.terms
    used, alerted, reservations = map(json.dumps, (row.used, [*row.alerted], row.reservations))
    values = *_values(counter), used, row.changes, row.refused, terms, alerted, reservations, expires
    db.execute("REPLACE INTO counters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)


def _record(
    id_: CounterId, used: Amounts, overrides: tuple[Override, ...], changes: int, refused: str | None, terms: str | None
) -> Record:
    return Record(id_, used, overrides, changes, refused, budget_from(id_.name, id_.per, id_.window, terms))
