"""One request to a model, from its reservation to its ledger entry."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from opentelemetry.trace import SpanKind

from .._budgets import claims
from .._budgets.resolve import AppliedBudget
from .._budgets.rules import not_negative
from .._core import classify, finish_reasons, metering
from .._core.budget import NOTHING, Amounts, Need
from .._core.errors import SpanledgerError, UsageMissing
from .._core.facts import BATCH, EMBEDDINGS, ESTIMATED_OPERATIONS, TEXT_OPERATIONS, Prompt, Reply, Request, ToolRequest
from .._core.ledger import Entry, Totals
from .._core.outcome import ABANDONED, COMPLETED, UNANSWERED, Ending
from .._core.providers import provider_at
from .._core.tool_names import is_plain_name
from .._otel import attributes, content, names
from .._otel.attributes import Attributes
from .._support import LOCK, contained
from . import billing, state
from .budgeted import BudgetedOperation
from .forecast import Forecast
from .gateway_calls import GatewayCalls
from .listeners import LISTENERS
from .node import note_fault
from .operation import Position
from .progress import CACHED, SENT, STREAMING, WAITING, Progress
from .turn import Turn, turns_around

_READING = contained("read usage")
_CAPTURING = contained("capture content")
_LEARNING = contained("settle a budget")
_NO_PROMPT = Prompt()
_NOT_MADE = (WAITING, CACHED)  # the states of a call that never went to its provider
_NS_PER_SECOND = 1e9


class ModelCall(BudgetedOperation):
    """One request to a model: one span and one ledger entry, however many libraries it passes through.

    Where a framework such as LangChain calls a client such as OpenAI's, the framework's wrapper owns the call, and the
    client's wrapper joins it.
    """

    kind = "model_call"
    category = "provider"
    span_kind = SpanKind.CLIENT
    children_are_side_calls = True
    is_labelled = True

    # What the call's handles have reported.
    tool_requests: list[ToolRequest] | None = None  # from a framework, whose ids are the ones that the app will use
    client_ending: Ending | None = None  # how the part of a client that joined the call ended
    by_transport = False  # whether that client is a bare transport, below a library that we do not know
    first_chunk_at: int | None = None
    delivered = False  # whether the client's stream has handed on the item that finishes the answer
    claim: claims.Claim | None = None  # set on a poll, which charges a request that other work has sent

    after_end: "Callable[[ModelCall], None] | None" = None  # tells the code that placed the call of its reply
    reply = Reply()  # empty until the call ends
    raises_after_call = False  # whether the app is to get `UsageMissing` in place of the reply
    waited_s = 0.0  # how long it has waited for room on its budgets
    has_lost_a_try = False  # whether its reservation went to a try that may have been billed, so the next needs one
    _counts = True  # whether it is one of `model_calls`
    _is_in_budgets = False  # whether the budgets already have it among their `model_calls`
    _captured_prompt: Attributes | None = None
    _clients_request: Request | None = None  # the request as the client that joined has read it
    _entry: Entry | None = None  # set when the call ends
    _forecast: Forecast | None = None
    _gateway_calls: GatewayCalls | None = None  # set if the request goes to one of the app's own services
    _split_at: int | None = None  # when the latest part was split off
    _has_own_totals = False

    def __init__(self, request: Request, position: Position, at: int | None = None) -> None:
        name = f"{request.operation} {request.model}" if request.model else request.operation
        self._first_attrs = attributes.of_request(request)
        super().__init__(name, position, self._first_attrs, keys=request.keys, at=at)
        self.request = request
        self.progress = Progress()

        estimator = None
        if self.turn and request.operation in ESTIMATED_OPERATIONS:
            estimator = self.turn.estimator
        self._meter = metering.Meter(request, self.runtime.prices, estimator, self.runtime.prompt_counts)
        if request.operation not in TEXT_OPERATIONS:
            self.side = True
            self._counts = request.operation != EMBEDDINGS
            self._meter.route_cost = metering.route_cost(request, self.runtime.settings.route_costs)

        if self.runtime.captures:
            with _CAPTURING:
                self._captured_prompt = content.of_prompt(request.prompt)

    def client_joined(self, request: Request, *, is_transport: bool) -> None:
        """Record that a client under the framework that owns the call is about to send `request`."""
        self.by_transport = is_transport
        if self.client_ending:
            self._resume(request)
        self._refine(request)

    def client_ended(self, error: BaseException | None, ending: Ending | None) -> None:
        """Record how the part of a client that joined has ended. The call itself ends with the framework's part."""
        if error is None:
            self.client_ending = ending or COMPLETED
        else:
            self.progress.raised(error)
            self.client_ending = classify.of_error(error, "provider")

    def _refine(self, request: Request) -> None:
        """Take the endpoint and the model from the client's request, as a framework knows them less well."""
        if self.by_transport and provider_at(request.endpoint.host) is None:
            # A transport knows only the wire format, which does not say who the provider is.
            request.endpoint = request.endpoint._replace(provider=self.request.endpoint.provider)
        self.request.endpoint = request.endpoint
        self.request.model = request.model or self.request.model
        self.request.search_unit = request.search_unit
        self.request.has_stored_tools = request.has_stored_tools
        if self.request.allowed_tools is None:
            self.request.allowed_tools = request.allowed_tools
        self._clients_request = request

    def _resume(self, following: Request) -> None:
        """Make way for the client's next request: a retry, or after a reply the next part of its work."""
        ending = self.client_ending
        self.client_ending = None
        if self.progress.read is None:
            self.attempt_failed(None, ending)
            return

        earlier = self.split_off(following)
        earlier.end(ending=None if ending is COMPLETED else ending)

    def split_off(self, following: Request) -> "ModelCall":
        """Hand what has been sent so far to a new child call, and return that. This call goes on with `following`."""
        earlier_request = replace(self._clients_request or self.request)
        earlier = ModelCall(earlier_request, self.inside(), at=self._split_at or self.started)
        earlier.progress = self.progress
        earlier.reservation = self.reservation
        earlier.first_chunk_at = self.first_chunk_at
        earlier._forecast = self._forecast
        earlier._gateway_calls = self._gateway_calls
        earlier._is_in_budgets = self._is_in_budgets
        earlier._meter = self._meter.for_request(earlier.request)

        self._forecast = None
        self._gateway_calls = None
        self._is_in_budgets = False
        with LOCK:
            if self.in_flight:
                self.update_ancestors(lambda totals: totals.end_call(self._counts))
                earlier.go_ahead()
            self.progress = Progress()
            self.reservation = None
            self.in_flight = False
            self.delivered = False

        self._split_at = time.time_ns()
        self._meter = self._meter.for_request(following, measured=False)
        self._refine(following)
        self.writer.rename(f"{following.operation} {self.request.model}")
        return earlier

    def goes_through_a_gateway(self) -> GatewayCalls:
        """Record that the request goes to one of the app's own services, and return where its reports belong."""
        with LOCK:
            if self._gateway_calls is None:
                self._gateway_calls = GatewayCalls(self.request.operation)
            return self._gateway_calls

    def forecast_for(self, budgets: Sequence[AppliedBudget]) -> Forecast:
        """Return the forecast for a new reservation on these budgets. A retry keeps the forecast of the first try."""
        self.has_lost_a_try = False
        if self._forecast is None:
            self._forecast = Forecast(self.request, self._meter, self.runtime, budgets)
        return self._forecast

    @property
    def calls_to_count(self) -> int:
        """The count that a new reservation adds to the budgets' `model_calls`: 1, or 0 for a retry or an embedding."""
        return int(self._counts and not self._is_in_budgets)

    def admit(self) -> SpanledgerError | None:
        if self.reservation:
            refusal = super().admit()
            if refusal is not None:
                return refusal
        if self.runtime.settings.require_usage and self._follows_missing_usage():
            return UsageMissing("refused: an earlier call of this turn reported no usage", report=self._report())

        self._note_admitted(self.started)
        if self.web_request:
            self.web_request.call_admitted()
        self.go_ahead()
        return None

    def go_ahead(self) -> None:
        """Count the call as in flight in its ancestors' totals, once."""
        with LOCK:
            if self.open and not self.in_flight and self._entry is None:
                self.progress.admitted()
                self.in_flight = True
                if self.ancestors:
                    self.update_ancestors(lambda totals: totals.begin_call(self._counts))

    def attempt_failed(self, error: BaseException | None, ending: Ending | None = None) -> None:
        """Record a try that another will follow. If it may have been billed, its estimate draws on the budgets."""
        lost = self.progress.attempt_failed(self, error, ending)
        reservation = self.reservation
        if not (lost and reservation and any(reservation.need.expected.metered())):
            return

        if _timed_out(lost):
            self._draw(reservation.estimate_to_charge())
        else:
            self._draw(reservation.need.least)
        self.has_lost_a_try = True

    def runs_in_background(self, response_id: str) -> None:
        """Record that the provider has queued the work under this id."""
        self.progress.in_background = True

    def error_after_call(self, result: object) -> UsageMissing:
        """Return the error that the app gets in place of `result`, because the call reported no usage."""
        if self.parent is None and self._entry and not self._has_own_totals:
            self._has_own_totals = True
            self.totals.add(self._entry)  # A lone call's report is of the call itself.
        message = f"the call to {self.request.model!r} reported no usage, and SPANLEDGER_REQUIRE_USAGE is on"
        return UsageMissing(message, response=result, report=self._report())

    def entry_so_far(self) -> Entry:
        """Return the ledger entry that the call would have if it were abandoned now."""
        return self._make_entry(self._read_reply(), ABANDONED, "in_flight")

    def streamed_so_far(self) -> Entry | None:
        if self.progress.state is not STREAMING:
            return None
        return self.entry_so_far()

    def left_unread(self) -> bool:
        has_begun = self.paused_at_yield or self.first_chunk_at is not None
        return has_begun and not self._read_reply().complete

    def tell_turn(self, turn: Turn, if_unanswered: Ending | None = None) -> None:
        """Record this as the turn's latest main call, which decides its outcome.

        `if_unanswered` is how the turn has ended if nobody answers the reply's tool calls, where the caller can tell.
        """
        tool_requests = self.reply.tool_requests
        if not all(is_plain_name(request.name) for request in tool_requests):
            with _READING:
                request = self._clients_request or self.request
                turn.note_offered_tools(content.tool_names(request.prompt))

        ending = self.ending or COMPLETED
        if tool_requests and ending == COMPLETED and not turn.policy.caller_runs_tools:
            ending = if_unanswered or (COMPLETED if self.request.forces_tool else UNANSWERED)
        turn.note_call(ending, self.started, time.time_ns())

    def _follows_missing_usage(self) -> bool:
        return any(isinstance(node, Turn) and node.usage_missing for node in self.ancestors)

    def _read_reply(self) -> Reply:
        """Return as much of the reply as has come. After a fault it is empty, and the call is unverified."""
        with _READING:
            read = self.progress.read
            reply = read() if read else Reply()
            if reply.replayed and not reply.retrievable:  # A poll shows work that was billed, whoever answers it.
                self.progress.cache_hit()
            return reply
        self.unverified = True
        return Reply(complete=True)

    def _model_name(self) -> str | None:
        return self.request.model

    def _need(self, budgets: Sequence[AppliedBudget]) -> Need:
        if self.claim:
            return Need(NOTHING, NOTHING)
        return self.forecast_for(budgets).need(self.calls_to_count)

    def _draw(self, estimate: Amounts) -> None:
        """Settle the reservation with an estimate, before the call has ended."""
        assert self.reservation is not None
        verdict = self.reservation.settle(estimate)
        self._apply_when_done(self.apply(verdict))
        self.reservation = None
        self._is_in_budgets = True

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        reply = self._read_reply()
        self.reply = reply
        if self.tool_requests is not None:
            reply.tool_requests = self.tool_requests
        by_reply = self._ending_by_reply(reply)

        if error is not None:
            self.progress.raised(error)
            result = self._ending_by_error(error, by_reply)
        elif reply.queued and self.request.operation == BATCH:
            result = COMPLETED
        else:
            result = ending or by_reply

        if result is ABANDONED and (self.delivered or self.client_ending is COMPLETED):
            result = by_reply  # The framework's stream was dropped after the provider had finished its answer.

        needs_usage = self.runtime.settings.require_usage and error is None and reply.complete
        if needs_usage and billing.lacks_usage(self.request, reply, self.progress):
            result = self._stop_for_missing_usage()

        if result.failure:
            return self.progress.explain(result, error)
        return result

    def _ending_by_reply(self, reply: Reply) -> Ending:
        """Return how the call ended by the reply's finish reason, or by the refusal that kept it from being sent."""
        refusal = self.reservation.refusal if self.reservation else None
        if refusal and self.progress.state is WAITING:
            return classify.of_refusal(refusal.error())  # Middleware may have swallowed the exception.
        if self.progress.read is None:
            return COMPLETED

        normal_reasons = self.runtime.settings.normal_finish_reasons
        wanted = (self._clients_request or self.request).wanted_finish
        if wanted:
            normal_reasons = (*normal_reasons, wanted)
        return finish_reasons.ending_of(reply, normal_reasons)

    def _ending_by_error(self, error: BaseException, by_reply: Ending) -> Ending:
        """Return how the call ended with an exception. The reply or the client may know the cause of a failure."""
        result = classify.of_error(error, "output" if self.reply.complete else "provider")
        if result.outcome != "failed":
            return result
        if by_reply.reason:  # Parsing failed because the reply was cut off.
            return replace(by_reply, error_type=result.error_type)
        if self.client_ending and self.client_ending.outcome == "failed" and not self.by_transport:
            return self.client_ending
        return result

    def _stop_for_missing_usage(self) -> Ending:
        """Stop the turns around a call that reported no usage, and return the call's ending."""
        self.raises_after_call = True
        ending = classify.of_refusal(UsageMissing(""))
        if not self.position.guessed:
            for turn in turns_around(self):
                turn.note_missing_usage(ending)
        return ending

    def _conclude(self, ending: Ending) -> Attributes:
        was_made = self.progress.state not in _NOT_MADE
        entry = self._entry
        if entry is None:
            entry = self._add_to_ledgers(ending, was_made)
        elif self.in_flight:  # An interrupt came while the totals were being updated.
            note_fault(self.ancestors, decides=False)

        attrs = attributes.of_call(entry, self.reply, self.request.endpoint)
        if entry.source == "unmetered" and self.request.route:
            attrs[names.ROUTE] = self.request.route
            if entry.charges[0].cost is None:
                billing.warn_of_unmetered(self.request)
        if self.waited_s:
            attrs[names.BUDGET_WAIT] = self.waited_s
        if self._clients_request:
            attrs.update(attributes.of_request(self._clients_request).items() - self._first_attrs.items())
        attrs[names.ATTEMPTS] = self.progress.attempts or int(was_made)
        if self.first_chunk_at:
            attrs[names.TIME_TO_FIRST_CHUNK] = (self.first_chunk_at - self.started) / _NS_PER_SECOND
        if self.runtime.captures:
            with _CAPTURING:
                attrs |= self._capture(attrs)
        if was_made:
            attrs[names.RUNNING_TOTALS] = self.add_to_running_totals(entry)
        return attrs

    def _add_to_ledgers(self, ending: Ending, was_made: bool) -> Entry:
        """Make the call's entry, and add it to the ancestors' totals and the metrics."""
        entry = self._make_entry(self.reply, ending, ending.outcome)
        if self._gateway_calls is not None:
            with LOCK:
                entry = self._gateway_calls.reconcile(entry)
            if entry.charges:  # Reports take the usage on a span to be that of the model in its response.
                self.reply.model = entry.model
        if self.reply.retrievable and not self.claim:
            entry = self._charged_once(entry)
        self._entry = entry

        with LOCK:
            if self.ancestors:
                self.update_ancestors(self._record)
            self.in_flight = False
            now = time.time_ns()
            state.recent_calls.append((now, self.request.model, entry))

        if was_made:
            self._announce(entry, ending, now)
        return entry

    def _charged_once(self, entry: Entry) -> Entry:
        return billing.charged_once(entry, self.runtime.store)

    def _announce(self, entry: Entry, ending: Ending, at: int) -> None:
        """Tell the listeners and the metrics of the call, which has ended at this time."""
        self.publish(entry)
        duration_s = max(0, at - self.started) / _NS_PER_SECOND
        error_type = ending.error_type if ending.outcome == "failed" else None
        self.runtime.metrics.call(entry, self.request.model, duration_s, error_type)

    def _make_entry(self, reply: Reply, ending: Ending, outcome: str) -> Entry:
        request = self.request
        progress = self.progress
        source, charges = billing.charges_for(request, reply, ending, progress, self._meter)
        return Entry(
            source=source,
            charges=charges,
            counted=self._counts and progress.state not in _NOT_MADE,
            uncertain=progress.uncertain,
            path=self.path,
            depth=self.depth,
            operation=request.operation,
            provider=request.endpoint.provider,
            model=reply.model or request.model,
            response_id=reply.id,
            request_id=progress.request_id,
            http_status=progress.status,
            finish_reason=reply.finish_reasons[0] if reply.finish_reasons else None,
            outcome=outcome,
            tool=self.in_tool,
        )

    def _record(self, totals: Totals) -> None:
        """Put the call's entry in an ancestor's totals, in place of its count as a call in flight."""
        assert self._entry is not None
        if self.in_flight:
            totals.end_call(self._counts)
        if self.progress.state is not WAITING:
            totals.add(self._entry)
        totals.has_calls = True

    def _capture(self, attrs: Attributes) -> Attributes:
        """Send the prompt and the reply as a log event, or return them for the span, as the settings ask."""
        captured = (self._captured_prompt or {}) | content.of_reply(self.reply)
        mode = self.runtime.settings.content
        if mode in content.IN_EVENTS:
            content.emit(attributes.of_request(self.request) | attrs | captured, self.context())
        if mode in content.ON_SPANS:
            return content.for_span(captured)
        return {}

    def _settle(self) -> None:
        if self._forecast:  # It learns first, so that the calls which settling wakes are judged by this call's bill.
            with _LEARNING:
                self._forecast.learn(self._entry)
        super()._settle()

    def _spent(self, reserved: Amounts) -> Amounts:
        if self._entry is None:  # A fault has kept us from reading the bill, so the estimate stands.
            return NOTHING if self.progress.state is WAITING else reserved

        spent = self._spent_by(self._entry)
        if self.progress.state is SENT and self.reservation and self._decided and _timed_out(self._decided):
            estimate = self.reservation.estimate_to_charge()  # The provider may go on writing after a timeout.
            spent = Amounts(*map(max, spent, estimate))

        if self.claim:  # The sender has counted the call, and may have charged an estimate.
            return not_negative(spent.minus(self.claim.paid)).metered()
        if self._is_in_budgets:
            return spent.metered()
        return spent

    def _summary(self) -> Attributes:
        return {}

    def _ended(self, ending: Ending) -> None:
        after_end = self.after_end
        self.after_end = None
        if after_end:
            after_end(self)

        is_lone_call = self.turn is None and not isinstance(self.parent, ModelCall)
        if is_lone_call and ending.outcome == "incomplete":  # A failure has raised, so the app has dealt with that.
            for listener in LISTENERS:
                listener.on_outcome(ending)

        # A context or a stream can keep the call alive for long, but must not keep the prompt or the reply with it.
        self.request.prompt = _NO_PROMPT
        self.request.plans = None
        self.progress.forget_reply()
        if self._split_at and self._clients_request:
            self._clients_request.prompt = _NO_PROMPT
        self._clients_request = None
        self._captured_prompt = None


def _timed_out(ending: Ending) -> bool:
    return ending.failure is not None and ending.failure.category == "timeout"
