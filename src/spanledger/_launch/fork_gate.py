"""Keeps forks and gRPC exports apart.

gRPC, as of 1.86, skips its preparations for a fork while a call is under way. The child can then abort at its first
export, and take the app's work with it.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from .._process.exits import on_fork

WAIT_S = 2


class ForkGate:
    """Stands in for an exporter's `export`. A fork waits for that until it has run for `WAIT_S`."""

    def __init__(self, export: Callable[..., Any]) -> None:
        self._export, self._began = export, 0.0
        self._lock, self._forking = threading.Lock(), threading.local()
        on_fork(before=self._close, after_in_parent=self._open, after_in_child=self._open)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._began = time.monotonic()
        with self._lock:
            return self._export(*args, **kwargs)

    def _close(self) -> None:
        self._forking.holds = self._lock.acquire(timeout=max(0, self._began + WAIT_S - time.monotonic()))

    def _open(self) -> None:
        if vars(self._forking).pop("holds", False):
            self._lock.release()
