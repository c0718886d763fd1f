"""Reads budget keys from the `context=` of a graph's run.

A context also holds connections, secrets and content. So only the keys that the settings name are read from it.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any
from uuid import UUID

from ..._recorder.attribution import named_keys
from ..._support import contained

_KEY_TYPES = (str, int, float, UUID)  # The text of any other object could hold anything.
_READING = contained("read a key from a graph's context")


def keys_in_context(context: object, schema: object) -> dict[str, Any]:
    """Return the named keys that a context has. `schema` is the graph's `context_schema`, or None."""
    keys: dict[str, Any] = {}
    if context is None:
        return keys

    for name in named_keys():
        with _READING:  # A property of the app's may raise.
            value = _look_up(context, name)
            if value is None and isinstance(context, dict) and name not in context:
                value = _default_of(schema, name)
            if isinstance(value, Enum):
                value = value.value
            if isinstance(value, _KEY_TYPES):
                keys[name] = value
    return keys


def _look_up(owner: object, name: str) -> object:
    """Return the item or attribute of this name, or None. A name such as `tenant.id` may also be a path."""
    value = _member(owner, name)
    first, dot, rest = name.partition(".")
    if value is not None or not dot:
        return value

    inner = _member(owner, first)
    if inner is None:
        return None
    return _look_up(inner, rest)


def _member(owner: object, name: str) -> object:
    if isinstance(owner, Mapping):
        return owner.get(name)
    return getattr(owner, name, None)


def _default_of(schema: object, name: str) -> object:
    """Return a field's default in a dataclass or a pydantic model, which LangGraph fills in if it is given a dict."""
    fields = getattr(schema, "__dataclass_fields__", None) or getattr(schema, "model_fields", {})
    return getattr(fields.get(name), "default", None)
