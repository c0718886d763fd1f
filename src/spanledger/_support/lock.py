"""The lock over ledgers, budget counters and process-wide tables."""

import threading
from operator import attrgetter
from typing import Any


class RLock:
    """A reentrant lock that an interrupt cannot leave held.

    Python 3.14 runs signal handlers after a built-in `__enter__` and before the `with` block covers it. It runs none
    after a step of a `for`, so that is how this one is acquired. `__exit__` is the built-in one, with no code of ours
    before it in which an interrupt could land.
    """

    def __init__(self) -> None:
        lock = threading.RLock()
        self.acquire, self.release, self._exit = lock.acquire, lock.release, lock.__exit__
        self._acquisitions = iter(lock.acquire, None)

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return

    __exit__: Any = property(attrgetter("_exit"))


LOCK = RLock()
