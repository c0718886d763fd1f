"""The record of who has sent each item in a queue."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

from opentelemetry.context import Context

from .._support.event_loops import current_runner
from .._support.lock import RLock
from .workers import SentItem

_MAX_TAKERS = 256
_MAX_STALE = 1024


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
