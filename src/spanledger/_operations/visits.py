"""The callee's side of work that another process has handed off. `handoffs.py` has the caller's side."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import replace

from opentelemetry import trace
from opentelemetry.context import Context, create_key, set_value
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from .._budgets.documents import Answer, DocumentRequest, Fields, is_found
from .._budgets.store import STORE_TIMEOUT_S
from .._core import handoffs as documents
from .._core.handoffs import CalleeState, Terms
from .._support import LOCK, Completion, contained, deferred, processes
from .._support.event_loops import current_runner, current_task
from . import state
from .operation import OPERATION_KEY, Position
from .position import current_position
from .stand_in import StandIn
from .tickets import CHILD_PROCESS, REQUEST, HandoffKind, Ticket

VISIT_KEY = create_key("spanledger.visit")
"""The key under which the context holds the current `Visit`, or `NO_VISIT`."""
NO_VISIT = "no visit"
"""Stands in the context of a job or a request that came with no ticket, so that the process's own does not apply."""

VARIABLE = "_SPANLEDGER_HANDOFF"
"""This variable holds the ticket of a whole process."""
PROCESS_ATTRIBUTE = "_spanledger_handoff"
"""This attribute of a `multiprocessing.Process` holds its ticket, or an empty string, in place of the variable."""

_JOINING = contained("join a turn in another process")
_TICKET_AT_START = os.environ.get(VARIABLE, "")
_process_visits: dict[str, "ProcessVisit | None"] = {}  # by the text of the ticket. A process has at most two.


class Visit:
    """One job or request that this process works on for a caller. It uses the store only once there is a need.

    Its first write says that it is running, before any model is called, and only its last says that it is not. So a
    caller never takes the totals of a callee that was killed or cut off for whole.
    """

    open = True  # whether the job or the request is still being served

    def __init__(self, ticket: Ticket, kind: HandoffKind) -> None:
        self.ticket = ticket
        self.kind = kind
        self.runner = current_runner()
        self._awaited: set[int] = set()
        self._id = secrets.token_hex(8)
        self._runtime = state.current()
        self._joining: Completion[Answer] | None = None
        self._stand_in: StandIn | None = None
        self._sequence = 0
        self._entries_written = 0
        self._has_lost_a_write = False
        self._has_missed_work = False  # whether an operation has begun before we could join

    def join(self) -> Completion[Answer]:
        """Ask the store for the caller's terms, and say there that we are running. Only an outage repeats this."""
        joining = self._joining
        if joining is None or isinstance(joining.result, ConnectionError):
            joining = self._write_without_totals(is_running=True, wanted=[documents.TERMS])
            self._joining = joining
        return joining

    @property
    def has_joined(self) -> bool:
        return self._stand_in is not None

    def await_serials(self, serials: set[int]) -> None:
        """Record that this work waits for jobs that were queued in its caller's name. The caller then does too."""
        with LOCK:
            self._awaited = self._awaited | serials

    def context(self, base: Context) -> Context:
        """Return a context for the visit's work.

        Only a local caller's span is made current. A server's instrumentation would take such a span for one of this
        process's, and so would no longer read the request's own trace context.
        """
        context = set_value(VISIT_KEY, self, base)
        if self.kind.is_local:
            return self._in_callers_trace(context, has_joined=False)
        return context

    def enter(self, position: Position) -> Position:
        """Return the position for an operation that begins in the visit: under the caller, if that can be found."""
        stand_in = self._stand_in or self._make_stand_in()
        if stand_in is None:
            self.ticket.note_not_joined()
            return position._replace(context=self._in_callers_trace(position.context, has_joined=False))
        return self._under(stand_in, position)

    def finish(self) -> Completion[Answer] | None:
        """End the visit, and return the write of its last state, if one is due. Wait for that before replying."""
        if not self.open:
            return None
        if self._stand_in is not None:
            deferred.moved_on()
            self._stand_in.end_what_waits()
        self.open = False

        if self._stand_in is not None:
            return self._report()
        # A visit must not acknowledge its ticket if it has called models outside the caller's totals.
        if self._has_no_caller or self._has_missed_work:
            return None
        if self.kind.is_local and self._joining is None:
            return None
        return self._write_without_totals(is_running=False)

    @property
    def _has_no_caller(self) -> bool:
        """Whether the store has answered that it knows no such hand-off."""
        return self._joining is not None and self._joining.done and self._joining.result is None

    def _make_stand_in(self) -> StandIn | None:
        joining = self.join()
        joining.wait(STORE_TIMEOUT_S)  # Even an event loop waits, as the caller's budgets depend on the answer.
        if not is_found(joining.result):
            self._has_missed_work = True
            return None

        terms = documents.decode(joining.result[documents.TERMS], Terms)
        stand_in = StandIn(terms, NonRecordingSpan(self.ticket.callers_span()), self)
        with LOCK:
            if self._stand_in is None:  # Another thread may have made one meanwhile.
                self._stand_in = stand_in
            return self._stand_in

    def _under(self, stand_in: StandIn, position: Position) -> Position:
        context = self._in_callers_trace(position.context, has_joined=True)
        return Position(set_value(OPERATION_KEY, stand_in, context), stand_in, (*position.ancestors, stand_in))

    def _in_callers_trace(self, context: Context, *, has_joined: bool) -> Context:
        """Make the caller's span current, unless the current span will do. Any span will, if we have not joined."""
        callers = self.ticket.callers_span()
        current = trace.get_current_span(context).get_span_context()
        if not callers.is_valid or current.trace_id == callers.trace_id or (current.is_valid and not has_joined):
            return context

        if self.kind == REQUEST and not has_joined:  # Anyone can send a request, and must not hide its spend.
            sampled = TraceFlags(TraceFlags.SAMPLED)
            callers = SpanContext(callers.trace_id, callers.span_id, is_remote=True, trace_flags=sampled)
        return trace.set_span_in_context(NonRecordingSpan(callers), context)

    def totals_changed(self) -> None:
        """Write each call as it ends, so that a callee which is killed has reported all before it.

        A queued job also says when a call begins. Its caller may not be waiting for it, and then minds only its calls.
        """
        stand_in = self._stand_in
        if stand_in is None:
            return
        has_new_entries = stand_in.entry_count > self._entries_written
        if not self.open or has_new_entries or (self.kind.is_queued and stand_in.totals.in_flight):
            self._report()

    def became_idle(self) -> None:
        """Say that the work which has outlasted the reply has ended."""
        if not self.open:
            self._report()

    def _is_running(self, stand_in: StandIn) -> bool:
        return self.open or bool(stand_in.running)

    def _report(self) -> Completion[Answer]:
        """Write the stand-in's state, with the entries that the store lacks."""
        stand_in = self._stand_in
        assert stand_in is not None
        with LOCK:  # The lock keeps the writes in the order of their sequence numbers.
            self._sequence += 1
            is_running = self._is_running(stand_in)
            callee_state = stand_in.callee_state(self.ticket.serial, self._sequence, is_running=is_running)
            if self._has_missed_work:
                callee_state = replace(callee_state, gaps=(*callee_state.gaps, "outage"))

            first = self._entries_written
            if self._has_lost_a_write and not is_running:
                self._has_lost_a_write = False
                first = 0
            entries = {}
            for number, entry in enumerate(stand_in.totals.entries[first:], first):
                entries[documents.entry_field(self._id, number)] = documents.encode(entry)
            self._entries_written = stand_in.entry_count

            answer = self._write(callee_state, entries)
        answer.on_done(lambda: self._note_written(answer.result))
        return answer

    def _note_written(self, answer: Answer) -> None:
        if isinstance(answer, ConnectionError):
            self._has_lost_a_write = True

    def _write_without_totals(self, *, is_running: bool, wanted: Sequence[str] = ()) -> Completion[Answer]:
        self._runtime.app_stores.share()
        self._sequence += 1
        callee_state = CalleeState(serial=self.ticket.serial, sequence=self._sequence, is_running=is_running)
        return self._write(callee_state, {}, wanted)

    def _write(self, callee_state: CalleeState, entries: Fields, wanted: Sequence[str] = ()) -> Completion[Answer]:
        """Write to the hand-off's document. This never makes one, so a forged ticket leaves nothing in the store."""
        if self.kind.is_queued:
            callee_state = replace(callee_state, awaited=tuple(self._awaited))
        fields = {**entries, documents.state_field(self._id): documents.encode(callee_state)}
        request = DocumentRequest(documents.document_id(self.ticket.token), fields, wanted, documents.TTL_S)
        return self._runtime.store.use_document(request)


class ProcessVisit(Visit):
    """The visit of a whole process that a turn has started.

    Such a process can leave at any moment, or go on to serve other callers once that turn has ended. So it says that
    it is running only while it has an operation open, and asks each time whether the hand-off still stands.
    """

    _is_entering = True  # whether an operation is about to begin
    _is_over = False

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket, CHILD_PROCESS)

    def enter(self, position: Position) -> Position:
        if self._is_over:
            return position

        self._is_entering = True
        stand_in = self._stand_in
        if stand_in is None:
            stand_in = self._make_stand_in()
            if stand_in is None:
                self._is_over = self._has_no_caller
                self.ticket.note_not_joined()
                return position
            return self._under(stand_in, position)

        answer = self._report()
        answer.wait(STORE_TIMEOUT_S)
        if answer.done and answer.result is None:
            self._is_over = True
            return position
        if not is_found(answer.result):
            self.ticket.note_not_joined()
        return self._under(stand_in, position)

    def became_idle(self) -> None:
        self._is_entering = False
        answer = self._report()
        if current_task() is None:  # An event loop goes on at once. The process waits for the store when it exits.
            answer.wait(STORE_TIMEOUT_S)

    def _is_running(self, stand_in: StandIn) -> bool:
        is_entering = self._is_entering and self.open
        return is_entering or bool(stand_in.running) or stand_in.handoffs is not None


def work_position() -> Position:
    """Return the position for an operation that is about to begin. In a visit, this joins the caller first."""
    return with_caller(current_position())


def with_caller(position: Position) -> Position:
    """Return `position`, or the one under the caller's stand-in if it is in a visit and in no operation."""
    if position.parent is None:
        visit = visit_in(position.context)
        if visit is not None:
            with _JOINING:
                return visit.enter(position)
    return position


def visit_in(context: Context) -> Visit | None:
    """Return the visit of the job or request in `context`, or else that of the whole process."""
    visit = context.get(VISIT_KEY)
    if visit is None:
        return process_visit()
    return visit if isinstance(visit, Visit) else None


def process_visit() -> ProcessVisit | None:
    """Return the visit of this whole process, if a turn has started it."""
    text = _ticket_of_this_process()
    if not text:
        return None

    if text not in _process_visits:
        ticket = Ticket.from_text(text)
        _process_visits.setdefault(text, ProcessVisit(ticket) if ticket else None)
    return _process_visits[text]


def _ticket_of_this_process() -> str:
    """Return the text of the ticket that this process was started with, or an empty string."""
    text = None
    for process in processes.current_process_objects():
        # A fork still has the object that another library made for its parent.
        if hasattr(process, PROCESS_ATTRIBUTE) and (text is None or process._parent_pid == os.getppid()):
            text = getattr(process, PROCESS_ATTRIBUTE)
    return _TICKET_AT_START if text is None else text


def finish_process_visit() -> None:
    """End the visit of this whole process, which is about to exit."""
    for visit in list(_process_visits.values()):
        if visit is not None:
            visit.finish()


def after_fork() -> None:
    """Forget the parent's visit. A child that works for the same caller makes one of its own."""
    _process_visits.clear()
