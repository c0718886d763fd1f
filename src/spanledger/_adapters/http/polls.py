"""Reads the requests that look at earlier work. They cost nothing, but can be the first to show what that work cost."""

from dataclasses import replace

from opentelemetry.context import attach, detach, get_current

from ..._core.facts import Endpoint, Prompt, Reply, Request
from ..._core.outcome import Ending
from ..._recorder import CallHandle
from ..formats.body import Body
from .routes import Route
from .stream_state import IncomingResponse, follow_response


class Poll:
    """One request for the state of a background response or a batch."""

    def __init__(self, route: Route, endpoint: Endpoint) -> None:
        self._route = route
        self._endpoint = endpoint
        self._context = get_current()  # The app may finish reading the response in another context.

    def receive(self, incoming: IncomingResponse) -> None:
        """Follow the poll's response, and charge the usage in it once the app has read it."""
        if not 200 <= incoming.status < 300:
            return

        state = follow_response(None, self._route.wire_format, incoming, self._response_ended)
        state.sees_only_bytes = True
        if not state.arrived_unread:
            state.end()

    def _response_ended(self, body: Body, error: BaseException | None, ending: Ending | None) -> None:
        reply = replace(body.reply(), id=self._route.poll_id)
        waiting_call = CallHandle.in_background(reply.id or "")

        # Even a part of a batch's results shows that there is a bill.
        has_finished = reply.complete or (reply.usage and not waiting_call)
        if not has_finished:
            if waiting_call and reply.id and reply.queued:
                waiting_call.runs_in_background(reply.id)
        elif waiting_call or reply.retrievable:  # Any other response was charged when it was made.
            self._charge(reply)

    def _charge(self, reply: Reply) -> None:
        reply.retrievable = True
        reply.complete = True
        operation = self._route.wire_format.operation
        request = Request(operation, self._endpoint, model=None, prompt=Prompt(), route=self._route.template)

        token = attach(self._context)
        try:
            CallHandle.collect(request, reply)
        finally:
            detach(token)
