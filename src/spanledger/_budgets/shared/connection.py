"""The connection to a shared store: it never waits long, and knows whether the store is out."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..._support import start_daemon
from ..._support.faults import faults, log
from ..store import STORE_TIMEOUT_S
from .backend import Backend

PROBE_S = 0.25
SLOW_S = 0.1
_SLOW_IN_A_ROW = 8
_STALE_S = 120  # Load balancers drop an idle connection without a word, which would look like an outage.

T = TypeVar("T")


class Driver(NamedTuple):
    """How to reach one store."""

    name: str
    connect: Callable[[], Backend]
    explain: Callable[[Exception], str]  # in words that hold no password
    is_remote: bool = True  # A file's slow answers only mean that the machine is busy, which is no outage.


class Connection:
    """Uses a backend, for one thread at a time, and stops asking while the store is out.

    `outage_message` says in the log what happens meanwhile, and `on_back` is called when the outage ends.
    """

    def __init__(self, driver: Driver, outage_message: str, on_back: Callable[[], None]) -> None:
        self._driver, self._outage_message, self._on_back = driver, outage_message, on_back
        self._backend: Backend | None = None
        self._asked_at, self._slow_answers, self._cause = 0.0, 0, ""
        self.down = self._said_down = self._closed = False

    @property
    def slow(self) -> bool:
        return self._driver.is_remote and self._slow_answers >= _SLOW_IN_A_ROW

    def error(self, cause: str | None = None) -> ConnectionError:
        return ConnectionError(f"the {self._driver.name} budget store is unavailable ({cause or self._cause})")

    def use(self, work: Callable[[Backend], T]) -> T | None:
        """`None` if the store gives no answer."""
        try:
            last, self._asked_at = self._asked_at, time.monotonic()
            backend, self._backend = self._backend, None  # One that is interrupted may have replies left unread.
            if backend is None or self._asked_at - last > _STALE_S:
                backend = self._connect_aside().result(STORE_TIMEOUT_S)
            result, self._backend = work(backend), backend
        except Exception as error:  # Not only the library's own: a bad option in a URL raises TypeError or ValueError.
            log.debug("spanledger: no answer from the budget store", exc_info=error)
            self.lose(self._driver.explain(error))
            return None
        self._slow_answers = self._slow_answers + 1 if time.monotonic() - self._asked_at > SLOW_S else 0
        if self._said_down:
            self._said_down = False
            log.info("spanledger: the %s budget store is back.", self._driver.name)
        return result

    def lose(self, cause: str) -> None:
        self._backend, self._cause = None, cause
        if not self._said_down:
            self._said_down = True
            faults["reach the budget store"] += 1
            log.warning("spanledger: %s. Until it is back, %s.", self.error(), self._outage_message)
        if not self.down:
            self.down = True
            with suppress(RuntimeError):  # Python is exiting.
                start_daemon(self._probe, "spanledger-store-probe")

    def close(self) -> None:
        self._closed = True

    def _connect_aside(self) -> Future[Backend]:
        """On a thread that can be left behind, because no socket timeout covers looking up a name."""
        connected: Future[Backend] = Future()

        def connect() -> None:
            try:
                connected.set_result(self._driver.connect())
            except Exception as error:
                connected.set_exception(error)

        start_daemon(connect, "spanledger-store-connect")
        return connected

    def _probe(self) -> None:
        while not self._closed:
            time.sleep(PROBE_S)
            try:
                self._driver.connect().probe()
            except Exception:
                continue
            self.down = False
            self._on_back()
            return
