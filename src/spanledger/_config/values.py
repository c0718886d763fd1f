"""Parses the values of single settings. A bad value raises a `ValueError` that names the cause and the fix."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from .._budgets.shared import MEMORY, SQLITE, WITHHELD
from .._budgets.shared.redis_url import RedisUrl
from .._core.budget import ERROR_PREFIX, LIMITS, Budget
from .._core.facts import RESERVED_PREFIXES
from .._core.prices import DISCOUNT, RATE_NAMES
from .._core.providers import GATEWAY_FORMATS
from .._support import parsing

_BUDGET_KEYS = tuple(field.name for field in fields(Budget))
_KEYS_OF_A_WINDOW = ("window", "timezone", "starts_on")
_RATES_WITHOUT_TOKENS = ("audio_hours", "input_document_kpages", "input_mchars")

_MAX_LIMITS_TEXT = 1000
_MAX_ROUTES = 100
_MAX_NAMESPACE = 100
_MAX_QUOTED_PATH = 300

_SEPARATORS = re.compile(r"[,;\s]+")
# A route may be pasted from a URL, so a scheme, a port and a query are accepted, and ignored.
_ROUTE_PATTERN = re.compile(r"(?:\w+://)?(?P<host>[^/:@\s]*)(?::\d+)?(?P<path>/[^?\s]*)(?:\?.*)?")
_SECRET_IN_QUERY = re.compile(r"([?&][^=&]*(?:password|key|token|secret)[^=&]*=)[^&]*", re.IGNORECASE)


class GivenBudget(NamedTuple):
    """A budget from the settings."""

    budget: Budget
    states_action: bool  # false if `budget.action` is only the default


def put_once(into: dict[str, Any], key: str, value: object) -> None:
    """Set `into[key]`, or raise `ValueError` if it is already set."""
    if key in into:
        raise ValueError(f"{key} is given twice")
    into[key] = value


def quote_path(path: str) -> str:
    """Quote a path for a message. Only the end of a very long path is shown."""
    return repr(path[-_MAX_QUOTED_PATH:])


def table(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Parse a mapping. If `keys` is given, each key must be one of those, and is returned as they spell it."""
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a table of keys and values, not {type(value).__name__}")

    result: dict[str, Any] = {}
    for key, item in value.items():
        name = str(key) if keys is None else parsing.one_of(key, keys, "key")
        put_once(result, name, item)
    return result


def budget(value: object) -> GivenBudget:
    """Parse a budget, which is a table of its fields or already a `Budget`."""
    if isinstance(value, Budget):
        return GivenBudget(value, states_action=True)

    arguments = table(value, _BUDGET_KEYS)
    try:
        return GivenBudget(Budget(**arguments), states_action="action" in arguments)
    except ValueError as error:
        # The user wrote a setting, which the caller names. They did not use the class.
        raise ValueError(str(error).removeprefix(ERROR_PREFIX)) from None


def limits(text: str, options: Collection[str] = ("warn_at", "keep_back")) -> dict[str, Any]:
    """Split text such as `cost_usd=0.50,model_calls=20` into names and values. The text may also set the `options`."""
    if len(text) > _MAX_LIMITS_TEXT:
        raise ValueError(f"longer than {_MAX_LIMITS_TEXT} characters")

    result: dict[str, Any] = {}
    for item in _split_items(text):
        name, equals, value = item.partition("=")
        is_a_further_share = not equals and next(reversed(result), None) == "warn_at"
        if is_a_further_share:
            result["warn_at"] += f",{item}"
            continue
        if not equals:
            raise ValueError(
                f"{parsing.quote(item)} is not NAME=NUMBER. Write limits like cost_usd=0.50,tokens=20000, "
                "with a point for decimals and nothing between thousands"
            )
        if name.lower() == "action" and options:
            raise ValueError("the action is a setting of its own: SPANLEDGER_ON_EXHAUSTED, or on_exhausted in the file")
        if name.lower() in _KEYS_OF_A_WINDOW:
            raise ValueError(f"{name} is not a limit. Set it on a [[budget]] in the settings file, or on a Budget")
        put_once(result, parsing.one_of(name, (*LIMITS, *options), "limit"), value)
    return result


def word_list(value: object) -> tuple[str, ...]:
    """Parse a list of words, or text such as `eos,done`, into words in lower case."""
    words = _parse_words(value, example='["eos", "done"]')
    return tuple(word.lower() for word in words)


def attribute_names(value: object) -> tuple[str, ...]:
    """Parse a list of the app's attribute names. Their case is kept, because attributes are looked up by it."""
    names = _parse_words(value, example='["tenant.id", "feature"]')
    for name in names:
        _, _, without_prefix = name.rpartition(":")
        if without_prefix.startswith(RESERVED_PREFIXES):
            raise ValueError(f"{parsing.quote(name)} would pass for a fact about the call. Use a name of the app's own")
    return names


def rates(value: object) -> dict[str, Decimal]:
    """Parse the table of one model's own rates, or of only its discount, and fill in the rates that follow."""
    if _has_nested_table(value):
        raise ValueError('a model name with a dot needs quotes, as in [prices."gpt-4.1"]')

    given = {}
    for name, rate in table(value, (*RATE_NAMES, DISCOUNT)).items():
        given[name] = parsing.number(rate, name)

    if given.get(DISCOUNT, 0) > 1:
        raise ValueError(f"discount is a share of the price, from 0 to 1. For 15%, write 0.15, not {given[DISCOUNT]}")
    if given.keys() == {DISCOUNT}:
        return given

    is_billed_without_tokens = any(name in given for name in _RATES_WITHOUT_TOKENS)
    for name in ("input_mtok", "output_mtok"):
        if is_billed_without_tokens:
            given.setdefault(name, Decimal(0))
        elif name not in given:
            raise ValueError(f"{name} is missing. Give it in dollars for a million tokens, or 0 if they are free")

    if "cache_write_1h_mtok" in given:
        given.setdefault("cache_write_mtok", given["input_mtok"])
    return given


def tool_cost(value: object) -> Decimal:
    """Parse the table that gives the price of one run of a tool."""
    if _has_nested_table(value):
        raise ValueError('a tool name with a dot needs quotes, as in [tools."web.search"]')
    return cost_of_one(value, "run")


def cost_of_one(value: object, unit: str) -> Decimal:
    """Parse a table that holds only `cost_usd`, the price of one `unit`."""
    given = table(value, ("cost_usd",))
    if "cost_usd" not in given:
        raise ValueError(f"cost_usd is missing. Give it in dollars for one {unit}")
    return parsing.number(given["cost_usd"], "cost_usd")


def is_route_price(name: str, price: object) -> bool:
    """Return whether a price is that of a route. A model on the user's own server can be named by a path too."""
    return name.startswith("/") and isinstance(price, Mapping) and "cost_usd" in price


def price_list(text: str) -> dict[str, dict[str, str]]:
    """Parse text such as `my-model=2.5/10,llama3.2=0,/videos=0.50` into the table that a settings file would hold."""
    prices = {}
    for item in _split_items(text):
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
    """Parse a number of seconds, such as `30` or `30s`. `what` names the setting in an error."""
    if isinstance(value, str):
        value = value.strip().lower().removesuffix("s")
    return float(parsing.number(value, what))


def whole_number(value: object, what: str) -> int:
    """Parse a count. `what` names the setting in an error."""
    number = parsing.number(value, what)
    if number != int(number):
        raise ValueError(f"{what} must be a whole number, not {parsing.quote(value)}")
    return int(number)


def routes(value: object) -> list[tuple[str, str]]:
    """Parse a table, or text such as `llm.example.com/ask=openai_chat,...`, into pairs of a pattern and a format.

    Each pattern is returned as `host/path`, in lower case.
    """
    pairs: list[tuple[str, object]] = []
    if isinstance(value, str):
        for item in _split_items(value):
            pattern, _, format_name = item.partition("=")
            pairs.append((pattern, format_name))
    else:
        pairs.extend(table(value).items())

    if len(pairs) > _MAX_ROUTES:
        raise ValueError(f"more than {_MAX_ROUTES} routes. One pattern with * can stand for many")
    return [_parse_route(pattern, wire_format) for pattern, wire_format in pairs]


def store_url(value: object, folder: Path) -> str:
    """Parse a store's URL. A relative path to a SQLite file starts from `folder`, and is made absolute.

    The error for a bad Redis URL does not quote the URL, because it may hold a password.
    """
    scheme, separator, rest = str(value).strip().partition("://")
    scheme = scheme.lower()
    url = scheme + separator + rest
    if url in (MEMORY, WITHHELD):
        return url
    if scheme.startswith("sqlite"):
        return SQLITE + _sqlite_path(url, folder)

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
    """Parse the name of a store's namespace."""
    if isinstance(value, str):
        name = value.strip()
        if 0 < len(name) <= _MAX_NAMESPACE and name.isprintable():
            return name
    raise ValueError(f"expected a name of 1 to {_MAX_NAMESPACE} characters, like staging, not {parsing.quote(value)}")


def hide_password(url: str) -> str:
    """Return a store's URL with `***` in place of its user and password, and of any secret in its query."""
    if url.startswith(SQLITE):
        return url

    prefix = ""
    rest = url
    if "://" in url:
        scheme, _, rest = url.partition("://")
        prefix = f"{scheme}://"

    rest = _SECRET_IN_QUERY.sub(r"\1***", rest)
    _, at_sign, address = rest.rpartition("@")
    if at_sign:
        return f"{prefix}***@{address}"
    return prefix + address


def _has_nested_table(value: object) -> bool:
    """Return whether a table holds another table, which is how TOML reads a dotted name that has no quotes."""
    return isinstance(value, Mapping) and any(isinstance(item, Mapping) for item in value.values())


def _split_items(text: str) -> list[str]:
    """Split a list of `NAME=VALUE` items at its commas, semicolons or spaces. Spaces around `=` are allowed."""
    text = re.sub(r"\s*=\s*", "=", text)
    return [item for item in _SEPARATORS.split(text) if item]


def _parse_words(value: object, example: str) -> tuple[str, ...]:
    """Parse a list of words, or text that holds them. Brackets and quotes around a word are removed."""
    items = _SEPARATORS.split(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected a list of words such as {example}, not {parsing.quote(value)}")

    words = [item.strip().strip("[]\"'") for item in items]
    return tuple(word for word in words if word)


def _parse_route(pattern: str, wire_format: object) -> tuple[str, str]:
    match = _ROUTE_PATTERN.fullmatch(pattern.strip().lower())
    if not match or not wire_format or isinstance(wire_format, Mapping):
        raise ValueError('give a host and a path in quotes, then a format: "llm.example.com/ask" = "openai_chat"')

    host = match["host"] or "*"
    path = match["path"].rstrip("/")
    return host + path, parsing.one_of(wire_format, GATEWAY_FORMATS, "format")


def _sqlite_path(url: str, folder: Path) -> str:
    """Return the absolute path of the file that a SQLite URL names. The file's folder must exist."""
    given = url.removeprefix(SQLITE)
    path = os.path.abspath(folder / os.path.expanduser(given))
    names_no_file = not url.startswith(SQLITE) or given in ("", ":memory:")
    if names_no_file or os.path.isdir(path):
        raise ValueError(
            "name a file, as in sqlite:///budgets.db or, with a fourth slash, sqlite:////var/lib/budgets.db"
        )

    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        problem = f"there is no folder {quote_path(parent)} for the SQLite file."
        if not given.startswith("/"):
            problem += " A path from the root needs a fourth slash: sqlite:////var/lib/budgets.db"
        raise ValueError(problem)
    return path
