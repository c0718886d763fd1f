"""Finds the Redis servers that hold the counters, and runs scripts on them: one primary, or those of a cluster."""

import json
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from ..store import STORE_TIMEOUT_S
from . import redis_errors, redis_keys
from .redis_url import RedisUrl

TIMEOUT_S = 1.0
"""How long a server may take to accept a connection, or to answer."""
MOVING_S = STORE_TIMEOUT_S - TIMEOUT_S
"""How long a script waits for its keys to reach their new shard."""

RULES = files(__package__).joinpath("rules.lua").read_text("utf-8")
RECORDS = files(__package__).joinpath("records.lua").read_text("utf-8")

_RETRY_PAUSE_S = 0.02
_EMPTY_REQUEST = (0, 0, 0, 0, (), (), ())  # a request for `RULES` that does nothing
_SCATTERED_KEYS = [redis_keys.probe_key(number) for number in range(32)]  # too many to share a shard by chance

_nodes_seen: dict[RedisUrl, list[str]] = {}
"""The nodes that each cluster last had, so that it is found again even if the node in its URL has gone."""


# An outage's message names the class of its error, so users see the names of these two.
class UnknownService(redis.RedisError):
    """The Sentinels watch no primary of the name in the URL."""


class Resharded(redis.RedisError):
    """The store has gained or lost its shards since we connected, so the next connection names its keys otherwise."""


class ScriptCall(NamedTuple):
    """One run of a Lua script."""

    script: str  # its source
    keys: Sequence[str]  # all in one slot, and at least one, as managed services route by the keys
    request: object  # is passed to the script as JSON


class _Server:
    """A connection to one server.

    It is not a `Redis` client, because the app's instrumentation would start a trace for each command of a client.
    """

    def __init__(self, url: str) -> None:
        pool = redis.ConnectionPool.from_url(
            url,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            decode_responses=True,
        )
        self.connection: Any = pool.make_connection()
        self._digests: dict[str, str] = {}  # of the scripts that the server has loaded, by their source

    def command(self, *words: object) -> Any:
        """Send one command and return its reply."""
        self.connection.send_command(*words)
        return self.connection.read_response()

    def send(self, commands: Sequence[Sequence[object]]) -> None:
        """Send several commands at once. Each has a reply to `receive`."""
        self.connection.send_packed_command(self.connection.pack_commands(commands))

    def receive(self) -> Any:
        """Return the next reply. An error is returned and not raised, so that the replies behind it can be read."""
        try:
            return self.connection.read_response()
        except redis.ResponseError as error:
            return error

    def command_for(self, call: ScriptCall, *, declare_one_key: bool = False) -> Sequence[object]:
        """Return the command that runs a call, after loading its script if need be.

        With `declare_one_key`, only the first key is passed as a key, and all the keys follow the request.
        """
        if call.script not in self._digests:
            self._digests[call.script] = self.command("SCRIPT", "LOAD", call.script)
        digest = self._digests[call.script]

        request = json.dumps(call.request, separators=(",", ":"))
        if declare_one_key:
            return "EVALSHA", digest, 1, call.keys[0], request, *call.keys
        return "EVALSHA", digest, len(call.keys), *call.keys, request


class _Topology(NamedTuple):
    """The map from a store's keys to its servers. A store with one address has one range of slots."""

    owners: Sequence[str]  # the URL of the server for each range of slots
    first_slots: Sequence[int] = (0,)  # the first slot of each range, in order
    is_cluster: bool = False
    hides_shards: bool = False  # whether it has shards behind its one address

    @property
    def is_sharded(self) -> bool:
        return self.is_cluster or self.hides_shards

    def owner_of(self, key: str) -> str:
        """Return the URL of the server that has a key."""
        if len(self.owners) == 1:
            return self.owners[0]
        slot = key_slot(key.encode())
        return self.owners[bisect_right(self.first_slots, slot) - 1]

    def key_on_each_shard(self) -> Sequence[str]:
        """Return keys for probing that between them reach every shard."""
        if self.hides_shards:
            return _SCATTERED_KEYS

        primary_count = len(set(self.owners))
        key_by_owner: dict[str, str] = {}
        numbers = count()
        while len(key_by_owner) < primary_count:
            key = redis_keys.probe_key(next(numbers))
            key_by_owner.setdefault(self.owner_of(key), key)
        return list(key_by_owner.values())


class RedisServers:
    """The primaries behind a URL. Shards are recognised on connecting, so every process names its keys alike."""

    def __init__(self, url: str) -> None:
        self._url = RedisUrl.parse(url)
        self._servers: dict[str, _Server] = {}  # by URL
        self._topology = self._discover()
        self.is_sharded = self._topology.is_sharded
        self.hides_shards = self._topology.hides_shards

    def run(self, calls: Sequence[ScriptCall]) -> list[Any]:
        """Run the calls, and return their replies, read as JSON.

        Our scripts are safe to repeat, so a call that fails is tried again, on the server that has its keys by then.
        """
        replies: dict[int, str] = {}
        started_at = time.monotonic()
        is_retry = False
        while True:
            try:
                self._run_unanswered(calls, replies)
                return [json.loads(replies[index]) for index in range(len(calls))]
            except (redis.ConnectionError, redis.ResponseError) as error:
                if is_retry and time.monotonic() - started_at >= self._patience_for(error):
                    raise
                is_slot_moving = redis_errors.is_slot_moving(error)

            time.sleep(_RETRY_PAUSE_S if is_retry else 0)
            is_retry = True
            if not is_slot_moving:
                self._rediscover()

    def probe(self) -> None:
        """Run a script on each shard. A Redis that is failing over answers PING, yet holds back every write."""
        self.run([ScriptCall(RULES, [key], _EMPTY_REQUEST) for key in self._topology.key_on_each_shard()])

    def scan(self, pattern: str, page_size: int) -> Iterator[str]:
        """Yield the keys that match, some maybe twice. No script does this, as a script would see only one shard."""
        for url in dict.fromkeys(self._topology.owners):
            cursor = "0"
            while True:
                cursor, keys = self._server(url).command("SCAN", cursor, "MATCH", pattern, "COUNT", page_size)
                yield from keys
                if cursor == "0":
                    break

    def close(self) -> None:
        while self._servers:
            _, server = self._servers.popitem()
            server.connection.disconnect()

    def _patience_for(self, error: Exception) -> float:
        """Return for how many seconds a call is tried again after this error."""
        if redis_errors.is_slot_moving(error):
            return MOVING_S
        if self._topology.is_cluster and isinstance(error, redis.ResponseError):
            return TIMEOUT_S
        return 0

    def _run_unanswered(self, calls: Sequence[ScriptCall], replies: dict[int, str]) -> None:
        """Run the calls that have no reply yet, and add their replies by index. Then raise the first error, if any."""
        indexes_by_server: defaultdict[_Server, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            if index not in replies:
                server = self._server(self._topology.owner_of(call.keys[0]))
                indexes_by_server[server].append(index)

        # Every server is sent its calls before any reply is read, so that all of them take one round trip.
        for server, indexes in indexes_by_server.items():
            server.send([server.command_for(calls[index]) for index in indexes])
        received = []
        for server, indexes in indexes_by_server.items():
            for index in indexes:
                received.append((server, index, server.receive()))

        errors = []
        for server, index, first_reply in received:
            reply = self._follow_ask(server, calls[index], first_reply)
            if isinstance(reply, redis.ResponseError):
                errors.append(reply)
            else:
                replies[index] = reply
        if errors:
            raise errors[0]

    def _follow_ask(self, source: _Server, call: ScriptCall, reply: Any) -> Any:
        """Return a call's final reply. After an ASK, that is the reply of the shard that its slot is moving to."""
        address = redis_errors.asked_address(reply)
        if address is None:
            return reply

        # Before Redis 7 one absent key is enough for an ASK, though the totals may still be at the source. So the
        # source is asked about each key alone.
        source.send([("HGET", key, "") for key in call.keys])
        addresses = {redis_errors.asked_address(source.receive()) for _ in call.keys}
        if addresses != {address}:
            return reply

        host, port = address
        target = self._server(self._url.of_server(host or source.connection.host, port))
        # The target refuses a script that declares several keys unless all exist, and most accounts have only one.
        target.send([("ASKING",), target.command_for(call, declare_one_key=True)])
        asking_reply = target.receive()
        script_reply = target.receive()
        if isinstance(asking_reply, redis.ResponseError) and isinstance(script_reply, redis.ResponseError):
            return reply  # A user that may not send ASKING waits for the move to end.
        return script_reply

    def _server(self, url: str) -> _Server:
        if url not in self._servers:
            self._servers[url] = _Server(url)
        return self._servers[url]

    def _rediscover(self) -> None:
        self._topology = self._discover()
        if self._topology.is_sharded != self.is_sharded:
            raise Resharded

    def _discover(self) -> _Topology:
        """Close all connections, and return the topology by the first known server that answers."""
        self.close()
        known_urls = [*self._url.seeds, *_nodes_seen.get(self._url, ())]
        *others, last = dict.fromkeys(known_urls)
        for url in others:
            try:
                return self._discover_from(url)
            except redis.RedisError:
                self.close()
        return self._discover_from(last)

    def _discover_from(self, url: str) -> _Topology:
        if self._url.service:
            return self._ask_sentinel(url, self._url.service)

        try:
            slot_ranges = self._server(url).command("CLUSTER", "SLOTS")
        except redis.ResponseError:  # The server is no cluster, or does not say so, or our user may not ask.
            return _Topology([url], hides_shards=_refuses_scattered_keys(self._server(url)))
        return self._cluster_topology(url, slot_ranges)

    def _ask_sentinel(self, url: str, service: str) -> _Topology:
        address = self._server(url).command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
        if not address:
            raise UnknownService
        self.close()
        return _Topology([self._url.of_server(host=address[0], port=int(address[1]))])

    def _cluster_topology(self, url: str, slot_ranges: Sequence[Any]) -> _Topology:
        """Return the topology in the reply of the node at `url` to CLUSTER SLOTS, and remember the cluster's nodes."""
        if not slot_ranges:
            raise redis.ConnectionError("the cluster has no slots")

        own_host = str(urlsplit(url).hostname)  # A node that knows no address of its own gives none.
        first_slots = []
        primaries = []
        all_nodes = []
        for first_slot, _last_slot, *nodes in sorted(slot_ranges, key=itemgetter(0)):
            node_urls = [self._url.of_server(host or own_host, port) for host, port, *_ in nodes]
            first_slots.append(first_slot)
            primaries.append(node_urls[0])  # Its replicas follow it.
            all_nodes += node_urls

        _nodes_seen[self._url] = all_nodes
        return _Topology(primaries, first_slots=first_slots, is_cluster=True)


def _refuses_scattered_keys(server: _Server) -> bool:
    """Return whether a script's keys must share a slot. Any other error is raised, as a guess could split a total."""
    command = server.command_for(ScriptCall(RULES, _SCATTERED_KEYS, _EMPTY_REQUEST))
    try:
        server.command(*command)
    except redis.ResponseError as error:
        if redis_errors.is_cross_slot(error):
            return True
        raise
    return False
