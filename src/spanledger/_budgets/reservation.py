"""One operation's reservation on its budgets: asked for before it begins, and settled however it ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import context as otel_context

from .._core.budget import METERED, NOTHING, Amounts, shown
from .._core.errors import BudgetExhausted
from .._core.outcome import amount, of_refusal, used_of
from .._core.report import BudgetUse
from .._support.event_loops import current_task
from .._support.lock import LOCK
from .._support.worker import Completion
from . import rules
from .memory_store import STORE_TIMEOUT_S
from .resolve import USING_STORE, AppliedBudget
from .rules import Denial, ReservationLine

if TYPE_CHECKING:
    from .._runtime.operation import Operation

WRAPPING_UP = otel_context.create_key("spanledger.wrapping_up")


class Refusal(NamedTuple):
    use: BudgetUse
    denial: Denial
    until: float | None  # the end of the budget's window
    expected: int  # what the first refused call was expected to use of the limit

    def error(self) -> BudgetExhausted:
        use = self.use
        why = {
            "spent": "has no room for it",
            "reserved": "has the rest reserved for calls in flight",
            "outage": "cannot reach its store",
        }[self.denial.cause]
        message = (
            f"refused: budget {use.name!r} {why} ({use.dimension}: used {used_of(use.used, use.max, use.dimension)})"
        )
        if self.denial.cause == "spent" and use.left and self.expected and self.denial.limit.dimension < METERED:
            # Without this, a refusal with nothing used yet looks like a mistake.
            need = amount(shown(self.denial.limit.dimension, self.expected), use.dimension)
            message += f". A call needed {need}, by its prompt and its output cap"
        return BudgetExhausted(
            message, budget=use.name, per=use.per, key=use.key, dimension=use.dimension, used=use.used, max=use.max
        )


class Reservation:
    """Budgets per turn answer at once. The store's may answer later: then `ready` says when.

    An operation keeps its hold before it calls `reserve`, so that it can settle whatever an interrupt has left.
    """

    ready: Completion | None = None
    refusal: Refusal | None = None
    _spent: Amounts | None = None

    def __init__(self, operation: Operation, requested: Amounts) -> None:
        self._operation, self.requested, self._store = operation, requested, operation.runtime.store
        self._claims: dict[ReservationLine, AppliedBudget] = {}
        self._local: list[ReservationLine] = []
        self._shared: list[ReservationLine] = []

    def reserve(self, scopes: Sequence[AppliedBudget], *, enforce: bool) -> None:
        operation, requested = self._operation, self.requested
        wrapping_up = bool(operation.site.context.get(WRAPPING_UP))
        if enforce and not wrapping_up and self._refused_before():
            return
        for scope in scopes:
            enforced = enforce and scope.enforced and scope.budget.action == "stop"
            with USING_STORE:
                counter = scope.tally()
                if all(line.counter is not counter for line in self._claims):  # Two keys can share the overflow.
                    self._claims[ReservationLine(scope.budget, counter, enforced=enforced, wrapping_up=wrapping_up)] = (
                        scope
                    )
        self._local = [line for line, scope in self._claims.items() if scope.own_tally]
        self._shared = [line for line, scope in self._claims.items() if not scope.own_tally]
        with LOCK:
            granted = rules.reserve(self._local, requested)
        if granted and self._shared:
            with USING_STORE:
                self.ready = self._store.submit(self._reserve_shared)
                return
        self._conclude()

    def settle(self, spent: Amounts) -> None:
        self._spent = spent
        if self._settle() and (published := self._store.submit(self._publish)) and current_task() is None:
            published.wait(STORE_TIMEOUT_S)  # Not for ever: a signal handler may be here with the lock held.

    def _refused_before(self) -> bool:
        for scope in self._operation.scopes:
            refusal = scope.owner.refusals.get(scope.identity) if scope.enforced else None
            # An inferred turn has no end that the app controls, so there a refusal lasts only for its window.
            if refusal and scope.owner.inferred and refusal.until and refusal.until <= self._store.clock():
                scope.owner.forgive(scope.identity)
            elif refusal and not rules.is_free(refusal.denial.limit, self.requested):
                self._refuse(scope, refusal)
                return True
        return False

    def _reserve_shared(self) -> None:
        with USING_STORE:
            if not self._store.reserve(self._shared, self.requested):
                with LOCK:
                    rules.settle(self._local, NOTHING)
        self._conclude()
        if self._settle():  # Its caller did not wait for the store, and has ended.
            self._publish()

    def _conclude(self) -> None:
        for line, scope in self._claims.items():
            if line.denial:
                if scope.own_tally and line.denial.cause == "reserved":
                    line.denial = line.denial._replace(cause="spent")  # The reservations are the turn's own.
                limit, cause = line.denial
                window_end = line.counter.expires if scope.budget.window else None
                until = window_end if cause == "spent" else self._store.clock()
                use = scope.use(limit, line.counter.used[limit.dimension])
                self._refuse(scope, Refusal(use, line.denial, until, self.requested[limit.dimension]))
        with LOCK:
            rules.review(self._local)
        self._note_passed()
        self._alert(list(self._claims))

    def _refuse(self, scope: AppliedBudget, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        scope.owner.refusals.setdefault(scope.identity, refusal)
        self._operation.stop_turns(of_refusal(refusal.error()), scope.owner)
        if refusal.denial.cause == "spent":
            self._operation.exhaust()

    def _settle(self) -> bool:
        """True if the store has yet to hear of it."""
        with LOCK:
            taken = [line for line in self._claims if line.taken is not None]
            if self._spent is None or not taken:
                return False
            rules.settle(taken, self._spent)
            rules.review(self._local)
        self._note_passed()
        self._alert(self._local)
        return any(line in self._shared for line in taken)

    def _publish(self) -> None:
        with USING_STORE:
            self._store.publish(self._shared)
        self._note_passed()
        self._alert(self._shared)

    def _note_passed(self) -> None:
        if any(c.counter.used[limit.dimension] > limit.max for c in self._claims for limit in c.budget._limits):
            self._operation.exhaust()

    def _alert(self, lines: Sequence[ReservationLine]) -> None:
        for line in lines:
            while line.alerts:
                state, limit, used = line.alerts.pop(0)
                self._operation.alert(state, self._claims[line].use(limit, used))
