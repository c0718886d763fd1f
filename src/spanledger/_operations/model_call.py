"""Model calls."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from opentelemetry.trace import SpanKind

from .._budgets import batches, claims
from .._budgets.reservation import Reservation
from .._budgets.resolve import AppliedBudget
from .._budgets.rules import not_negative
from .._core import classify, finish_reasons, metering
from .._core.budget import NOTHING, Amounts, Need
from .._core.errors import SpanledgerError, UsageMissing
from .._core.facts import BATCH, EMBEDDINGS, ESTIMATED_OPERATIONS, TEXT_OPERATIONS, Prompt, Reply, Request, ToolRequest
from .._core.ledger import Charge, Entry, Source, Totals
from .._core.outcome import ABANDONED, COMPLETED, UNANSWERED, Ending
from .._core.placeholders import has_true_usage
from .._core.providers import provider_at
from .._core.tool_names import is_plain_name
from .._otel import attributes, content, names
from .._otel.attributes import Attributes
from .._support import LOCK, contained, warn_once
from . import state
from .budgeted import BudgetedOperation
from .forecast import Forecast
from .listeners import LISTENERS
from .node import note_fault
from .operation import Position
from .progress import CACHED, SENT, STREAMING, WAITING, Progress
from .turn import Turn, turns_around

_READING, _CAPTURING = contained("read usage"), contained("capture content")
_LEARNING = contained("settle a budget")
_NO_PROMPT = Prompt()


class ModelCall(BudgetedOperation):
    """One request to a model: one span and one ledger entry, however many libraries it passes through."""

    kind, category, span_kind = "model_call", "provider", SpanKind.CLIENT
    children_are_side_calls = is_labelled = True

    # What its `CallHandle`s have heard.
    tool_requests: list[ToolRequest] | None = None  # from a framework, whose ids are the ones that the app will use
    client_ending: Ending | None = None  # of the client's part, under a framework that owns the call
    first_chunk_at: int | None = None
    delivered = False  # whether the client's stream has handed on the item that finishes the answer
    by_transport = False  # whether that client is a bare transport, below a library that we do not know
    claim: claims.Claim | None = None  # set from the start if another process, or an earlier turn, sent the request

    after_end: "Callable[[ModelCall], None] | None" = None
    reply = Reply()  # until the call ends
    raises_after_call = False
    waited_s = 0.0  # for room on its budgets
    has_lost_a_try = False  # whether its reservation went to a try that may have been billed, so the next needs one
    _counts = True  # as one of `model_calls`
    _content: Attributes | None = None
    _refined: Request | None = None
    _entry: Entry | None = None
    _forecast: Forecast | None = None
    _drawn: Amounts | None = None  # the estimate that its budgets were charged, if it is a batch
    _is_in_budgets = False  # whether they already have it among their `model_calls`
    _split_at: int | None = None
    _reported = False

    def __init__(self, request: Request, position: Position, at: int | None = None) -> None:
        name = f"{request.operation} {request.model}" if request.model else request.operation
        self._at_start = attributes.of_request(request)
        super().__init__(name, position, self._at_start, keys=request.keys, at=at)
        self.request, self.progress = request, Progress()
        estimator = self.turn.estimator if self.turn and request.operation in ESTIMATED_OPERATIONS else None
        self._meter = metering.Meter(request, self.runtime.prices, estimator)
        if request.operation not in TEXT_OPERATIONS:
            self.side, self._counts = True, request.operation != EMBEDDINGS
            self._meter.route_cost = metering.route_cost(request, self.runtime.settings.route_costs)
        if self.runtime.captures:
            with _CAPTURING:
                self._content = content.of_prompt(request.prompt)

    def refine(self, request: Request) -> None:
        """The client under a framework knows better where the call goes."""
        if self.by_transport and provider_at(request.endpoint.host) is None:  # A format does not say who speaks it.
            request.endpoint = request.endpoint._replace(provider=self.request.endpoint.provider)
        self.request.endpoint, self.request.model = request.endpoint, request.model or self.request.model
        self.request.search_unit = request.search_unit
        self._refined = request

    def resume(self, following: Request) -> None:
        """The library under a framework makes another request: a retry, or after a reply the next part of its work."""
        ending, self.client_ending = self.client_ending, None
        if self.progress.read is None:
            self.attempt_failed(None, ending)
        else:
            self.split_off(following).end(ending=None if ending is COMPLETED else ending)

    def attempt_failed(self, error: BaseException | None, ending: Ending | None = None) -> None:
        """Record a try that another will follow. If it may have been billed, its estimate draws on the budgets."""
        lost = self.progress.attempt_failed(self, error, ending)
        reservation = self.reservation
        if lost and reservation and any(reservation.need.expected.metered()):
            self._draw(reservation.estimate_to_charge() if _timed_out(lost) else reservation.need.least)
            self.has_lost_a_try = True

    def runs_in_background(self, response_id: str) -> None:
        """Record that the provider has queued the work. A batch's estimate draws on the budgets from now on."""
        self.progress.in_background = True
        reservation = self.reservation
        if self.request.operation == BATCH and reservation and any(reservation.need.expected.metered()):
            self._drawn = reservation.estimate_to_charge()
            batches.record_draws(response_id, reservation, self._drawn, self.runtime.store)
            self._draw(self._drawn)

    def forecast_for(self, budgets: Sequence[AppliedBudget]) -> Forecast:
        """Return what its need of these budgets is worked out by. A retry keeps that of the first try."""
        self.has_lost_a_try = False
        if self._forecast is None:
            self._forecast = Forecast(self.request, self._meter, self.runtime, budgets)
        return self._forecast

    @property
    def calls_to_count(self) -> int:
        return int(self._counts and not self._is_in_budgets)

    def split_off(self, following: Request) -> "ModelCall":
        """Hand what has been sent so far to a call below this one, which then stands for `following`."""
        earlier = ModelCall(replace(self._refined or self.request), self.inside(), self._split_at or self.started)
        earlier.progress, earlier.reservation, earlier._forecast = self.progress, self.reservation, self._forecast
        earlier._is_in_budgets = self._is_in_budgets
        self._forecast = None
        self._is_in_budgets = False
        earlier.first_chunk_at, earlier._meter = self.first_chunk_at, self._meter.for_request(earlier.request)
        with LOCK:
            if self.in_flight:
                self.update_ancestors(lambda totals: totals.end_call(self._counts))
                earlier.go_ahead()
            self.progress, self.reservation, self.in_flight, self.delivered = Progress(), None, False, False
        self._split_at, self._meter = time.time_ns(), self._meter.for_request(following, measured=False)
        self.refine(following)
        self.writer.rename(f"{following.operation} {self.request.model}")
        return earlier

    def admit(self) -> SpanledgerError | None:
        if refusal := self.reservation and super().admit():
            return refusal
        if self.runtime.settings.require_usage and any(isinstance(n, Turn) and n.usage_missing for n in self.ancestors):
            return UsageMissing("refused: an earlier call of this turn reported no usage", report=self._report())
        self._note_admitted(self.started)
        if self.web_request:
            self.web_request.call_admitted()
        self.go_ahead()
        return None

    def go_ahead(self) -> None:
        with LOCK:
            if self.open and not self.in_flight and self._entry is None:
                self.progress.admitted()
                self.in_flight = True
                if self.ancestors:
                    self.update_ancestors(lambda totals: totals.begin_call(self._counts))

    def error_after_call(self, result: object) -> UsageMissing:
        if self.parent is None and self._entry and not self._reported:
            self._reported = True
            self.totals.add(self._entry)  # A lone call's report is of the call itself.
        message = f"the call to {self.request.model!r} reported no usage, and SPANLEDGER_REQUIRE_USAGE is on"
        return UsageMissing(message, response=result, report=self._report())

    def entry_so_far(self) -> Entry:
        return self._make_entry(self._read(), ABANDONED, "in_flight")

    def streamed_so_far(self) -> Entry | None:
        return self.entry_so_far() if self.progress.state is STREAMING else None

    def left_unread(self) -> bool:
        return bool(self.paused_at_yield or self.first_chunk_at) and not self._read().complete

    def tell_turn(self, turn: Turn) -> None:
        """That this was its latest main call."""
        if not all(is_plain_name(request.name) for request in self.reply.tool_requests):
            with _READING:
                turn.note_offered_tools(content.tool_names((self._refined or self.request).prompt))
        wants_answers = bool(self.reply.tool_requests) and not self.request.forces_tool
        unanswered = wants_answers and self.ending in (None, COMPLETED) and not turn.policy.caller_runs_tools
        turn.note_call(UNANSWERED if unanswered else self.ending or COMPLETED, self.started, time.time_ns())

    def _read(self) -> Reply:
        with _READING:
            read = self.progress.read
            reply = read() if read else Reply()
            if reply.replayed and not reply.retrievable:  # A poll shows work that was billed, whoever answers it.
                self.progress.cache_hit()
            return reply
        self.unverified = True
        return Reply(complete=True)

    def _subject(self) -> tuple[str | None, str | None]:
        return self.request.model, self.in_tool

    def _need(self, budgets: Sequence[AppliedBudget]) -> Need:
        if self.claim:
            return Need(NOTHING, NOTHING)
        return self.forecast_for(budgets).need(self.calls_to_count)

    def _draw(self, estimate: Amounts) -> None:
        """Settle the reservation with an estimate, before the call has ended."""
        assert self.reservation is not None
        self._apply_when_done(self.apply(self.reservation.settle(estimate)))
        self.reservation = None
        self._is_in_budgets = True

    def _settle(self) -> None:
        entry = self._entry
        if self._forecast:  # First, so that the calls which this wakes are judged by what it has shown.
            with _LEARNING:
                self._forecast.learn(entry)
        if entry and self.request.operation == BATCH and (self.claim or self._drawn):
            with _LEARNING:
                self._reopen_draws(entry)
        super()._settle()

    def _reopen_draws(self, entry: Entry) -> None:
        """Ask a batch's budgets again, so that settling puts its usage in the place of the estimate that they hold."""
        if entry.response_id is None or not (entry.source == "provider" or self.reply.error):
            return
        is_claimed = self.claim or entry.source == "provider"
        if not (is_claimed or claims.claim(self.runtime.store, entry.response_id, claims.USAGE).due):
            return  # It failed, and another poll has given its estimate back.
        self.reservation = None
        budgets = batches.as_drawn(entry.response_id, self.selected_budgets(), self.runtime.store)
        if self._drawn:
            own = {"prepaid": self._drawn.metered(), "refunds": True}
            budgets = [replace(each, **own) if each.own_counter else each for each in budgets]  # type: ignore[arg-type]
        self.ask(Reservation(budgets, self.runtime.store, Need(NOTHING, NOTHING)), enforce=False)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        reply = self.reply = self._read()
        progress, settings = self.progress, self.runtime.settings
        if self.tool_requests is not None:
            reply.tool_requests = self.tool_requests
        normal = settings.normal_finish_reasons
        if wanted := (self._refined or self.request).wanted_finish:
            normal = (*normal, wanted)
        replied = finish_reasons.ending_of(reply, normal) if progress.read else COMPLETED
        if self.reservation and self.reservation.refusal and progress.state is WAITING:
            replied = classify.of_refusal(self.reservation.refusal.error())  # Middleware may have swallowed it.
        result = COMPLETED if reply.queued and self.request.operation == BATCH else ending or replied
        if error is not None:
            progress.raised(error)
            result = classify.of_error(error, "output" if reply.complete else "provider")
            if replied.reason and result.outcome == "failed":
                result = replace(replied, error_type=result.error_type)  # Parsing failed because the reply was cut.
            elif (
                self.client_ending
                and self.client_ending.outcome == result.outcome == "failed"
                and not self.by_transport
            ):
                result = self.client_ending
        if result is ABANDONED and (self.delivered or self.client_ending is COMPLETED):
            result = replied  # The framework's stream was dropped after the provider had finished its answer.
        if settings.require_usage and error is None and reply.complete and self._lacks_usage(reply):
            self.raises_after_call, result = True, classify.of_refusal(UsageMissing(""))
            for turn in () if self.position.guessed else turns_around(self):
                turn.note_missing_usage(result)
        return progress.explain(result, error) if result.failure else result

    def _lacks_usage(self, reply: Reply) -> bool:
        expected = self.request.operation in ESTIMATED_OPERATIONS and self.progress.state is not CACHED
        return expected and not has_true_usage(self.request.operation, reply) and not reply.error

    def _charges(self, reply: Reply, ending: Ending) -> tuple[Source, list[Charge]]:
        if self.progress.state is CACHED:
            return "cache", []
        if has_true_usage(self.request.operation, reply):
            return "provider", self._meter.reported(reply)
        if not self.progress.may_be_billed(reply, ending):
            return "none", []
        if self.request.operation in ESTIMATED_OPERATIONS:
            return "estimated", self._meter.estimated(reply)
        if reply.audio_seconds:
            return "estimated", self._meter.estimated_from_audio(reply)
        return "unmetered", self._meter.unmetered(reply)

    def _charged_once(self, entry: Entry) -> Entry:
        """For usage that a poll can show again, here or in another process."""
        if self.claim or not (entry.response_id and entry.charges):
            return entry
        part = claims.USAGE if entry.source == "provider" else claims.ESTIMATE
        claim = claims.claim(self.runtime.store, entry.response_id, part, metering.spent(entry))
        return entry if claim.due else entry._replace(source="none", charges=[])

    def _make_entry(self, reply: Reply, ending: Ending, outcome: str) -> Entry:
        request, progress = self.request, self.progress
        return Entry(
            *self._charges(reply, ending),
            self._counts and progress.state not in (WAITING, CACHED),
            progress.uncertain,
            self.path,
            self.depth,
            request.operation,
            request.endpoint.provider,
            reply.model or request.model,
            reply.id,
            progress.request_id,
            progress.status,
            reply.finish_reasons[0] if reply.finish_reasons else None,
            outcome,
            self.in_tool,
        )

    def _conclude(self, ending: Ending) -> Attributes:
        made = self.progress.state not in (WAITING, CACHED)
        if (entry := self._entry) is None:
            entry = self._make_entry(self.reply, ending, ending.outcome)
            entry = self._entry = self._charged_once(entry) if self.reply.retrievable else entry
            with LOCK:
                if self.ancestors:
                    self.update_ancestors(self._record)
                self.in_flight = False
                state.recent_calls.append((now := time.time_ns(), self.request.model, entry))
            if made:
                self.publish(entry)
                error_type = ending.error_type if ending.outcome == "failed" else None
                self.runtime.metrics.call(entry, self.request.model, max(0, now - self.started) / 1e9, error_type)
        elif self.in_flight:  # An interrupt came while the totals were being updated.
            note_fault(self.ancestors, decides=False)
        attrs = attributes.of_call(entry, self.reply, self.request.endpoint)
        if entry.source == "unmetered" and self.request.route:
            attrs[names.ROUTE] = self.request.route
            if entry.charges[0].cost is None:
                _warn_of_unmetered(f"{self.request.endpoint.host or ''}{self.request.route}")
        if self.waited_s:
            attrs[names.BUDGET_WAIT] = self.waited_s
        if self._refined:
            attrs.update(attributes.of_request(self._refined).items() - self._at_start.items())
        attrs[names.ATTEMPTS] = self.progress.attempts or int(made)
        if self.first_chunk_at:
            attrs[names.TIME_TO_FIRST_CHUNK] = (self.first_chunk_at - self.started) / 1e9
        if self.runtime.captures:
            with _CAPTURING:
                attrs |= self._capture(attrs)
        return attrs

    def _spent(self, reserved: Amounts) -> Amounts:
        if self._entry is None:  # A fault has kept us from reading the bill, so the estimate stands.
            return NOTHING if self.progress.state is WAITING else reserved
        spent = self._spent_by(self._entry)
        if self.progress.state is SENT and self.reservation and self._decided and _timed_out(self._decided):
            spent = Amounts(*map(max, spent, self.reservation.estimate_to_charge()))  # The provider may write on.
        if self.claim:  # Its sender has counted the call, and may have given an estimate.
            return not_negative(spent.minus(self.claim.paid)).metered()
        return spent.metered() if self._is_in_budgets else spent

    def _record(self, totals: Totals) -> None:
        assert self._entry is not None
        if self.in_flight:
            totals.end_call(self._counts)
        if self.progress.state is not WAITING:
            totals.add(self._entry)
        totals.has_calls = True

    def _capture(self, attrs: Attributes) -> Attributes:
        captured, mode = (self._content or {}) | content.of_reply(self.reply), self.runtime.settings.content
        if mode in content.IN_EVENTS:
            content.emit(attributes.of_request(self.request) | attrs | captured, self.context())
        return content.for_span(captured) if mode in content.ON_SPANS else {}

    def _summary(self) -> Attributes:
        return {}

    def _ended(self, ending: Ending) -> None:
        after_end, self.after_end = self.after_end, None
        if after_end:
            after_end(self)
        alone = self.turn is None and not isinstance(self.parent, ModelCall)
        if alone and ending.outcome == "incomplete":  # A failure raised, so the app has dealt with it.
            for listener in LISTENERS:
                listener.on_outcome(ending)
        # A context or a stream can keep the call for long, but must not keep the caller's prompt.
        self.request.prompt = _NO_PROMPT
        self.request.plans = None
        self.progress.forget_reply()
        if self._split_at and self._refined:
            self._refined.prompt = _NO_PROMPT
        self._refined = self._content = None


def _timed_out(ending: Ending) -> bool:
    return ending.failure is not None and ending.failure.category == "timeout"


def _warn_of_unmetered(route: str) -> None:
    message = "%s can be billed, but its usage could not be read. It is unmetered, so totals are not exact."
    warn_once(("unmetered", route), message, route)
