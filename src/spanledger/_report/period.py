"""Defines periods of time, in nanoseconds since 1970, and formats times.

Days are cut, and times are read and shown, in the report's zone. That is UTC, except inside `in_zone`.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from .._core.windows import Calendar, window_of
from .._support import parsing, zones
from .bad_input import BadInput

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_END_OF_TIME = 2**63

_MONTH = re.compile(r"\d{4}-\d\d")
_WEEK = re.compile(r"\d{4}-?w\d\d")
_DAY = re.compile(r"\d{4}-?\d\d-?\d\d")
_RANGE_SEPARATOR = re.compile(r"\s*\.\.\.?\s*|\s+to\s+|(?<=-\d\d)[/:](?=\d{4}-)")

_zone: tzinfo = UTC


class Period(NamedTuple):
    """The time from `start` up to, but not including, `end`."""

    start: int
    end: int

    def __str__(self) -> str:
        if whole_day(self.start).start != self.start or whole_day(self.end).start != self.end:
            return f"{minute_of(self.start)} to {minute_of(self.end)}"

        first_day = day_of(self.start)
        last_day = day_of(self.end - 1)
        if first_day == last_day:
            return first_day
        return f"{first_day} to {last_day}"

    @property
    def length(self) -> int:
        return self.end - self.start

    def contains(self, at: int) -> bool:
        return self.start <= at < self.end

    def overlaps(self, other: "Period") -> bool:
        return self.start < other.end and other.start < self.end


ALL_TIME = Period(0, _END_OF_TIME)
PLAUSIBLE = Period(946_684_800 * SECOND, 4_102_444_800 * SECOND)
"""The years 2000 to 2099. A span's time outside them is missing, damaged or in another unit."""


@contextmanager
def in_zone(name: str) -> Iterator[None]:
    """Make a zone the report's for the length of a `with` block. Raise `BadInput` if there is no such zone."""
    global _zone
    before = _zone
    try:
        _zone = zones.named(zones.parse_name(name, "--timezone"))
    except ValueError as error:
        raise BadInput(f"{error}.") from None

    try:
        yield
    finally:
        _zone = before


def zone_name() -> str:
    """Return the name of the report's zone, such as `UTC` or `Europe/Berlin`."""
    return str(_zone)


def between(since: str | None, until: str | None) -> Period:
    """Return the period that the options `--since` and `--until` give. Raise `BadInput` if they are not valid."""
    now = time.time_ns()
    start = ALL_TIME.start
    if since is not None:
        start = _parse_time(since, "--since", now).start

    end = ALL_TIME.end
    if until is not None:
        end = _parse_time(until, "--until", now).start

    if start >= end:
        raise BadInput("--until must come after --since. It is the first moment that is left out.")
    return Period(start, end)


def parse(text: str, option: str, now: int | None = None) -> Period:
    """Parse a month, a week, a day, an hour, a range `FIRST..LAST`, or a duration such as `7d` up to `now`.

    A range includes all of its last month or day. Raise `BadInput` if the text is none of these.
    """
    if now is None:
        now = time.time_ns()

    first, *others = _RANGE_SEPARATOR.split(text.strip(), maxsplit=1)
    start, end = _parse_time(first, option, now)
    if others:
        end = _parse_time(others[0] or "now", option, now).end
    elif parsing.is_duration(first):
        end = now
    elif start == end == _whole("hour", start).start:  # `--by hour` writes an hour with its minutes.
        end = _whole("hour", start).end

    if start >= end:
        raise BadInput(
            f"{option}: '{text}' covers no time. Give a day, a month, or a range FIRST..LAST, in that order."
        )
    return Period(start, end)


def to_compare(first: str, second: str) -> tuple[Period, Period]:
    """Return the two periods of `--compare`. Raise `BadInput` if they are not valid, or share any time."""
    now = time.time_ns()
    before = parse(first, "--compare", now)
    after = parse(second, "--compare", now)
    if before.overlaps(after):
        raise BadInput(f"--compare: {before} and {after} overlap. A range includes all of its last day or month.")
    return before, after


def named_by(label: str) -> Period:
    """Return the period that a value of the key `month`, `day` or `hour` stands for."""
    return _named_by(label, _zone)


@lru_cache(maxsize=1024)
def _named_by(label: str, zone: tzinfo) -> Period:
    """Parse a label. `zone` is the report's, and keeps the answers for different zones apart in the cache."""
    if "T" in label:  # `parse` would refuse the hour of a damaged time, which can begin before 1970.
        return _whole("hour", _parse_moment(label, "an hour", now=0))
    return parse(label, "a time")


def _parse_time(text: str, option: str, now: int) -> Period:
    """Return all of a month, a week or a day. A moment, such as `7d` ago, is an empty period that starts then."""
    word = text.strip().lower()
    if word == "now":
        return Period(now, now)
    if word == "today":
        return whole_day(now)
    if word == "yesterday":
        return whole_day(whole_day(now).start - 1)

    if _MONTH.fullmatch(word):
        return _whole("month", _parse_moment(f"{word}-01", option, now))

    start = _parse_moment(text, option, now)
    if _WEEK.fullmatch(word):
        return _whole("week", start)
    if _DAY.fullmatch(word):
        return whole_day(start)
    return Period(start, start)


def _parse_moment(text: str, option: str, now: int) -> int:
    """Parse a date or a time. A duration such as `7d` stands for that long before `now`."""
    try:
        seconds = parsing.timestamp(text, 0, option, _zone)
    except ValueError as error:
        raise BadInput(f"{str(error).rstrip('.')}. It also takes a month, today or yesterday.") from None

    moment = round(seconds * 10**6) * 1000
    if parsing.is_duration(text):
        moment = now - moment
    return min(max(moment, 0), _END_OF_TIME)


def whole_day(at: int) -> Period:
    """Return the day that holds a time."""
    return _whole("day", at)


def _whole(unit: str, at: int) -> Period:
    """Return the hour, day, week or month that holds a time. It is cut as a budget's window is."""
    start, end = window_of(unit, at // SECOND, Calendar(zone_name()))
    return Period(start * SECOND, end * SECOND)


def on_the_clock(at: int) -> int:
    """Return what the zone's clocks show at a time, as the time at which clocks in UTC show the same."""
    if _zone is UTC:
        return at
    return at + _offset_in(at // MINUTE, _zone)


@lru_cache(maxsize=1024)
def _offset_in(minutes_since_1970: int, zone: tzinfo) -> int:
    return zones.offset_at(60 * minutes_since_1970, zone) * SECOND


def day_of(at: int) -> str:
    """Format a time as `2031-01-31`."""
    return _format_day(on_the_clock(at) // DAY)


@lru_cache(maxsize=1024)
def _format_day(days_since_1970: int) -> str:
    return as_datetime(days_since_1970 * DAY, UTC).date().isoformat()


def hour_of(at: int) -> str:
    """Format a time's hour as `2031-01-31T18:00`. An hour that the clocks show twice also has its offset."""
    if _zone is UTC:
        return f"{day_of(at)}T{at % DAY // HOUR:02}:00"
    return _format_local_hour(at // MINUTE, _zone)


@lru_cache(maxsize=1024)
def _format_local_hour(minutes_since_1970: int, zone: tzinfo) -> str:
    start_s, _ = zones.hour_around(60 * minutes_since_1970, zone)
    start = datetime.fromtimestamp(start_s, zone)
    is_shown_twice = start.replace(fold=0).utcoffset() != start.replace(fold=1).utcoffset()
    if is_shown_twice:
        return start.isoformat(timespec="minutes")
    return f"{start:%Y-%m-%dT%H:%M}"


def second_of(at: int) -> str:
    """Format a time as `2031-01-31 18:00:00`."""
    return f"{as_datetime(at):%Y-%m-%d %H:%M:%S}"


def minute_of(at: int) -> str:
    """Format a time as `2031-01-31 18:00`."""
    return f"{as_datetime(at):%Y-%m-%d %H:%M}"


def timestamp_of(at: int) -> str:
    """Format a time as `2031-01-31T18:00:00.000Z`, or with the zone's offset in place of the `Z`."""
    return as_datetime(at).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_duration(duration: int) -> str:
    """Format a length of time as `0.25s`, `3m05s` or `2h10m`."""
    if duration < MINUTE:
        return f"{duration / SECOND:.2f}s"
    if duration < HOUR:
        return f"{duration // MINUTE}m{duration % MINUTE // SECOND:02}s"
    return f"{duration // HOUR}h{duration % HOUR // MINUTE:02}m"


def as_datetime(at: int, zone: tzinfo | None = None) -> datetime:
    """Return a time in a zone, which by default is the report's."""
    whole_seconds = datetime.fromtimestamp(at // SECOND, zone or _zone)
    return whole_seconds.replace(microsecond=at % SECOND // 1000)
