"""Tracks this process's calls that wait for room on a counter, and the calls whose reservations they wait for."""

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
    """A call in flight that holds a reservation, as the calls that wait for it see it."""

    ticket: int  # its place in the order of arrival
    runner: object  # the thread or task that is to read its stream, if it has a stream
    is_stated_as_stalled: bool  # whether its reservations are counted in their counters' `stalled`
    pool_job: PoolJob | None  # a job in a thread pool that it may be waiting for

    def stalled_for(self, now: float) -> float:
        """Return for how many seconds the app has kept the call from coming nearer to its end."""


class Holding(NamedTuple):
    """One call's reservation on one counter."""

    holder: Holder
    reserved: Amounts
    store: Store


class Waiter:
    """A call that waits for room. It is in one queue at most, where its ticket gives its place."""

    def __init__(self, ticket: int) -> None:
        self.ticket = ticket
        self.woken: Completion[None] = Completion()  # is completed when the call should ask for room again
        self.queue: Queue | None = None

    @property
    def is_first(self) -> bool:
        with LOCK:
            return self.queue is not None and self.queue.waiters[0] is self

    def join(self, counter: BudgetCounter, dimension: str) -> "Queue":
        """Move to a counter's queue, behind the calls that arrived earlier, and return that queue.

        `woken` is renewed, so that only a later wake-up completes it.
        """
        self.woken = Completion()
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
        """Leave the queue, and wake the next call if this one was first.

        The queue counts as having moved only if the call was `served`, and not if it gave up.
        """
        with LOCK:
            queue = self.queue
            if queue is None:
                return

            was_first = bool(queue.waiters) and queue.waiters[0] is self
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
        """Count the queue as having moved if the counter's spend has changed, which shows that some call has ended.

        That call may be another process's, and those are ahead of these waiters too.
        """
        used = self.counter.used.metered()
        if used != self._used:
            self._used = used
            self.moved_at = now


queues: dict[BudgetCounter, Queue] = {}
"""The queue of each counter that calls are waiting for. A queue is removed when its last waiter leaves."""
holders: dict[BudgetCounter, dict[ReservationLine, Holding]] = {}
"""The reservations that are held on each counter. An entry is removed when its reservation is settled."""


def queue_ahead(counter: BudgetCounter, ticket: int) -> Queue | None:
    """Return the counter's queue if a call in it arrived before the call with this ticket, or else None."""
    with LOCK:
        queue = queues.get(counter)
        if queue and queue.waiters and queue.waiters[0].ticket < ticket:
            return queue
        return None


def wake_first(counter: BudgetCounter) -> None:
    """Wake the first call that waits for room on a counter, if there is one."""
    with LOCK:
        queue = queues.get(counter)
        if queue is None or not queue.waiters:
            return
        first = queue.waiters[0]
    first.woken.set(None)


def hold(line: ReservationLine, holding: Holding) -> None:
    """Record who holds a line's reservation. The caller holds the process lock."""
    holders.setdefault(line.counter, {})[line] = holding


def release(line: ReservationLine) -> None:
    """Forget who held a line's reservation. The caller holds the process lock."""
    counter = line.counter
    holdings = holders.get(counter, {})
    holding = holdings.pop(line, None)
    if not holdings:
        holders.pop(counter, None)
    if holding and holding.holder.is_stated_as_stalled:
        counter.stalled = not_negative(counter.stalled.minus(holding.reserved))


def holdings_on(counter: BudgetCounter) -> list[Holding]:
    """Return the reservations that this process's calls in flight hold on a counter."""
    with LOCK:
        return list(holders.get(counter, {}).values())


def after_fork() -> None:
    """Forget the parent's calls. This is called in the child process after a fork."""
    queues.clear()
    holders.clear()
