"""Keeps a fork from happening during a gRPC export.

gRPC, as of 1.86, skips its preparations for a fork while a call is under way. The child can then abort at its first
export, and take the app's work with it.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from .._process.forks import on_fork

WAIT_S = 2


class ForkGate:
    """A wrapper for an exporter's `export` method. A fork waits for a running export until that is `WAIT_S` old."""

    def __init__(self, export: Callable[..., Any]) -> None:
        self._export = export
        self._export_began = 0.0
        self._lock = threading.Lock()
        self._forking = threading.local()  # Says whether this thread got the lock for its fork.
        on_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._after_fork)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._export_began = time.monotonic()
        with self._lock:
            return self._export(*args, **kwargs)

    def _before_fork(self) -> None:
        time_left = self._export_began + WAIT_S - time.monotonic()
        self._forking.holds_lock = self._lock.acquire(timeout=max(0, time_left))

    def _after_fork(self) -> None:
        if vars(self._forking).pop("holds_lock", False):
            self._lock.release()
