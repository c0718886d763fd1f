"""A real Redis Cluster, and a real primary with a replica and a Sentinel, all on loopback."""

from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import redis
from budget_redis import RedisServer, free_port, until

SLOTS = 16384


class RedisCluster(ExitStack):
    """Three shards. With `replicas`, each has one."""

    def __init__(self, *, replicas=False):
        super().__init__()
        self._with_replicas = replicas

    def __enter__(self):
        self.shards = [self._node() for _ in range(3)]
        self.replicas = [self._node() for _ in self.shards if self._with_replicas]
        nodes, self.url = self.shards + self.replicas, f"redis://127.0.0.1:{self.shards[0].port}"
        for number, shard in enumerate(self.shards):
            cluster(shard, "SET-CONFIG-EPOCH", number + 1)
            cluster(shard, "ADDSLOTSRANGE", number * SLOTS // 3, (number + 1) * SLOTS // 3 - 1)
        for node in nodes:
            for other in nodes[nodes.index(node) + 1 :]:
                cluster(node, "MEET", "127.0.0.1", other.port, other.bus_port)
        for replica, shard in zip(self.replicas, self.shards, strict=False):
            until(lambda replica=replica, shard=shard: _follows(replica, shard))
        until(lambda: all("cluster_state:ok" in cluster(node, "INFO") for node in nodes))
        until(lambda: all(len(slots) == 3 + self._with_replicas for n in nodes for slots in cluster(n, "SLOTS")))
        return self

    def flush(self):
        for shard in self.shards:
            shard.client.flushall()

    def keys_by_shard(self):
        return [shard.client.keys("*") for shard in self.shards]

    def used(self, name, dimension):
        """The sum of one budget's counters."""
        pattern = f"spanledger:v1:{{{name}:*"
        counters = [
            (s, key) for s in self.shards for key in s.client.keys(pattern) if not key.endswith(("held", "limits"))
        ]
        return sum(int(shard.client.hget(key, dimension) or 0) for shard, key in counters)

    def _node(self):
        bus_port = free_port()
        options = "--cluster-enabled", "yes", "--cluster-port", bus_port, "--cluster-node-timeout", 2000
        node = self.enter_context(
            RedisServer(*options, "--repl-diskless-sync-delay", 0, "--repl-ping-replica-period", 1)
        )
        node.bus_port = bus_port
        return node


def cluster(node, *words):
    """The reply as Redis gives it, which the client's releases parse differently."""
    connection = redis.Connection(host="127.0.0.1", port=node.port, decode_responses=True)
    try:
        connection.send_command("CLUSTER", *words)
        return connection.read_response()
    finally:
        connection.disconnect()


def _follows(replica, primary):
    with suppress(redis.ResponseError):  # It has not met the primary yet.
        return cluster(replica, "REPLICATE", cluster(primary, "MYID"))


class Sentinels(ExitStack):
    """A primary called `budgets`, its replica, and a Sentinel that has a password of its own."""

    def __enter__(self):
        self.primary = self.enter_context(RedisServer("--repl-diskless-sync-delay", 0))
        self.replica = self.enter_context(RedisServer("--replicaof", "127.0.0.1", self.primary.port))
        until(lambda: self.replica.client.info("replication")["master_link_status"] == "up")
        settings = Path(self.enter_context(TemporaryDirectory()), "sentinel.conf")
        settings.write_text(
            f"sentinel monitor budgets 127.0.0.1 {self.primary.port} 1\n"
            "sentinel down-after-milliseconds budgets 1000\n"
            "sentinel failover-timeout budgets 5000\n"
        )
        self.sentinel = self.enter_context(RedisServer(settings, "--sentinel"))
        until(lambda: any(found["flags"] == "slave" for found in self.sentinel.client.sentinel_slaves("budgets")))
        self.sentinel.client.execute_command("ACL", "SETUSER", "default", "resetpass", ">w@tch")
        gone = f"127.0.0.1:{free_port()}"
        self.url = f"redis+sentinel://{gone},127.0.0.1:{self.sentinel.port}/budgets/0?sentinel_password=w%40tch"
        return self
