"""Parses the words, numbers and times that people type.

A function that rejects a value raises `ValueError`, with a message for the user. Its `what` argument is the name that
the message gives to the value, such as the name of a setting.
"""

import difflib
import fnmatch
import math
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_DURATION = re.compile(r"\+?(\d{1,6}(?:\.\d+)?) ?(m|min|minute|h|hour|d|day|w|week)s?", re.ASCII)
_SECONDS_PER_UNIT = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}  # by the unit's first letter
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")

_MAX_NUMBER = 10**15
_MAX_CHOICES_LISTED = 15
_MAX_QUOTED_CHARS = 60
_MAX_COMPARED_CHARS = 100
_ELLIPSIS = "..."


def quote(value: object) -> str:
    """Return a value's `repr`, cut short to fit in a message."""
    shown = repr(value)
    if len(shown) <= _MAX_QUOTED_CHARS:
        return shown
    return shown[: _MAX_QUOTED_CHARS - len(_ELLIPSIS)] + _ELLIPSIS


def nearest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that is most like `word`, or None if none is as similar as `cutoff`, from 0 to 1."""
    close_matches = difflib.get_close_matches(word[:_MAX_COMPARED_CHARS], choices, n=1, cutoff=cutoff)
    return close_matches[0] if close_matches else None


def one_of(value: object, choices: Collection[str], what: str) -> str:
    """Return the choice that `value` names. Case is ignored, and a hyphen or a space counts as an underscore."""
    word = re.sub(r"[-\s]+", "_", str(value).strip().lower())
    if word in choices:
        return word

    guess = nearest(word, choices)
    hint = f"Did you mean {guess!r}? " if guess else ""
    listed = ", ".join(list(choices)[:_MAX_CHOICES_LISTED])
    if len(choices) > _MAX_CHOICES_LISTED:
        listed += ", or another in the manual"
    raise ValueError(f"unknown {what} {quote(value)}. {hint}Use one of: {listed}")


def number(value: object, what: str) -> Decimal:
    """Return a finite number that is not negative. A string may start with `$`, and have `_` between its digits."""
    if isinstance(value, str):
        text = value.strip().removeprefix("$")
        if _NUMBER.fullmatch(text):
            value = float(text.replace("_", ""))

    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError(f"{what} must be a finite number such as 20 or 0.5, not {quote(value)}")
    is_nan = not isinstance(value, int) and math.isnan(value)
    if is_nan or not 0 <= value <= _MAX_NUMBER:
        raise ValueError(f"{what} must be finite, not negative and at most 1e15, not {quote(value)}")
    return Decimal(str(value))


def share(value: str, what: str, most: float = _MAX_NUMBER) -> float:
    """Return the fraction that is written as `0.1` or as `10%`. It may not be larger than `most`."""
    text = value.strip()
    fraction = float(number(text.removesuffix("%"), what))
    if text.endswith("%"):
        fraction /= 100
    if fraction > most:
        raise ValueError(f"{what} is a share of at most {most:g}. For {text}%, write {text}% or {fraction / 100:g}")
    return fraction


def flag(value: object, what: str) -> bool:
    """Return the truth value of a word such as `true`, `no`, `on` or `0`."""
    word = str(value).strip().lower()
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise ValueError(f"{what} must be true or false, not {quote(value)}")


def matches(text: str, pattern: str) -> bool:
    """Return whether `text` matches a glob pattern, ignoring case.

    Only `*` and `?` are special, because some models' names have brackets.
    """
    escaped = pattern.casefold().replace("[", "[[]")
    return fnmatch.fnmatchcase(text.casefold(), escaped)


def is_duration(text: str) -> bool:
    """Return whether `text` is a number of minutes, hours, days or weeks, such as `2h` or `3 days`."""
    return _duration_seconds(text) is not None


def timestamp(value: object, now: float, what: str, zone: tzinfo = UTC) -> float:
    """Return a point in time as Unix seconds.

    `value` is a number of Unix seconds, a `datetime`, an ISO 8601 date or time, or a time from `now` as a `timedelta`
    or a duration such as `2h`. A time that names no zone is in `zone`.
    """
    if isinstance(value, str):
        seconds = _duration_seconds(value)
        if seconds is not None:
            return now + seconds
        value = _parse_datetime(value, what, zone)

    if isinstance(value, timedelta):
        return now + value.total_seconds()
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or zone).timestamp()
    return float(number(value, what))


def _duration_seconds(text: str) -> float | None:
    """Return the length of a duration such as `2h`, or None if `text` is not one."""
    word = text.strip().lower()
    match = _DURATION.fullmatch(word)
    if match is None or word.endswith("ms"):  # The pattern would take `ms` for the plural of `m`.
        return None
    amount, unit = match.groups()
    return float(amount) * _SECONDS_PER_UNIT[unit[0]]


def _parse_datetime(text: str, what: str, zone: tzinfo) -> datetime:
    upper = text.strip().upper()
    try:
        parsed = datetime.fromisoformat(upper.removesuffix("UTC").strip())
    except ValueError:
        advice = f"Write it like 2031-01-31, 2031-01-31T18:00 (in {zone}) or 2h"
        raise ValueError(f"{what} is not a time: {quote(text)}. {advice}") from None

    if upper.endswith("UTC") and parsed.tzinfo is None:
        return parsed.replace(tzinfo=UTC)
    return parsed
