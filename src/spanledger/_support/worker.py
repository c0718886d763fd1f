"""Runs jobs on background threads. Unlike an executor's threads, these still take work while Python exits."""

from __future__ import annotations

import contextvars
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from .faults import run_contained
from .lock import LOCK

T = TypeVar("T")

_NO_TIMEOUT = -1  # as `Lock.acquire` takes it


def start_daemon(target: Callable[[], None], name: str) -> None:
    """Start a thread in an empty context, so that it does not keep the turn that happened to start it."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    contextvars.Context().run(thread.start)


def threads_take_no_signals() -> AbstractContextManager[None]:
    """Return a context manager that blocks all signals in the threads that are started inside it.

    Such a thread could otherwise take a signal that the app is waiting for with `sigwait`.
    """
    # Under gevent and eventlet a thread is a greenlet, and the app's own greenlets would run on with signals blocked.
    has_greenlets = "gevent.monkey" in sys.modules or "eventlet.patcher" in sys.modules
    if has_greenlets or not hasattr(signal, "pthread_sigmask"):
        return nullcontext()
    return signals_blocked()


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block all signals in this thread during a `with` block. A thread that is started in it keeps them blocked."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class Completion(Generic[T]):
    """A job's future result, which other threads can wait for.

    A `concurrent.futures.Future` would not do. An interrupt can leave its lock held, and so stop the worker's thread.
    """

    begun = False
    done = False
    result: T | None = None  # It stays None if the job has a fault.

    def __init__(self) -> None:
        self._callbacks: deque[Callable[[], object]] = deque()

    def set(self, result: T) -> Completion[T]:
        """Store a result that is already known, wake the waiters, and return this object."""
        self.result = result
        self._finish()
        return self

    def run(self, step: str, job: Callable[[], T]) -> None:
        """Run `job` under the fault guard and keep its result. The waiters are woken however the job ends."""
        try:
            self.begun = True
            self.result = run_contained(step, job)
        finally:
            self._finish()

    def _finish(self) -> None:
        self.done = True
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # A thread in `on_done` has taken the last callback.
                return
            callback()

    def on_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` when the job is done, or at once if it is done already. It may run on any thread."""
        self._callbacks.append(callback)
        if self.done:
            self._finish()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the job is done or `timeout` seconds have passed. Return whether it is done."""
        if not self.done:
            seconds = _NO_TIMEOUT if timeout is None else max(timeout, 0)
            gate = threading.Lock()
            gate.acquire()
            self.on_done(gate.release)
            gate.acquire(timeout=seconds)
        return self.done


_Job = tuple[Callable[[], object], Completion[Any]]
"""A function to run, and the `Completion` that gets its result."""


class BackgroundWorker:
    """A thread that runs jobs in order, and `periodic_job` every `every_s` seconds."""

    def __init__(self, periodic_job: Callable[[], None], every_s: float) -> None:
        self._periodic_job = periodic_job
        self._every_s = every_s
        self._jobs: queue.SimpleQueue[_Job] | None = None
        self._thread_token: object = None  # It identifies the one thread that runs the jobs.
        self._pid = os.getpid()
        self._stopped = False
        self.started = False

    def start(self) -> queue.SimpleQueue[_Job]:
        """Start the thread unless it has been started, and return its queue."""
        if self._jobs is None:
            with LOCK:
                # The queue is made with the thread and no sooner. Once gevent has patched threads and queues, a native
                # queue would block every greenlet. `SimpleQueue` is the only queue that a finalizer may safely put to.
                if self._jobs is None:
                    self._jobs = queue.SimpleQueue()

        if not self.started:
            with threads_take_no_signals():
                start_daemon(self._run, "spanledger")
            self.started = True
        return self._jobs

    def submit(self, job: Callable[[], T]) -> Completion[T]:
        """Queue a job, and return its future result."""
        completion: Completion[T] = Completion()
        # The thread is started first. If that fails, the job must not stay queued and run at some later time.
        jobs = self.start()
        jobs.put((job, completion))
        return completion

    def stop(self, last_job: Callable[[], None] = lambda: None) -> None:
        """Let the thread end after the jobs that are queued and then `last_job`. With no thread, this does nothing.

        Call this only when nobody can submit any more. It never waits, so a finalizer may call it.
        """
        if self._jobs is not None:
            self._jobs.put((last_job, Completion()))
            self._jobs.put((self._mark_stopped, Completion()))

    def _mark_stopped(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        token = object()
        with LOCK:  # Two callers can each have started a thread. Only the first to get here goes on.
            if self._thread_token is None:
                self._thread_token = token

        due = time.monotonic() + self._every_s
        while self._thread_token is token and not self._stopped:
            try:
                self._run_next(timeout=max(0, due - time.monotonic()))
                if time.monotonic() >= due and not self._stopped:
                    run_contained("do background work", self._periodic_job)
                    due = time.monotonic() + self._every_s
            except (Exception, KeyboardInterrupt, SystemExit):
                continue  # Under gevent a signal's exception can land here, and callers still wait for their jobs.

    def _run_next(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a job, and run it."""
        assert self._jobs is not None
        try:
            job, completion = self._jobs.get(timeout=timeout)
        except queue.Empty:
            job = None

        # gevent's threads live on in a forked child, but these jobs are the parent's.
        if os.getpid() != self._pid:
            self._stopped = True
        if job is not None and not self._stopped:
            completion.run("do background work", job)
