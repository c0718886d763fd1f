"""The connection to Redis: it runs the scripts, never waits long, and knows whether Redis is out."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from .._support import start_daemon
from .._support.faults import faults, log
from .store import STORE_TIMEOUT_S

TIMEOUT_S = 1.0
PROBE_S = 0.25
SLOW_S = 0.1
_SLOW_IN_A_ROW = 8
_STALE_S = 120  # Load balancers drop an idle connection without a word, which would look like an outage.

RULES, CLAIMS = (files(__package__).joinpath(name).read_text("utf-8") for name in ("rules.lua", "claims.lua"))

_Run = Callable[[Sequence[str], Mapping[str, object], str], list[Any]]


class RedisConnection:
    """Runs a script on Redis, for one thread at a time, and stops asking while Redis is out.

    `outage_message` says in the log what happens meanwhile, and `on_back` is called when the outage ends.
    """

    def __init__(self, url: str, outage_message: str, on_back: Callable[[], None]) -> None:
        self._url, self._outage_message, self._on_back = url, outage_message, on_back
        self._run: _Run | None = None
        self._asked_at, self._slow_answers = 0.0, 0
        self.down = self._said_down = self._closed = False

    @property
    def slow(self) -> bool:
        return self._slow_answers >= _SLOW_IN_A_ROW

    def ask(self, keys: Sequence[str], request: Mapping[str, object], script: str = RULES) -> list[Any] | None:
        """The script's reply, or `None` if there is none to be had."""
        try:
            reply = self._ask(keys, request, script)
        except Exception as error:  # Not only RedisError: a bad option in the URL raises TypeError or ValueError.
            log.debug("spanledger: no answer from the budget store", exc_info=error)
            self.lose(type(error).__name__)
            return None
        self._slow_answers = self._slow_answers + 1 if time.monotonic() - self._asked_at > SLOW_S else 0
        if self._said_down:
            self._said_down = False
            log.info("spanledger: the Redis budget store is back.")
        return reply

    def lose(self, cause: str) -> None:
        self._run = None
        if not self._said_down:
            self._said_down = True
            faults["reach the budget store"] += 1
            message = "spanledger: the Redis budget store is unavailable (%s). Until it is back, %s."
            log.warning(message, cause, self._outage_message)
        if not self.down:
            self.down = True
            with suppress(RuntimeError):  # Python is exiting.
                start_daemon(self._probe, "spanledger-redis-probe")

    def close(self) -> None:
        self._closed = True

    def _ask(self, keys: Sequence[str], request: Mapping[str, object], script: str) -> list[Any]:
        last, self._asked_at = self._asked_at, time.monotonic()
        if self._run is not None and self._asked_at - last < _STALE_S:
            # Redis may have closed the connection, or restarted, since then. A script is safe to repeat.
            with suppress(redis.ConnectionError, NoScriptError):
                return self._run(keys, request, script)
        self._run = self._connect_aside().result(STORE_TIMEOUT_S)
        return self._run(keys, request, script)

    def _connect_aside(self) -> Future[_Run]:
        """On a thread that can be left behind, because no socket timeout covers looking up a name."""
        connected: Future[_Run] = Future()

        def connect() -> None:
            try:
                connected.set_result(self._connect())
            except Exception as error:
                connected.set_exception(error)

        start_daemon(connect, "spanledger-redis-connect")
        return connected

    def _connect(self) -> _Run:
        timeouts = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        pool = redis.ConnectionPool.from_url(self._url, **timeouts, retry=Retry(NoBackoff(), 0), decode_responses=True)
        # Not a `Redis` client, for whose every command the app's Redis instrumentation would start a trace.
        connection: Any = pool.make_connection()

        def command(*words: object) -> Any:
            connection.send_command(*words)
            return connection.read_response()

        # The other script is short and seldom run, so it is sent each time.
        verbs = {RULES: ("EVALSHA", command("SCRIPT", "LOAD", RULES)), CLAIMS: ("EVAL", CLAIMS)}
        return lambda keys, request, script: command(*verbs[script], len(keys), *keys, json.dumps(request))

    def _probe(self) -> None:
        """Tries the script itself: a Redis that is failing over answers PING, yet holds back every write."""
        while not self._closed:
            time.sleep(PROBE_S)
            try:
                self._connect()((), {"lines": ()}, RULES)
            except Exception:
                continue
            self.down = False
            self._on_back()
            return
