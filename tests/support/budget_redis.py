"""A real redis-server on loopback, that a test can stop, freeze and start again."""

import re
import shutil
import signal
import socket
import subprocess
import time
from tempfile import TemporaryDirectory

import pytest
import redis

DEADLINE_S = 60


def until(condition):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, *options):
        if not shutil.which("redis-server"):
            pytest.fail("This test needs redis-server on the PATH, and the mark `integration`.")
        self._folder = TemporaryDirectory()  # pytest's own can be too deep for a socket's path.
        self.port, self.socket = free_port(), f"{self._folder.name}/socket"
        self.options = list(options)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, decode_responses=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self._folder.cleanup()

    def start(self):
        """With whatever `client.save()` last wrote."""
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self.socket]
        options += ["--dir", self._folder.name, "--save", ""]
        command = ["redis-server", *map(str, self.options), *options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def used(self, dimension):
        """The total of the only budget's counter."""
        other_keys = r":held$|:charged:|:limits|spanledger\.refusals"
        counters = [key for key in self.client.keys("*") if not re.search(other_keys, key)]
        assert len(counters) <= 1, counters
        return sum(int(self.client.hget(key, dimension) or 0) for key in counters)

    def reservations(self):
        return [line for key in self.client.keys("*:held") for line in self.client.hvals(key)]

    def scripts_run(self):
        return self.client.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]

    def _answers(self):
        assert self._process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
