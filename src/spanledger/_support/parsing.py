"""Reads the words and numbers that people type, and says what is wrong with the others."""

import difflib
import math
import re
from collections.abc import Collection
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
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


def flag(value: object, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{what} must be true or false, not {quote(value)}")
    return word in ("true", "yes", "on", "1")
