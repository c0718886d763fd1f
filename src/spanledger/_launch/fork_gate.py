"""Keeps a fork from happening during a gRPC export.

gRPC, as of 1.86, skips its preparations for a fork while a call is under way. The child can then abort at its first
export, and take the app's work with it.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._process.forks import on_fork
from .._support import run_contained

WAIT_S = 2
WAIT_IN_OUTAGE_S = 0.25
_CANCEL_WAIT_S = 1


class ForkGate:
    """The gate between exports and forks. A fork waits a moment for a running export, and then calls `cancel`."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._cancel_at = 0.0
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._forking = threading.local()  # Says whether this thread got the lock for its fork.
        on_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork)

    @contextmanager
    def exporting(self, *, is_in_outage: bool) -> Iterator[None]:
        """Hold forks back during a `with` block, until it is `WAIT_S` old, or `WAIT_IN_OUTAGE_S`."""
        self._cancel_at = time.monotonic() + (WAIT_IN_OUTAGE_S if is_in_outage else WAIT_S)
        with self._lock:
            yield

    def _before_fork(self) -> None:
        if os.getpid() != self._pid:  # A child inherits this handler, but not the export.
            return

        time_left = self._cancel_at - time.monotonic()
        holds_lock = self._lock.acquire(timeout=max(0, time_left))
        if not holds_lock:
            run_contained("cancel an export before a fork", self._cancel)
            holds_lock = self._lock.acquire(timeout=_CANCEL_WAIT_S)
        self._forking.holds_lock = holds_lock

    def _after_fork(self) -> None:
        if vars(self._forking).pop("holds_lock", False):
            self._lock.release()
