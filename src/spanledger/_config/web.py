"""Checks the `[web]` table, which puts our middleware on a web app with no change to the app."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from . import values


@dataclass(frozen=True, kw_only=True)
class WebSettings:
    """The `[web]` table, after it has been checked."""

    headers: Mapping[str, str] = field(default_factory=dict)
    """The name of the request header that holds each key."""


def settings(value: object) -> WebSettings:
    """Return the settings in a `[web]` table, or raise a `ValueError` that says what is wrong with it."""
    table = values.table(value, ("headers",))
    headers = values.table(table.get("headers", {}))
    return WebSettings(headers={key: str(header) for key, header in headers.items()})
