"""A job for a thread pool that can be given a thread of its own if the pool does not get to it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .worker import start_daemon


class PoolJob:
    """Runs a function once, on whichever thread calls `run` first, and puts its result in `future`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._queued_at = time.monotonic()
        self._unstarted = [function]

    def run(self) -> None:
        try:
            function = self._unstarted.pop()
        except IndexError:  # Another thread has taken it.
            return
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(function())
            except BaseException as error:
                self.future.set_exception(error)

    def hurry_after(self, seconds: float) -> None:
        """Start it on a new thread if it has been queued for this long."""
        if self._unstarted and time.monotonic() - self._queued_at >= seconds:
            start_daemon(self.run, "spanledger-pool-job")
