"""The record of who has sent each item in a queue."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from queue import LifoQueue
from typing import Any

from opentelemetry.context import Context

from .._operations.ownership import has_owner
from .._support.event_loops import current_runner
from .._support.lock import RLock
from .workers import QueueOrigin, SentItem

_MAX_TAKERS = 256
_MAX_STALE = 1024
_STACKS = (LifoQueue, asyncio.LifoQueue)  # These classes are read at import, as gevent may replace them later.


class QueueLog:
    """The senders of the items that are in one queue, and the takers of the latest items that have left it."""

    def __init__(self) -> None:
        self._lock = RLock()  # This is not the shared lock, whose holder may be waiting to log through a queue.
        # Both tables go by the item's id. One object can be in a queue several times.
        self._sent: OrderedDict[int, list[SentItem]] = OrderedDict()
        self._takers: OrderedDict[int, Hashable] = OrderedDict()

    def add(self, item: object, sender: Context | None, queue_size: Callable[[], int] | None) -> SentItem:
        """Record an item that is about to be put, and return its record."""
        # The app may have emptied the queue without calling its methods, which leaves stale records here.
        has_too_many_stale = False
        if len(self._sent) > _MAX_STALE and queue_size is not None:
            has_too_many_stale = len(self._sent) > queue_size() + _MAX_STALE

        with self._lock:
            if has_too_many_stale and self._sent:
                self._sent.popitem(last=False)

            last_taker = self._takers.pop(id(item), None)
            sent_at = time.time_ns()
            is_given_back = last_taker is not None and last_taker == current_runner()
            sent = SentItem(item, sender, sent_at, is_given_back)
            self._sent.setdefault(id(item), []).append(sent)
        return sent

    def withdraw(self, sent: SentItem) -> None:
        """Forget an item that could not be put after all."""
        with self._lock:
            records = self._sent.pop(id(sent.item), ())
            others = [record for record in records if record is not sent]
            if others:
                self._sent[id(sent.item)] = others

    def take(self, item: object, runner: Hashable) -> SentItem | None:
        """Record that a thread or task has taken an item. Return the item's record, or None if it has none."""
        with self._lock:
            self._takers[id(item)] = runner
            if len(self._takers) > _MAX_TAKERS:
                self._takers.popitem(last=False)

            records = self._sent.get(id(item))
            if records is None:
                return None
            if len(records) == 1:
                del self._sent[id(item)]
            return records.pop(0)


class QueueRecord:
    """What we keep for one queue: where it was made, and its log once it has one."""

    log: QueueLog | None = None

    def __init__(self, origin: QueueOrigin) -> None:
        self.origin = origin

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # A copy of the queue gets `False` in place of a record.

    def ensure_log(self, queue: Any, context: Context) -> QueueLog | None:
        """Return the log, or None. It begins when the queue is first used in a context that has an owner."""
        if self.log is None and context and not _is_a_pool(queue) and has_owner(context):
            vars(self).setdefault("log", QueueLog())  # If two threads get here at once, they share one log.
        return self.log


def _is_a_pool(queue: Any) -> bool:
    """Return whether this is a stack of bounded size, in which urllib3, redis and others keep spare connections."""
    return isinstance(queue, _STACKS) and queue.maxsize > 0
