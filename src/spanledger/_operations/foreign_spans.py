"""Joins the ledger to spans that spanledger did not make: the app's own, and other instrumentors' model calls."""

from collections.abc import Iterator

from opentelemetry.context import Context, get_value
from opentelemetry.sdk.trace import ReadableSpan, Span
from opentelemetry.trace import StatusCode

from .._core import metering
from .._core.budget import Amounts
from .._core.facts import EMBEDDINGS, PICO, Endpoint, Prompt, Reply, Request, Usage
from .._core.ledger import Charge, Entry, Source
from .._core.outcome import COMPLETED
from .._core.providers import provider_at
from .._otel import attributes, names, third_party_spans
from .._otel.attributes import Attributes
from .._otel.internals import EndingSpanProcessor
from .._otel.third_party_spans import OurCall, ThirdPartyCall
from .._support import LOCK, contained, deferred, warn_once
from . import state
from .budgeted import BudgetedOperation
from .model_call import ModelCall
from .operation import OPERATION_KEY
from .position import AppSpan, current_position, mark_counted
from .visits import with_caller

_PROCESSING = contained("process a span")
_HTTPS_PORT = 443


class BudgetSpanProcessor(EndingSpanProcessor):
    """An OpenTelemetry span processor that joins the app's own spans to spanledger's totals and budgets.

    It writes the totals of the model calls below each of the app's spans to that span, and ends an inferred turn when
    the span around it ends. It also charges the model calls that only another instrumentor traces, such as those over
    gRPC. It exports nothing. spanledger adds one to the tracer provider by itself, and a second does no harm.

    It takes no arguments. Budgets go to `instrument()`, and an exporter to a processor of its own.

    Raises:
        TypeError: An argument was given.

    Example:
        provider = TracerProvider()
        provider.add_span_processor(spanledger.BudgetSpanProcessor())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    """

    _our_scope: object = object()  # the scope of our latest span, which is quicker to compare than its name

    def __init__(self) -> None:
        super().__init__()  # Without this method, a wrong argument's error would name the private base class.

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Give a span of the app's a place in the call tree. The SDK calls this.

        Args:
            span: The span that has started.
            parent_context: The context in which it started. The default is the current one.
        """
        if span.instrumentation_scope is self._our_scope or self._is_ours(span):
            return

        with _PROCESSING:
            node = AppSpan(span, current_position(parent_context))
            node.began_in_a_call = isinstance(get_value(OPERATION_KEY), ModelCall)
            state.register_span(node)

    def _before_end(self, span: Span) -> None:
        """End the streams that the app has finished with, while their usage can still be written to the span."""
        if span.instrumentation_scope is self._our_scope:
            return

        node = state.open_spans.get(span.context.span_id)
        if isinstance(node, AppSpan) and node.totals.in_flight:
            deferred.moved_on()

    def on_end(self, span: ReadableSpan) -> None:
        """End what must not outlast a span of the app's, and charge the span if it is a model call. The SDK calls this.

        Args:
            span: The span that has ended.
        """
        if span.instrumentation_scope is self._our_scope or self._is_ours(span):
            return

        with _PROCESSING:
            if span.context is None:
                return
            node = state.open_spans.pop(span.context.span_id, None)
            if not isinstance(node, AppSpan):
                return

            with LOCK:
                node.open = False
                callbacks = list(node.on_end_callbacks.values())
            for callback in callbacks:
                callback(COMPLETED)
            _charge_if_model_call(node, span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Return True, as this processor holds nothing back.

        In SDK 1.41 the base class returns None, and the processors behind it are then not flushed.

        Args:
            timeout_millis: Not used.
        """
        return True

    def _is_ours(self, span: ReadableSpan) -> bool:
        scope = span.instrumentation_scope
        if scope is None or scope.name != names.SCOPE:
            return False
        self._our_scope = scope
        return True


class _ForeignCall(BudgetedOperation):
    """A model call that another instrumentor has traced. It is over already, and its span is never ended by us."""

    kind = "model_call"

    def __init__(self, node: AppSpan) -> None:
        name = str(getattr(node.span, "name", ""))
        super().__init__(name, with_caller(node.position), {}, span=node.span)
        self.discard()

    def charge(self, theirs: ThirdPartyCall, address: str | None) -> Attributes:
        """Add the call to the totals, budgets and metrics. Returns the attributes that a span of ours would have."""
        provider = provider_at(address) or (theirs.provider or "unknown").lower()
        endpoint = Endpoint(provider, address and f"https://{address}/", address, _HTTPS_PORT)
        operation = EMBEDDINGS if theirs.embedding else "chat"
        request = Request(operation, endpoint, theirs.requested, Prompt())
        reply = _reply_of(theirs)

        source, charges = _charges_for(theirs, reply, metering.Meter(request, self.runtime.prices, None))
        entry = Entry(
            source=source,
            charges=charges,
            counted=not theirs.embedding,
            path=self.path,
            depth=self.depth,
            operation=operation,
            provider=provider,
            model=charges[0].model,
            response_id=reply.id,
            tool=self.in_tool,
        )
        self._record(entry, request.model)

        request.endpoint = Endpoint(provider)  # The span keeps its own address and port.
        payers = [(each.budget.per, each.key) for each in self.budgets if each.candidates]
        return {
            **self.named_attributes(),
            **self.labels,
            **attributes.of_keys(payers),
            **attributes.of_request(request),
            **attributes.of_call(entry, reply, endpoint),
            names.KIND: self.kind,
            names.DEPTH: self.depth,
            names.PATH: self.path,
        }

    def _record(self, entry: Entry, requested_model: str | None) -> None:
        self._entry = entry
        self._model = requested_model or entry.model
        self.counts_as = Amounts(model_calls=int(entry.counted))

        self.update_ancestors(lambda totals: totals.add(entry))
        self.publish(entry)
        self.reserve(enforce=False)
        self._settle()
        if self.stand_in is not None:
            self.stand_in.child_ended()
        self.runtime.metrics.call(entry, requested_model, None, None)

    def _model_name(self) -> str | None:
        return self._model

    def _spent(self, reserved: Amounts) -> Amounts:
        return self._spent_by(self._entry)


def _charge_if_model_call(node: AppSpan, span: ReadableSpan) -> None:
    """Charge a span that records a model call, unless we or another span have counted that call."""
    span_attributes = span.attributes or {}
    theirs = third_party_spans.read(span_attributes, failed=span.status.status_code is StatusCode.ERROR)
    if theirs is None:
        return

    if _is_duplicate(node, span, theirs):
        if theirs.has_usage and not node.scrubbed:
            _warn_of_duplicates(span)
        return

    if theirs.has_usage:
        mark_counted(node.position)
    elif any(isinstance(above, AppSpan) and above.is_model_call for above in node.ancestors):
        return  # The span around this one may have the usage.

    address = span_attributes.get(names.SERVER_ADDRESS)
    node.charged = _ForeignCall(node).charge(theirs, address if isinstance(address, str) else None)


def _is_duplicate(node: AppSpan, span: ReadableSpan, theirs: ThirdPartyCall) -> bool:
    """Return whether the span records a model call that has been counted already."""
    if node.counted or node.began_in_a_call:
        return True
    if any(isinstance(above, ModelCall) for above in node.ancestors):
        return True

    # A callback's span can have a parent of its own choosing, though it begins or ends within our call.
    our_calls = _our_calls_since(span.start_time or 0, theirs)
    return any(third_party_spans.same_call(theirs, ours) for ours in our_calls)


def _our_calls_since(start: int, theirs: ThirdPartyCall) -> Iterator[OurCall]:
    """Yield the calls of ours that `theirs` could repeat: those that ended or began since its span started."""
    with LOCK:
        ended = list(state.recent_calls)
        running = list(state.open_operations)

    for ended_at, requested_model, entry in reversed(ended):
        if ended_at < start:
            break
        if entry.source not in ("none", "unmetered"):
            yield _for_comparison(requested_model, entry)

    for call in running:
        if isinstance(call, ModelCall) and call.in_flight and call.started >= start:
            entry = call.entry_so_far()
            if entry.source == "provider" or not (theirs.has_usage or entry.source == "unmetered"):
                yield _for_comparison(call.request.model, entry)


def _for_comparison(requested_model: str | None, entry: Entry) -> OurCall:
    models = (requested_model, entry.model)
    if entry.source != "provider":
        return OurCall(models, entry.response_id)
    usage = entry.charges[-1].usage
    return OurCall(models, entry.response_id, usage.input, usage.output)


def _reply_of(theirs: ThirdPartyCall) -> Reply:
    usage = Usage(theirs.input or 0, theirs.output or 0, theirs.cache_read, theirs.cache_write)
    stated_cost = None if theirs.cost_usd is None else round(theirs.cost_usd * PICO)
    return Reply(id=theirs.response_id, model=theirs.served, usage=[usage], stated_cost=stated_cost)


def _charges_for(theirs: ThirdPartyCall, reply: Reply, meter: metering.Meter) -> tuple[Source, list[Charge]]:
    if not theirs.has_usage:  # We never saw the call's text, so there is nothing to estimate from.
        return "unmetered", meter.unmetered(reply)
    if theirs.input is None or theirs.output is None:
        return "estimated", meter.reported(reply)
    return "provider", meter.reported(reply)


def _warn_of_duplicates(span: ReadableSpan) -> None:
    scope = span.instrumentation_scope
    warn_once(
        "duplicates",
        "%r traces the same model calls as spanledger. Our totals and budgets count each once, but back ends "
        "will see each call twice. Turn one off, for example with OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
        scope.name if scope else "",
    )
