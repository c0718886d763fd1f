"""Holds an operation's reservation from start to end, and carries out the verdicts of its budgets."""

from collections.abc import Sequence

from opentelemetry.context import create_key

from .._budgets import resolve
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._budgets.store import STORE_TIMEOUT_S
from .._budgets.verdict import Verdict
from .._core import classify, metering
from .._core.budget import Amounts, Budget, Need
from .._core.errors import SpanledgerError
from .._core.ledger import Entry, Ledger
from .._core.outcome import Ending
from .._core.report import Report, build_report
from .._otel.span_copies import reaches_the_sink
from .._support import LOCK, Completion, contained, run_contained, warn_once
from .._support.event_loops import current_task
from .budget_uses import budget_uses, record_alert, record_refusal
from .listeners import LISTENERS
from .operation import Operation
from .turn import Turn, turns_around

WRAPPING_UP = create_key("spanledger.wrapping_up")
"""A context key that is true inside `Turn.wrap_up()`, where calls may spend what the budgets have kept back."""

_SETTLING = contained("settle a budget")


class BudgetedOperation(Operation):
    """An operation that budgets count and may refuse: a model call, a tool call, a round or a charge.

    `admission.pauses` asks the budgets for room, and `admit` then gives their answer. Work that cannot be refused
    calls `reserve(enforce=False)` instead. The reservation is settled when the operation ends.
    """

    turn: Turn | None
    counts_as: Amounts  # what the operation reserves, unless `_need` is overridden
    reservation: Reservation | None = None
    _pending: Completion[Verdict] | None = None  # the store's answer to the reservation, until it is applied
    _running_totals: str | None = None  # set once the operation's entry is in them

    def publish(self, entry: Entry) -> None:
        """Tell the listeners of the operation's ledger entry."""
        for listener in LISTENERS:
            listener.on_entry(self, entry)

    def add_to_running_totals(self, entry: Entry) -> str:
        """Add the operation's entry to the process's running totals, once, and return them for its span."""
        if self._running_totals is None:
            sent_ids = self.span.get_span_context() if reaches_the_sink(self.writer) else None
            self._running_totals = self.runtime.spans.running_totals.add(entry, self.started, sent_ids)
        return self._running_totals

    def selected_budgets(self) -> Sequence[AppliedBudget]:
        """Return the budgets that apply to the operation's model and tool, or none once it has a reservation."""
        if self.reservation or not self.budgets:
            return ()
        return resolve.select(self.budgets, self._model_name(), self.in_tool)

    def reserve(self, *, enforce: bool = True) -> Sequence[Completion[Verdict]]:
        """Ask the budgets for room, unless that has been done, and return the answers that are still to come.

        Without `enforce` the operation is only counted, and nobody has to wait.
        """
        budgets = self.selected_budgets()
        if budgets:
            reservation = Reservation(budgets, self.runtime.store, self._need(budgets))
            self.ask(reservation, enforce=enforce)

        pending = self._pending
        return [pending] if pending else ()

    def ask(
        self, reservation: Reservation, *, enforce: bool = True, may_wait: bool = False, ticket: int | None = None
    ) -> Completion[Verdict] | None:
        """Make this the operation's reservation and send it. Returns the store's answer if that must be waited for."""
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
                self._warn_of_missing_key(applied.budget)
        return self._pending

    def announce_refusal(self) -> Completion[None] | None:
        """Record a budget span for the operation's refusal, if one is due. Returns what to wait for until then."""
        reservation = self.reservation
        if reservation and reservation.refusal and reservation.refused_by:
            return record_refusal(self, reservation.refused_by, reservation.refusal)
        return None

    def admit(self) -> SpanledgerError | None:
        """Let the operation go ahead and return None, or return the error with which to refuse it."""
        self.apply_pending()
        if self.reservation is None or self.reservation.refusal is None:
            return None

        refusal = self.reservation.refusal
        self.runtime.metrics.refusal(refusal.use.name, refusal.cause)
        error = refusal.error()
        error.report = self._report(classify.of_refusal(error))
        if self.web_request:
            self.web_request.refused(refusal.error())  # The request keeps a copy, which will hold no traceback.
        return error

    def apply(self, verdict: Verdict | None) -> Completion[Verdict] | None:
        """Carry out a verdict, and return the part of it that the store has yet to give.

        Only here does an operation's verdict stop turns and record alerts. It is None after a fault in the store.
        """
        if verdict is None:
            return None

        if verdict.refusals or verdict.lifted:
            self._apply_refusals(verdict)
        if verdict.exhausted:
            self.mark_exhausted()
        for budget_state, use in verdict.alerts:
            record_alert(self, budget_state, use, window_end=verdict.window_ends.get(use))

        pending = verdict.pending
        if pending and pending.done:
            return self.apply(pending.result)
        return pending

    def apply_pending(self) -> None:
        """Carry out the store's answer to the reservation: now if it has come, or else when it does."""
        if self._pending is None:
            return
        with LOCK:  # The tools of a round all wait for the round's answer, and only one may apply it.
            pending = self._pending
            self._pending = None
        self._apply_when_done(pending)

    def _apply_when_done(self, pending: Completion[Verdict] | None) -> None:
        """Carry out a verdict and all that follow from it. One that has not come yet runs on the store's thread."""
        if pending is None:
            return
        if pending.done:
            self._apply_when_done(self.apply(pending.result))
        else:
            pending.on_done(lambda: run_contained("check a budget", lambda: self._apply_when_done(pending)))

    def _apply_refusals(self, verdict: Verdict) -> None:
        """Tell the turns around the operation, and the listeners, of the refusals that a verdict makes or lifts."""
        is_selective = any(refusal.selective for refusal in verdict.refusals)
        if is_selective:
            self.root.has_had_selective_refusal = True

        # The walk ends above the budgets' owners, or at a turn that knows already, as those around it then do too.
        outermost_owner = min([*verdict.lifted, *(refusal.depth for refusal in verdict.refusals)])
        may_be_known = not (is_selective or verdict.lifted)
        for turn in turns_around(self):
            if turn.depth < outermost_owner or (may_be_known and turn.last_refusals == verdict.refusals):
                break
            turn.last_refusals = list(verdict.refusals)
            if not turn.open:
                continue
            if turn.depth in verdict.lifted:
                turn.refusals.lift()
            for refusal in verdict.refusals:
                turn.refusals.record(refusal, self.kind)

        for refusal in verdict.refusals:
            if self.stand_in is not None:
                self.stand_in.note_refusal(refusal, self.kind)
            for listener in LISTENERS:
                listener.on_refusal(refusal.budget)

    def _note_admitted(self, asked_at: int) -> None:
        """Tell the turns that this work goes ahead, as it may be the app's fallback after a refusal.

        `asked_at` is when the app or the model decided on the work.
        """
        if self.budgets and self.root.has_had_selective_refusal:
            for turn in turns_around(self):
                turn.refusals.note_admitted(self.kind, asked_at)
        if self.stand_in is not None:
            self.stand_in.note_admitted(self.kind, asked_at)

    def _model_name(self) -> str | None:
        """Return the model that a budget's `when` is matched against."""
        return None

    def _need(self, budgets: Sequence[AppliedBudget]) -> Need:
        """Return how much room to ask these budgets for."""
        return Need(self.counts_as, self.counts_as)

    def _spent(self, reserved: Amounts) -> Amounts:
        """Return what the operation has spent in the end, given what it had reserved."""
        raise NotImplementedError

    def _spent_by(self, entry: Entry) -> Amounts:
        """Return what a ledger entry has spent, with a warning if a limit on cost relies on a doubtful price."""
        if self.reservation and entry.source != "unmetered":
            for charge in entry.charges:
                if not charge.exact and any(applied.limits_any("cost_usd") for applied in self.reservation.budgets):
                    metering.warn_of_price(charge)
        return metering.spent(entry)

    def _settle(self) -> None:
        if self.reservation is None:
            return

        spent = self.reservation.need.expected  # This stands if a fault hides what was spent.
        with _SETTLING:
            spent = self._spent(spent)

        with _SETTLING:
            verdict = self.reservation.settle(spent)
            self.apply_pending()  # The operation may have been cancelled while it waited for the store.
            pending = self.apply(verdict)
            # Sync code waits until other processes can see the spend. The wait is bounded, because a signal
            # handler may have come here with the lock held.
            if pending and self.reservation.stops_others and current_task() is None:
                pending.wait(STORE_TIMEOUT_S)
            self._apply_when_done(pending)

    def _warn_of_missing_key(self, budget: Budget) -> None:
        self.runtime.metrics.missing_key(budget.name)

        where = "on a span, a turn or the middleware"
        if budget.per.startswith("baggage:"):
            where = "in the current baggage"
        message = (
            "budget %r is counted per %s, and some work has no such key. All such work shares one total. Set the key "
            "%s, or choose on_missing_key = 'refuse' or 'skip'."
        )
        warn_once(("missing key", budget.name), message, budget.name, budget.per, where)

    def _report(self, ending: Ending | None = None) -> Report:
        """Return the enclosing turn's report, or the root operation's if there is no turn."""
        if self.turn:
            return self.turn.report(ending)

        root = self.root
        assert isinstance(root.totals, Ledger)
        with LOCK:
            return build_report(root.name, root.ending or ending, root.totals, budget_uses(root))
