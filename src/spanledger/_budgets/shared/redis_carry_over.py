"""Keeps totals and limits in force when a managed Redis gains shards behind its address, which renames our keys."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..records import CounterId, period_of
from . import redis_keys
from .backend import GRACE_S
from .redis_servers import RECORDS, RedisServers, ScriptCall

_MAX_REMEMBERED = 50_000


class _Destination(NamedTuple):
    """The new key of one hash."""

    key: str
    counter_end: float | None  # the Unix time at which the counter ends, or None if the hash holds overrides


class CarryOver:
    """Moves a counter's hashes from the keys of one primary to those of shards, before this connection uses it.

    No script can reach both keys, so a hash is read, written and removed in three steps. Any process may repeat those
    steps, because a hash that exists under its new key is never written over.
    """

    def __init__(self, servers: RedisServers) -> None:
        self._servers = servers
        self._moved: set[CounterId] = set()  # It is emptied when full, which only costs another look at each counter.

    def move(self, counters: Iterable[CounterId], now: float) -> None:
        """Move those of the counters, with their overrides, that this connection has not looked at yet."""
        unseen = set(counters) - self._moved
        if not unseen:
            return

        destinations: dict[str, _Destination] = {}  # by old key
        for counter in unseen:
            old = redis_keys.keys_of(counter, sharded=False)
            new = redis_keys.keys_of(counter, sharded=True)
            _, end = period_of(counter.per, counter.window, now, counter.calendar)
            destinations[old.counter] = _Destination(new.counter, counter_end=end)
            destinations[old.overrides] = _Destination(new.overrides, counter_end=None)

        hashes = self._servers.run([ScriptCall(RECORDS, [key], {"verb": "export"}) for key in destinations])
        found = {key: fields for key, fields in zip(destinations, hashes, strict=True) if fields}
        self._servers.run([_import_call(destinations[key], fields, now) for key, fields in found.items()])
        self._servers.run([ScriptCall(RECORDS, [key], {"verb": "remove"}) for key in found])

        if len(self._moved) > _MAX_REMEMBERED:
            self._moved.clear()
        self._moved |= unseen


def _import_call(destination: _Destination, fields: Mapping[str, str], now: float) -> ScriptCall:
    """Return the call that writes a hash under its new key."""
    end = destination.counter_end
    if end is None:
        end = _end_of_overrides(fields)

    request: dict[str, object] = {"verb": "import", "fields": fields}
    if end is not None:
        request["ttl_s"] = max(round(end - now), 1) + GRACE_S
    return ScriptCall(RECORDS, [destination.key], request)


def _end_of_overrides(fields: Mapping[str, str]) -> float | None:
    """Return when the last of these overrides ends, or None if one of them never does."""
    ends = []
    for text in fields.values():
        _, _, until = text.partition(" ")
        if not until:
            return None
        ends.append(float(until))
    return max(ends)
