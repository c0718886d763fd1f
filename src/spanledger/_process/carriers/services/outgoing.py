"""Decides which of our headers a request leaves with.

A request to a listed service gets a ticket. Any other loses what a service has copied to it of the ticket that it got.
"""

from collections.abc import Iterable

from opentelemetry.context import create_key, get_value

from ...._config.services import is_listed
from ...._operations import state
from ...._operations.tickets import TRACEPARENT
from ...._recorder.handoffs import HEADER, REQUEST, SentWork, hand_off
from ...._support import contained

Headers = list[tuple[str, str]]

SEPARATOR = ";"
"""In our header, this stands between the ticket's id and a copy of the `traceparent`, if it is we who added that."""

ADDED_TRACEPARENT = create_key("spanledger.added_traceparent")
"""In a request that came with a ticket, this context key holds the `traceparent` that we added, or an empty string."""

PREPARING = contained("carry a turn to a service")


class OutgoingRequest:
    """One request whose headers we may have to change."""

    def __init__(self, sent: SentWork | None, received_traceparent: object) -> None:
        """`sent` is None if the request gets no ticket."""
        self._sent = sent
        self._received_traceparent = received_traceparent

    def wait(self) -> None:
        """Wait until the service could join the turn, whose totals need the service's word from now on."""
        if self._sent:
            self._sent.wait()
            self._sent.await_callee()

    async def wait_async(self) -> None:
        if self._sent:
            await self._sent.wait_async()
            self._sent.await_callee()

    def withdraw(self) -> None:
        """Record that the request has not reached the service."""
        if self._sent:
            self._sent.withdraw()

    def headers(self, given: Iterable[tuple[str, str]]) -> Headers:
        """Return the headers to send in place of those that the app has given."""
        headers = [(name, value) for name, value in given if not self._is_forwarded(name.lower(), value)]
        if self._sent is None:
            return headers

        ours = self._sent.ticket.to_headers()
        if any(name.lower() == TRACEPARENT for name, _ in headers):
            ours.pop(TRACEPARENT, None)
        elif TRACEPARENT in ours:
            ours[HEADER] += SEPARATOR + ours[TRACEPARENT]
        return [*headers, *ours.items()]

    def _is_forwarded(self, name: str, value: str) -> bool:
        """Return whether a header is one that we added to an earlier request, and the app has copied from that."""
        if name == TRACEPARENT:
            return value.strip() == self._received_traceparent
        return name == HEADER


def request_to(host: str, port: int | None) -> OutgoingRequest | None:
    """Begin a request to an address. Return None if it is to leave as the app has made it."""
    sent = None
    if is_listed(state.current().settings.services, host, port):
        sent = hand_off(REQUEST)

    received_traceparent = get_value(ADDED_TRACEPARENT)
    if sent is None and received_traceparent is None:
        return None
    return OutgoingRequest(sent, received_traceparent)
