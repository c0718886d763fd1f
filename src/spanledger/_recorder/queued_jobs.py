"""Lets the carrier of a job queue, such as Celery, send jobs and say which of them the caller waits for.

A job can queue others, as the steps of a chain do, and end before they begin. So it gives them its own caller's token,
and they report straight to that caller. A ticket's serial is derived from its job's id, so that the caller can wait for
a job that it has never seen.
"""

import hashlib
import sys
from collections.abc import Iterable

from opentelemetry import trace

from .._budgets.store import STORE_TIMEOUT_S
from .._operations import state
from .._operations.handoff_owners import Handoffs
from .._operations.handoffs import Handoff
from .._operations.operation import Operation, Position
from .._operations.position import current_position
from .._operations.stand_in import StandIn
from .._operations.tickets import QUEUED_JOB, Ticket, traceparent_of
from .._operations.visits import Visit, visit_in, work_position
from .._support import processes
from .handoffs import Serving, beside_any_loop, hand_off

_SERIALS = 10**12  # A ticket's id has room for twelve digits.
_JOB_OUT_OF_REACH = QUEUED_JOB._replace(is_stored=False)


def ticket_for_job(job_id: str, *, has_a_worker_here: bool = False) -> Ticket | None:
    """Return the ticket for a job that is about to be queued, once it may leave. Return None if the job is nobody's.

    `has_a_worker_here` says that this very process may take the job.
    """
    position = _position()
    visit = _job_around(position)
    is_in_own_operation = position.parent is not None and not isinstance(position.parent, StandIn)
    if visit is not None and not is_in_own_operation:
        # The new job can end before this one has said anything. Its caller must know by then that a word will come.
        visit.join().wait(STORE_TIMEOUT_S)
        traceparent = traceparent_of(trace.get_current_span()) or visit.ticket.traceparent
        return for_job(visit.ticket, job_id)._replace(traceparent=traceparent)

    can_be_answered = has_a_worker_here or state.current().app_stores.is_named or _may_have_children()
    sent = hand_off(QUEUED_JOB if can_be_answered else _JOB_OUT_OF_REACH)
    if sent is None or sent.handoff is None:
        return None

    ticket = for_job(sent.ticket, job_id)
    sent.handoff.jobs.add(ticket.serial)
    sent.wait()
    return ticket


def for_job(ticket: Ticket, job_id: str) -> Ticket:
    """Return a ticket of the same caller for the job with this id."""
    return ticket._replace(serial=_serial_of(job_id))


def await_jobs(job_ids: Iterable[str]) -> None:
    """Record that the caller waits for these jobs. Its totals are then exact only if their workers acknowledge them.

    Work that has queued nothing can only be looking at the jobs of others, and its totals stay as they are.
    """
    position = _position()
    handoffs = _handoffs_around(position)
    visit = _job_around(position)
    if not handoffs:
        if visit is not None:
            visit.await_serials(set(map(_serial_of, job_ids)))
        return

    serials = set(map(_serial_of, job_ids))
    likeliest = handoffs[-1]
    for handoff in handoffs:
        its_own = serials & handoff.jobs
        if its_own:
            handoff.await_serials(its_own)
            serials -= its_own
            likeliest = handoff
    if serials:  # A worker has queued these, or will.
        likeliest.await_serials(serials)


def acknowledge_unrun(ticket: Ticket, job_ids: Iterable[str]) -> None:
    """Tell the caller of `ticket` that these jobs will never run, and so will spend nothing."""
    for job_id in job_ids:
        Serving(for_job(ticket, job_id), QUEUED_JOB).finish()


def _serial_of(job_id: str) -> int:
    digest = hashlib.sha256(str(job_id).encode(errors="replace")).digest()
    return int.from_bytes(digest) % _SERIALS


def _position() -> Position:
    """Return where the current work is. Unlike `work_position`, this does not join a caller."""
    position = current_position()
    visit = visit_in(position.context)
    if visit is not None and visit.has_joined:
        position = work_position()
    return beside_any_loop(position)


def _job_around(position: Position) -> Visit | None:
    """Return the visit of the queued job that this process is serving at `position`, if there is one."""
    visit = visit_in(position.context)
    if visit is not None and visit.kind.is_queued:
        return visit
    return None


def _handoffs_around(position: Position) -> list[Handoff]:
    """Return the hand-offs to queues that the open operations around `position` have, each once."""
    found: dict[Handoff, None] = {}
    for node in reversed(position.ancestors):
        if isinstance(node, Operation) and isinstance(node.handoffs, Handoffs):
            found.update(dict.fromkeys(node.handoffs.to_queues()))
    return list(found)


def _may_have_children() -> bool:
    """Return whether a child of this process may be running. No other worker could find the default store."""
    return sys.platform != "linux" or bool(processes.children())
