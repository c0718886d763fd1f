"""Keeps spans or metrics until a collector takes them, within a bound.

The SDK's batch processor forgets a batch whose export has failed, and does not say what it has dropped.
"""

import os
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from .._support import Completion
from .._support.lock import RLock
from .._support.worker import BackgroundWorker
from .otlp_env import QueueLimits
from .otlp_sender import Cause, SendFailure

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

PATIENCE_S = 2.5  # A flush waits for a collector to come back only until the outage is this old.
STALL_S = 1  # A flush does not wait at all after an attempt that took this long to fail.
NOTICE_AFTER_S = 5  # A shorter outage is not worth a warning.
MIN_PAUSE_S = 0.25
MAX_PAUSE_S = 4
MAX_RETRY_AFTER_S = 60
_JITTER = random.SystemRandom()  # The app's own sequence of random numbers is left alone.


class Losses(Protocol[T_contra]):
    """The receiver of a queue's bad news, which tells the user."""

    def on_outage(self, failure: SendFailure) -> None:
        """Receive a failure in an outage that has lasted `NOTICE_AFTER_S`."""

    def on_overflow(self, item: T_contra) -> None:
        """Receive an item that a full queue has dropped. This may run on one of the app's threads."""

    def on_refusal(self, batch: Sequence[T_contra], failure: SendFailure) -> None:
        """Receive a batch that was refused for good, and is dropped."""

    def on_round(self, *, is_up: bool) -> None:
        """Receive word that the queue has sent what it could, and whether the collector is up."""

    def on_exit(self, unsent: Sequence[T_contra], failure: SendFailure | None) -> None:
        """Receive what is unsent as the process exits, and the latest failure if the collector is down."""


class _Outage(NamedTuple):
    """A run of attempts that failed and are worth repeating, as of the latest one. Times are monotonic."""

    began: float
    failure: SendFailure
    retry_at: float
    is_stalled: bool  # Whether an attempt has hung, or the collector asked for a pause. No flush then waits.


class ExportQueue(Generic[T]):
    """A queue that a thread of its own sends in batches, oldest first.

    A batch that meets an outage goes back to the front. A full queue drops its oldest item, since the newest spans have
    the running totals from which a report tells what it lacks.

    Args:
        send: Makes one attempt to send a batch. It is also told whether the collector is down.
        limits: The sizes of the queue and of a batch, and how often the queue is sent.
        losses: The receiver of what is dropped.
    """

    def __init__(
        self, send: Callable[[list[T], bool], SendFailure | None], limits: QueueLimits, losses: Losses[T]
    ) -> None:
        self._send = send
        self._limits = limits
        self._losses = losses
        self._pid = os.getpid()
        self._items: deque[T] = deque()
        self._in_flight: list[T] = []
        self._lock = RLock()  # It is held while items leave the queue or go back, and never during a request.
        self._batch_size = limits.batch_size
        self._outage: _Outage | None = None
        self._is_woken = False
        self._worker = BackgroundWorker(self._send_if_due, limits.delay_s)
        self._worker.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy of the queue, whose items are for the parent to send."""
        return os.getpid() != self._pid

    @property
    def is_behind(self) -> bool:
        """Whether items are waiting for a collector that is down."""
        return self._outage is not None

    def put(self, item: T) -> None:
        """Add an item. This never waits for the collector."""
        self._items.append(item)
        if len(self._items) < self._limits.batch_size:
            return

        if len(self._items) > self._limits.queue_size:
            self._drop_overflow()
        self._wake()

    def flush(self, timeout_s: float) -> bool:
        """Send the queue now, and return whether that was done. An outage ends the wait before the timeout does."""
        if self.is_inherited:
            return True
        if self._is_stalled():
            self._wake()
            return False

        completion = self.start_flush()
        return completion.wait(timeout_s) and bool(completion.result)

    def start_flush(self) -> Completion[bool]:
        """Have the queue sent now, even if the collector has stalled. The result says whether that was done."""
        return self._worker.submit(self._send_patiently)

    def give_up(self) -> None:
        """Report all that has been lost, as the process is about to exit."""
        with self._lock:
            unsent = [*self._in_flight, *self._items.copy()]
        outage = self._outage
        self._losses.on_exit(unsent, outage.failure if outage else None)

    def _wake(self) -> None:
        if not self._is_woken and self._is_due():
            self._is_woken = True
            self._worker.submit(self._send_if_due)

    def _is_due(self) -> bool:
        outage = self._outage
        return outage is None or time.monotonic() >= outage.retry_at

    def _is_stalled(self) -> bool:
        outage = self._outage
        return outage is not None and outage.is_stalled

    def _send_if_due(self) -> None:
        self._is_woken = False
        if self._is_due():
            self._send_queued()
            if self._outage is not None and time.monotonic() >= self._outage.began + NOTICE_AFTER_S:
                self._losses.on_outage(self._outage.failure)
        self._losses.on_round(is_up=self._outage is None)

    def _send_patiently(self) -> bool:
        """Send the queue, trying again for as long as an outage is young. Return whether that was done."""
        self._send_queued()
        while self._outage is not None and not self.is_inherited:
            if self._outage.retry_at > self._outage.began + PATIENCE_S:
                return False
            time.sleep(max(self._outage.retry_at - time.monotonic(), 0))
            self._send_queued()
        return True

    def _send_queued(self) -> None:
        """Send as many items as are in the queue now, or stop at an outage."""
        remaining = len(self._items)
        # gevent's threads live on in a forked child, where they would send their parent's items again.
        while remaining > 0 and self._items and not self.is_inherited:
            remaining -= self._send_batch()
            if self._outage is not None:
                return

    def _send_batch(self) -> int:
        """Make one attempt to send the oldest items, and return how many have left the queue for good."""
        with self._lock:
            count = min(self._batch_size, len(self._items))
            batch = [self._items.popleft() for _ in range(count)]
            self._in_flight = batch

        began = time.monotonic()
        try:
            failure = self._send(batch, self.is_behind)
        except BaseException:
            self._put_back(batch)
            raise

        self._outage = self._outage_after(failure, began)
        self._batch_size = self._size_after(failure, count)
        if failure is not None:
            can_be_split = failure.cause is Cause.TOO_LARGE and count > 1
            if failure.is_outage or can_be_split:
                self._put_back(batch)
                return 0
            self._losses.on_refusal(batch, failure)

        self._in_flight = []
        return count

    def _size_after(self, failure: SendFailure | None, count: int) -> int:
        """Return the size for the next batch, after an attempt to send `count` items.

        A batch that is too large is halved, and so is one with no answer: some proxies hang up on a large body, and a
        small batch costs the app less to encode again. Any other answer doubles the size, up to its limit.
        """
        if failure is not None and failure.cause in (Cause.TOO_LARGE, Cause.NO_ANSWER):
            return max(count // 2, 1)
        return min(self._batch_size * 2, self._limits.batch_size)

    def _outage_after(self, failure: SendFailure | None, attempt_began: float) -> _Outage | None:
        """Return the outage as it stands after an attempt, or None if the collector has answered for good."""
        if failure is None or not failure.is_outage:
            return None

        now = time.monotonic()
        began = self._outage.began if self._outage else attempt_began
        age_s = now - began

        # A pause as long as the outage has been doubles each time.
        pause_s = min(max(age_s, MIN_PAUSE_S), MAX_PAUSE_S) * _JITTER.uniform(0.8, 1.2)
        asked_s = min(failure.retry_after_s, MAX_RETRY_AFTER_S)
        still_hangs = self._is_stalled() and failure.cause is Cause.NO_ANSWER  # A fork can cut an attempt short.
        is_stalled = asked_s > 0 or now - attempt_began >= STALL_S or still_hangs
        return _Outage(began, failure, now + max(pause_s, asked_s), is_stalled)

    def _put_back(self, batch: list[T]) -> None:
        with self._lock:
            self._items.extendleft(reversed(batch))
            self._in_flight = []
            self._drop_overflow()

    def _drop_overflow(self) -> None:
        with self._lock:
            while len(self._items) > self._limits.queue_size:
                self._losses.on_overflow(self._items.popleft())
