"""Finds whose work an incoming request is, and keeps that in the context while the request is served."""

from typing import Any

from opentelemetry import propagate
from opentelemetry.context import Context, get_current, set_value
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...._operations.tickets import TRACEPARENT
from ...._operations.visits import NO_VISIT, VISIT_KEY, ProcessVisit, Visit, visit_in
from ...._patching import Arguments, Keywords, Patches
from ...._recorder.handoffs import HEADER, REQUEST, Serving, Ticket
from ...._support import contained
from . import clients
from .outgoing import ADDED_TRACEPARENT, SEPARATOR

READING = contained("read a request's headers")

PROPAGATOR_PATCHES = Patches({})
"""The wrappers on the propagators' `extract`, which only a process that serves another's turn pays for."""


def begin(header: str | None, traceparent: str | None) -> Serving | None:
    """Begin to serve a request that has these values of our header and of `traceparent`. The caller must finish it.

    Return None if the context is right as it is. That is so for most requests with no ticket.
    """
    ticket_id, _, added_traceparent = (header or "").partition(SEPARATOR)
    ticket = None
    if ticket_id:
        ticket = Ticket.from_headers({HEADER: ticket_id.strip(), TRACEPARENT: traceparent})

    if ticket is None:
        visit = visit_in(get_current())
        # If work is being served here, a hook further out has begun this request, or that work has made it in-process.
        if visit is None or _is_being_served(visit):
            return None

    PROPAGATOR_PATCHES.apply()
    PROPAGATOR_PATCHES.wrap(TraceContextTextMapPropagator, "extract", _extract)
    PROPAGATOR_PATCHES.wrap(type(propagate.get_global_textmap()), "extract", _extract)

    serving = Serving(ticket, REQUEST)
    if ticket is not None:
        serving.context = set_value(ADDED_TRACEPARENT, added_traceparent.strip(), serving.context)
        if not clients.PATCHES.active:  # The service may copy the request's headers to its own requests.
            clients.PATCHES.apply()
    return serving


class ReplyLength:
    """Counts a reply's bytes. A client that knows their number goes on as soon as it has them all."""

    def __init__(self, method: object) -> None:
        self._has_body = method != "HEAD"
        self._remaining: int | None = None

    @property
    def is_reached(self) -> bool:
        """Whether the client has all of the reply, once it gets what has been counted."""
        return self._remaining is not None and self._remaining <= 0

    def count_start(self, status: int, content_length: str | None) -> None:
        if not self._has_body or status in (204, 304):
            self._remaining = 0
        elif content_length is not None and content_length.strip().isdecimal():
            self._remaining = int(content_length)
        else:
            self._remaining = None

    def count(self, chunk: bytes) -> None:
        if self._remaining is not None:
            self._remaining -= len(chunk)


def _is_being_served(visit: object) -> bool:
    """Return whether this is the visit of one request or job, and that has not ended."""
    return isinstance(visit, Visit) and visit.open and not isinstance(visit, ProcessVisit)


def _extract(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Keep whose work a request is in the context that a propagator reads from its headers.

    A server's instrumentation makes that context current in place of ours.
    """
    extracted = wrapped(*args, **kwargs)
    with READING:
        current = get_current()
        visit = current.get(VISIT_KEY)
        if (visit is NO_VISIT or _is_being_served(visit)) and extracted is not None and VISIT_KEY not in extracted:
            ours = {key: current[key] for key in (VISIT_KEY, ADDED_TRACEPARENT) if key in current}
            return Context({**extracted, **ours})
    return extracted
