"""Keeps what a running window has spent when its account's calendar changes, by a new `timezone` or `starts_on`.

A counter is stored under the moment at which its window starts, and a new calendar moves that moment. So the first
window of a new calendar takes over the stored counter of the window that is running, and keeps it until its own end.
Nothing is copied, so workers with the old settings and with the new draw on one total.

Each account has a document in which workers note the counter that their calendar's window uses. An account with no
notes is on the UTC calendar. Workers on that calendar read and write no notes until the budget has been marked as
having another, so that they pay only one look at the mark in each window.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import msgspec

from ..._core.windows import UTC_CALENDAR, Calendar
from ..documents import DocumentRequest, Fields
from ..records import Change, CounterId, Record, StartFinder
from .backend import Backend, ShardRequest, ShardResponse, ttl_of
from .connection import Driver

_VERSION = 1
_MAX_REMEMBERED = 50_000
_WINDOWS_KEPT = 3  # Notes outlast their own window and the next, which may be longer.
_SAME_IN_EVERY_CALENDAR = (None, "minute")

_WindowId = tuple[str, str, str | None, int, Calendar]
"""The fields of a `CounterId` other than its key."""

K = TypeVar("K")
V = TypeVar("V")


class _Note(NamedTuple):
    """A worker's note of the stored counter that one window of one calendar uses."""

    noted_at: float
    calendar: Calendar
    start: int  # of the window
    stored_start: int  # of the counter's id in the store


def followed(driver: Driver) -> Driver:
    """Return a driver whose counters keep their totals through a change of calendar."""
    return driver._replace(connect=lambda: _RunningWindows(driver.connect()))


class _RunningWindows:
    """A `Backend` that gives each counter the start under which it is stored."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stored_ids: dict[CounterId, CounterId] = {}  # of the counters that this connection has written
        self._is_marked: dict[_WindowId, bool] = {}  # as this connection has read or written it in each window

    def shard_of(self, counter: CounterId) -> Hashable:
        return self._backend.shard_of(counter)

    def execute(
        self, requests: Sequence[ShardRequest], sequence: int, now: float, lease_s: float
    ) -> Sequence[ShardResponse]:
        stored_requests = [self._with_stored_ids(request, now) for request in requests]
        return self._backend.execute(stored_requests, sequence, now, lease_s)

    def read(self, counters: Sequence[CounterId], now: float) -> Sequence[Record]:
        records = self._backend.read([self._stored_id(counter, now) for counter in counters], now)
        return [record._replace(id=counter) for counter, record in zip(counters, records, strict=True)]

    def change(self, counter: CounterId, change: Change, now: float) -> None:
        self._backend.change(self._stored_id(counter, now), change, now)

    def scan(self, name: str | None, now: float, start_of: StartFinder) -> Iterable[Record]:
        @cache
        def stored_start_of(account: CounterId) -> int:
            on_utc = account._replace(start=start_of(account))
            if not self._may_have_notes(on_utc):
                return on_utc.start
            notes = self._read_notes(account)
            return _running_start(account, notes, now)

        return self._backend.scan(name, now, stored_start_of)

    def claim(self, id_: str, part: str, value: str) -> Mapping[str, str]:
        return self._backend.claim(id_, part, value)

    def claimed(self, ids: Sequence[str], part: str) -> Sequence[str]:
        return self._backend.claimed(ids, part)

    def use_document(self, request: DocumentRequest) -> Fields | None:
        return self._backend.use_document(request)

    def probe(self) -> None:
        self._backend.probe()

    def close(self) -> None:
        self._backend.close()

    def _with_stored_ids(self, request: ShardRequest, now: float) -> ShardRequest:
        """Return a request whose states have their stored ids, and note each window that this is the first write to."""
        states = dict(request.states)
        for counter, state in request.states.items():
            if not self._may_have_notes(state.id):
                continue
            stored = self._stored_id(state.id, now)
            if state.id not in self._stored_ids:
                self._write_note(state.id, stored, now)
            states[counter] = state._replace(id=stored)
        return ShardRequest(states, request.reservations)

    def _stored_id(self, counter: CounterId, now: float) -> CounterId:
        if counter in self._stored_ids:
            return self._stored_ids[counter]
        if not self._may_have_notes(counter):
            return counter

        stored = counter._replace(start=_stored_start(counter, self._read_notes(counter), now))
        if stored != counter:
            # With nothing to take over, a window has its own id, on which workers agree even if the notes are lost.
            (running,) = self._backend.read([stored], now)
            if running.budget is None and not any(running.used):
                return counter
        return stored

    def _may_have_notes(self, counter: CounterId) -> bool:
        if counter.window in _SAME_IN_EVERY_CALENDAR:
            return False
        if counter.calendar != UTC_CALENDAR:
            return True

        is_marked = self._is_marked.get(_window_id(counter))
        if is_marked is None:
            is_marked = self._backend.use_document(DocumentRequest(_mark_id(counter))) is not None
            _remember(self._is_marked, _window_id(counter), is_marked)
        return is_marked

    def _read_notes(self, counter: CounterId) -> list[_Note]:
        fields = self._backend.use_document(DocumentRequest(_notes_id(counter), wanted=None)) or {}
        return [msgspec.json.decode(text, type=_Note) for text in fields.values()]

    def _write_note(self, counter: CounterId, stored: CounterId, now: float) -> None:
        """Note the counter that a window uses, unless the window has ended."""
        if now < counter.end:
            ttl_s = _WINDOWS_KEPT * ttl_of(counter)
            if counter.calendar != UTC_CALENDAR and _window_id(counter) not in self._is_marked:
                self._backend.use_document(DocumentRequest(_mark_id(counter), ttl_s=ttl_s, creates=True))
                _remember(self._is_marked, _window_id(counter), True)
                _remember(self._is_marked, _window_id(counter.account.in_window_at(now)), True)

            # A takeover has a field of its own, so that a worker with a wrong clock does not write over it.
            is_takeover = stored.start != counter.start
            note = _Note(noted_at=now, calendar=counter.calendar, start=counter.start, stored_start=stored.start)
            fields = {_json_of(counter.calendar, is_takeover): _json_of(*note)}
            self._backend.use_document(DocumentRequest(_notes_id(counter), fields, ttl_s=ttl_s, creates=True))

        _remember(self._stored_ids, counter, stored)


def _stored_start(counter: CounterId, notes: Sequence[_Note], now: float) -> int:
    """Return the start under which a window's counter is stored, given its account's notes."""
    own_notes = [note for note in notes if note.calendar == counter.calendar]
    for note in own_notes:
        if note.start == counter.start:
            return note.stored_start
    if _latest_calendar(notes) == counter.calendar or now >= counter.end:
        return counter.start

    # A calendar takes a counter only once. Otherwise two that are in use together would never start from zero.
    running_start = _running_start(counter, notes, now)
    if any(note.stored_start == running_start for note in own_notes):
        return counter.start
    return running_start


def _running_start(account: CounterId, notes: Sequence[_Note], now: float) -> int:
    """Return the start under which the account's counter is stored now, by the calendar that was noted last."""
    running = account._replace(calendar=_latest_calendar(notes)).in_window_at(now)
    return _stored_start(running, notes, now)


def _latest_calendar(notes: Sequence[_Note]) -> Calendar:
    return max(notes).calendar if notes else UTC_CALENDAR


def _remember(table: dict[K, V], key: K, value: V) -> None:
    """Add an entry to a table. A full table is emptied first, which only costs another look at the store."""
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value


def _window_id(counter: CounterId) -> _WindowId:
    return counter.name, counter.per, counter.window, counter.start, counter.calendar


def _mark_id(counter: CounterId) -> str:
    """Return the id of the document that exists if some account of a counter's budget is not on the UTC calendar."""
    return f"calendars:{_VERSION}:{_json_of(counter.name, counter.per, counter.window)}"


def _notes_id(counter: CounterId) -> str:
    return f"windows:{_VERSION}:{_json_of(counter.name, counter.per, counter.window, counter.key)}"


def _json_of(*values: object) -> str:
    return msgspec.json.encode(values).decode()
