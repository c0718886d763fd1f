"""Provides the lock over ledgers, budget counters and process-wide tables."""

import threading
from operator import attrgetter
from typing import Any


class RLock:
    """A reentrant lock that an interrupt cannot leave held.

    Python 3.14 can run a signal handler after a built-in `__enter__` has returned and before the `with` block is in
    force. It runs no handler after a step of a `for` loop, so `__enter__` acquires the lock by such a step. `__exit__`
    is the built-in lock's own, so no code of ours runs before it in which an interrupt could land.
    """

    def __init__(self) -> None:
        lock = threading.RLock()
        self.acquire = lock.acquire
        self.release = lock.release
        self._exit = lock.__exit__
        self._acquisitions = iter(lock.acquire, None)  # Each step of this endless iterator acquires the lock.

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return

    __exit__: Any = property(attrgetter("_exit"))


LOCK = RLock()
