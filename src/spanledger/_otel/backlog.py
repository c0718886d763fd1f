"""Records the metrics of model calls in batches, which takes about half the CPU time of recording each call alone.

The SDK's code for a histogram point is long, and between two calls the client's code drives it out of the CPU's caches.

A call waits only in a busy process. It is recorded when its batch is full or `BUSY_S` old, and before each collection.
Every export, scrape, `force_flush` and `shutdown` begins with a collection, so none of them misses a call.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import NonRecordingSpan, SpanContext

from .._support import LOCK, contained, deferred
from .._support.lock import RLock
from .internals import NO_SPAN

MAX_CALLS = 32
BUSY_S = 1.0

Recording = Callable[[Context], None]
"""A function that records one call's metrics. It is given the context from which the SDK is to take exemplars."""

_RECORDING = contained("record a metric")


class Backlog:
    """The calls whose metrics have yet to be recorded, oldest first. One recording runs at a time."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget the calls. A forked child does so, as its parent will record them."""
        # Only the ids of the current span wait with a call, because its context would keep a whole turn alive.
        self._calls: deque[tuple[Recording, SpanContext]] = deque()
        self._due_at = -math.inf
        self._lock = RLock()

    def add(self, recording: Recording, *, may_wait: bool) -> None:
        """Take one call's recording. It may wait only if its provider calls `before_collection`."""
        ids = trace.get_current_span().get_span_context()
        self._calls.append((recording, ids))

        now = time.monotonic()
        if not may_wait or now >= self._due_at or len(self._calls) >= MAX_CALLS:
            self._due_at = now + BUSY_S
            self.record()
        elif ids.trace_flags.sampled:
            # The SDK dates an exemplar when it gets the point, so the background thread sees to it that this is soon.
            with suppress(RuntimeError):  # No thread can be started while Python is exiting.
                deferred.start()

    def record(self) -> None:
        """Record all the calls, under `LOCK` so that a fork never copies an SDK lock while we hold it."""
        with LOCK:
            self._record()

    def before_collection(self, options: CallbackOptions) -> Iterable[Observation]:
        """Record all the calls, as a callback of an observable instrument that observes nothing.

        It does not take `LOCK`, because the SDK calls it under a lock of its own.
        """
        self._record()
        return ()

    def _record(self) -> None:
        with self._lock:
            while self._calls:
                with _RECORDING:
                    recording, ids = self._calls.popleft()
                    context = NO_SPAN
                    if ids.is_valid:
                        context = trace.set_span_in_context(NonRecordingSpan(ids), NO_SPAN)
                    recording(context)


BACKLOG = Backlog()
"""The one backlog for all of our instruments. A provider keeps only the first callback that an instrument is given."""
