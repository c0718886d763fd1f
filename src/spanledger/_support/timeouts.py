"""Reads a timeout in any of the shapes that HTTP clients take."""

from collections.abc import Mapping


def seconds_in(timeout: object) -> float | None:
    """Return how long a client would wait for a reply, or `None` if it would wait for ever."""
    if isinstance(timeout, Mapping):  # as httpx puts it on a request
        timeout = timeout.get("read")
    elif isinstance(timeout, tuple) and len(timeout) > 1:  # to connect, and to read
        timeout = timeout[1]
    elif not isinstance(timeout, int | float):  # of httpx, or of aiohttp or urllib3
        timeout = getattr(timeout, "read", None) or getattr(timeout, "total", None)
    return timeout if isinstance(timeout, int | float) and timeout > 0 else None
