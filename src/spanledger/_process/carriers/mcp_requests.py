"""Ties an MCP request to its caller's turn: in the client, in the server, and when the server asks for sampling.

The ticket travels in the request's `_meta`. `mcp.py` has what differs between the releases of the SDK.
"""

import re
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_current, get_value, set_value

from ..._grouping.caller import started_by, task_ancestry
from ..._operations.operation import Operation
from ..._operations.ownership import work_of
from ..._operations.tickets import TRACEPARENT
from ..._recorder.handoffs import HEADER, OTHER_PROGRAM, REQUEST, Serving, Ticket, for_no_caller, hand_off
from ..._recorder.withholding import Withholding
from ..._support import contained
from ..context import attached
from .mcp_servers import Server

SAMPLING = "sampling/createMessage"
Meta = Mapping[str, object]

# These requests do none of a turn's work, or are a server's to its client. Any other may call a model.
_HOUSEKEEPING = re.compile(
    r"initialize|ping|.*/list|resources/(un)?subscribe|tasks/cancel|(server|logging|subscriptions|elicitation)/.*"
)
_WAITS_FOR_A_TASK = ("tasks/get", "tasks/result")
_SENT_REQUEST = create_key("spanledger.mcp.sent_request")
_SERVED_ID = create_key("spanledger.mcp.served_id")
_CARRYING = contained("hand work to an MCP server")


class _OpenRequest:
    """A request whose caller waits for the reply.

    Attributes:
        session: Whatever stands for the connection.
        id: What the request has in its field `HEADER`, or None.
    """

    def __init__(self, session: object) -> None:
        self.session = session
        self.id: str | None = None
        self.context = get_current()
        self._ancestry = task_ancestry()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Make the work in a block the caller's. A hand-written loop knows its own by the task that has started it."""
        with attached(self.context), started_by(self._ancestry):
            yield

    def is_in_trace(self, traceparent: object) -> bool:
        trace_id = trace.get_current_span(self.context).get_span_context().trace_id
        return f"-{trace_id:032x}-" in str(traceparent)


_open_requests: set[_OpenRequest] = set()


@asynccontextmanager
async def sending(session: object, server: Server, method: str) -> AsyncIterator[Meta]:
    """Surround a request and the wait for its reply. The block gets the fields to add to `_meta`."""
    if method == SAMPLING:  # This tells the client which of its requests we are serving.
        served_id = get_value(_SERVED_ID)
        yield {HEADER: served_id} if served_id else {}
        return
    if _HOUSEKEEPING.fullmatch(method):
        with attached(context_for_sending(server)):
            yield {}
        return

    request = _OpenRequest(session)
    fields = await _ticket_fields(server, method)
    request.id = fields.get(HEADER)
    _open_requests.add(request)
    try:
        with attached(set_value(_SENT_REQUEST, request, context_for_sending(server))):
            yield fields
    finally:
        _open_requests.discard(request)


def context_for_sending(server: Server) -> Context:
    """Return the context in which to send any message, so that the HTTP client adds no second ticket."""
    context = get_current()
    return for_no_caller(context) if server.is_http else context


async def _ticket_fields(server: Server, method: str) -> dict[str, str]:
    if server.is_in_process:
        return {HEADER: secrets.token_hex(16)}
    if server.kind is None:
        return {}
    if method in _WAITS_FOR_A_TASK:  # The server runs a task outside any request, where no ticket reaches it.
        if server.is_awaited:
            _withdraw_exact()
        return {}

    sent = hand_off(server.kind)
    if sent is None:
        return {}
    await sent.wait_async()
    if server.is_awaited:
        sent.await_callee()
    return sent.ticket.to_headers() if server.kind.is_stored else {}


def _withdraw_exact() -> None:
    """Record that the caller waits for work whose model calls its totals may lack."""
    sent = hand_off(OTHER_PROGRAM)
    if sent:
        sent.await_callee()


@asynccontextmanager
async def serving(meta: Meta) -> AsyncIterator[Serving | None]:
    """Make a server's work on a request its caller's. The block gets what to finish before the reply leaves."""
    id_ = meta.get(HEADER)
    ticket = Ticket.from_headers(meta)

    if ticket is not None:
        async with Serving(ticket, REQUEST) as visit:
            with _replying_to(id_):
                yield visit
        return

    local = next((request for request in list(_open_requests) if id_ and request.id == id_), None)
    with local.resumed() if local else nullcontext(), _replying_to(id_):
        yield None


@contextmanager
def _replying_to(id_: object) -> Iterator[None]:
    """Note which request is served, and withhold refusals, as the caller's model reads a tool's error."""
    with attached(set_value(_SERVED_ID, id_)), Withholding():
        yield


@contextmanager
def sampling(session: object, meta: Meta) -> Iterator[None]:
    """Run a client's sampling in the turn whose request the server is serving, or else in no turn.

    On the handshake protocol the callback runs in the connection's task, which has the turn that opened the connection.
    """
    request = None
    with _CARRYING:
        request = _request_behind_sampling(session, meta)

    # This block is never closed, as the SDK sends an error's text to the server after the callback has returned.
    withholding = Withholding()
    with request.resumed() if request else attached(Context()), attached(withholding.added_to(None)):
        yield


def _request_behind_sampling(session: object, meta: Meta) -> _OpenRequest | None:
    """Return the open request for which a server asks for sampling. If it could be any of several turns', tell them."""
    candidates = [request for request in list(_open_requests) if request.session is session]
    for request in candidates:
        # A traced server names the request. A transport may also answer in the context in which it was asked.
        if request is get_value(_SENT_REQUEST) or (request.id and request.id == meta.get(HEADER)):
            return request

    in_its_trace = [request for request in candidates if request.is_in_trace(meta.get(TRACEPARENT))]
    candidates = in_its_trace or candidates
    if len(candidates) == 1 or _are_in_one_turn(candidates):
        return candidates[0]

    for request in candidates:
        with request.resumed():
            _withdraw_exact()
    return None


def _are_in_one_turn(requests: list[_OpenRequest]) -> bool:
    works = {work_of(request.context) for request in requests}
    return len(works) == 1 and isinstance(works.pop(), Operation)
