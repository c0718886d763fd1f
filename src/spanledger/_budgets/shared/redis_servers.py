"""Finds the Redis servers that hold the counters, and runs scripts on them: one primary, or those of a cluster."""

import json
import time
from bisect import bisect_right
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .redis_url import RedisUrl

TIMEOUT_S = 1.0
_RESHARDING_PAUSE_S = 0.02

RULES, RECORDS = (files(__package__).joinpath(name).read_text("utf-8") for name in ("rules.lua", "records.lua"))


class Call(NamedTuple):
    """One run of a script, on the server that has `slot`."""

    script: str
    slot: int
    keys: Sequence[str]
    request: object


class _Server:
    """A connection to one server. Not a `Redis` client, whose every command the app's tracing would make a trace."""

    def __init__(self, url: str) -> None:
        timeouts = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        pool = redis.ConnectionPool.from_url(url, **timeouts, retry=Retry(NoBackoff(), 0), decode_responses=True)
        self.connection: Any = pool.make_connection()
        self._digests: dict[str, str] = {}

    def command(self, *words: object) -> Any:
        self.connection.send_command(*words)
        return self.connection.read_response()

    def send(self, calls: Sequence[Call]) -> None:
        for script in {call.script for call in calls}.difference(self._digests):
            self._digests[script] = self.command("SCRIPT", "LOAD", script)
        commands = [
            ("EVALSHA", self._digests[script], len(keys), *keys, json.dumps(request, separators=(",", ":")))
            for script, _, keys, request in calls
        ]
        self.connection.send_packed_command(self.connection.pack_commands(commands))


class RedisServers:
    """The primaries behind a URL. A cluster is recognised by itself."""

    def __init__(self, url: str) -> None:
        self._url = RedisUrl.parse(url)
        self._servers: dict[str, _Server] = {}
        self._first_slots, self._owners = [0], [""]  # each range of slots, and the URL of its server
        self.is_cluster = False
        self._discover()

    def one_slot_of_each(self) -> list[int]:
        return list(dict(zip(self._owners, self._first_slots, strict=True)).values())

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """The replies, read as JSON. A script is safe to repeat, so it follows a server that has moved."""
        deadline, tried = time.monotonic() + TIMEOUT_S, False
        while True:
            try:
                return self._run(calls)
            except (redis.ConnectionError, redis.ResponseError) as error:
                # While a slot moves, a cluster refuses every script that names a key which does not exist yet.
                moving = self.is_cluster and isinstance(error, redis.ResponseError) and time.monotonic() < deadline
                if tried and not moving:
                    raise
            time.sleep(_RESHARDING_PAUSE_S if tried else 0)
            tried = True
            self._discover()

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].connection.disconnect()

    def _run(self, calls: Sequence[Call]) -> list[Any]:
        """Every server is sent its calls before any reply is read, so all of them take one round trip."""
        places: dict[_Server, list[int]] = {}
        for place, call in enumerate(calls):
            places.setdefault(self._server(self._owners[bisect_right(self._first_slots, call.slot) - 1]), []).append(
                place
            )
        for server, its_places in places.items():
            server.send([calls[place] for place in its_places])
        replies = {place: server.connection.read_response() for server in places for place in places[server]}
        return [json.loads(replies[place]) for place in range(len(calls))]

    def _server(self, url: str) -> _Server:
        if url not in self._servers:
            self._servers[url] = _Server(url)
        return self._servers[url]

    def _discover(self) -> None:
        self.close()
        *others, last = dict.fromkeys([*self._url.seeds, *_nodes_seen.get(self._url, ())])
        for url in others:
            try:
                return self._discover_from(url)
            except redis.RedisError:
                self.close()
        return self._discover_from(last)

    def _discover_from(self, url: str) -> None:
        if service := self._url.service:
            if not (address := self._server(url).command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)):
                raise UnknownService
            self.close()
            self._owners = [self._url.of_server(address[0], int(address[1]))]
            return
        try:
            ranges = sorted(self._server(url).command("CLUSTER", "SLOTS"), key=lambda found: found[0])
        except redis.ResponseError:  # It is no cluster, or our user may not ask.
            self._owners = [url]
            return
        if not ranges:
            raise redis.ConnectionError("the cluster has no slots")
        own_host = str(urlsplit(url).hostname)  # A node that knows no address of its own gives none.
        nodes = [[self._url.of_server(host or own_host, port) for host, port, *_ in found[2:]] for found in ranges]
        self._first_slots, self._owners = [found[0] for found in ranges], [primary for primary, *_ in nodes]
        self.is_cluster, _nodes_seen[self._url] = True, [node for of_range in nodes for node in of_range]


class UnknownService(redis.RedisError):
    """The Sentinels watch no primary of the name in the URL."""


_nodes_seen: dict[RedisUrl, list[str]] = {}
"""The nodes that each cluster last had, so that it is found again though the one in its URL has gone."""
