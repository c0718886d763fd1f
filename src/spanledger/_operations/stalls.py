"""Finds the reservations that will not end soon: those of streams that nobody reads, and of background responses."""

import time

from .._budgets import handing_off, waiting
from .._budgets.reservation import Reservation
from .._budgets.rules import BudgetCounter, ReservationLine
from .._budgets.turn_counters import is_in_a_store
from .._budgets.waiting import Holder
from .._core.budget import NOTHING, POSITIONS, Amounts
from .._support import LOCK
from .._support.event_loops import current_runner
from .model_call import ModelCall
from .progress import WAITING
from .state import open_operations

UNREAD_S = 2.0  # how long an app may pause between two chunks of a stream that it is reading
OWN_UNREAD_S = 0.1  # the same, where the stream's own thread or task is the one that would wait
QUEUED_S = 0.5  # how long the job of a call in flight may stay queued in asyncio's default executor


def waiting_for(call: ModelCall, counter: BudgetCounter) -> list[Holder]:
    """Return the calls on a counter that may not end before `call` does.

    These are the streams that its own thread or task is to read, and the calls that it was made inside.
    """
    runner = current_runner()
    around = _calls_around(call)
    holders = [holding.holder for holding in waiting.holdings_on(counter)]
    return [holder for holder in holders if holder.runner == runner or holder in around]


def blocks_for_good(call: ModelCall, asked: Reservation) -> bool:
    """Return whether a call would still lack room after every call that can end without it has ended."""
    for line in asked.blocked:
        stalled = _stalled_for(call, line.counter).plus(line.counter.stalled_elsewhere)
        stalled = stalled.plus(_held_by_waiting_clients(call, asked, line.counter))
        for limit in line.limits:
            index = POSITIONS[limit.dimension]
            if not (stalled[index] and asked.need.least[index]):
                continue
            ceiling = limit.max if line.wrapping_up else limit.soft_max
            if line.counter.used[index] + stalled[index] + asked.need.expected[index] > ceiling:
                return True
    return False


def hurry_pool_jobs(counter: BudgetCounter) -> None:
    """Start the jobs that calls in flight have long had queued, as waiting calls may be taking all of their pool."""
    for holding in waiting.holdings_on(counter):
        if holding.holder.pool_job:
            holding.holder.pool_job.hurry_after(QUEUED_S)


def tell_other_processes() -> None:
    """State in the store which of this process's reservations are stalled, so that no call elsewhere waits for them."""
    now = time.monotonic()
    with LOCK:
        one_for_each_counter = [next(iter(holdings.items())) for holdings in waiting.holders.values()]

    for line, holding in one_for_each_counter:
        if is_in_a_store(line.counter) and _update_stalled(line.counter, now):
            holding.store.refresh([ReservationLine(line.budget, line.counter, enforced=False)], lambda: None)


def _update_stalled(counter: BudgetCounter, now: float) -> bool:
    """Work out a counter's `stalled` anew, and return whether it has changed."""
    with LOCK:
        before = counter.stalled
        counter.stalled = NOTHING
        for holding in waiting.holdings_on(counter):
            is_stalled = holding.holder.stalled_for(now) >= UNREAD_S
            holding.holder.is_stated_as_stalled = is_stalled
            if is_stalled:
                counter.stalled = counter.stalled.plus(holding.reserved)
        return counter.stalled != before


def _stalled_for(call: ModelCall, counter: BudgetCounter) -> Amounts:
    """Return the part of this process's reservations that cannot end while `call` waits."""
    now = time.monotonic()
    runner = current_runner()
    around = _calls_around(call)

    stalled = NOTHING
    for holding in waiting.holdings_on(counter):
        holder = holding.holder
        allowed_pause_s = OWN_UNREAD_S if holder.runner == runner else UNREAD_S
        if holder in around or holder.stalled_for(now) >= allowed_pause_s:
            stalled = stalled.plus(holding.reserved)
    return stalled


def _held_by_waiting_clients(call: ModelCall, asked: Reservation, counter: BudgetCounter) -> Amounts:
    """Return what a gateway's clients have reserved for calls that cannot end before a call that waits here does."""
    if call.stand_in is None or call.stand_in.callers_call is None:
        return NOTHING

    store = call.runtime.store
    names = {handing_off.counter_name(applied) for applied in asked.budgets if applied.counter(store) is counter}
    calls = [operation for operation in list(open_operations) if isinstance(operation, ModelCall)]
    stand_ins = {each.stand_in for each in calls if each.stand_in is not None and each.progress.state is WAITING}

    held = NOTHING
    for stand_in in stand_ins:
        clients_call = stand_in.callers_call
        if clients_call is not None and not names.isdisjoint(clients_call.held):
            held = held.plus(Amounts(*clients_call.reserved))
    return held


def _calls_around(call: ModelCall) -> list[Holder]:
    return [node.progress for node in call.ancestors if isinstance(node, ModelCall)]
