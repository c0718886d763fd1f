"""One model call: one span and one ledger entry, however many layers of library it passes through."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from opentelemetry.trace import SpanKind

from .._budgets.reservation import Reservation
from .._core import finish_reasons, metering, outcome
from .._core.budget import METERED, NOTHING, Amounts
from .._core.errors import BudgetExhausted, UsageMissing
from .._core.facts import EMBEDDINGS, Prompt, Reply, ReplySource, Request, ToolRequest
from .._core.ledger import Charge, Entry, Source, Totals
from .._core.outcome import ABANDONED, COMPLETED, Ending
from .._core.report import Report
from .._otel import attributes, content, names
from .._otel.attributes import Attributes
from .._support.faults import contained
from .._support.lock import LOCK
from .._support.worker import Completion
from . import context
from .attempts import Attempts
from .context import ParentContext
from .operation import Operation, outermost_hooks

_READING, _CAPTURING = contained("read usage"), contained("capture content")
_NO_PROMPT = Prompt()
MAX_RECENT = 512

recent_calls: deque[tuple[int, str | None, Entry]] = deque(maxlen=MAX_RECENT)
"""When each of the latest calls ended, the model that it asked for, and its entry. Another instrumentor's record of
one is known by these.
"""


class ModelCall(Operation):
    kind = "model_call"
    category = "provider"
    span_kind = SpanKind.CLIENT
    shields = True

    read: ReplySource | None = None  # set by the innermost layer that sees the reply
    tool_requests: list[ToolRequest] | None = None  # set by an outer layer, whose ids are the ones the app will use
    client_ending: Ending | None = None  # how the client's part failed, under a framework that owns the call
    on_end: Callable[[ModelCall], None] | None = None
    first_chunk_at: int | None = None
    reply = Reply()  # until the call ends
    streaming = in_flight = cached = False
    answered = False  # whether the client's stream has handed on the item that finishes the answer
    _admitted = False
    _counts = True
    _content: Attributes | None = None
    _refined: Request | None = None
    _entry: Entry | None = None
    _split_at: int | None = None
    _reported = False

    def __init__(self, request: Request, site: ParentContext, at: int | None = None) -> None:
        name = f"{request.operation} {request.model}" if request.model else request.operation
        self._announced = attributes.of_request(request)
        super().__init__(name, site, self._announced, keys=request.keys, at=at)
        self.request, self.attempts = request, Attempts()
        self._meter = metering.Meter(request, self.runtime.prices, self.turn.estimator if self.turn else None)
        if request.operation == EMBEDDINGS:
            self.side, self._counts = True, False
        if self.runtime.captures:
            with _CAPTURING:
                self._content = content.of_prompt(request.prompt)

    def refine(self, request: Request) -> None:
        """The client under a framework knows better where the call goes."""
        self.request.endpoint, self.request.model = request.endpoint, request.model or self.request.model
        self._refined = request

    def split_off(self, following: Request) -> ModelCall:
        """Hand what has been sent so far to a call below this one, which then stands for `following`."""
        earlier = ModelCall(replace(self._refined or self.request), self.inside(), self._split_at or self.started)
        with LOCK:
            if self.in_flight:
                self.tell(lambda totals: totals.end_call(self._counts))
                earlier.go_ahead()
            self._admitted = self.in_flight = self.answered = False
        for name in ("hold", "attempts", "read", "streaming", "first_chunk_at"):
            setattr(earlier, name, getattr(self, name))
        earlier._meter = self._meter.for_request(earlier.request)
        self.hold, self.attempts, self.read, self.streaming = None, Attempts(), None, False
        self._split_at, self._meter = time.time_ns(), self._meter.for_request(following, measured=False)
        self.refine(following)
        self.span.update_name(f"{following.operation} {self.request.model}")
        return earlier

    def reserve(self, enforce: bool = True) -> Sequence[Completion]:
        if not self.scopes or self.hold:
            return ()
        stops = (scope.budget for scope in self.scopes if scope.budget.action == "stop")
        metered = any(budget._limits[0].dimension < METERED for budget in stops)
        want = (*(self._meter.expected() if metered else (0,) * METERED), int(self._counts), 0, 0)
        self.hold = Reservation(self, want)
        self.hold.reserve(self.scopes, enforce=enforce)
        return [self.hold.ready] if self.hold.ready and enforce else ()

    def admit(self) -> BudgetExhausted | UsageMissing | None:
        if refusal := self.hold and super().admit():
            return refusal
        if self.runtime.settings.require_usage and any(getattr(node, "usage_missing", 0) for node in self.above):
            return UsageMissing("refused: an earlier call of this turn reported no usage", report=self.home.report())
        self.go_ahead()
        return None

    def go_ahead(self) -> None:
        with LOCK:
            if not self._admitted and self.open:
                self._admitted = self.in_flight = True
                if self.above:
                    self.tell(lambda totals: totals.begin_call(self._counts))

    def objection(self, result: object) -> UsageMissing:
        message = f"the call to {self.request.model!r} reported no usage, and SPANLEDGER_REQUIRE_USAGE is on"
        return UsageMissing(message, response=result, report=self.home.report())

    def report(self, ending: Ending | None = None) -> Report:
        if self._entry and not self._reported:
            self._reported = True
            self.totals.add(self._entry)
        return super().report(ending)

    def entry_so_far(self) -> Entry:
        reply = self._read()
        return self._make_entry(reply, *self._charges(reply, ABANDONED), "in_flight")

    def left_unread(self) -> bool:
        return bool(self.with_app or self.first_chunk_at) and not self._read().complete

    def _read(self) -> Reply:
        with _READING:
            return self.read() if self.read else Reply()
        self.unverified = True
        return Reply(complete=True)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        reply = self.reply = self._read()
        if self.tool_requests is not None:
            reply.tool_requests = self.tool_requests
        normal = self.runtime.settings.normal_finish_reasons
        if wanted := (self._refined or self.request).wanted_finish:
            normal = (*normal, wanted)
        replied = finish_reasons.ending_of(reply, normal) if self.read else COMPLETED
        if self.hold and self.hold.refusal and not self._admitted:
            replied = outcome.of_refusal(self.hold.refusal.error())  # Middleware may have swallowed the exception.
        result = ending or replied
        if error is not None:
            self.attempts.broke(error)
            result = outcome.of_error(error, "output" if reply.complete else "provider")
            if replied.reason and result.outcome == "failed":
                result = replace(replied, error_type=result.error_type)  # Parsing failed because the reply was cut.
            elif self.client_ending and self.client_ending.outcome == result.outcome == "failed":
                result = self.client_ending
        if result is ABANDONED and (self.answered or self.client_ending is COMPLETED):
            result = replied  # The framework's stream was dropped after the provider had finished its answer.
        if self.runtime.settings.require_usage and self._lacks_usage(reply) and error is None and reply.complete:
            self.objects, result = True, outcome.of_refusal(UsageMissing(""))
            for turn in () if self.site.loose else self.turns():
                turn.usage_missing = True
                turn.mark(result)
        return self.attempts.explain(result, error) if result.failure else result

    def _lacks_usage(self, reply: Reply) -> bool:
        return not (reply.usage and reply.final_usage) and not self.cached and not reply.error

    def _charges(self, reply: Reply, ending: Ending) -> tuple[Source, list[Charge]]:
        if self.cached:
            return "cache", []
        if reply.usage and reply.final_usage:
            return "provider", self._meter.reported(reply)
        if self.attempts.count:
            billed = self.attempts.sent and (self.streaming or not reply.error)
        else:  # Another provider's client is out of our sight, so only the ending can tell.
            cut = ending.failure is not None and ending.failure.category in ("cancelled", "timeout")
            billed = self._admitted and (cut or self.read is not None)
        return ("estimated", self._meter.estimated(reply)) if billed else ("none", [])

    def _make_entry(self, reply: Reply, source: Source, charges: list[Charge], result: str) -> Entry:
        request, attempts = self.request, self.attempts
        return Entry(
            source,
            charges,
            self._counts and self._admitted and not self.cached,
            attempts.uncertain,
            self.path,
            self.depth,
            request.operation,
            request.endpoint.provider,
            reply.model or request.model,
            reply.id,
            attempts.request_id,
            attempts.status,
            reply.finish_reasons[0] if reply.finish_reasons else None,
            result,
        )

    def _conclude(self, ending: Ending) -> Attributes:
        if (entry := self._entry) is None:
            entry = self._entry = self._make_entry(self.reply, *self._charges(self.reply, ending), ending.outcome)
            with LOCK:
                if self.above:
                    self.tell(self._record)
                self.in_flight = False
                recent_calls.append((now := time.time_ns(), self.request.model, entry))
            if self._admitted and not self.cached:
                seconds = max(0, now - self.started) / 1e9
                error_type = ending.error_type if ending.outcome == "failed" else None
                self.runtime.metrics.call(entry, self.request.model, seconds, error_type)
        elif self.in_flight:  # An interrupt came while the totals were being told.
            context.note_fault(self.above, decides=False)
        facts = attributes.of_call(entry, self.reply)
        if self._refined:
            facts.update(attributes.of_request(self._refined).items() - self._announced.items())
        facts[names.ATTEMPTS] = self.attempts.count or int(self._admitted and not self.cached)
        if self.first_chunk_at:
            facts[names.TIME_TO_FIRST_CHUNK] = (self.first_chunk_at - self.started) / 1e9
        if self.runtime.captures:
            with _CAPTURING:
                facts |= self._capture(facts)
        return facts

    def _spent(self, reserved: Amounts) -> Amounts:
        if self._entry is None:  # A fault has kept us from reading the bill, so the estimate stands.
            return reserved if self._admitted else NOTHING
        return metering.spent(self._entry, self.scopes)

    def _record(self, totals: Totals) -> None:
        assert self._entry is not None
        if self.in_flight:
            totals.end_call(self._counts)
        if self._admitted or self.cached:
            totals.add(self._entry)
        totals.has_calls = True

    def _capture(self, facts: Attributes) -> Attributes:
        captured, mode = (self._content or {}) | content.of_reply(self.reply), self.runtime.settings.content
        if mode in content.IN_EVENTS:
            content.emit(attributes.of_request(self.request) | facts | captured, self.context())
        return content.for_span(captured) if mode in content.ON_SPANS else {}

    def _summary(self) -> Attributes:
        return {}

    def _ended(self, ending: Ending) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(self)
        alone = self.turn is None and not isinstance(self.parent, ModelCall)
        if alone and ending.outcome == "incomplete":  # A failure raised, so the app has dealt with it.
            for hook in outermost_hooks:
                hook(ending)
        # A context or a stream can keep the call for long, but must not keep the caller's prompt.
        self.request.prompt, self.read = _NO_PROMPT, None
        if self._split_at and self._refined:
            self._refined.prompt = _NO_PROMPT
        self._refined = self._content = None
