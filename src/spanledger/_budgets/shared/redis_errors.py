"""Reads what a Redis server means by an error, in the same way for every release of redis-py."""

import re

from redis import ResponseError
from redis.exceptions import AskError, ClusterCrossSlotError, TryAgainError

# An error's code is its first word. redis-py 5.0 leaves that in the message, and later releases turn it into a class.
_CODES: dict[type, str] = {AskError: "ASK", TryAgainError: "TRYAGAIN", ClusterCrossSlotError: "CROSSSLOT"}
# Each proxy has its own wording for CROSSSLOT. A message that only mentions a shard, say as being down, must not match.
_CROSS_SLOT_WORDING = re.compile(
    r"(cross|same|single|different|multiple)[ -]?(hash ?)?(slot|shard|node)", re.IGNORECASE
)


def asked_address(reply: object) -> tuple[str, int] | None:
    """Return the host and port to which an ASK error points, or None for any other reply. The host may be empty."""
    if _code_of(reply) != "ASK":
        return None
    address = str(reply).split()[-1]
    host, _, port = address.rpartition(":")
    return host, int(port)


def is_slot_moving(error: Exception) -> bool:
    """Return whether the error will end when a slot's keys have reached their new shard."""
    return _code_of(error) in ("ASK", "TRYAGAIN")


def is_cross_slot(error: ResponseError) -> bool:
    """Return whether a script was refused because its keys are not stored together."""
    return _code_of(error) == "CROSSSLOT" or _CROSS_SLOT_WORDING.search(str(error)) is not None


def _code_of(reply: object) -> str | None:
    """Return the code of a reply that is an error, or None for any other reply."""
    if not isinstance(reply, ResponseError):
        return None
    if type(reply) in _CODES:
        return _CODES[type(reply)]
    first_word, _, _ = str(reply).partition(" ")
    return first_word
