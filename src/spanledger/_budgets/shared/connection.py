"""The connection to a shared store. It never waits long, and knows whether the store is in an outage."""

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
"""The pause between two tries to reach a store in an outage."""
SLOW_S = 0.1
"""An answer that takes longer than this is slow."""

_SLOW_IN_A_ROW = 8  # After this many slow answers the store itself counts as slow.
_MAX_IDLE_S = 120  # Load balancers drop an idle connection without a word, which would look like an outage.

T = TypeVar("T")


class Driver(NamedTuple):
    """The means to reach one store.

    Attributes:
        name: The kind of store, as messages name it.
        connect: Opens a new `Backend`.
        explain: Describes an error of that backend, in words that hold no password.
        is_remote: Whether slow answers can be an outage. From a file, they only mean that the machine is busy.
        close: Lets go of what all its backends share. It may wait for a lock.
    """

    name: str
    connect: Callable[[], Backend]
    explain: Callable[[Exception], str]
    is_remote: bool = True
    close: Callable[[], None] = lambda: None


class Connection:
    """A `Backend` that is opened when it is needed and watched for outages. It is for one thread at a time.

    After a failure `down` is true, until a background thread has reached the store again.

    Args:
        driver: Opens the backend.
        outage_message: Says, for the log, what happens during an outage.
        on_recovery: Is called from the background thread when an outage ends.
    """

    def __init__(self, driver: Driver, outage_message: str, on_recovery: Callable[[], None]) -> None:
        self.down = False
        self._driver = driver
        self._outage_message = outage_message
        self._on_recovery = on_recovery
        self._backend: Backend | None = None
        self._used_at = 0.0
        self._slow_answers = 0  # in a row
        self._outage_cause = ""
        self._has_logged_outage = False
        self._is_closed = False

    @property
    def slow(self) -> bool:
        """Whether a remote store's latest answers have all been slow."""
        return self._driver.is_remote and self._slow_answers >= _SLOW_IN_A_ROW

    def error(self, cause: str | None = None) -> ConnectionError:
        """Return the error which says that the store is unavailable, for this cause or that of the latest outage."""
        return ConnectionError(f"the {self._driver.name} budget store is unavailable ({cause or self._outage_cause})")

    def use(self, work: Callable[[Backend], T]) -> T | None:
        """Run `work` on the backend and return its result. If it fails, begin an outage and return None."""
        try:
            now = time.monotonic()
            idle_s = now - self._used_at
            self._used_at = now

            # The backend is kept only if the work finishes, as one that is interrupted may have replies left unread.
            backend = self._backend
            self._backend = None
            if backend is None or idle_s > _MAX_IDLE_S:
                backend = self._connect_in_background().result(STORE_TIMEOUT_S)
            result = work(backend)
            self._backend = backend
        except Exception as error:  # Not only the library's own: a bad option in a URL raises TypeError or ValueError.
            log.debug("spanledger: no answer from the budget store", exc_info=error)
            self.begin_outage(self._driver.explain(error))
            return None

        if time.monotonic() - self._used_at > SLOW_S:
            self._slow_answers += 1
        else:
            self._slow_answers = 0

        if self._has_logged_outage:
            self._has_logged_outage = False
            log.info("spanledger: the %s budget store is back.", self._driver.name)
        return result

    def begin_outage(self, cause: str) -> None:
        """Drop the backend, log the outage once, and start probing the store in the background."""
        self._backend = None
        self._outage_cause = cause
        if not self._has_logged_outage:
            self._has_logged_outage = True
            faults["reach the budget store"] += 1
            log.warning("spanledger: %s. Until it is back, %s.", self.error(), self._outage_message)

        if not self.down:
            self.down = True
            with suppress(RuntimeError):  # No thread can be started while Python is exiting.
                start_daemon(self._probe, "spanledger-store-probe")

    def close(self) -> None:
        """Stop probing the store."""
        self._is_closed = True

    def _connect_in_background(self) -> Future[Backend]:
        """Connect on a thread that can be left behind, because no socket timeout covers looking up a name."""
        connected: Future[Backend] = Future()

        def connect() -> None:
            try:
                connected.set_result(self._driver.connect())
            except Exception as error:
                connected.set_exception(error)

        start_daemon(connect, "spanledger-store-connect")
        return connected

    def _probe(self) -> None:
        """Try the store until it works, and then end the outage."""
        while not self._is_closed:
            time.sleep(PROBE_S)
            try:
                self._driver.connect().probe()
            except Exception:
                continue
            self.down = False
            self._on_recovery()
            return
