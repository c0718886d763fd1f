"""Reads the words and numbers that people type, and says what is wrong with the others."""

import difflib
import fnmatch
import math
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_DURATION = re.compile(r"\+?(\d{1,6}(?:\.\d+)?) ?(m|min|minute|h|hour|d|day|w|week)s?", re.ASCII)
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LARGEST = 10**15
_MOST_LISTED = 15


def quote(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."


def nearest(word: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100], choices, 1, cutoff)), None)


def one_of(value: object, choices: Collection[str], what: str) -> str:
    word = re.sub(r"[-\s]+", "_", str(value).strip().lower())
    if word in choices:
        return word
    guess = nearest(word, choices)
    hint = f"Did you mean {guess!r}? " if guess else ""
    listed = ", ".join([*choices][:_MOST_LISTED]) + ", or another in the manual" * (len(choices) > _MOST_LISTED)
    raise ValueError(f"unknown {what} {quote(value)}. {hint}Use one of: {listed}")


def number(value: object, what: str) -> Decimal:
    """A finite number that is not negative."""
    text = value.strip().removeprefix("$") if isinstance(value, str) else None
    if text is not None and _NUMBER.fullmatch(text):
        value = float(re.sub("_", "", text))
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError(f"{what} must be a finite number such as 20 or 0.5, not {quote(value)}")
    if (not isinstance(value, int) and math.isnan(value)) or not 0 <= value <= _LARGEST:
        raise ValueError(f"{what} must be finite, not negative and at most 1e15, not {quote(value)}")
    return Decimal(str(value))


def share(value: str, what: str, most: float = _LARGEST) -> float:
    """From `0.1` or `10%`."""
    text = value.strip()
    if (found := float(number(text.removesuffix("%"), what)) / (100 if text.endswith("%") else 1)) > most:
        raise ValueError(f"{what} is a share of at most {most:g}. For {text}%, write {text}% or {found / 100:g}")
    return found


def flag(value: object, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{what} must be true or false, not {quote(value)}")
    return word in ("true", "yes", "on", "1")


def matches(text: str, pattern: str) -> bool:
    """In any case. Only `*` and `?` are special, as some models' names have brackets."""
    return fnmatch.fnmatchcase(text.casefold(), pattern.casefold().replace("[", "[[]"))


def is_duration(text: str) -> bool:
    word = text.strip().lower()
    return _DURATION.fullmatch(word) is not None and not word.endswith("ms")


def moment(value: object, now: float, what: str) -> float:
    """Unix seconds, from those, a date or time, or a time from `now` such as `2h`. With no zone it is in UTC."""
    if isinstance(value, str):
        text = value.strip().lower()
        if is_duration(text) and (found := _DURATION.fullmatch(text)):
            return now + float(found[1]) * _SECONDS[found[2][0]]
        try:
            value = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
        except ValueError:
            advice = "Write it like 2031-01-31, 2031-01-31T18:00 (in UTC) or 2h"
            raise ValueError(f"{what} is not a time: {quote(value)}. {advice}") from None
    if isinstance(value, timedelta):
        return now + value.total_seconds()
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    return float(number(value, what))
