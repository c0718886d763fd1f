"""The handle of a model call."""

from __future__ import annotations

import time

from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_value

from .._budgets import batches, claims
from .._core.budget import TOOL_DIMENSIONS
from .._core.facts import BATCH, TEXT_OPERATIONS, Prompt, Reply, Request, ToolRequest
from .._core.outcome import Ending
from .._grouping.place import place_call
from .._operations import admission, background_calls, state
from .._operations.budget_uses import budget_uses
from .._operations.model_call import ModelCall
from .._operations.operation import Position
from .._operations.position import AppSpan, current_position, mark_counted
from .._operations.progress import WAITING, Progress
from .._operations.visits import work_position
from .._support import LOCK, deferred
from .._support.reading import ReadWatch
from .handle import BudgetedHandle

_ENCLOSING_CALL = create_key("spanledger.enclosing_call")


class CallHandle(BudgetedHandle[ModelCall]):
    """A model call as one library sees it. The first call that is made directly inside a framework's joins that one.

    After `admit`, an adapter reports each HTTP attempt with `attempt_started`, `attempt_answered` and, if another
    follows, `attempt_failed`. It tells `progress` of a reply or a cache hit, and calls `end` last.
    """

    joined = False  # whether a handle below has joined the call. That one sees the reply better.
    is_transport = False  # whether this handle sees single HTTP requests, of which a library may make several

    def __init__(
        self, request: Request, *, framework: bool, internal: bool = False, ancestry: tuple[int, ...] | None = None
    ) -> None:
        """Begin a model call, or join that of the framework above.

        Args:
            request: What the call asks of the model.
            framework: Whether this is a framework's wrapper, whose call a client below it may join.
            internal: Whether a framework makes the call for itself, and not as an agent's next step.
            ancestry: The `task_ancestry` of the task that waits for the call, if that is not the current one.
        """
        position = work_position()
        joined_call = None
        if _ENCLOSING_CALL in position.context and request.operation in TEXT_OPERATIONS:
            joined_call = _join_enclosing_call(position, self.is_transport)

        if joined_call is None:
            super().__init__(place_call(request, position, internal=internal, ancestry=ancestry))
        else:
            self._operation = joined_call
            joined_call.client_joined(request, is_transport=self.is_transport)

        if framework:
            self.context = Context({**(self.context or position.context), _ENCLOSING_CALL: self})
        elif joined_call is not None:
            mark_counted(position)

    @staticmethod
    def enclosing() -> CallHandle | None:
        """Return the handle of the framework's call that the caller is in, or None."""
        handle = get_value(_ENCLOSING_CALL)
        return handle if isinstance(handle, CallHandle) else None

    @staticmethod
    def is_counted_above() -> bool:
        """Return whether the caller is directly in a framework's model call, or in another instrumentor's."""
        ancestors = current_position().ancestors
        if not ancestors:
            return False
        nearest = ancestors[0]
        return isinstance(nearest, ModelCall) or (isinstance(nearest, AppSpan) and nearest.is_model_call)

    @staticmethod
    def in_background(response_id: str) -> CallHandle | None:
        """Return a handle that owns the open call for this background response or batch, or None."""
        call = background_calls.find(response_id)
        if call is None:
            return None
        return CallHandle._of(call, owner=True)

    @staticmethod
    def collect(request: Request, reply: Reply) -> None:
        """Charge a background response or a batch whose end a poll has shown, unless it has been charged already."""
        assert reply.id is not None
        sender = background_calls.find(reply.id)
        if sender is None:
            _charge_to_poll(request, reply)
            return

        senders_turn_is_open = sender.turn is not None and sender.turn.open
        if request.operation == BATCH and not senders_turn_is_open:
            _charge_to_poll(request, reply)
            sender.progress.charged_elsewhere()
        else:
            sender.progress.responded(lambda: reply)
        sender.end()

    @property
    def request(self) -> Request:
        return self._operation.request

    @property
    def progress(self) -> Progress:
        """The call's progress with its provider. Do not keep it, as `split_off` gives the call a new one."""
        return self._operation.progress

    @property
    def open(self) -> bool:
        return self._operation.open

    @property
    def waiting(self) -> bool:
        """Whether the budgets have yet to admit the call, or its next attempt."""
        return self._operation.progress.state is WAITING or self._operation.has_lost_a_try

    @property
    def by_transport(self) -> bool:
        """Whether the handle that has joined the call is a bare transport's."""
        return self._operation.by_transport

    @property
    def at_a_stop_limit(self) -> bool:
        """Whether one of the call's stop budgets has no room left, by the last known figures."""
        uses = budget_uses(self._operation)
        return any(use.action == "stop" and use.dimension not in TOOL_DIMENSIONS and use.left == 0 for use in uses)

    @property
    def wants_content(self) -> bool:
        """Whether the settings capture prompts and replies."""
        return self._operation.runtime.captures

    @property
    def wants_stream_usage(self) -> bool:
        """Whether the settings let us ask the provider to put usage in a stream."""
        return self._operation.runtime.settings.stream_usage

    def went_unasked(self) -> None:
        """Count a call that was sent where no budget could refuse it. Use this in place of `admit`."""
        self._operation.reserve(enforce=False)
        self._operation.go_ahead()

    def attempt_started(self, prompt: Prompt | None = None) -> None:
        """Record that an HTTP request is leaving. `prompt` replaces one that could not be read before."""
        call = self._operation
        if prompt and call.open:
            call.request.prompt = prompt
        if call.has_lost_a_try:  # This library gives us no place to refuse a retry.
            self.went_unasked()
        call.progress.attempt_started()

    def attempt_answered(self, status: int, request_id: str | None, wait_s: float | None, retry: bool | None) -> None:
        """Record a response's headers. `wait_s` and `retry` are what they say of when and whether to try again."""
        self._operation.progress.attempt_answered(status, request_id, wait_s, retry)

    def attempt_failed(self, error: BaseException | None) -> None:
        """Record that the latest attempt has failed, and that another will follow."""
        self._operation.attempt_failed(error)

    def paused_at_yield(self, paused: bool) -> None:
        call = self._operation
        if self.owner:
            call.paused_at_yield = paused

        reader = call.progress.reader
        if reader is None:
            reader = ReadWatch()
            call.progress.reader = reader
        reader.in_read = not paused
        reader.was_read = True

    def first_chunk(self) -> None:
        """Record the time of a stream's first chunk. Later calls do nothing."""
        call = self._operation
        if call.request.stream and not call.first_chunk_at:
            call.first_chunk_at = time.time_ns()

    def answer_delivered(self) -> None:
        """Record that the app has been given the item that finishes the answer."""
        self._operation.delivered = True

    def tools_requested(self, requests: list[ToolRequest]) -> None:
        """Record the reply's tool calls under the ids that the app will use, which a framework may have changed."""
        self._operation.tool_requests = requests

    def runs_in_background(self, response_id: str) -> None:
        """Keep the call open until a poll finds it by `in_background` or `collect`. Use this in place of `end`."""
        self._operation.runs_in_background(response_id)
        background_calls.keep(response_id, self._operation)

    def split_off(self, following: Request) -> CallHandle:
        """Make way for another billed request. Returns a call for what has been sent so far, for the caller to end."""
        earlier = self._operation.split_off(following)
        return CallHandle._of(earlier, owner=True)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        call = self._operation
        if self.owner:
            call.end(error, ending)
            return
        if self.joined or call.client_ending is not None:  # A handle below this one reports the client's part.
            return

        call.client_ended(error, ending)
        if self.is_transport and call.progress.read is None:
            outer = self.enclosing()
            if outer:
                outer.joined = False  # The library may try again, or get its reply where we cannot see.

    def raise_after_call(self, result: object) -> None:
        if not (self._operation.raises_after_call and self.owner):
            return

        error = None
        with admission.CHECKING:
            error = self._operation.error_after_call(result)
        if error:
            raise error


def gateways() -> tuple[tuple[str, str], ...]:
    """Return the `routes` setting, as pairs of a pattern for host and path, and the wire format there."""
    return state.current().settings.routes


def is_our_tracer_provider(provider: object) -> bool:
    """Return whether our spans go to this tracer provider. None stands for the global one."""
    if provider is None:
        provider = trace.get_tracer_provider()
    return state.current().spans.provider is provider


def _join_enclosing_call(position: Position, is_transport: bool) -> ModelCall | None:
    """Join the framework's call and return it, if the caller is directly in it and no other client has it."""
    outer = position.context[_ENCLOSING_CALL]
    assert isinstance(outer, CallHandle)
    if is_transport:
        deferred.moved_on()  # The library may have stopped short of the very end of its last stream.

    with LOCK:
        call = outer._operation
        is_next_request = is_transport and call.client_ending is not None
        if call is not position.parent or not call.open:
            return None
        if outer.joined and not is_next_request:
            return None
        outer.joined = True
        return call


def _charge_to_poll(request: Request, reply: Reply) -> None:
    """Record a call for a polled response here, if this is the first poll in any process to claim it."""
    assert reply.id is not None
    store = state.current().store

    # A batch that failed has no usage, but the estimate that it drew is to be given back.
    is_free = bool(reply.error and not reply.usage)
    needs_refund = is_free and request.operation == BATCH and batches.has_draws(reply.id, store)
    if is_free and not needs_refund:
        return

    part = claims.USAGE if reply.final_usage or needs_refund else claims.FLAG
    claim = claims.claim(store, reply.id, part)
    if not claim.due:
        return

    handle = CallHandle(request, framework=False)
    handle._operation.claim = claim
    handle.went_unasked()
    handle.progress.responded(lambda: reply)
    handle.end()
