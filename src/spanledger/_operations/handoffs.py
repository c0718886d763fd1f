"""The caller's side of work that is handed to another process. `visits.py` has the callee's side.

The caller writes its keys and budgets to the store under a random token, and moves the counters of its budgets per turn
there. Only a `Ticket` travels with the work. Callees add what they spend to the same document, and the caller collects
that as each of the hand-off's owners ends. `handoff_owners.py` keeps those.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from opentelemetry import trace

from .._budgets import handing_off
from .._budgets.documents import Answer, DocumentRequest, is_found
from .._budgets.store import STORE_STEP
from .._config import defaults
from .._core import handoffs as documents
from .._core.handoffs import Terms
from .._core.ledger import Gap
from .._support import LOCK, Completion, run_contained
from . import handoff_terms, outside_runs, state
from .callees import Callees
from .gateway_calls import GatewayCalls
from .model_call import ModelCall
from .operation import Operation, Position
from .tickets import CHILD_PROCESS, REQUEST, HandoffKind, Ticket, not_joined_file, traceparent_of


class Handoff:
    """All the work of one kind that one operation hands to other processes. It has one document in the store.

    Attributes:
        operation: The operation that hands the work off. It is None for work that has only keys, such as a tenant.
        identity: Is equal for the hand-offs of one owner that could stand for each other.
        stored: Is done when a callee could find the terms, or when it is known that none can. No ticket should leave
            before that.
        failure: Why the terms are not in the store, or None.
        jobs: The serials of the tickets that have gone to a job queue.
    """

    def __init__(self, kind: HandoffKind, position: Position) -> None:
        operation = position.parent
        self.kind = kind
        self.identity = identity_of(kind, position)
        self.operation = operation
        self.stored: Completion[None] = Completion()
        self.failure: Gap | None = None
        self.jobs: set[int] = set()
        self._runtime = operation.runtime if operation else state.current()
        self._budgets = handoff_terms.budgets_at(position)
        self._token = secrets.token_hex(16)
        self._last_serial = 0
        self._awaited: set[int] = set()  # the serials of the tickets that a callee has to acknowledge
        self._gateway_calls = _gateway_calls_of(operation, kind)
        self._callees = Callees(operation, self._gateway_calls) if operation else None
        self._terms: Terms | None = None  # as they are in the store
        self._gaps: set[Gap] = set()
        # An isolated process tells its children nothing, so they could not find the folder.
        self._folder = state.family().folder if kind.is_local and not defaults.is_isolated else None
        self._is_stored = kind.is_stored
        self._open_owners = 0

    def add_owner(self) -> None:
        """Record one more piece of open work that will call `owner_ended`. The caller holds the process lock."""
        self._open_owners += 1

    def begin(self, position: Position) -> None:
        """Begin to write the terms to the store, without waiting for it. Call this once the owners are added."""
        if self.kind == CHILD_PROCESS and not self._open_owners:
            self._is_stored = False  # Nothing is left to close the hand-off, so the process would be ours for good.

        if self.kind.is_local and not self._is_stored:
            self.stored.set(None)
        elif self._is_stored and self._runtime.app_stores.reaches_other_processes():
            self._write(handoff_terms.terms_at(position, self._budgets, relays=self._gateway_calls is not None))
        else:
            self._fail("no_shared_store")

    def ticket(self, span: trace.Span) -> Ticket:
        """Return a ticket for one more piece of work, whose spans are to stand under `span`."""
        with LOCK:
            self._last_serial += 1
            if self._has_silent_callees:
                self._set_gaps(self._gaps | {"still_running"})
            return Ticket(self._token, self._last_serial, traceparent_of(span), self._folder)

    def await_callee(self, ticket: Ticket) -> None:
        """Record that the caller waits for this ticket's work, so that its totals need the callee's word."""
        self.await_serials({ticket.serial})

    def await_serials(self, serials: set[int]) -> None:
        """Do as `await_callee` does, for tickets that a callee may have made in the caller's name."""
        with LOCK:
            self._awaited |= serials
            self._set_gaps(self._gaps | {"still_running"})

    def withdraw(self, ticket: Ticket) -> None:
        """Record that this ticket's work has reached no callee."""
        with LOCK:
            self._awaited.discard(ticket.serial)

    def start_collecting(self) -> Completion[Answer] | None:
        """Ask the store what the callees have spent. Return None if it cannot know."""
        if self.failure or not self._is_stored:
            return None
        return self._use_document(wanted=None)

    def finish_collecting(self, asked: Completion[Answer] | None) -> None:
        """Add what the store has answered to the totals, and show in them what may still be missing."""
        assert self._callees is not None
        assert self.operation is not None
        failure = self.failure
        was_not_joined = self._folder is not None and not_joined_file(self._folder, self._token).exists()

        news = []
        with LOCK:
            if asked is not None and is_found(asked.result):
                news = self._callees.update(asked.result)
            elif asked is not None:
                failure = "outage"
            self._awaited = self._callees.with_awaited(self._awaited)
            self._set_gaps(self._find_gaps(self._callees, failure, was_not_joined=was_not_joined))

        for callee, spend in news:
            outside_runs.charge_totals(self.operation, spend.sums, callee.runs)

    @property
    def awaits_a_last_write(self) -> bool:
        """Whether a callee that the caller has waited for has joined, and has not said that it has finished."""
        assert self._callees is not None
        with LOCK:
            return not self._awaited.isdisjoint(self._callees.running())

    def owner_ended(self) -> None:
        """Close the hand-off when the last of its owners has ended. No callee can join it after that."""
        with LOCK:
            self._open_owners -= 1
            has_owners = self._open_owners > 0
        if has_owners:
            self._end_relaying()
            return

        if self._folder:
            not_joined_file(self._folder, self._token).unlink(missing_ok=True)
        if self._is_stored and not (self.failure or self.kind.outlives_caller):
            self._use_document(ttl_s=0)

    @property
    def _has_silent_callees(self) -> bool:
        """Whether a callee that says nothing to us may be at work. Nobody waits for a queue's, so it does not count."""
        return self.kind.is_local and self._is_stored

    def _find_gaps(self, callees: Callees, failure: Gap | None, *, was_not_joined: bool) -> set[Gap]:
        """Return why the totals may be incomplete. `failure` says why the store has given no answer, if it has not."""
        gaps = callees.gaps(self._awaited if self.kind.is_queued else None)
        if self._gateway_calls is not None:  # The call has its usage even if the gateway is not traced.
            if failure == "outage" and self._awaited:
                gaps.add(failure)
        elif was_not_joined or not self._awaited <= callees.serials():
            gaps.add(failure or "unacknowledged")
        elif failure and (self._awaited or self._has_silent_callees):
            gaps.add(failure)
        return gaps

    def _end_relaying(self) -> None:
        """Take a model call that has ended out of the terms, so that a gateway counts a replayed ticket's call."""
        terms = self._terms
        assert self.operation is not None
        if terms is None or terms.call is None or self.operation.handoffs is not None or self.failure:
            return
        self._terms = replace(terms, call=None)
        fields = {documents.TERMS: documents.encode(self._terms)}
        self._runtime.store.use_document(DocumentRequest(documents.document_id(self._token), fields))

    def _write(self, terms: Terms) -> None:
        self._terms = terms
        request = DocumentRequest(
            id=documents.document_id(self._token),
            fields={documents.TERMS: documents.encode(terms)},
            ttl_s=documents.TTL_S,
            creates=True,
        )
        answer = self._runtime.store.use_document(request)
        answer.on_done(lambda: run_contained(STORE_STEP, lambda: self._move_counters(answer.result)))

    def _move_counters(self, answer: Answer) -> None:
        """Move the budgets per turn to the store. In an outage they stay here, where they need no store to hold."""
        if not is_found(answer):
            self._fail("outage")
            return

        for applied in self._budgets:
            if applied.own_counter:
                applied.own_counter.move_to_store()
        self._runtime.store.refresh(handing_off.lines_of_turns(self._budgets), self._note_stored)

    def _note_stored(self) -> None:
        self.stored.set(None)

    def _fail(self, cause: Gap) -> None:
        self.failure = cause
        self.stored.set(None)

    def _use_document(self, *, wanted: Sequence[str] | None = (), ttl_s: int | None = None) -> Completion[Answer]:
        request = DocumentRequest(documents.document_id(self._token), wanted=wanted, ttl_s=ttl_s)
        return self._runtime.store.use_document(request)

    def _set_gaps(self, gaps: set[Gap]) -> None:
        """Show these gaps, in place of the earlier ones, in the totals around. The caller holds the process lock."""
        if self.operation is None or gaps == self._gaps:
            return
        for node in (self.operation, *self.operation.ancestors):
            if node.open:
                node.totals.change_gaps(added=gaps - self._gaps, removed=self._gaps - gaps)
                node.changed()
        self._gaps = gaps


def identity_of(kind: HandoffKind, position: Position) -> object:
    """Return what two hand-offs of one owner have in common if they could stand for each other."""
    # A guess, or an app's span below the operation, can change whose work it is.
    keys = repr(handoff_terms.keys_for(position))
    return kind, position.guessed, keys, _gateway_calls_of(position.parent, kind)


def _gateway_calls_of(operation: Operation | None, kind: HandoffKind) -> GatewayCalls | None:
    """Return where a gateway's reports go, if the work that is handed off is the request of a model call."""
    if isinstance(operation, ModelCall) and operation.open and kind == REQUEST:
        return operation.goes_through_a_gateway()
    return None
