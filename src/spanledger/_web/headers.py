"""Reads a request's budget keys from the headers that the `[web]` table names."""

from .._budgets.resolve import key_from
from .._operations import state
from .._support import contained
from .responses import Message

_READING = contained("read a request's headers")


def keys_in(scope: Message) -> dict[str, str]:
    """Return the keys in a request's headers. A header that is missing or empty gives no key."""
    runtime = state.existing()
    web = runtime.settings.web if runtime else None
    if web is None or not web.headers:
        return {}

    keys = {}
    with _READING:
        values = _last_values(scope)
        for name, header in web.headers.items():
            value = values.get(header.encode(), b"")
            key = key_from(_decode(value).strip())  # This shortens a huge value, which would go on every span.
            if key is not None:
                keys[name] = key
    return keys


def _last_values(scope: Message) -> dict[bytes, bytes]:
    """Return the last value of each header, by its name in lower case.

    A gateway that adds its header to a request puts it after any that the caller has sent.
    """
    headers = scope.get("headers", [])
    if not isinstance(headers, list | tuple):  # ASGI allows any iterable, and reading an iterator would use it up.
        headers = list(headers)
        scope["headers"] = headers
    return {bytes(name).lower(): bytes(value) for name, value in headers}


def _decode(value: bytes) -> str:
    """Decode a header's value. HTTP names no encoding, and clients send UTF-8 or Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
