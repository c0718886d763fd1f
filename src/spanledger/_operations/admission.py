"""Decides whether a model call or a tool is admitted, waits or is refused.

A tool asks its budgets once. A model call that is blocked only by other calls' reservations waits for those to end,
holds nothing meanwhile, and then asks again.
"""

import itertools
import math
import random
import time
from collections.abc import Generator, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from .._budgets import markers, waiting
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._budgets.waiting import Waiter
from .._core.budget import NOTHING, Need
from .._core.errors import Cause
from .._core.metering import LARGE_CAP
from .._support import contained
from .._support.event_loops import Pause, current_runner, is_loop_running
from .._support.timeouts import read_timeout_seconds
from . import stalls, state
from .budgeted import BudgetedOperation
from .model_call import ModelCall

FIRST_POLL_S = 0.02
LONGEST_POLL_S = 0.25
MAX_PAUSE_S = 3600  # `max_wait` may be of any size, but a lock's timeout may not.
GUESS_KEPT = 0.75  # A call that has waited expects at least this share of the longest reply that is reserved.

CHECKING = contained("check a budget")

_tickets = itertools.count(1)
_jitter = random.SystemRandom()  # It leaves the app's random numbers alone, and differs in forked workers.


def pauses(operation: BudgetedOperation, *, is_async: bool) -> Iterator[Pause]:
    """Put an operation to its budgets, and yield each wait that this takes. `operation.admit()` then has the answer.

    The caller does the waiting, so that sync and async calls share this code.
    """
    with CHECKING:
        if isinstance(operation, ModelCall):
            budgets = operation.selected_budgets()
            if budgets:
                yield from _CallAdmission(operation, budgets, is_async=is_async).pauses()
        else:
            for answer in operation.reserve():
                yield Pause(answer)

        announced = operation.announce_refusal()
        if announced:
            yield Pause(announced)


class Action(Enum):
    """What becomes of a model call after the budgets have answered it."""

    ADMIT = auto()
    WAIT = auto()
    SKIP_THE_QUEUE = auto()  # The call cannot wait for its place in the queue, so it is judged at once.
    REFUSE = auto()


class Obstacle(NamedTuple):
    """How things stand for a model call that only other calls keep back."""

    is_queue: bool  # The call is behind earlier ones, or `_least_guess` may have raised its need because of them.
    is_stalled: bool  # The reservations in its way will not end while it waits.
    blocks_a_loop: bool  # It is a sync call on a running event loop.
    patience_s: float  # how long it may still wait for the queue to move
    timeout_s: float  # how long its client would still wait


def decide(refused: bool, obstacle: Obstacle | None) -> tuple[Action, str]:
    """Return what is to become of a model call, and if it cannot wait, the reason that its refusal would give."""
    if refused:
        return Action.REFUSE, ""
    if obstacle is None:
        return Action.ADMIT, ""

    if obstacle.blocks_a_loop:
        reason = "A sync call cannot wait on a running event loop: make it with an async client, or in a thread"
    elif obstacle.is_stalled:
        reason = "Waiting would not help: read or close the open streams, and poll background responses to their end"
    elif obstacle.patience_s <= 0:
        reason = "They did not end in time: to wait longer, raise max_wait (SPANLEDGER_MAX_WAIT)"
    elif obstacle.timeout_s <= 0:
        reason = "They did not end in time: to wait longer, raise the client's timeout"
    else:
        return Action.WAIT, ""

    if obstacle.is_queue:
        return Action.SKIP_THE_QUEUE, reason
    return Action.REFUSE, reason


class _CallAdmission:
    """One model call on its way through its budgets: it asks, waits and asks again until `decide` ends that."""

    _waiter: Waiter | None = None  # the call's place in a queue, once it has been blocked
    _waiting_since = 0.0
    _has_waited = False
    _poll_s = FIRST_POLL_S
    _keeps_to_the_queue = True

    def __init__(self, call: ModelCall, budgets: Sequence[AppliedBudget], *, is_async: bool) -> None:
        self._call = call
        self._budgets = budgets
        self._forecast = call.forecast_for(budgets)
        self._is_async = is_async
        self._ticket = next(_tickets)  # its place in the order of arrival

    def pauses(self) -> Iterator[Pause]:
        """Yield each wait. Afterwards the call has a reservation, which is either granted or refused."""
        action = None
        try:
            while action is not Action.ADMIT and action is not Action.REFUSE:
                asked = yield from self._ask()
                obstacle = self._join_queue(asked) if asked.blocked else None
                action, reason = decide(asked.refusal is not None, obstacle)
                if action is Action.ADMIT:
                    self._hold(asked)
                    return

                self._forecast.end_trial()
                self._keeps_to_the_queue = action is Action.WAIT
                if obstacle and action is Action.WAIT:
                    yield self._pause(obstacle)
                elif obstacle and action is Action.REFUSE:
                    self._give_up(asked, reason)
        finally:
            if self._waiter:
                self._waiter.leave(served=action is Action.ADMIT)
            if self._has_waited:
                self._call.waited_s += time.monotonic() - self._waiting_since

    def _ask(self) -> Generator[Pause, None, Reservation]:
        """Ask for room once, and return the reservation, which is granted, refused or blocked."""
        call = self._call
        forecast = self._forecast
        if call.runtime.settings.budget_problems:
            return self._refuse_for_bad_settings()

        forecast.least_guess = self._least_guess()
        need = forecast.need(call.calls_to_count)
        if forecast.blind_limit and forecast.needs_trial() and not forecast.trial:
            in_the_way = yield from self._ask_for_trial(forecast.blind_limit)
            if in_the_way:
                return in_the_way
            need = forecast.need(call.calls_to_count)  # An earlier trial may have shown the price.
        if forecast.blind_limit and not forecast.trial:
            return self._refuse(forecast.blind_limit, "unpriced", forecast.how_to_price())

        reservation = Reservation(self._budgets, call.runtime.store, need, forecast.basis)
        answer = call.ask(reservation, may_wait=True, ticket=self._place_in_queue())
        if answer:
            yield Pause(answer)
            call.apply_pending()
        return reservation

    def _ask_for_trial(self, limit: AppliedBudget) -> Generator[Pause, None, Reservation | None]:
        """Ask to be the one call that goes first to show its model's price.

        Returns the reservation that blocks or refuses the call, or None if the call may go on to its budgets.
        """
        forecast = self._forecast
        trial = markers.price_trial(forecast.trial_name(), limit.budget, self._call.runtime.store)
        forecast.trial = trial
        answer = trial.reserve(enforce=True, may_wait=True, ticket=self._place_in_queue()).pending
        if answer:
            yield Pause(answer)
        if trial.refusal is None and not trial.blocked:
            return None

        forecast.trial = None
        if trial.refusal is None:  # Another call's trial is in flight.
            return trial
        if trial.refusal.cause == "outage":
            return self._refuse(limit, "outage")
        forecast.learn_price(markers.finding_of(trial))  # The trial is over, and the store has its result.
        return None

    def _hold(self, reservation: Reservation) -> None:
        """Let later calls see who holds the granted reservation, so that they can tell whether to wait for it."""
        progress = self._call.progress
        progress.ticket = self._ticket
        if self._call.request.stream:
            progress.runner = current_runner()
        reservation.held_by(progress)
        if self._forecast.trial:
            self._forecast.trial.held_by(progress)

    def _give_up(self, blocked: Reservation, reason: str) -> None:
        """Refuse a blocked call that cannot wait any longer."""
        limit = self._forecast.blind_limit
        if blocked is self._call.reservation or limit is None:
            self._call.apply(blocked.give_up(reason))
        else:
            on_trial = "Another call is in flight to show what this model costs, and this one cannot wait for it"
            self._refuse(limit, "unpriced", f"{on_trial}. {self._forecast.how_to_price()}")

    def _refuse_for_bad_settings(self) -> Reservation:
        stand_in = next(applied for applied in self._budgets if applied.budget is state.MALFORMED)
        problems = "; ".join(self._call.runtime.settings.budget_problems)
        return self._refuse(stand_in, "bad_settings", f"Mend them, and start the app again: {problems}")

    def _refuse(self, applied: AppliedBudget, cause: Cause, detail: str = "") -> Reservation:
        """Refuse the call in the name of a budget, for a cause that no counter shows."""
        call = self._call
        reservation = Reservation(self._budgets, call.runtime.store, Need(NOTHING, NOTHING))
        call.reservation = reservation
        call.apply(reservation.refuse(applied, cause, detail))
        return reservation

    def _least_guess(self) -> int:
        """Return the least output to expect of a call that has waited, going by the calls that are still in flight.

        Short replies end first. Their average alone would let a whole burst go before one long reply had been seen.
        """
        if self._waiter is None or self._waiter.queue is None or not self._keeps_to_the_queue:
            return 0
        holdings = waiting.holdings_on(self._waiter.queue.counter)
        longest = max((holding.reserved.output_tokens for holding in holdings), default=0)
        return int(min(longest, LARGE_CAP) * GUESS_KEPT)

    def _place_in_queue(self) -> int | None:
        return self._ticket if self._keeps_to_the_queue else None

    def _join_queue(self, asked: Reservation) -> Obstacle:
        """Put the call in the queue of the first counter that blocks it, and return how things stand there."""
        call = self._call
        now = time.monotonic()
        line = asked.blocked[0]
        assert line.denial is not None

        if self._waiter is None:
            # If a call in flight is waiting for this one, this one must not queue behind those that wait for that call.
            for holder in stalls.waiting_for(call, line.counter):
                self._ticket = min(self._ticket, holder.ticket)
            self._waiter = Waiter(self._ticket)
            self._waiting_since = now
        queue = self._waiter.join(line.counter, line.denial.limit.dimension)
        queue.note_spend(now)

        patience_s = 0.0
        if call.open:
            last_moved_at = max(queue.moved_at, self._waiting_since)
            patience_s = last_moved_at + call.runtime.settings.max_wait - now
        clients_timeout_s = read_timeout_seconds(call.request.timeout) or math.inf
        return Obstacle(
            is_queue=asked.is_queued or self._forecast.least_guess > 0,
            is_stalled=not asked.is_queued and stalls.blocks_for_good(call, asked),
            blocks_a_loop=not self._is_async and is_loop_running(),
            patience_s=patience_s,
            timeout_s=self._waiting_since + clients_timeout_s - now,
        )

    def _pause(self, obstacle: Obstacle) -> Pause:
        """Return the call's next wait. The first in a queue also polls, as no call in another process can wake it."""
        waiter = self._waiter
        assert waiter is not None
        self._has_waited = True

        seconds = min(obstacle.patience_s, obstacle.timeout_s, MAX_PAUSE_S)
        if waiter.queue and waiter.is_first:
            stalls.hurry_pool_jobs(waiter.queue.counter)
            seconds = min(seconds, self._poll_s * _jitter.uniform(0.5, 1.5))
            self._poll_s = min(2 * self._poll_s, LONGEST_POLL_S)
        return Pause(waiter.woken, seconds)
