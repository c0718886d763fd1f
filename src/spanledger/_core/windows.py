"""Works out when a budget's windows begin and end, in any time zone and from any day of the week or the month."""

from calendar import monthrange
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

from .._support import parsing, zones

WINDOWS = ("minute", "hour", "day", "week", "month")
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")

_MINUTE_S = 60
_LAST_DAY_OF_MONTH = 31


class Calendar(NamedTuple):
    """What decides where a budget's windows are cut."""

    timezone: str = "UTC"
    first_day: int = 1  # of a month, or of a week, in which Monday is 1


UTC_CALENDAR = Calendar()
"""The calendar of a budget that sets neither `timezone` nor `starts_on`."""


def calendar_for(window: str | None, timezone: str | None, starts_on: int | str | None) -> Calendar:
    """Return the calendar for a budget's fields, which are in their normal forms."""
    is_default = timezone is None and starts_on is None
    if is_default or window == "minute":  # A minute begins at the same moment in every zone.
        return UTC_CALENDAR
    if isinstance(starts_on, str):
        starts_on = WEEKDAYS.index(starts_on) + 1
    return Calendar(timezone or "UTC", starts_on or 1)


def window_of(window: str, now: float, calendar: Calendar = UTC_CALENDAR) -> tuple[int, int]:
    """Return the start and the end of the window that holds `now`, in Unix seconds."""
    return _window_at(window, int(now), calendar)


def parse_starts_on(value: object, window: object) -> int | str:
    """Return the normal form of `starts_on`: a day of the month, or a weekday's name. Raise `ValueError` if wrong."""
    word = str(value).strip().lower()
    if window == "week":
        # A number is not taken, because Sunday is 0, 1, 6 or 7 to different people.
        by_abbreviation = {weekday[:3]: weekday for weekday in WEEKDAYS}
        return by_abbreviation.get(word) or parsing.one_of(value, WEEKDAYS, "weekday in starts_on")

    if window != "month":
        raise ValueError('starts_on needs window = "month" or window = "week"')
    for day in range(1, _LAST_DAY_OF_MONTH + 1):
        if word.removeprefix("0") == str(day):
            return day
    raise ValueError(f"starts_on must be a day of the month from 1 to {_LAST_DAY_OF_MONTH}, not {parsing.quote(value)}")


def describe(window: str, starts_on: int | str | None) -> str:
    """Describe a budget's window, as in `each day` or `each month from day 15`."""
    if isinstance(starts_on, str):
        return f"each {window} from {starts_on.capitalize()}"
    if starts_on:
        return f"each {window} from day {starts_on}"
    return f"each {window}"


@lru_cache(maxsize=1024)
def _window_at(window: str, second: int, calendar: Calendar) -> tuple[int, int]:
    if window == "minute":
        start = second - second % _MINUTE_S
        return start, start + _MINUTE_S

    zone = zones.named(calendar.timezone)
    if window == "hour":
        return zones.hour_around(second, zone)

    first, following = _days_around(window, zones.day_at(second, zone), calendar.first_day)
    return zones.start_of(first, zone), zones.start_of(following, zone)


def _days_around(window: str, today: date, first_day: int) -> tuple[date, date]:
    """Return the first day of the day, week or month that holds `today`, and the first day of the next one."""
    if window == "day":
        return today, today + timedelta(days=1)
    if window == "week":
        first = today - timedelta(days=(today.isoweekday() - first_day) % 7)
        return first, first + timedelta(weeks=1)

    month = 12 * today.year + today.month - 1
    if today < _day_in(month, first_day):
        month -= 1
    return _day_in(month, first_day), _day_in(month + 1, first_day)


def _day_in(months_since_year_0: int, day: int) -> date:
    """Return a day of a month, or the month's last day if it is shorter."""
    year, months = divmod(months_since_year_0, 12)
    _, length = monthrange(year, months + 1)
    return date(year, months + 1, min(day, length))
