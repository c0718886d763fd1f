"""Finds a time zone by its name, and the moments at which its days and hours begin. Moments are in Unix seconds."""

from bisect import bisect_left
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache

from . import parsing

_HOUR_S = 3600
_ONE_DAY = timedelta(days=1)
_ZONES_OF_ONE_MACHINE = ("localtime", "posixrules")
_MAX_NAME_LENGTH = 100
_NAME_SIMILARITY = 0.75


def parse_name(value: object, what: str) -> str:
    """Return the IANA name of the zone that a name in any case or a `ZoneInfo` stands for, or raise `ValueError`."""
    name = str(value).strip()
    if name.upper() == "UTC":
        return "UTC"

    is_a_name = isinstance(value, str | tzinfo) and len(name) <= _MAX_NAME_LENGTH
    if is_a_name and name.lower() in _names():
        return _names()[name.lower()]

    guess = _guess(name.lower())
    hint = f"Did you mean {guess!r}? " if guess else ""
    raise ValueError(
        f"unknown {what} {parsing.quote(value)}. {hint}Use a name from the IANA database, such as America/New_York"
    )


@lru_cache(maxsize=1024)
def named(name: str) -> tzinfo:
    """Return the zone for a result of `parse_name`."""
    if name == "UTC":
        return UTC
    from zoneinfo import ZoneInfo  # Most apps name no zone, and their start does not wait for this module.

    return ZoneInfo(name)


def offset_at(moment: float, zone: tzinfo) -> int:
    """Return how many seconds a zone's clocks are ahead of UTC at a moment."""
    offset = datetime.fromtimestamp(moment, zone).utcoffset()
    assert offset is not None
    return int(offset.total_seconds())


def start_of(day: date, zone: tzinfo) -> int:
    """Return the moment at which a day begins: its first midnight, or the change of clocks that skips its midnight."""
    return int(datetime.combine(day, time(), zone).timestamp())


def day_at(moment: float, zone: tzinfo) -> date:
    """Return the latest day that has begun by a moment. Clocks that go back over midnight do not reopen a day."""
    shown = datetime.fromtimestamp(moment, zone).date()
    if start_of(shown + _ONE_DAY, zone) <= moment:
        return shown + _ONE_DAY
    return shown


def hour_around(moment: int, zone: tzinfo) -> tuple[int, int]:
    """Return the start and the end of the hour that holds a moment. A change of the clocks always ends an hour."""
    offset = offset_at(moment, zone)
    start = moment - (moment + offset) % _HOUR_S
    end = start + _HOUR_S

    if offset_at(start, zone) != offset:
        start += bisect_left(range(start, moment), True, key=lambda second: offset_at(second, zone) == offset)
    if offset_at(end - 1, zone) != offset:
        end = moment + bisect_left(range(moment, end), True, key=lambda second: offset_at(second, zone) != offset)
    return start, end


@lru_cache(maxsize=1)
def _names() -> dict[str, str]:
    """Return the name of each zone that means the same on every machine, by that name in lower case."""
    from zoneinfo import available_timezones

    return {name.lower(): name for name in sorted(available_timezones()) if name not in _ZONES_OF_ONE_MACHINE}


def _guess(word: str) -> str | None:
    """Return the zone whose name or city is most like a word in lower case, or None if none is close."""
    choices = {}
    for lower, name in _names().items():
        if "gmt" not in lower:  # `Etc/GMT+2` is two hours behind UTC, which is not what `UTC+2` asks for.
            _, _, city = lower.rpartition("/")
            choices[city] = name
            choices[lower] = name
    nearest = parsing.nearest(word, choices, _NAME_SIMILARITY)
    return choices[nearest] if nearest else None
