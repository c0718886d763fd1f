"""Keeps the SQLite file bounded by deleting old rows, without trusting any date alone.

The file has an age, which counts the seconds that its machine has been running. A counter is deleted only when its
date has passed, and the subtotal of each of its writers has been kept for its time by that age.
"""

import sqlite3
from typing import NamedTuple

from .. import uptime
from .sqlite_layout import COUNTER_COLUMNS

SWEEP_S = 3600
"""The time between two sweeps."""
FORGET_S = 86400
"""How long the subtotal of a writer that has gone quiet is kept. Its spend stays in the counter's total."""
CONFIRM_S = 32 * 86400
"""How long after it was read a date counts as confirmed. Rows with no subtotal expire only by a confirmed date."""
FORGOTTEN = ""
"""The writer whose row in the `writers` table stands for all the writers that have been forgotten."""

_READ_AGAIN_S = 60
# This reads the Unix time and the latest sweep. SQLite asks the system for the date, so a library that moves Python's
# date has no effect on it.
_READ = "SELECT (julianday('now') - 2440587.5) * 86400, sweeps.* FROM (SELECT 1) LEFT JOIN sweeps"
_SWEEP_STATEMENTS = (
    f"""DELETE FROM counters WHERE expires <= :date AND coalesce(
        (SELECT max(kept_until) <= :age FROM writers WHERE ({COUNTER_COLUMNS}) =
            (counters.name, counters.per, counters.period, counters.key, counters.start)),
        expires <= :confirmed_date)""",
    "DELETE FROM overrides WHERE expires <= min(:date, :confirmed_date)",
    "DELETE FROM claims WHERE expires <= min(:date, :confirmed_date)",
    "DELETE FROM document_fields WHERE id IN (SELECT id FROM documents WHERE expires <= :date)",
    "DELETE FROM documents WHERE expires <= :date",
    # The last two replace each counter's quiet writers with the one row of `FORGOTTEN`.
    f"""REPLACE INTO writers SELECT {COUNTER_COLUMNS}, :forgotten, NULL, max(stated_at), max(kept_until) FROM writers
        WHERE stated_at < :quiet_before GROUP BY {COUNTER_COLUMNS} HAVING max(writer) != :forgotten""",
    "DELETE FROM writers WHERE stated_at < :quiet_before AND writer != :forgotten",
)


class ClockReading(NamedTuple):
    """One moment, in whole seconds by each of three clocks."""

    uptime: int  # the machine's
    age: int  # the file's
    date: int  # the machine's, in Unix time


class _Sweep(NamedTuple):
    """The latest sweep, with its fields in the order of the `sweeps` table's columns."""

    uptime: int
    age: int
    date: float  # a date that is still to be confirmed
    date_age: int  # the file's age when that date was read
    confirmed_date: float  # the latest date that has been confirmed


class Sweeper:
    """The clocks of one file. Reading them also sweeps the file when that is due."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None
        self._from_file = ClockReading(uptime=0, age=0, date=0)  # the last reading that came from the file
        self._latest = self._from_file

    def tick(self, db: sqlite3.Connection) -> ClockReading:
        """Return the time now, and sweep the file if that is due. The caller has begun a write transaction.

        The file is read only once a minute. In between, the age and the date advance with the uptime.
        """
        uptime_s = int(uptime.seconds())
        if db is not self._db or not 0 <= uptime_s - self._from_file.uptime < _READ_AGAIN_S:
            self._from_file = _read_and_sweep(db, uptime_s)
            self._latest = self._from_file
            self._db = db

        if uptime_s != self._latest.uptime:
            elapsed_s = uptime_s - self._from_file.uptime
            self._latest = ClockReading(
                uptime=uptime_s, age=self._from_file.age + elapsed_s, date=self._from_file.date + elapsed_s
            )
        return self._latest


def _read_and_sweep(db: sqlite3.Connection, uptime_s: int) -> ClockReading:
    """Return the time by the file's clocks, and sweep the file if that is due."""
    date, has_swept, *columns = db.execute(_READ).fetchone()
    if has_swept:
        last = _Sweep(*columns)
    else:
        last = _Sweep(uptime=uptime_s - SWEEP_S, age=0, date=date, date_age=0, confirmed_date=0)

    elapsed_s = uptime_s - last.uptime
    if elapsed_s < 0:
        # The machine has restarted. That has to count as some time, or a machine that never runs long would not sweep.
        elapsed_s = SWEEP_S

    now = ClockReading(uptime=uptime_s, age=last.age + elapsed_s, date=round(date))
    if elapsed_s >= SWEEP_S:
        sweep = last._replace(uptime=now.uptime, age=now.age)
        if now.age - last.date_age >= CONFIRM_S:
            sweep = sweep._replace(date=date, date_age=now.age, confirmed_date=last.date)
        _delete_expired(db, now, sweep.confirmed_date)
        db.execute("REPLACE INTO sweeps VALUES (1, ?, ?, ?, ?, ?)", sweep)
    return now


def _delete_expired(db: sqlite3.Connection, now: ClockReading, confirmed_date: float) -> None:
    parameters = {
        "date": now.date,
        "age": now.age,
        "confirmed_date": confirmed_date,
        "quiet_before": now.age - FORGET_S,
        "forgotten": FORGOTTEN,
    }
    for statement in _SWEEP_STATEMENTS:
        db.execute(statement, parameters)
