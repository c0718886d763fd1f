"""Reads a timeout in any of the shapes that HTTP clients take."""

from collections.abc import Mapping


def read_timeout_seconds(timeout: object) -> float | None:
    """Return how long a client would wait for a reply, or `None` if it would wait for ever."""
    if isinstance(timeout, Mapping):  # httpx puts a dictionary on each request.
        seconds = timeout.get("read")
    elif isinstance(timeout, tuple) and len(timeout) > 1:  # The pair is (connect, read).
        seconds = timeout[1]
    elif isinstance(timeout, int | float):
        seconds = timeout
    else:  # httpx, aiohttp and urllib3 each have a class for timeouts.
        seconds = getattr(timeout, "read", None) or getattr(timeout, "total", None)

    if isinstance(seconds, int | float) and seconds > 0:
        return seconds
    return None
