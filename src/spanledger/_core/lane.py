"""One background thread that runs jobs in order. Unlike an executor, it still takes work while Python exits."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from .faults import attempt
from .lock import LOCK


def start_daemon(target: Callable[[], None], name: str) -> None:
    """In an empty context, so that the thread does not keep the turn that happened to start it."""
    contextvars.Context().run(threading.Thread(target=target, name=name, daemon=True).start)


class Lane:
    def __init__(self, chore: Callable[[], None], every_s: float) -> None:
        self._chore, self._every_s = chore, every_s
        # SimpleQueue is the one queue that a finalizer may safely put to.
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[None], float]] = queue.SimpleQueue()
        self.started = self._stopped = False
        self.delay_s = 0.0
        """How long the running job had to queue."""

    def start(self) -> None:
        if not self.started:
            with LOCK:
                if not self.started:
                    start_daemon(self._run, "spanledger")
                    self.started = True

    def submit(self, job: Callable[[], object]) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # A waiter that is cancelled must not take the job with it.
        self.start()  # First, so that a job whose thread cannot be started is not left to run some other day.
        self._jobs.put((job, done, time.monotonic()))
        return done

    def stop(self) -> None:
        """Let the thread end. Only for a lane that nobody can submit to any more."""
        self._jobs.put((lambda: setattr(self, "_stopped", True), Future(), time.monotonic()))

    def _run(self) -> None:
        due = time.monotonic() + self._every_s
        while not self._stopped:
            self._run_next(max(0, due - time.monotonic()))
            if time.monotonic() >= due:
                self.delay_s = 0
                attempt("do background work", self._chore)
                due = time.monotonic() + self._every_s

    def _run_next(self, timeout: float) -> None:
        try:
            job, done, submitted = self._jobs.get(timeout=timeout)
        except queue.Empty:
            return
        self.delay_s = time.monotonic() - submitted
        attempt("do background work", job)
        done.set_result(None)
