"""What a failed response's headers say of trying again, read as the clients read them."""

import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any


def wait_s(headers: Any) -> float | None:
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, round(mktime_tz(date) - time.time(), 3))
    return None


def should_retry(headers: Any) -> bool | None:
    return {"true": True, "false": False}.get(headers.get("x-should-retry"))
