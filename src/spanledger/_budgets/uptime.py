"""A clock that the machine's processes share, and that nobody can set. It decides what is old enough to forget."""

import os
import sys
import time


def seconds() -> float:
    """Return the time since some moment that stays the same until the machine restarts."""
    if sys.platform == "linux":
        return os.times().elapsed  # freezegun and libfaketime move `time.monotonic` along with the date.
    return time.monotonic()
