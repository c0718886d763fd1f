"""Reads single values from JSON that any server may have sent, and from objects that the app owns.

A value of the wrong type raises nothing. It is read as None, or as an empty container.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

Json = Mapping[str, Any]

_MAX_COUNT_DIGITS = 12
_MAX_COUNT = 10**_MAX_COUNT_DIGITS
_EMPTY: Json = {}
_decode = msgspec.json.Decoder().decode


def parse(data: bytes | bytearray | str) -> Any:
    """Return the value of a JSON text, or None if it was cut short or is not JSON. The client reports that itself."""
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, ValueError):
            # The clients use this parser. It is slower, but accepts NaN and half of a surrogate pair.
            return json.loads(data)
    except (ValueError, RecursionError):
        return None


def field(item: object, name: str) -> Any:
    """Return a dict's value or another object's attribute, or None.

    The clients accept their own response objects in place of dicts.
    """
    if isinstance(item, dict):
        return item.get(name)
    return getattr(item, name, None)


def camel_or_snake(fields: object, snake_name: str) -> object:
    """Return the value of a key that Google spells in either way, as `maxOutputTokens` or `max_output_tokens`."""
    first_word, *other_words = snake_name.split("_")
    camel_name = first_word + "".join(map(str.title, other_words))
    values = as_dict(fields)
    return values.get(camel_name, values.get(snake_name))


def as_dict(value: object) -> Json:
    """Return `value` if it is a dict, or else an empty mapping, which is shared and must not be changed."""
    return value if isinstance(value, dict) else _EMPTY


def items(value: object) -> Sequence[Any]:
    """Return `value` if it is a list or a tuple, or else an empty tuple.

    Any other iterable may be an iterator of the app's, which reading would use up.
    """
    return value if isinstance(value, (list, tuple)) else ()


def as_dicts(value: object) -> Sequence[Json]:
    """Return the dicts in a list or a tuple. Any other value has none."""
    if isinstance(value, (list, tuple)):
        return [item for item in value if isinstance(item, dict)]
    return ()


def wrap_single(value: object) -> object:
    """Return a dict as a list of one, and any other value as it is. Google accepts one item in place of a list."""
    return [value] if isinstance(value, dict) else value


def text(value: object) -> str | None:
    """Return `value` if it is a string that is not empty, or else None."""
    return value if isinstance(value, str) and value else None


def number(value: object) -> float | None:
    """Return `value` if it is a number that is neither negative nor implausibly large, or else None."""
    if value is None or isinstance(value, bool):
        return None
    if isinstance(value, (int, float)) and 0 <= value < _MAX_COUNT:
        return value
    return None


def count(value: object) -> int | None:
    """Return a count that is given as a number or a string of digits. None means absent, which is not zero."""
    if value is None:
        return None
    if type(value) is int and 0 <= value < _MAX_COUNT:
        return value
    if isinstance(value, str) and value.isdecimal() and len(value) < _MAX_COUNT_DIGITS:
        return int(value)

    amount = number(value)
    return None if amount is None else int(amount)


def integer(value: object) -> int | None:
    """Return a whole number of either sign if it fits in a span's attribute, or else None."""
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    return None


def merge_usage(known: dict[str, Any], update: Json, *, merge_nested: bool = True) -> None:
    """Update `known` with the values in `update` that are not None, down to one level of nested objects.

    Streams repeat their usage, whole or in part, and the latest value of each field is the right one.
    """
    if not known:
        known.update(update)
        return

    for name, value in update.items():
        if merge_nested and isinstance(value, dict) and isinstance(known.get(name), dict):
            merge_usage(known[name], value, merge_nested=False)
        elif value is not None:
            known[name] = value
