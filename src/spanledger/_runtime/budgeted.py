"""Puts an operation to its budgets, and carries out their verdict."""

from collections.abc import Sequence

from opentelemetry.context import create_key

from .._budgets.reservation import Reservation
from .._budgets.store import STORE_TIMEOUT_S
from .._budgets.verdict import Verdict
from .._core import classify, metering
from .._core.budget import NOTHING, Amounts
from .._core.errors import SpanledgerError
from .._core.ledger import Entry, Ledger
from .._core.outcome import Ending
from .._core.report import Report, report
from .._support import LOCK, Completion, contained, run_contained
from .._support.event_loops import current_task
from .operation import Operation
from .turn import Turn, alert, budget_uses, turns_around

WRAPPING_UP = create_key("spanledger.wrapping_up")

_SETTLING = contained("settle a budget")


class BudgetedOperation(Operation):
    """An operation that budgets count and may refuse. Call `reserve`, wait for what that returns, then `admit`."""

    turn: Turn | None
    counts_as: Amounts
    reservation: Reservation | None = None
    _pending: Completion[Verdict] | None = None  # the store's answer to `reserve`, until it is applied

    def reserve(self, *, enforce: bool = True) -> Sequence[Completion[Verdict]]:
        """Without `enforce` it is counted, and nobody has to wait."""
        if self.budgets and not self.reservation:
            self.reservation = Reservation(self.budgets, self.runtime.store, self._expected())
            wrapping_up = bool(self.position.context.get(WRAPPING_UP))
            costs = self.runtime.tools_cost
            verdict = self.reservation.reserve(enforce=enforce, wrapping_up=wrapping_up, tools_cost=costs)
            self._pending = self._apply(verdict)
            if not enforce:
                self._apply_pending()
        return [pending] if (pending := self._pending) else ()

    def admit(self) -> SpanledgerError | None:
        """The refusal to raise, if there is one."""
        self._apply_pending()
        if self.reservation is None or self.reservation.refusal is None:
            return None
        error = self.reservation.refusal.error()
        error.report = self._report(classify.of_refusal(error))
        return error

    def _expected(self) -> Amounts:
        return self.counts_as

    def _spent(self, reserved: Amounts) -> Amounts:
        """A tool that began has used its count and dropped its reservation, so one that still has it never ran."""
        return NOTHING

    def _spent_by(self, entry: Entry) -> Amounts:
        for charge in entry.charges if entry.source != "unmetered" else ():
            if not charge.exact and any(applied.limits_any("cost_usd") for applied in self.budgets):
                metering.warn_of_price(charge)
        return metering.spent(entry)

    def _settle(self) -> None:
        if self.reservation:
            spent = self.reservation.requested
            with _SETTLING:
                spent = self._spent(spent)
            with _SETTLING:
                verdict = self.reservation.settle(spent)
                self._apply_pending()  # It was cancelled while it waited for the store.
                if (pending := self._apply(verdict)) and current_task() is None:
                    pending.wait(STORE_TIMEOUT_S)  # Not for ever: a signal handler may be here with the lock held.
                self._apply_when_done(pending)

    def _apply(self, verdict: Verdict | None) -> Completion[Verdict] | None:
        """The one place where budgets change turns and spans. Returns the part that is still to come."""
        if verdict is None:  # after a fault in the store
            return None
        for turn in turns_around(self) if verdict.refusals or verdict.lifted else ():
            if turn.depth in verdict.lifted:
                turn.clear_refusal()
            for refusal in verdict.refusals:
                if turn.depth >= refusal.depth:
                    turn.mark(classify.of_refusal(refusal.error()))
        if verdict.exhausted:
            self.mark_exhausted()
        for budget_state, use in verdict.alerts:
            alert(self, budget_state, use)
        pending = verdict.pending
        return self._apply(pending.result) if pending and pending.done else pending

    def _apply_pending(self) -> None:
        with LOCK:  # The tools of a round all wait for the round's.
            pending, self._pending = self._pending, None
        self._apply_when_done(pending)

    def _apply_when_done(self, pending: Completion[Verdict] | None) -> None:
        """On the store's thread only where no caller waits for the answer."""
        if pending and pending.done:
            self._apply(pending.result)
        elif pending:
            pending.on_done(lambda: run_contained("check a budget", lambda: self._apply(pending.result)))

    def _report(self, ending: Ending | None = None) -> Report:
        """Of its turn, or of what stands in for one."""
        if self.turn:
            return self.turn.report(ending)
        root = self.root
        assert isinstance(root.totals, Ledger)
        with LOCK:
            return report(root.name, root.ending or ending, root.totals, budget_uses(root))
