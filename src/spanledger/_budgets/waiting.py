"""The calls of this process that wait for room on a counter, and those whose reservations they wait for."""

import bisect
import time
from operator import attrgetter
from typing import NamedTuple, Protocol

from .._core.budget import Amounts
from .._support import LOCK, Completion
from .._support.pool_jobs import PoolJob
from .rules import BudgetCounter, ReservationLine, not_negative
from .store import Store


class Holder(Protocol):
    """A call in flight, as the calls that wait for it see it."""

    ticket: int  # its place in the order of arrival
    runner: object  # the thread or task that is to read its stream, if it has one
    is_stated_as_stalled: bool  # whether its reservations are in their counters' `stalled`
    pool_job: PoolJob | None  # one that it may be waiting for

    def stalled_for(self, now: float) -> float:
        """Return for how many seconds it has not come nearer to its end because of the app."""


class Holding(NamedTuple):
    """One call's reservation on one counter."""

    holder: Holder
    reserved: Amounts
    store: Store


class Waiter:
    """One call's place in a queue. It is in one queue at most."""

    def __init__(self, ticket: int) -> None:
        self.ticket = ticket
        self.woken: Completion[None] = Completion()
        self.queue: Queue | None = None

    @property
    def is_first(self) -> bool:
        with LOCK:
            return self.queue is not None and self.queue.waiters[0] is self

    def join(self, counter: BudgetCounter, dimension: str) -> "Queue":
        """Move to this counter's queue, behind those that arrived earlier."""
        if self.queue is not None and self.queue.counter is counter:
            return self.queue
        self.leave(served=False)
        with LOCK:
            queue = queues.get(counter) or Queue(counter, dimension)
            self.queue = queue
            bisect.insort(queue.waiters, self, key=attrgetter("ticket"))
            queues[counter] = queue
            return queue

    def leave(self, *, served: bool) -> None:
        """Leave the queue, and wake the next. A call that only gave up has not moved the queue."""
        with LOCK:
            queue = self.queue
            if queue is None:
                return
            was_first = queue.waiters[:1] == [self]
            if self in queue.waiters:
                queue.waiters.remove(self)
            if not queue.waiters:
                queues.pop(queue.counter, None)
            if served:
                queue.moved_at = time.monotonic()
            self.queue = None
        if was_first:
            wake_first(queue.counter)


class Queue:
    """The calls that wait for room on one counter, in order of arrival. Only the first asks the store."""

    def __init__(self, counter: BudgetCounter, dimension: str) -> None:
        self.counter = counter
        self.dimension = dimension  # of the limit that is short of room
        self.waiters: list[Waiter] = []
        self.moved_at = time.monotonic()
        self._used = counter.used.metered()

    def note_spend(self, now: float) -> None:
        """Count it as a move when a call has ended, as the calls of other processes are ahead of these too."""
        used = self.counter.used.metered()
        if used != self._used:
            self._used = used
            self.moved_at = now


queues: dict[BudgetCounter, Queue] = {}
"""A queue goes with its last waiter."""
holders: dict[BudgetCounter, dict[ReservationLine, Holding]] = {}
"""An entry goes when its reservation is settled."""


def queue_ahead(counter: BudgetCounter, ticket: int) -> Queue | None:
    """Return the counter's queue if a call in it arrived before this ticket's."""
    with LOCK:
        queue = queues.get(counter)
        return queue if queue and queue.waiters and queue.waiters[0].ticket < ticket else None


def wake_first(counter: BudgetCounter) -> None:
    with LOCK:
        queue = queues.get(counter)
        first = queue.waiters[0] if queue and queue.waiters else None
    if first:
        first.woken.set(None)


def hold(line: ReservationLine, holding: Holding) -> None:
    """Record who holds a line's reservation. The caller has the lock."""
    holders.setdefault(line.counter, {})[line] = holding


def release(line: ReservationLine) -> None:
    """Forget who held a line's reservation. The caller has the lock."""
    counter = line.counter
    held = holders.get(counter, {})
    holding = held.pop(line, None)
    if not held:
        holders.pop(counter, None)
    if holding and holding.holder.is_stated_as_stalled:
        counter.stalled = not_negative(counter.stalled.minus(holding.reserved))


def holdings_on(counter: BudgetCounter) -> list[Holding]:
    with LOCK:
        return list(holders.get(counter, {}).values())


def after_fork() -> None:
    queues.clear()
    holders.clear()
