"""Reads single settings. Each function raises a `ValueError` that names the cause and the fix."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from .._core.budget import DIMENSIONS, Budget
from .._core.prices import RATE_NAMES
from .._core.providers import GATEWAY_FORMATS
from .._support import parsing

_BUDGET_KEYS = tuple(field.name for field in fields(Budget))
_MAX_LIMITS_TEXT = 1000
_MAX_ROUTES = 100


def put(into: dict[str, Any], key: str, value: object) -> None:
    if key in into:
        raise ValueError(f"{key} is given twice")
    into[key] = value


def table(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a table of keys and values, not {type(value).__name__}")
    result: dict[str, Any] = {}
    for key, item in value.items():
        put(result, str(key) if keys is None else parsing.one_of(key, keys, "key"), item)
    return result


def budget(value: object) -> tuple[Budget, bool]:
    """The budget, and whether its action was stated."""
    given = table(value, _BUDGET_KEYS)
    return Budget(**given), "action" in given


def limits(text: str) -> dict[str, Any]:
    """Read `cost_usd=0.50,model_calls=20`."""
    if len(text) > _MAX_LIMITS_TEXT:
        raise ValueError(f"longer than {_MAX_LIMITS_TEXT} characters")
    result: dict[str, Any] = {}
    for item in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text))):
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(
                f"{parsing.quote(item)} is not NAME=NUMBER. Write limits like cost_usd=0.50,tokens=20000, "
                "with a point for decimals and nothing between thousands"
            )
        if name.lower() == "action":
            raise ValueError("the action is a setting of its own: SPANLEDGER_ON_EXHAUSTED, or on_exhausted in the file")
        put(result, parsing.one_of(name, (*DIMENSIONS, "warn_at", "keep_back"), "limit"), value)
    return result


def word_list(value: object) -> tuple[str, ...]:
    """Read a list of words, or `eos,done`, in lower case."""
    given = re.split(r"[,;\s]+", value) if isinstance(value, str) else value
    if not isinstance(given, list | tuple) or not all(isinstance(word, str) for word in given):
        raise ValueError(f'expected a list of words such as ["eos", "done"], not {parsing.quote(value)}')
    return tuple(filter(None, (word.strip().strip("[]\"'").lower() for word in given)))


def rates(value: object) -> dict[str, Decimal]:
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ValueError('a model name with a dot needs quotes, as in [prices."gpt-4.1"]')
    given = {name: parsing.number(rate, name) for name, rate in table(value, RATE_NAMES).items()}
    for name in ("input_mtok", "output_mtok"):
        if "audio_hours" in given or "input_document_kpages" in given:  # It is billed by the hour or the page.
            given.setdefault(name, Decimal(0))
        elif name not in given:
            raise ValueError(f"{name} is missing. Give it in dollars for a million tokens, or 0 if they are free")
    if "cache_write_1h_mtok" in given:
        given.setdefault("cache_write_mtok", given["input_mtok"])
    return given


def tool_cost(value: object) -> Decimal:
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ValueError('a tool name with a dot needs quotes, as in [tools."web.search"]')
    if "cost_usd" not in (given := table(value, ("cost_usd",))):
        raise ValueError("cost_usd is missing. Give it in dollars for one run")
    return parsing.number(given["cost_usd"], "cost_usd")


def routes(value: object) -> list[tuple[str, str]]:
    """Read a table, or `llm.example.com/ask=openai_chat,...`. Each pattern comes back as `host/path`, in lower case."""
    if isinstance(value, str):
        items = filter(None, re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", value)))
        pairs: list[tuple[str, object]] = [(item.partition("=")[0], item.partition("=")[2]) for item in items]
    else:
        pairs = list(table(value).items())
    if len(pairs) > _MAX_ROUTES:
        raise ValueError(f"more than {_MAX_ROUTES} routes. One pattern with * can stand for many")
    return [_route(pattern, wire_format) for pattern, wire_format in pairs]


def _route(pattern: str, wire_format: object) -> tuple[str, str]:
    # A scheme, a port or a query is taken as typed from a URL, and plays no part.
    found = re.fullmatch(r"(?:\w+://)?([^/:@\s]*)(?::\d+)?(/[^?\s]*)(?:\?.*)?", pattern.strip().lower())
    if not (found and wire_format) or isinstance(wire_format, Mapping):
        raise ValueError('give a host and a path in quotes, then a format: "llm.example.com/ask" = "openai_chat"')
    return (found[1] or "*") + found[2].rstrip("/"), parsing.one_of(wire_format, GATEWAY_FORMATS, "format")


def redis_url(value: object) -> str:
    """The error leaves the URL out, as it may hold a password."""
    try:
        scheme, separator, rest = str(value).strip().partition("://")
        url = scheme.lower() + separator + rest
        parts = urlsplit(url)
        cut = "#" in url or "@" in parts.query  # by a password that is not percent-encoded
        # redis-py would take a path that is no number for database 0, and a missing host for this machine.
        by_host = parts.scheme in ("redis", "rediss") and parts.hostname and re.fullmatch(r"/?[0-9]*/?", parts.path)
        valid = (by_host or (parts.scheme == "unix" and parts.path)) and separator and parts.port != 0 and not cut
    except ValueError:
        valid = None
    if not valid:
        raise ValueError("not a Redis URL. Write it like redis://localhost:6379/0, and percent-encode a password")
    return url


def hide_password(url: str) -> str:
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    rest = re.sub(r"(?i)([?&][^=&]*(?:password|key|token|secret)[^=&]*=)[^&]*", r"\1***", rest)
    _, at, place = rest.rpartition("@")
    return f"{scheme}{separator}{'***@' if at else ''}{place}"
