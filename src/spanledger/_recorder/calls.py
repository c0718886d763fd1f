"""The handle of a model call."""

from __future__ import annotations

import time
from collections.abc import Iterable

from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_value

from .._budgets import batches, claims
from .._core import classify
from .._core.budget import TOOLS
from .._core.facts import BATCH, TEXT_OPERATIONS, Prompt, Reply, ReplySource, Request, ToolRequest
from .._core.outcome import COMPLETED, Ending
from .._grouping import inferred
from .._grouping.agent import Agent
from .._operations import background_calls, state
from .._operations.admission import Admission
from .._operations.budget_uses import budget_uses
from .._operations.model_call import ModelCall
from .._operations.operation import Position
from .._operations.position import AppSpan, current_position, mark_counted
from .._operations.progress import CACHED, WAITING
from .._support import LOCK, deferred, run_contained
from .._support.event_loops import Pause
from .._support.reading import ReadWatch
from .handle import BudgetedHandle

_ENCLOSING_CALL = create_key("spanledger.enclosing_call")


class CallHandle(BudgetedHandle[ModelCall]):
    """A model call as one library sees it. The first call made directly inside a framework's joins that one.

    `internal` marks a call that a framework makes for itself. `ancestry` is that of the task that waits for it.
    """

    joined = False  # by a handle below, which sees the reply better
    is_transport = False  # whether it sees single HTTP requests, of which a library above may make several

    def __init__(
        self, request: Request, *, framework: bool, internal: bool = False, ancestry: tuple[int, ...] | None = None
    ) -> None:
        position = current_position()
        if internal and isinstance(position.parent, Agent):
            position = position._replace(side=True)
        may_join = _ENCLOSING_CALL in position.context and request.operation in TEXT_OPERATIONS
        if call := may_join and _join(position, self.is_transport):
            self._operation, call.by_transport = call, self.is_transport
            if call.client_ending:
                call.resume(request)
            call.refine(request)
        else:
            super().__init__(inferred.begin_call(request, position, ancestry))
        if framework:
            self.context = Context({**(self.context or position.context), _ENCLOSING_CALL: self})
        elif call:
            mark_counted(position)

    @staticmethod
    def enclosing() -> CallHandle | None:
        """The framework's call that the caller is in."""
        return handle if isinstance(handle := get_value(_ENCLOSING_CALL), CallHandle) else None

    @staticmethod
    def is_counted_above() -> bool:
        """Whether the caller is directly in a framework's model call, or in another instrumentor's."""
        nearest = next(iter(current_position().ancestors), None)
        return isinstance(nearest, ModelCall) or (isinstance(nearest, AppSpan) and nearest.is_model_call)

    @staticmethod
    def in_background(response_id: str) -> CallHandle | None:
        call = background_calls.find(response_id)
        return CallHandle._of(call, owner=True) if call else None

    @staticmethod
    def collect(request: Request, reply: Reply) -> None:
        """A poll has shown how a background response or a batch ended. It is charged, unless it has been already."""
        assert reply.id is not None
        sender = background_calls.find(reply.id)
        if sender and (request.operation != BATCH or (sender.turn and sender.turn.open)):
            sender.progress.responded(lambda: reply, streaming=False)
            sender.end()
            return
        store = state.current().store
        # A batch that failed has no usage, and the estimate that it drew is to be given back.
        is_free = bool(reply.error and not reply.usage)
        to_refund = is_free and request.operation == BATCH and batches.has_draws(reply.id, store)
        part = claims.USAGE if reply.final_usage or to_refund else claims.FLAG
        if (to_refund or not is_free) and (claim := claims.claim(store, reply.id, part)).due:
            handle = CallHandle(request, framework=False)
            handle._operation.claim = claim
            handle.went_unasked()
            handle.responded(lambda: reply)
            handle.end()
        if sender:
            sender.progress.charged_elsewhere()
            sender.end()

    @property
    def request(self) -> Request:
        return self._operation.request

    @property
    def open(self) -> bool:
        return self._operation.open

    @property
    def waiting(self) -> bool:
        """Whether the budgets have yet to admit it, or its next try."""
        return self._operation.progress.state is WAITING or self._operation.has_lost_a_try

    @property
    def cached(self) -> bool:
        return self._operation.progress.state is CACHED

    @property
    def status(self) -> int | None:
        """The HTTP status of its latest attempt."""
        return self._operation.progress.status

    @property
    def by_transport(self) -> bool:
        """Whether the handle that has joined it is a bare transport's."""
        return self._operation.by_transport

    @property
    def at_a_stop_limit(self) -> bool:
        """Whether one of its stop budgets has no room left, by the last known figures."""
        uses = budget_uses(self._operation)
        return any(use.action == "stop" and use.dimension not in TOOLS and use.left == 0 for use in uses)

    @property
    def wants_content(self) -> bool:
        return self._operation.runtime.captures

    @property
    def wants_stream_usage(self) -> bool:
        return self._operation.runtime.settings.stream_usage

    def went_unasked(self) -> None:
        """It was sent where no budget could refuse it."""
        self._operation.reserve(enforce=False)
        self._operation.go_ahead()

    def cache_hit(self) -> None:
        self._operation.progress.cache_hit()

    def not_sent(self) -> None:
        """It has stopped short of the provider, so nothing is estimated for it."""
        self._operation.progress.not_sent()

    def attempt_started(self, prompt: Prompt | None = None) -> None:
        """An HTTP request is leaving. `prompt` replaces one that could not be read before."""
        if prompt and self._operation.open:
            self.request.prompt = prompt
        if self._operation.has_lost_a_try:  # Its library gives us no place to refuse a retry.
            self.went_unasked()
        self._operation.progress.attempt_started()

    def attempt_answered(self, status: int, request_id: str | None, wait_s: float | None, retry: bool | None) -> None:
        """Its headers have come. The last two are what they say of trying again."""
        self._operation.progress.attempt_answered(status, request_id, wait_s, retry)

    def attempt_failed(self, error: BaseException | None) -> None:
        """Another will follow."""
        self._operation.attempt_failed(error)

    def responded(self, read: ReplySource, *, streaming: bool = False) -> None:
        """The provider has taken the request. `read` gives as much of the reply as has come."""
        self._operation.progress.responded(read, streaming)

    def is_read_by(self, reader: ReadWatch) -> None:
        """The call ends only when the app reads it to its end, and `reader` tells whether the app is doing that."""
        self._operation.progress.reader = reader

    def paused_at_yield(self, paused: bool) -> None:
        call = self._operation
        if self.owner:
            call.paused_at_yield = paused
        reader = call.progress.reader = call.progress.reader or ReadWatch()
        reader.in_read = not paused
        reader.was_read = True

    def first_chunk(self) -> None:
        if self.request.stream and not self._operation.first_chunk_at:
            self._operation.first_chunk_at = time.time_ns()

    def answer_delivered(self) -> None:
        """The app has been given the item that finishes the answer."""
        self._operation.delivered = True

    def tools_requested(self, requests: list[ToolRequest]) -> None:
        """By the ids that the app will use, which a framework may have changed."""
        self._operation.tool_requests = requests

    def runs_in_background(self, response_id: str) -> None:
        """In place of `end`. A later poll finds it by `in_background`."""
        self._operation.runs_in_background(response_id)
        background_calls.keep(response_id, self._operation)

    def split_off(self, following: Request) -> CallHandle:
        """Another billed request follows. Returns a call for what has been sent so far, which the caller must end."""
        return CallHandle._of(self._operation.split_off(following), owner=True)

    def _ask_budgets(self, is_async: bool) -> Iterable[Pause]:
        budgets = self._operation.selected_budgets()
        return Admission(self._operation, budgets, is_async=is_async).pauses() if budgets else ()

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        call = self._operation
        if self.owner:
            call.end(error, ending)
        elif not self.joined and call.client_ending is None:
            if error is not None:
                call.progress.raised(error)
            call.client_ending = classify.of_error(error, "provider") if error else ending or COMPLETED
            if self.is_transport and call.progress.read is None and (outer := self.enclosing()):
                outer.joined = False  # The library may try again, or get its reply where we cannot see.

    def raise_after_call(self, result: object) -> None:
        call = self._operation
        due = call.raises_after_call and self.owner
        if due and (error := run_contained("check a budget", lambda: call.error_after_call(result))):
            raise error


def gateways() -> tuple[tuple[str, str], ...]:
    """The `routes` setting."""
    return state.current().settings.routes


def is_our_tracer_provider(provider: object) -> bool:
    """Whether our spans go to this tracer provider. `None` stands for the global one."""
    return state.current().spans.provider is (trace.get_tracer_provider() if provider is None else provider)


def _join(position: Position, is_transport: bool) -> ModelCall | None:
    outer = position.context[_ENCLOSING_CALL]
    assert isinstance(outer, CallHandle)
    if is_transport:
        deferred.moved_on()  # The library may have stopped short of the very end of its last stream.
    with LOCK:
        call = outer._operation
        is_free = not outer.joined or (is_transport and call.client_ending is not None)
        if call is not position.parent or not is_free or not outer.open:
            return None
        outer.joined = True
        return call
