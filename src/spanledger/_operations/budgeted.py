"""Puts an operation to its budgets, and carries out their verdict."""

from collections.abc import Sequence

from opentelemetry.context import create_key

from .._budgets import resolve
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._budgets.store import STORE_TIMEOUT_S
from .._budgets.verdict import Verdict
from .._core import classify, metering
from .._core.budget import NOTHING, Amounts, Budget, Need
from .._core.errors import SpanledgerError
from .._core.ledger import Entry, Ledger
from .._core.outcome import Ending
from .._core.report import Report, report
from .._support import LOCK, Completion, contained, run_contained, warn_once
from .._support.event_loops import current_task
from .budget_uses import alert, announce, budget_uses
from .listeners import LISTENERS
from .operation import Operation
from .turn import Turn, turns_around

WRAPPING_UP = create_key("spanledger.wrapping_up")

_SETTLING = contained("settle a budget")


class BudgetedOperation(Operation):
    """An operation that budgets count and may refuse. Call `reserve`, wait for what that returns, then `admit`."""

    turn: Turn | None
    counts_as: Amounts
    reservation: Reservation | None = None
    _pending: Completion[Verdict] | None = None  # the store's answer to `reserve`, until it is applied

    @property
    def in_tool(self) -> str | None:
        """The name of the nearest tool call, itself included."""
        operation: Operation | None = self
        while operation and operation.tool_name is None:
            operation = operation.parent
        return operation.tool_name if operation else None

    def publish(self, entry: Entry) -> None:
        for listener in LISTENERS:
            listener.on_entry(self, entry)

    def selected_budgets(self) -> Sequence[AppliedBudget]:
        """Return the budgets that it has yet to ask."""
        return resolve.select(self.budgets, *self._subject()) if self.budgets and not self.reservation else ()

    def reserve(self, *, enforce: bool = True) -> Sequence[Completion[Verdict]]:
        """Ask the budgets once. Without `enforce` it is counted, and nobody has to wait."""
        budgets = self.selected_budgets()
        if budgets:
            self.ask(Reservation(budgets, self.runtime.store, self._need(budgets)), enforce=enforce)
        pending = self._pending
        return [pending] if pending else ()

    def ask(
        self, reservation: Reservation, *, enforce: bool = True, may_wait: bool = False, ticket: int | None = None
    ) -> Completion[Verdict] | None:
        """Make this its reservation, and ask for its room. Returns the store's answer if that is to be waited for."""
        is_first = self.reservation is None
        self.reservation = reservation
        verdict = reservation.reserve(
            enforce=enforce,
            wrapping_up=bool(self.position.context.get(WRAPPING_UP)),
            tools_cost=self.runtime.tools_cost,
            may_wait=may_wait,
            ticket=ticket,
        )
        self._pending = self.apply(verdict)
        if not reservation.awaits_store:
            self.apply_pending()
        if is_first:
            for applied in reservation.unkeyed:
                self._note_missing_key(applied.budget)
        return self._pending

    def announce_refusal(self) -> Completion[None] | None:
        """Leave a budget span for its refusal, if that is due. Returns what to wait for until the span is there."""
        reservation = self.reservation
        if reservation and reservation.refusal and reservation.refused_by:
            return announce(self, reservation.refused_by, reservation.refusal)
        return None

    def admit(self) -> SpanledgerError | None:
        """The refusal to raise, if there is one."""
        self.apply_pending()
        refusal = self.reservation.refusal if self.reservation else None
        if refusal is None:
            return None
        self.runtime.metrics.refusal(refusal.use.name, refusal.cause)
        error = refusal.error()
        error.report = self._report(classify.of_refusal(error))
        if self.web_request:
            self.web_request.refused(refusal.error())  # A copy, which will hold no traceback.
        return error

    def _note_admitted(self, asked_at: int) -> None:
        """It may be what the app has fallen back on. `asked_at` is when the app or the model decided on it."""
        for turn in turns_around(self) if self.budgets else ():
            turn.note_admitted(self.kind, asked_at)

    def _subject(self) -> tuple[str | None, str | None]:
        """Its model and its tool, for `when`."""
        return None, self.in_tool

    def _need(self, budgets: Sequence[AppliedBudget]) -> Need:
        return Need(self.counts_as, self.counts_as)

    def _note_missing_key(self, budget: Budget) -> None:
        self.runtime.metrics.missing_key(budget.name)
        message = (
            "budget %r is counted per %s, and some work has no such key. All such work shares one total. Set the key "
            "%s, or choose on_missing_key = 'refuse' or 'skip'."
        )
        where = "in the current baggage" if budget.per.startswith("baggage:") else "on a span, a turn or the middleware"
        warn_once(("missing key", budget.name), message, budget.name, budget.per, where)

    def _spent(self, reserved: Amounts) -> Amounts:
        """A tool that began has used its count and dropped its reservation, so one that still has it never ran."""
        return NOTHING

    def _spent_by(self, entry: Entry) -> Amounts:
        budgets = self.reservation.budgets if self.reservation else ()
        for charge in entry.charges if entry.source != "unmetered" else ():
            if not charge.exact and any(applied.limits_any("cost_usd") for applied in budgets):
                metering.warn_of_price(charge)
        return metering.spent(entry)

    def _settle(self) -> None:
        if self.reservation:
            spent = self.reservation.need.expected
            with _SETTLING:
                spent = self._spent(spent)
            with _SETTLING:
                verdict = self.reservation.settle(spent)
                self.apply_pending()  # It was cancelled while it waited for the store.
                if (pending := self.apply(verdict)) and self.reservation.stops_others and current_task() is None:
                    pending.wait(STORE_TIMEOUT_S)  # Not for ever: a signal handler may be here with the lock held.
                self._apply_when_done(pending)

    def apply(self, verdict: Verdict | None) -> Completion[Verdict] | None:
        """The one place where budgets change turns and spans. Returns the part that is still to come."""
        if verdict is None:  # after a fault in the store
            return None
        for turn in turns_around(self) if verdict.refusals or verdict.lifted else ():
            if turn.depth in verdict.lifted:
                turn.clear_refusal()
            for refusal in verdict.refusals:
                if turn.depth >= refusal.depth and refusal.selective:
                    turn.await_fallback(self.kind, classify.of_refusal(refusal.error()))
                elif turn.depth >= refusal.depth:
                    turn.mark(classify.of_refusal(refusal.error()))
        for refusal in verdict.refusals:
            for listener in LISTENERS:
                listener.on_refusal(refusal.budget)
        if verdict.exhausted:
            self.mark_exhausted()
        for budget_state, use in verdict.alerts:
            alert(self, budget_state, use)
        pending = verdict.pending
        return self.apply(pending.result) if pending and pending.done else pending

    def apply_pending(self) -> None:
        if self._pending is None:
            return
        with LOCK:  # The tools of a round all wait for the round's.
            pending, self._pending = self._pending, None
        self._apply_when_done(pending)

    def _apply_when_done(self, pending: Completion[Verdict] | None) -> None:
        """On the store's thread only where no caller waits for the answer."""
        if pending and pending.done:
            self._apply_when_done(self.apply(pending.result))
        elif pending:
            pending.on_done(lambda: run_contained("check a budget", lambda: self._apply_when_done(pending)))

    def _report(self, ending: Ending | None = None) -> Report:
        """Of its turn, or of what stands in for one."""
        if self.turn:
            return self.turn.report(ending)
        root = self.root
        assert isinstance(root.totals, Ledger)
        with LOCK:
            return report(root.name, root.ending or ending, root.totals, budget_uses(root))
