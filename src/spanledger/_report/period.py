"""Defines periods of time, in nanoseconds since 1970, and formats times in UTC."""

import re
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from .._support import parsing
from .bad_input import BadInput

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
_END_OF_TIME = 2**63


class Period(NamedTuple):
    """The time from `start` up to, but not including, `end`."""

    start: int
    end: int

    def __str__(self) -> str:
        if self.start % DAY or self.end % DAY:
            return f"{minute_of(self.start)} to {minute_of(self.end)}"

        first_day = day_of(self.start)
        last_day = day_of(self.end - 1)
        if first_day == last_day:
            return first_day
        return f"{first_day} to {last_day}"

    def contains(self, at: int) -> bool:
        return self.start <= at < self.end

    def overlaps(self, other: "Period") -> bool:
        return self.start < other.end and other.start < self.end


ALL_TIME = Period(0, _END_OF_TIME)
PLAUSIBLE = Period(946_684_800 * SECOND, 4_102_444_800 * SECOND)
"""The years 2000 to 2099. A span's time outside them is missing, damaged or in another unit."""


def between(since: str | None, until: str | None) -> Period:
    """Return the period that the options `--since` and `--until` give. Raise `BadInput` if they are not valid."""
    start = ALL_TIME.start
    if since is not None:
        start = _parse_bound(since, "--since")

    end = ALL_TIME.end
    if until is not None:
        end = _parse_bound(until, "--until")

    if start >= end:
        raise BadInput("--until must come after --since. It is the first moment that is left out.")
    return Period(start, end)


def _parse_bound(text: str, option: str) -> int:
    """Parse an option's time. A month stands for its first day, and a duration such as `7d` for that long ago."""
    text = re.sub(r"^(\d{4}-\d\d)$", r"\1-01", text.strip())
    now = time.time()
    try:
        seconds = parsing.timestamp(text, now, option)
    except ValueError as error:
        raise BadInput(str(error)) from None

    if parsing.is_duration(text):
        seconds = 2 * now - seconds  # The parser counts a duration forwards from now, so mirror it into the past.

    microseconds = round(seconds * 10**6)
    return min(max(microseconds * 1000, 0), _END_OF_TIME)


def whole_day(at: int) -> Period:
    """Return the day, in UTC, that holds a time."""
    midnight = at - at % DAY
    return Period(midnight, midnight + DAY)


def day_of(at: int) -> str:
    """Format a time as `2031-01-31`."""
    return _format_day(at // DAY)


@lru_cache(maxsize=1024)
def _format_day(days_since_1970: int) -> str:
    return as_datetime(days_since_1970 * DAY).date().isoformat()


def minute_of(at: int) -> str:
    """Format a time as `2031-01-31 18:00`."""
    return f"{as_datetime(at):%Y-%m-%d %H:%M}"


def timestamp_of(at: int) -> str:
    """Format a time as `2031-01-31T18:00:00.000Z`."""
    return as_datetime(at).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def as_datetime(at: int) -> datetime:
    whole_seconds = datetime.fromtimestamp(at // SECOND, UTC)
    return whole_seconds.replace(microsecond=at % SECOND // 1000)
