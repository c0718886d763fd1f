"""Reads single settings. Each function raises a `ValueError` that names the cause and the fix."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._budgets.shared import MEMORY, SQLITE, WITHHELD
from .._budgets.shared.redis_url import RedisUrl
from .._core.budget import DIMENSIONS, ERROR_PREFIX, Budget
from .._core.facts import RESERVED_PREFIXES
from .._core.prices import DISCOUNT, RATE_NAMES
from .._core.providers import GATEWAY_FORMATS
from .._support import parsing

_BUDGET_KEYS = tuple(field.name for field in fields(Budget))
_MAX_LIMITS_TEXT = 1000
_MAX_ROUTES = 100
_RATES_WITHOUT_TOKENS = ("audio_hours", "input_document_kpages", "input_mchars")
_MAX_NAMESPACE = 100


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
    try:
        return Budget(**given), "action" in given
    except ValueError as error:
        raise ValueError(str(error).removeprefix(ERROR_PREFIX)) from None


def limits(text: str, options: Collection[str] = ("warn_at", "keep_back")) -> dict[str, Any]:
    """Read `cost_usd=0.50,model_calls=20`, which may also set the `options`."""
    if len(text) > _MAX_LIMITS_TEXT:
        raise ValueError(f"longer than {_MAX_LIMITS_TEXT} characters")
    result: dict[str, Any] = {}
    for item in _items(text):
        name, equals, value = item.partition("=")
        if not equals:
            raise ValueError(
                f"{parsing.quote(item)} is not NAME=NUMBER. Write limits like cost_usd=0.50,tokens=20000, "
                "with a point for decimals and nothing between thousands"
            )
        if name.lower() == "action" and options:
            raise ValueError("the action is a setting of its own: SPANLEDGER_ON_EXHAUSTED, or on_exhausted in the file")
        put(result, parsing.one_of(name, (*DIMENSIONS, *options), "limit"), value)
    return result


def word_list(value: object) -> tuple[str, ...]:
    """Read a list of words, or `eos,done`, in lower case."""
    return tuple(word.lower() for word in _words(value, '["eos", "done"]'))


def attribute_names(value: object) -> tuple[str, ...]:
    """Their case is kept, as it matters to a look-up."""
    given = _words(value, '["tenant.id", "feature"]')
    for name in given:
        if name.rpartition(":")[2].startswith(RESERVED_PREFIXES):
            raise ValueError(f"{parsing.quote(name)} would pass for a fact about the call. Use a name of the app's own")
    return given


def _words(value: object, example: str) -> tuple[str, ...]:
    given = re.split(r"[,;\s]+", value) if isinstance(value, str) else value
    if not isinstance(given, list | tuple) or not all(isinstance(word, str) for word in given):
        raise ValueError(f"expected a list of words such as {example}, not {parsing.quote(value)}")
    return tuple(filter(None, (word.strip().strip("[]\"'") for word in given)))


def rates(value: object) -> dict[str, Decimal]:
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ValueError('a model name with a dot needs quotes, as in [prices."gpt-4.1"]')
    given = {name: parsing.number(rate, name) for name, rate in table(value, (*RATE_NAMES, DISCOUNT)).items()}
    if given.get(DISCOUNT, 0) > 1:
        raise ValueError(f"discount is a share of the price, from 0 to 1. For 15%, write 0.15, not {given[DISCOUNT]}")
    if [*given] == [DISCOUNT]:
        return given
    for name in ("input_mtok", "output_mtok"):
        if not given.keys().isdisjoint(_RATES_WITHOUT_TOKENS):
            given.setdefault(name, Decimal(0))
        elif name not in given:
            raise ValueError(f"{name} is missing. Give it in dollars for a million tokens, or 0 if they are free")
    if "cache_write_1h_mtok" in given:
        given.setdefault("cache_write_mtok", given["input_mtok"])
    return given


def tool_cost(value: object) -> Decimal:
    if isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values()):
        raise ValueError('a tool name with a dot needs quotes, as in [tools."web.search"]')
    return cost_of_one(value, "run")


def cost_of_one(value: object, unit: str) -> Decimal:
    """Read a table that holds only `cost_usd`, the price of one `unit`."""
    given = table(value, ("cost_usd",))
    if "cost_usd" not in given:
        raise ValueError(f"cost_usd is missing. Give it in dollars for one {unit}")
    return parsing.number(given["cost_usd"], "cost_usd")


def is_route_price(name: str, price: object) -> bool:
    """Return whether a price is that of a route. A model on the user's own server can be named by a path too."""
    return name.startswith("/") and isinstance(price, Mapping) and "cost_usd" in price


def price_list(text: str) -> dict[str, dict[str, str]]:
    """Read `my-model=2.5/10,llama3.2=0,/videos=0.50` into the table that a settings file would hold."""
    prices = {}
    for item in _items(text):
        name, _, price = item.rpartition("=")
        input_rate, slash, output_rate = price.partition("/")
        if name and slash:
            prices[name] = {"input_mtok": input_rate, "output_mtok": output_rate}
        elif name and parsing.number(price, "a price") == 0 and not name.startswith("/"):
            prices[name] = {"input_mtok": price, "output_mtok": price}
        elif name.startswith("/"):
            prices[name] = {"cost_usd": price}
        else:
            raise ValueError(
                f"{parsing.quote(item)} is not MODEL=INPUT/OUTPUT. Give dollars for a million tokens in and out, "
                "like my-model=2.5/10, or my-model=0 if it is free"
            )
    return prices


def seconds(value: object, what: str) -> float:
    """Read `30` or `30s`."""
    if isinstance(value, str):
        value = value.strip().lower().removesuffix("s")
    return float(parsing.number(value, what))


def _items(text: str) -> list[str]:
    """Split a list of `NAME=VALUE` at its commas, semicolons or spaces."""
    return [item for item in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text)) if item]


def routes(value: object) -> list[tuple[str, str]]:
    """Read a table, or `llm.example.com/ask=openai_chat,...`. Each pattern comes back as `host/path`, in lower case."""
    if isinstance(value, str):
        items = _items(value)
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


def store_url(value: object, folder: Path) -> str:
    """A relative path is taken from `folder`. The error leaves a Redis URL out, as it may hold a password."""
    scheme, separator, rest = str(value).strip().partition("://")
    url = scheme.lower() + separator + rest
    if url in (MEMORY, WITHHELD):
        return url
    if scheme.lower().startswith("sqlite"):
        return SQLITE + _database(url, folder)
    try:
        RedisUrl.parse(url)
    except ValueError:
        raise ValueError(
            "not a Redis URL or a SQLite one. Write it like redis://localhost:6379/0, "
            "redis+sentinel://host-a:26379,host-b:26379/NAME or sqlite:///budgets.db, and percent-encode a password. "
            "To keep budgets in the process, write memory"
        ) from None
    return url


def namespace(value: object) -> str:
    name = value.strip() if isinstance(value, str) else ""
    if not (0 < len(name) <= _MAX_NAMESPACE and name.isprintable()):
        raise ValueError(
            f"expected a name of 1 to {_MAX_NAMESPACE} characters, like staging, not {parsing.quote(value)}"
        )
    return name


def _database(url: str, folder: Path) -> str:
    given = url.removeprefix(SQLITE)
    path = os.path.abspath(folder / os.path.expanduser(given))
    if given in (url, "", ":memory:") or os.path.isdir(path):
        raise ValueError(
            "name a file, as in sqlite:///budgets.db or, with a fourth slash, sqlite:////var/lib/budgets.db"
        )
    if not os.path.isdir(parent := os.path.dirname(path)):
        hint = (
            "" if given.startswith("/") else " A path from the root needs a fourth slash: sqlite:////var/lib/budgets.db"
        )
        raise ValueError(f"there is no folder {parent[-300:]!r} for the SQLite file.{hint}")
    return path


def hide_password(url: str) -> str:
    if url.startswith(SQLITE):
        return url
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    rest = re.sub(r"(?i)([?&][^=&]*(?:password|key|token|secret)[^=&]*=)[^&]*", r"\1***", rest)
    _, at, place = rest.rpartition("@")
    return f"{scheme}{separator}{'***@' if at else ''}{place}"
