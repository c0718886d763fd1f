"""One operation's reservation on its budgets: asked for before it begins, and settled however it ends."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import context as otel_context

from .._core import tally as rules
from .._core.budget import NOTHING, Amounts
from .._core.errors import BudgetExhausted
from .._core.faults import contained
from .._core.lock import LOCK
from .._core.outcome import of_refusal, used_of
from .._core.report import BudgetUse
from .._core.tally import Claim, Denial
from .scopes import Scope

if TYPE_CHECKING:
    from .operation import Operation

WRAPPING_UP = otel_context.create_key("spanledger.wrapping_up")

_USING_STORE = contained("use the budget store")


class Refusal(NamedTuple):
    use: BudgetUse
    denial: Denial
    until: float | None  # the end of the budget's window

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
        return BudgetExhausted(
            message, budget=use.name, per=use.per, key=use.key, dimension=use.dimension, used=use.used, max=use.max
        )


class Hold:
    """Budgets per turn answer at once. The store's may answer later: then `ready` is the future to wait for."""

    ready: Future[None] | None = None
    refusal: Refusal | None = None

    def __init__(self, operation: Operation, scopes: Sequence[Scope], want: Amounts, *, enforce: bool) -> None:
        self._operation, self._want, self._store = operation, want, operation.runtime.store
        self._claims: dict[Claim, Scope] = {}
        self._taken: list[Claim] = []
        wrapping_up = bool(operation.site.context.get(WRAPPING_UP))
        if enforce and not wrapping_up and self._refused_before():
            return
        for scope in scopes:
            enforced = enforce and scope.enforced and scope.budget.action == "stop"
            self._claims[Claim(scope.budget, scope.tally(), enforced=enforced, wrapping_up=wrapping_up)] = scope
        self._local = [claim for claim, scope in self._claims.items() if scope.own_tally]
        self._shared = [claim for claim, scope in self._claims.items() if not scope.own_tally]
        with LOCK:
            granted = rules.reserve(self._local, want)
        if granted:
            self._taken += self._local
        if granted and self._shared:
            self.ready = self._store.submit(self._reserve_shared)
        else:
            self._conclude()

    def settle(self, spent: Amounts) -> None:
        if self.ready is not None and not self.ready.done():
            self._store.submit(partial(self._settle, spent))  # It was cancelled while it waited for the store.
        elif (published := self._settle(spent)) is not None and running_loop() is None:
            published.result()

    def _refused_before(self) -> bool:
        for scope in self._operation.scopes:
            refusal = scope.owner.refusals.get(scope.identity) if scope.enforced else None
            # An inferred turn has no end that the app controls, so there a refusal lasts only for its window.
            if refusal and scope.owner.inferred and refusal.until and refusal.until <= time.time():
                scope.owner.forgive(scope.identity)
            elif refusal:
                self._refuse(scope, refusal)
                return True
        return False

    def _reserve_shared(self) -> None:
        with _USING_STORE:
            if self._store.reserve(self._shared, self._want):
                self._taken += self._shared
            else:
                with LOCK:
                    rules.settle(self._taken, self._want, NOTHING)
                self._taken = []
        self._conclude()

    def _conclude(self) -> None:
        for claim, scope in self._claims.items():
            if claim.denial:
                if scope.own_tally and claim.denial.cause == "reserved":
                    claim.denial = claim.denial._replace(cause="spent")  # The reservations are the turn's own.
                limit, cause = claim.denial
                until = claim.tally.expires if scope.budget.window else None
                use = scope.use(limit, claim.tally.used[limit.dimension])
                self._refuse(scope, Refusal(use, claim.denial, until if cause == "spent" else time.time()))
        with LOCK:
            rules.review(self._local)
        self._note_passed()
        self._alert(list(self._claims))

    def _refuse(self, scope: Scope, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        scope.owner.refusals.setdefault(scope.identity, refusal)
        self._operation.stop_turns(of_refusal(refusal.error()), scope.owner)
        if refusal.denial.cause == "spent":
            self._operation.exhaust()

    def _settle(self, spent: Amounts) -> Future[None] | None:
        with LOCK:
            taken, self._taken = self._taken, []
            if not taken:
                return None
            rules.settle(taken, self._want, spent)
            rules.review(self._local)
        self._note_passed()
        self._alert(self._local)
        return self._store.submit(self._publish) if len(taken) > len(self._local) else None

    def _publish(self) -> None:
        with _USING_STORE:
            self._store.publish(self._shared)
        self._note_passed()
        self._alert(self._shared)

    def _note_passed(self) -> None:
        if any(c.tally.used[limit.dimension] > limit.max for c in self._claims for limit in c.budget._limits):
            self._operation.exhaust()

    def _alert(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            while claim.alerts:
                state, limit, used = claim.alerts.pop(0)
                self._operation.alert(state, self._claims[claim].use(limit, used))


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()
