"""Reads a span's keys, which are the attributes that say whose work it is, such as its tenant and its conversation."""

import json
from collections.abc import Mapping
from functools import lru_cache

from .._core.facts import RESERVED_PREFIXES
from .._otel import allowlist, names

Keys = dict[str, str]
"""The values of a span's keys, by the names of their attributes."""

_OUR_NAMES = frozenset(value for name, value in vars(names).items() if name.isupper()) - {names.CONVERSATION}
_WHO_PAYS = ("id", "tenant", "team", "feature")  # The allowlist has other names too, which describe the work.
_IDS_OF_THE_RUNTIME = ("thread.id", "service.instance.id")


def read_keys(attributes: Mapping[str, object]) -> Keys | None:
    """Return the keys among a span's attributes, or None if it has none.

    They are the attributes that the app gave to spanledger, and the ids on the allowlist. Any other may be content.
    """
    if _OUR_NAMES.issuperset(attributes):
        return None

    given_names = attributes.get(names.APP_KEYS)
    if not isinstance(given_names, list):
        given_names = []

    keys = {}
    for name in attributes:
        if name not in _OUR_NAMES and (_says_who_pays(name) or name in given_names):
            value = as_text(attributes[name])
            if value is not None:
                keys[name] = value
    return keys or None


def as_text(value: object) -> str | None:
    """Return an attribute's value as the text by which reports know it. Anything but a string is written as JSON."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value)


@lru_cache(maxsize=1024)
def _says_who_pays(name: str) -> bool:
    if name == names.CONVERSATION:
        return True
    if name.startswith(RESERVED_PREFIXES) or name in _IDS_OF_THE_RUNTIME:
        return False
    return name.endswith(_WHO_PAYS) and allowlist.allows_attribute(name)
