"""Decides whether a tool's name or a call's id, as a model wrote it, may leave the process.

A model sometimes writes its whole call, with the arguments, where the name goes. Exporting that would leak content.
"""

import re

INVALID_NAME = "(invalid name)"

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_CALL_ID = re.compile(r"[\w.:|/+=-]+", re.ASCII)  # Some servers put the tool's name in the id.


def is_plain_name(name: str) -> bool:
    """Return whether `name` looks like a tool's name and nothing more."""
    return _NAME.fullmatch(name) is not None


def is_plain_call_id(call_id: str) -> bool:
    """Return whether `call_id` looks like an id and nothing more."""
    return _CALL_ID.fullmatch(call_id) is not None
