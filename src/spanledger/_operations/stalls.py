"""Finds the reservations that will not end soon: those of streams that nobody reads, and of background responses."""

import time

from .._budgets import waiting
from .._budgets.reservation import Reservation
from .._budgets.rules import BudgetCounter, ReservationLine
from .._budgets.waiting import Holder
from .._core.budget import NOTHING, POSITIONS, Amounts
from .._support import LOCK
from .._support.event_loops import current_runner
from .model_call import ModelCall

UNREAD_S = 2.0  # how long an app may pause between two chunks of a stream that it is reading
OWN_UNREAD_S = 0.1  # the same where the stream's own thread or task is the one that would wait
QUEUED_S = 0.5


def waiting_for(call: ModelCall, counter: BudgetCounter) -> list[Holder]:
    """Return the calls on a counter that may not end before this one: its own streams, and the calls around it."""
    runner = current_runner()
    around = _calls_around(call)
    holders = (holding.holder for holding in waiting.holdings_on(counter))
    return [holder for holder in holders if holder.runner == runner or holder in around]


def blocks_for_good(call: ModelCall, asked: Reservation) -> bool:
    """Return whether a call would still lack room when all the calls that can end without it have ended."""
    for line in asked.blocked:
        stalled = _stalled_for(call, line.counter).plus(line.counter.stalled_elsewhere)
        for limit in line.limits:
            at = POSITIONS[limit.dimension]
            ceiling = limit.max if line.wrapping_up else limit.soft_max
            needed = line.counter.used[at] + stalled[at] + asked.need.expected[at]
            if stalled[at] and asked.need.least[at] and needed > ceiling:
                return True
    return False


def hurry_pool_jobs(counter: BudgetCounter) -> None:
    """Start the jobs that calls in flight have long had queued, as waiting calls may be taking all of their pool."""
    for holder, _, _ in waiting.holdings_on(counter):
        if holder.pool_job:
            holder.pool_job.hurry_after(QUEUED_S)


def tell_other_processes() -> None:
    """State in the store which of this process's reservations are stalled, so that no call elsewhere waits for them."""
    now = time.monotonic()
    with LOCK:
        one_for_each_counter = [next(iter(held.items())) for held in waiting.holders.values()]
    for line, (_, _, store) in one_for_each_counter:
        if line.budget.per != "turn" and _update_stalled(line.counter, now):
            store.refresh([ReservationLine(line.budget, line.counter, enforced=False)], lambda: None)


def _update_stalled(counter: BudgetCounter, now: float) -> bool:
    """Work out a counter's `stalled` anew, and return whether it has changed."""
    with LOCK:
        before = counter.stalled
        counter.stalled = NOTHING
        for holder, reserved, _ in waiting.holdings_on(counter):
            holder.is_stated_as_stalled = holder.stalled_for(now) >= UNREAD_S
            if holder.is_stated_as_stalled:
                counter.stalled = counter.stalled.plus(reserved)
        return counter.stalled != before


def _stalled_for(call: ModelCall, counter: BudgetCounter) -> Amounts:
    """Return the part of this process's reservations that cannot end while this call waits."""
    now = time.monotonic()
    runner = current_runner()
    around = _calls_around(call)
    stalled = NOTHING
    for holder, reserved, _ in waiting.holdings_on(counter):
        unread_s = OWN_UNREAD_S if holder.runner == runner else UNREAD_S
        if holder in around or holder.stalled_for(now) >= unread_s:
            stalled = stalled.plus(reserved)
    return stalled


def _calls_around(call: ModelCall) -> list[Holder]:
    return [node.progress for node in call.ancestors if isinstance(node, ModelCall)]
