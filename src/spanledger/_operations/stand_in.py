"""The operation that stands, in a callee's process, for the caller's operation in another."""

from typing import Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from .._budgets import handing_off
from .._budgets.verdict import Refusal
from .._core.handoffs import CalleeState, Terms
from .._core.ledger import Entry, Ledger
from .._core.outcome import COMPLETED, Ending
from .._support import LOCK
from . import state
from .operation import Operation, Position
from .refusals import Refusals


class Reporter(Protocol):
    """Sends a stand-in's state to the caller. This is its `Visit`."""

    def totals_changed(self) -> None:
        """Hear that the totals have changed. The caller holds the process lock."""

    def became_idle(self) -> None:
        """Hear that the last open operation below the stand-in has ended."""


class StandIn(Operation):
    """The parent of all that a callee does for one ticket. It has the caller's keys and budgets, and no span of ours.

    It never ends, because a thread or a task that the work has started may go on after the reply.

    Attributes:
        callers_call: The caller's own model call, if the work is the request of one.
        has_relay: Whether a call here stands for that one.
    """

    kind = "caller"
    children_are_side_calls = True
    totals: Ledger

    def __init__(self, terms: Terms, callers_span: trace.Span, reporter: Reporter) -> None:
        self._reporter = reporter
        self._refusals_by_depth: dict[int, Refusals] = {}
        self._relayed: Entry | None = None
        self.callers_call = terms.call
        self.has_relay = False
        position = Position(trace.set_span_in_context(callers_span, Context()))
        super().__init__("caller", position, {}, keys=terms.keys, labels=terms.labels, span=callers_span)
        self.discard()

        self.stand_in = self
        self.depth = terms.depth
        self.path = terms.path
        self.tool_name = terms.tool
        if self.depth < 0:  # The caller is in no turn, so each turn here is an outermost one, with budgets of its own.
            self.budgets = ()
        else:
            self.budgets = handing_off.join(terms.budgets, self.budgets)

    @property
    def entry_count(self) -> int:
        return len(self.totals.entries) + self.totals.dropped_events

    def changed(self) -> None:
        self._reporter.totals_changed()

    def child_ended(self) -> None:
        if not self.running:
            self._reporter.became_idle()

    def relay_began(self) -> None:
        """Record that a call here stands for the caller's own."""
        self.has_relay = True

    def relay_ended(self, entry: Entry | None) -> None:
        """Record the end of the call that stands for the caller's. If it billed nothing, a fallback takes its place."""
        with LOCK:
            if entry is not None and entry.charges:
                self._relayed = entry
            else:
                self.has_relay = False

    def note_refusal(self, refusal: Refusal, kind: str) -> None:
        """Record that work was refused below, unless the budget is that of a turn which the callee has begun."""
        with LOCK:
            if refusal.depth <= self.depth:
                self._refusals_at(refusal.depth).record(refusal, kind)

    def note_admitted(self, kind: str, asked_at: int) -> None:
        """Take admitted work as the callee's fallback after a refusal of only some models or tools."""
        for refusals in list(self._refusals_by_depth.values()):
            refusals.note_admitted(kind, asked_at)

    def note_refusal_elsewhere(self, depth: int, ending: Ending) -> None:
        if depth <= self.depth:
            self._refusals_at(depth).stop(ending)

    def end_what_waits(self) -> None:
        """End the inferred turns that wait for their next call, and collect the work that was handed on from here."""
        with LOCK:
            callbacks = list(self.on_end_callbacks.values())
        for callback in callbacks:
            callback(COMPLETED)
        if self.handoffs is not None:
            self.handoffs.finish()

    def callee_state(self, serial: int, sequence: int, *, is_running: bool) -> CalleeState:
        """Return all that the caller is to know. The caller of this method holds the process lock."""
        totals = self.totals
        refusals = []
        for depth, each in self._refusals_by_depth.items():
            ending = each.ending or (None if is_running else each.ending_without_fallback())
            if ending is not None:
                refusals.append((depth, ending))

        return CalleeState(
            serial=serial,
            sequence=sequence,
            is_running=is_running,
            sums=totals.sums(),
            by_model={model: its_totals.sums() for model, its_totals in totals.by_model.items()},
            entries=self.entry_count,
            refusals=refusals,
            exhausted=self.exhausted,
            faulted=totals.faulted,
            unseen_hosts=totals.unseen_hosts,
            gaps=totals.handoff_gaps,
            relayed=self._relayed,
            runs=tuple(total.budget.run for total in state.totals),
        )

    def _refusals_at(self, depth: int) -> Refusals:
        if depth not in self._refusals_by_depth:
            self._refusals_by_depth[depth] = Refusals(depth, inferred=False)
        return self._refusals_by_depth[depth]
