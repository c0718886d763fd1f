"""Keeps the SQLite file bounded, without trusting any date alone.

The file has an age, which counts the seconds that its machine has been running. A counter goes only when its date has
passed and each of its writers' lines has been kept for its time by that age.
"""

import sqlite3
from typing import NamedTuple

from .. import uptime
from .sqlite_layout import COUNTER

SWEEP_S = 3600
FORGET_S = 86400  # how long the line of a writer that has gone quiet is kept; its spend stays in the total
CONFIRM_S = 32 * 86400  # Rows that have no line go by a date that was read this long ago, if it has still passed.
FORGOTTEN = ""  # the writer whose line stands for those that have been forgotten

_READ_AGAIN_S = 60
# SQLite asks the system for the date, so a library that moves Python's has no part in it.
_READ = "SELECT (julianday('now') - 2440587.5) * 86400, sweeps.* FROM (SELECT 1) LEFT JOIN sweeps"
_SWEEP = (
    f"""DELETE FROM counters WHERE expires <= :date AND coalesce(
        (SELECT max(kept_until) <= :age FROM writers WHERE ({COUNTER}) =
            (counters.name, counters.per, counters.period, counters.key, counters.start)),
        expires <= :passed)""",
    "DELETE FROM overrides WHERE expires <= min(:date, :passed)",
    "DELETE FROM claims WHERE expires <= min(:date, :passed)",
    f"""REPLACE INTO writers SELECT {COUNTER}, :forgotten, NULL, max(stated_at), max(kept_until) FROM writers
        WHERE stated_at < :quiet GROUP BY {COUNTER} HAVING max(writer) != :forgotten""",
    "DELETE FROM writers WHERE stated_at < :quiet AND writer != :forgotten",
)


class Moment(NamedTuple):
    """One moment, in whole seconds by each of three clocks."""

    uptime: int
    age: int  # the file's
    date: int  # the machine's, in Unix time


class _Sweep(NamedTuple):
    """The latest sweep, as the file has it."""

    uptime: int
    age: int
    date: float  # one that is still to be confirmed
    date_age: int  # when it was read
    passed: float  # the latest date that has been confirmed


class Sweeper:
    """Tells the time in a write transaction, and sweeps the file when that is due."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None
        self._read_at = self._now = Moment(0, 0, 0)

    def now(self, db: sqlite3.Connection) -> Moment:
        seconds = int(uptime.seconds())
        if db is not self._db or not 0 <= seconds - self._read_at.uptime < _READ_AGAIN_S:
            self._read_at = self._now = _sweep_if_due(db, seconds)
            self._db = db
        if seconds != self._now.uptime:
            since = seconds - self._read_at.uptime
            self._now = Moment(seconds, self._read_at.age + since, self._read_at.date + since)
        return self._now


def _sweep_if_due(db: sqlite3.Connection, seconds: int) -> Moment:
    date, has_swept, *stored = db.execute(_READ).fetchone()
    last = _Sweep(*stored) if has_swept else _Sweep(seconds - SWEEP_S, 0, date, 0, 0)
    since = seconds - last.uptime
    if since < 0:  # The machine has restarted. That counts for something, or one that never runs long would not sweep.
        since = SWEEP_S
    now = Moment(seconds, last.age + since, round(date))
    if since >= SWEEP_S:
        sweep = last._replace(uptime=seconds, age=now.age)
        if now.age - last.date_age >= CONFIRM_S:
            sweep = sweep._replace(date=date, date_age=now.age, passed=last.date)
        given = {**now._asdict(), "passed": sweep.passed, "quiet": now.age - FORGET_S, "forgotten": FORGOTTEN}
        for statement in _SWEEP:
            db.execute(statement, given)
        db.execute("REPLACE INTO sweeps VALUES (1, ?, ?, ?, ?, ?)", sweep)
    return now
