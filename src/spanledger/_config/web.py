"""Checks the `[web]` table, which puts our middleware on a web app with no change to the app."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .._core.facts import CONVERSATION, RESERVED_PREFIXES
from .._support import parsing
from . import values

_EXAMPLE = 'headers = { "tenant.id" = "x-tenant" }'
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # This is HTTP's definition of a token.
_CREDENTIAL_HEADERS = ("authorization", "proxy-authorization", "cookie", "api-key", "x-api-key")


@dataclass(frozen=True, kw_only=True)
class WebSettings:
    """The `[web]` table, after it has been checked."""

    headers: Mapping[str, str] = field(default_factory=dict)
    """The name of the request header that holds each key, in lower case."""


def settings(value: object) -> WebSettings | None:
    """Return the settings in a `[web]` table, or raise a `ValueError` that says what is wrong with it.

    `true` stands for an empty table, and `false` for none.
    """
    if isinstance(value, bool):
        return WebSettings() if value else None

    given = values.table(value, ("headers",)).get("headers", {})
    if not isinstance(given, Mapping):
        raise ValueError(f"headers must give the header of each key, as in {_EXAMPLE}")

    headers: dict[str, str] = {}
    for key, header in _flattened(given):
        values.put_once(headers, _key_name(key), _header_name(key, header))
    return WebSettings(headers=headers)


def _flattened(table: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each key with its value. TOML reads a `tenant.id` with no quotes as a table inside a table."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _key_name(key: str) -> str:
    """Return the attribute under which a budget finds a key. The key is written as in a budget's `per`."""
    name = key.strip()
    if name in ("conversation", CONVERSATION):
        return CONVERSATION

    name = name.removeprefix("attribute:")
    if not name or ":" in name or name.startswith(RESERVED_PREFIXES):
        raise ValueError(f"headers: {parsing.quote(key)} cannot be a key. Use a name of the app's own, like tenant.id")
    return name


def _header_name(key: str, header: object) -> str:
    """Return the name of a key's header in lower case."""
    # The value is left out of the message, as someone may have pasted a whole header with its secret.
    if not isinstance(header, str) or not _HEADER_NAME.fullmatch(header.strip()):
        raise ValueError(f"headers: {parsing.quote(key)} needs the name of one header, as in {_EXAMPLE}")

    name = header.strip().lower()
    if key.lower().startswith("x-") and not name.startswith("x-"):
        raise ValueError(f"headers: {parsing.quote(key)} looks like a header. The key comes first, as in {_EXAMPLE}")
    if name in _CREDENTIAL_HEADERS:
        raise ValueError(
            f"headers: {name} holds a secret, and keys go on spans and in logs. Have your gateway set a header that "
            "names the caller, or look the caller up in the attributes of BudgetMiddleware"
        )
    return name
