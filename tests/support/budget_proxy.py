"""One address in front of real Redis servers, with the rules of a managed service."""

import socketserver
from contextlib import suppress

import redis
from loopback_server import LoopbackServer
from redis.crc import key_slot

CROSSSLOT = b"CROSSSLOT Keys in request don't hash to the same slot"


class Refusal(Exception):
    """An error that the proxy gives in place of a server's reply."""


class ManagedRedis(LoopbackServer):
    """A proxy that routes by key, scans across its shards, and refuses scripts that name no key or that scan.

    With `shows_slots` it calls itself a cluster of one node, as a serverless cache does. A test may set `refusal`, the
    error for every script, and `cross_slot`, the error for keys in several slots.
    """

    def __init__(self, shards, *, shows_slots=False):
        super().__init__(_Client)
        self.shards = list(shards)
        self.shows_slots = shows_slots
        self.refusal = None
        self.cross_slot = CROSSSLOT
        self.port = self.server_address[1]
        self.url = f"redis://127.0.0.1:{self.port}"

    def shard_of(self, key):
        return self.shards[key_slot(key) % len(self.shards)]

    def add_shards(self, shards):
        """Spread the keys over more servers."""
        before = list(self.shards)
        self.shards += shards
        for source in before:
            for key in source.client.keys("*"):
                target = self.shard_of(key.encode())
                if target is not source:
                    source.client.migrate("127.0.0.1", target.port, key, 0, 5000)

    def keys(self):
        return sorted(key for shard in self.shards for key in shard.client.keys("*"))

    def field(self, key, name):
        return self.shard_of(key.encode()).client.hget(key, name)


class _Client(socketserver.StreamRequestHandler):
    """Serves one connection to the proxy."""

    disable_nagle_algorithm = True

    def handle(self):
        self._connections = {}
        with suppress(OSError, redis.ConnectionError):
            while words := self._read_command():
                self.wfile.write(self._reply_to(words))
        for connection in self._connections.values():
            connection.disconnect()

    def _read_command(self):
        words = []
        for _ in range(int(self.rfile.readline()[1:] or 0)):
            size = int(self.rfile.readline()[1:])
            words.append(self.rfile.read(size + 2)[:size])
        return words

    def _reply_to(self, words):
        if words[0] == b"HELLO":
            return b"%1\r\n+proto\r\n:3\r\n"
        try:
            return _encoded(self._run(words))
        except Refusal as refusal:
            return b"-%s\r\n" % refusal.args[0]
        except redis.ResponseError as error:
            return b"-ERR %s\r\n" % str(error).encode()

    def _run(self, words):
        proxy = self.server
        match words:
            case [b"CLUSTER", b"SLOTS"] if proxy.shows_slots:
                return [[0, 16383, [b"127.0.0.1", proxy.port]]]
            case [b"SCRIPT", b"LOAD", script] if b"'SCAN'" not in script:
                (digest,) = {self._ask(shard, words) for shard in proxy.shards}
                return digest
            case [b"EVALSHA", _, count, *rest]:
                return self._ask(self._shard_for(rest[: int(count)]), words)
            case [b"SCAN", cursor, *options]:
                inner, place = divmod(int(cursor), len(proxy.shards))
                inner, keys = self._ask(proxy.shards[place], [b"SCAN", inner, *options])
                following = int(inner) * len(proxy.shards) + place if int(inner) else (place + 1) % len(proxy.shards)
                return [b"%d" % following, keys]
        raise Refusal(b"ERR unknown command")

    def _shard_for(self, keys):
        proxy = self.server
        if proxy.refusal:
            raise Refusal(proxy.refusal)
        if not keys:
            raise Refusal(b"ERR a script must name a key")
        if len(proxy.shards) > 1 and len({key_slot(key) for key in keys}) > 1:
            raise Refusal(proxy.cross_slot)
        return proxy.shard_of(keys[0])

    def _ask(self, shard, words):
        if shard.port not in self._connections:
            self._connections[shard.port] = redis.Connection(host="127.0.0.1", port=shard.port)
        connection = self._connections[shard.port]
        connection.send_command(*words)
        return connection.read_response()


def _encoded(value):
    if isinstance(value, list):
        return b"*%d\r\n%s" % (len(value), b"".join(map(_encoded, value)))
    if isinstance(value, int):
        return b":%d\r\n" % value
    return b"$%d\r\n%s\r\n" % (len(value), value)
