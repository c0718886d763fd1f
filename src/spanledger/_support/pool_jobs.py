"""Lets a job that is queued in a thread pool run on a thread of its own if the pool does not get to it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .worker import start_daemon


class PoolJob:
    """A function that runs once, on whichever thread calls `run` first. Its result or exception goes to `future`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._queued_at = time.monotonic()
        self._unstarted = [function]  # `pop` is atomic, so only one thread can take the function.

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
        """Start the job on a new thread if it is still queued, and has been for at least this long."""
        if self._unstarted and time.monotonic() - self._queued_at >= seconds:
            start_daemon(self.run, "spanledger-pool-job")
