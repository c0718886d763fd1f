"""Reads what a failed response's headers say about retrying, in the way that the clients read them."""

import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any


def wait_s(headers: Any) -> float | None:
    """Return how many seconds the server asks the client to wait, or None. `Retry-After` is a number or a date."""
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(headers.get("retry-after", ""))
        if date:
            return max(0, round(mktime_tz(date) - time.time(), 3))
    return None


def should_retry(headers: Any) -> bool | None:
    """Return whether the server asks for a retry, or None if it does not say."""
    return {"true": True, "false": False}.get(headers.get("x-should-retry"))
