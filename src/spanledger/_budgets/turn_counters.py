"""The counters of budgets per turn. Each is kept by its turn, until the turn hands work to another process."""

import math
import secrets
from collections import deque
from collections.abc import Iterable
from weakref import WeakValueDictionary

from .._core.budget import NOTHING, Amounts
from .._support import LOCK
from .records import CounterId
from .rules import BudgetCounter, not_negative
from .shared.copies import SharedCounter
from .store import INTERNAL_PREFIX

_NAME_IN_STORE = f"{INTERNAL_PREFIX}turn"
_MAX_RECENT = 256

# A process has one copy of each stored counter, and so is one writer to it, however many jobs it does for that turn.
_stored: WeakValueDictionary[str, "TurnCounter"] = WeakValueDictionary()
_recent: deque["TurnCounter"] = deque(maxlen=_MAX_RECENT)  # keeps callers' counters alive between two jobs


class TurnCounter(SharedCounter):
    """The counter of one budget in one turn. It moves to the store in place, so calls in flight keep their counter.

    Attributes:
        is_stored: Whether the counter is in the store. Until then it has none of a `SharedCounter`'s own attributes.
    """

    __slots__ = ("__weakref__", "_store_key", "_taken_over", "is_stored")

    def __init__(self, store_key: str | None = None) -> None:
        BudgetCounter.__init__(self)  # Most turns hand nothing off, and do not pay for the rest.
        self.is_stored = False
        self._store_key = store_key
        self._taken_over: dict[str, Amounts] | None = None  # what `go_on_from` has added, by the earlier counter's key

    @property
    def store_key(self) -> str:
        """The random key that the counter has in the store, or will have there."""
        with LOCK:
            if self._store_key is None:
                self._store_key = secrets.token_hex(16)
            return self._store_key

    def go_on_from(self, store_key: str, used: Amounts, alerted: Iterable[str]) -> None:
        """Add what the counter of a paused part of this run had used, unless that is in this counter already."""
        with LOCK:
            if store_key == self._store_key:
                return
            taken_over = self._taken_over or {}
            more = not_negative(used.minus(taken_over.get(store_key, NOTHING)))
            self._taken_over = {**taken_over, store_key: taken_over.get(store_key, NOTHING).plus(more)}
            self.used = self.used.plus(more)
            self.alerted.update(alerted)

    def move_to_store(self) -> None:
        """Have the store judge all work from now on. The caller then publishes what has been spent so far."""
        with LOCK:
            if self.is_stored:
                return
            # Like the counter of a trace, it expires when it has been idle for some hours.
            self.become_a_writer(CounterId(_NAME_IN_STORE, "trace", None, 0, self.store_key))
            self.kept_until = math.inf
            self.is_stored = True
            _stored[self.store_key] = self


def callers_counter(store_key: str) -> TurnCounter:
    """Return this process's copy of a counter that a caller has moved to the store."""
    with LOCK:
        counter = _stored.get(store_key)
        if counter is None:
            counter = TurnCounter(store_key)
            counter.known = False
            counter.move_to_store()
            _recent.append(counter)
        return counter


def after_fork() -> None:
    """Make each copy a writer of its own in a forked child, for which all spend so far was spent elsewhere."""
    for counter in list(_stored.values()):
        counter.become_a_writer(counter.id)
        counter.spent_elsewhere = counter.used
        counter.reserved = NOTHING
        counter.stalled = NOTHING


def is_in_a_store(counter: BudgetCounter) -> bool:
    """Return whether a store keeps the counter, as it does all but those of turns that have handed nothing off."""
    return type(counter) is not TurnCounter or counter.is_stored
