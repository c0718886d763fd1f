"""Finds whose work an incoming request is, and keeps that in the context while the request is served."""

from typing import Any

from opentelemetry import propagate
from opentelemetry.context import Context, get_current, set_value
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...._operations.tickets import TRACEPARENT
from ...._operations.visits import NO_VISIT, VISIT_KEY, ProcessVisit, Visit, visit_in
from ...._operations.web_request import REQUEST_KEY, WebRequest
from ...._patching import Arguments, Keywords, Patches
from ...._recorder.handoffs import HEADER, REQUEST, Serving, Ticket
from ...._support import contained
from . import clients
from .outgoing import ADDED_TRACEPARENT, SEPARATOR

READING = contained("read a request's headers")

PROPAGATOR_PATCHES = Patches({})
"""The wrappers on the propagators' `extract`, applied at the first request that needs them, or for `[web]`."""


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

    patch_propagators()
    serving = Serving(ticket, REQUEST)
    if ticket is not None:
        serving.context = set_value(ADDED_TRACEPARENT, added_traceparent.strip(), serving.context)
        if not clients.PATCHES.active:  # The service may copy the request's headers to its own requests.
            clients.PATCHES.apply()
    return serving


def patch_propagators() -> None:
    """Keep whose work a request is in any context that the propagators read from its headers.

    A server's instrumentation makes that context current in place of ours.
    """
    PROPAGATOR_PATCHES.apply()
    PROPAGATOR_PATCHES.wrap(TraceContextTextMapPropagator, "extract", _extract)
    PROPAGATOR_PATCHES.wrap(type(propagate.get_global_textmap()), "extract", _extract)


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
    extracted = wrapped(*args, **kwargs)
    with READING:
        ours = _entries_of_the_request(get_current())
        if ours and extracted is not None:
            return Context({**ours, **extracted})
    return extracted


def _entries_of_the_request(context: Context) -> dict[str, object]:
    """Return the entries of a context that say whose work the request is, for as long as it is being served."""
    keys = []
    visit = context.get(VISIT_KEY)
    if visit is NO_VISIT or _is_being_served(visit):
        keys += [VISIT_KEY, ADDED_TRACEPARENT]

    web_request = context.get(REQUEST_KEY)
    if isinstance(web_request, WebRequest) and web_request.open:
        keys.append(REQUEST_KEY)
    return {key: context[key] for key in keys if key in context}
