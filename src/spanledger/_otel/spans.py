"""Starts spans on the app's tracer provider, whenever that is set. It uses only OpenTelemetry's API of the provider."""

from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags, TracerProvider

from .._budgets.rules import State
from .._core.outcome import used_of
from .._core.report import BudgetUse
from .._support import contained
from .._support.text import encodable
from . import attributes, names, span_copies
from .attributes import Attributes
from .ids import use_system_ids
from .span_copies import SpanSink, SpanStart
from .span_writer import SpanWriter, with_encodable_text

_STARTING = contained("start a span")


class Spans:
    """Starts our spans.

    `on_provider` is called with each tracer provider before our first span on it. It returns the sink for copies of
    those spans, if there is one.
    """

    def __init__(
        self, provider: TracerProvider | None, on_provider: Callable[[TracerProvider], SpanSink | None]
    ) -> None:
        self._given = provider
        self._on_provider = on_provider
        self._bound: TracerProvider | None = None
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self._sink: SpanSink | None = None

    @property
    def provider(self) -> TracerProvider:
        return trace.get_tracer_provider() if self._given is None else self._given

    def rebind(self) -> None:
        """Ask the provider for a tracer again before the next span."""
        self._bound = None

    def start(
        self,
        name: str,
        context: Context,
        attrs: Attributes,
        *,
        at: int | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        above: SpanWriter | None = None,
    ) -> SpanWriter:
        """Start a span. `above` writes its parent, if that is ours."""
        span = None
        with _STARTING:
            name = encodable(name)
            attrs = with_encodable_text(attrs)
            provider = self.provider
            if provider is not self._bound:
                self._bind(provider)
            span = self._tracer.start_span(name, context, kind, attrs, start_time=at)
        if span is None:
            span = NonRecordingSpan(trace.get_current_span(context).get_span_context())
        if self._sink is not None:
            with _STARTING:
                start = SpanStart(name, kind, attrs, at, trace.get_current_span(context).get_span_context())
                return span_copies.writer_for(span, start, above, self._sink)
        return SpanWriter(span, attrs)

    def alert(
        self, parent: Span, state: State, use: BudgetUse, extra: Attributes, above: SpanWriter | None = None
    ) -> None:
        """Record the span of a budget that is nearly used up, or exhausted."""
        problem = None
        if state == "exhausted":
            sequel = "further work is refused" if use.action == "stop" else "this only alerts, so the work goes on"
            problem = (
                f"budget '{use.name}' is exhausted: used {used_of(use.used or 0, use.max, use.dimension)}; {sequel}"
            )
            if use.action == "stop" and use.name != "iteration_limit":
                extra = {**extra, names.BUDGET_CAUSE: "spent"}
        self._budget_span(parent, state, use, extra, above, problem)

    def refusal(self, parent: Span, cause: str, use: BudgetUse, extra: Attributes, above: SpanWriter | None) -> None:
        """Record the span of a budget that refuses work, though it is not exhausted."""
        problem = f"budget '{use.name}' has refused work: {cause}"
        self._budget_span(parent, "refused", use, {**extra, names.BUDGET_CAUSE: cause}, above, problem)

    def _budget_span(
        self, parent: Span, state: str, use: BudgetUse, extra: Attributes, above: SpanWriter | None, problem: str | None
    ) -> None:
        """Record one budget span. Its parent is passed as sampled, so that a parent-based sampler keeps it."""
        ids = parent.get_span_context()
        if not ids.trace_flags.sampled:
            flags = TraceFlags(ids.trace_flags | TraceFlags.SAMPLED)
            parent = NonRecordingSpan(SpanContext(ids.trace_id, ids.span_id, False, flags, ids.trace_state))
        attrs = {
            **extra,
            **attributes.of_keys([(use.per, use.key)]),
            **attributes.of_budget(use),
            names.KIND: "budget",
            names.OPERATION: "budget",
            names.BUDGET_STATE: state,
            names.BUDGET_PER: use.per,
            names.BUDGET_KEY: use.key,
            names.BUDGET_ACTION: use.action,
        }
        context = trace.set_span_in_context(parent, Context())
        writer = self.start(f"budget {state}", context, attributes.present(attrs), above=above)
        writer.end({}, problem)

    def _bind(self, provider: TracerProvider) -> None:
        self._sink = self._on_provider(provider)
        self._tracer = provider.get_tracer(names.SCOPE, names.SCOPE_VERSION)
        use_system_ids(self._tracer)
        self._bound = provider
