"""The record of who has sent each item in a queue."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable

from opentelemetry.context import Context

from .._support.event_loops import current_runner
from .._support.lock import RLock
from .workers import Sent

_MAX_LENT = 256
_MAX_STALE = 1024


class QueueLog:
    """Who has sent the items that are in one queue."""

    def __init__(self) -> None:
        self._lock = RLock()  # not the shared one, whose holder may be waiting to log through a queue
        self._sent: OrderedDict[int, list[Sent]] = OrderedDict()  # by id; one object can be in a queue several times
        self._lent: OrderedDict[int, Hashable] = OrderedDict()  # who took each of the latest items

    def add(self, item: object, sender: Context | None, size: Callable[[], int] | None) -> Sent:
        # The app may have emptied the queue behind the back of its methods.
        has_stale = len(self._sent) > _MAX_STALE and size is not None and len(self._sent) > size() + _MAX_STALE
        with self._lock:
            if has_stale and self._sent:
                self._sent.popitem(last=False)
            taker = self._lent.pop(id(item), None)
            sent = Sent(item, sender, time.time_ns(), taker is not None and taker == current_runner())
            self._sent.setdefault(id(item), []).append(sent)
        return sent

    def withdraw(self, sent: Sent) -> None:
        with self._lock:
            others = [each for each in self._sent.pop(id(sent.item), ()) if each is not sent]
            if others:
                self._sent[id(sent.item)] = others

    def take(self, item: object, runner: Hashable) -> Sent | None:
        with self._lock:
            self._lent[id(item)] = runner
            if len(self._lent) > _MAX_LENT:
                self._lent.popitem(last=False)
            waiting = self._sent.get(id(item))
            if waiting is None:
                return None
            if len(waiting) == 1:
                del self._sent[id(item)]
            return waiting.pop(0)
