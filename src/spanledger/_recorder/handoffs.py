"""Lets a carrier send work to another process, and serve work that has come from one.

A carrier is the patch at one boundary, such as a pool or an HTTP client. It only moves a `Ticket` along with the work::

    sent = hand_off(REQUEST)                          # in the caller
    if sent:
        sent.wait()
        sent.await_callee()
        headers.update(sent.ticket.to_headers())

    with Serving(Ticket.from_headers(headers), REQUEST):   # in the callee, up to the moment before its reply leaves
        return handle_request()
"""

from typing import Self

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_value, set_value

from .._budgets.documents import Answer
from .._budgets.store import STORE_TIMEOUT_S
from .._grouping import inferred
from .._grouping.caller import caller_at
from .._grouping.nesting import call_stack
from .._operations import state
from .._operations.handoff_owners import handoff_at
from .._operations.handoffs import Handoff
from .._operations.model_call import ModelCall
from .._operations.operation import OPERATION_KEY, Position
from .._operations.ownership import has_owner
from .._operations.position import current_position
from .._operations.tickets import CHILD_PROCESS as CHILD_PROCESS
from .._operations.tickets import HEADER as HEADER
from .._operations.tickets import OTHER_PROGRAM as OTHER_PROGRAM
from .._operations.tickets import POOL_JOB as POOL_JOB
from .._operations.tickets import QUEUED_JOB as QUEUED_JOB
from .._operations.tickets import REQUEST as REQUEST
from .._operations.tickets import HandoffKind as HandoffKind
from .._operations.tickets import Ticket as Ticket
from .._operations.visits import NO_VISIT, VISIT_KEY, ProcessVisit, Visit, visit_in, work_position
from .._otel.internals import enabled
from .._support import Completion, contained, event_loops

_FOR_NO_CALLER = create_key("spanledger.for_no_caller")
HANDING_OFF = contained("hand work to another process")
SERVING = contained("serve a turn in another process")


class SentWork:
    """One job or request that is about to leave this process."""

    def __init__(self, ticket: Ticket, handoff: Handoff | None) -> None:
        """`handoff` is None if the ticket is that of this whole process, and is only passed on."""
        self.ticket = ticket
        self.handoff = handoff

    def wait(self) -> None:
        """Wait until a callee could join. Do this, or `wait_async`, before the ticket leaves."""
        if self.handoff:
            self.handoff.stored.wait(STORE_TIMEOUT_S)

    async def wait_async(self) -> None:
        if self.handoff:
            await event_loops.wait(self.handoff.stored, STORE_TIMEOUT_S)

    def await_callee(self) -> None:
        """Record that the caller waits for the work. Its totals are then exact only if the callee acknowledges it."""
        if self.handoff:
            self.handoff.await_callee(self.ticket)

    def withdraw(self) -> None:
        """Record that the work has reached no callee, as when no connection could be made."""
        if self.handoff:
            self.handoff.withdraw(self.ticket)


def hand_off(kind: HandoffKind) -> SentWork | None:
    """Begin to hand the caller's work to another process. Return None if the work is nobody's. This does not wait."""
    with HANDING_OFF:
        if not (state.traced_libraries and enabled()) or get_value(_FOR_NO_CALLER):
            return None

        position = current_position()
        if position.parent is None and kind.is_local and not inferred.open_loops:
            visit = visit_in(position.context)
            if isinstance(visit, ProcessVisit):
                return SentWork(visit.ticket, None)

        position = beside_any_loop(work_position())
        if position.parent is None and not has_owner(position.context):
            return None
        handoff = handoff_at(position, kind)
        return SentWork(handoff.ticket(trace.get_current_span(position.context)), handoff)
    return None


def for_no_caller(context: Context) -> Context:
    """Return a context in which to start a process that will serve many callers, and so must get no ticket."""
    return set_value(_FOR_NO_CALLER, True, context)


def beside_any_loop(position: Position) -> Position:
    """Return the position in the open round of a hand-written loop, whose tools run outside the context of its turn."""
    if not inferred.open_loops or isinstance(position.parent, ModelCall):
        return position
    caller = caller_at(position)
    in_a_tool = inferred.position_in_a_tool(position, caller, call_stack())
    return in_a_tool or inferred.position_beside_loop(position, caller) or position


class Serving:
    """One job or request that this process serves. As a context manager it makes the work its caller's.

    Use it also for work that came with no ticket, so that the work is not charged to the turn that started the process.
    A carrier whose hooks are no block can attach `context` itself, and call `finish`.

    `with` joins the caller only at the first model work. `async with` joins at once, so that no event loop is blocked
    later.
    """

    def __init__(self, ticket: Ticket | None, kind: HandoffKind) -> None:
        self._visit: Visit | None = None
        self._token: object = None
        self.context: Context = otel_context.get_current()

        # The callee of a call that never left the process, such as a test client's, has the caller's context already.
        if OPERATION_KEY in self.context:
            return
        with SERVING:
            if ticket is not None and state.traced_libraries:
                self._visit = Visit(ticket, kind)
                self.context = self._visit.context(self.context)
            elif ticket is not None:
                ticket.note_not_joined()
            elif visit_in(self.context) is not None:
                self.context = set_value(VISIT_KEY, NO_VISIT, self.context)

    def finish(self) -> None:
        """Send the totals back, and wait until the caller can see them. A later call does nothing."""
        written = self._start_finishing()
        if written:
            written.wait(STORE_TIMEOUT_S)

    async def finish_async(self) -> None:
        written = self._start_finishing()
        if written:
            await event_loops.wait(written, STORE_TIMEOUT_S)

    def join(self) -> None:
        """Look the caller up now, so that it waits a moment for `finish` if the reply overtakes that."""
        joining = self._start_joining()
        if joining:
            joining.wait(STORE_TIMEOUT_S)

    async def join_async(self) -> None:
        """Look the caller up now, without blocking the event loop."""
        joining = self._start_joining()
        if joining:
            await event_loops.wait(joining, STORE_TIMEOUT_S)

    def __enter__(self) -> Self:
        self._token = otel_context.attach(self.context)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.finish()
        finally:
            otel_context.detach(self._token)  # type: ignore[arg-type]

    async def __aenter__(self) -> Self:
        try:
            await self.join_async()
        except BaseException:
            self._start_finishing()
            raise
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        try:
            await self.finish_async()
        finally:
            otel_context.detach(self._token)  # type: ignore[arg-type]

    def _start_joining(self) -> Completion[Answer] | None:
        with SERVING:
            if self._visit:
                return self._visit.join()
        return None

    def _start_finishing(self) -> Completion[Answer] | None:
        with SERVING:
            if self._visit:
                return self._visit.finish()
        return None
