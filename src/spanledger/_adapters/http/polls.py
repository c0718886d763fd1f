"""Requests that look at earlier work. They cost nothing, but can be the first to show what that work cost."""

from dataclasses import replace

from opentelemetry.context import attach, detach, get_current

from ..._core.facts import Endpoint, Prompt, Request
from ..._core.outcome import Ending
from ..._recorder import CallHandle
from ..formats.body import Body
from .routes import Route
from .stream_state import Incoming, follow


class Poll:
    """One look at a background response or a batch."""

    def __init__(self, route: Route, endpoint: Endpoint) -> None:
        self._route, self._endpoint, self._context = route, endpoint, get_current()

    def receive(self, incoming: Incoming) -> None:
        if 200 <= incoming.status < 300:
            state = follow(None, self._route.wire_format, incoming, self._ended)
            state.bytes_only = True
            if not state.unread:
                state.end()

    def _ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        reply = replace(body.reply(), id=self._route.poll_id)
        sender = CallHandle.in_background(reply.id or "")
        if not (reply.complete or (reply.usage and not sender)):  # A part of some results shows that there is a bill.
            if sender and reply.id and reply.queued:
                sender.runs_in_background(reply.id)
        elif sender or reply.retrievable:  # Any other response was charged when it was made.
            reply.retrievable = reply.complete = True
            operation = self._route.wire_format.operation
            request = Request(operation, self._endpoint, None, Prompt(), route=self._route.template)
            token = attach(self._context)
            try:
                CallHandle.collect(request, reply)
            finally:
                detach(token)
