"""Starts our spans on the app's tracer provider, even one that is set later, through OpenTelemetry's API alone."""

import time
from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN_CONTEXT,
    NonRecordingSpan,
    Span,
    SpanContext,
    SpanKind,
    TraceFlags,
    TracerProvider,
)

from .._budgets.rules import AlertState
from .._core.outcome import format_use
from .._core.report import BudgetUse
from .._support import contained
from .._support.text import encodable
from . import attributes, names, span_copies
from .attributes import Attributes
from .ids import use_system_ids
from .running_totals import RunningTotals
from .span_copies import SpanSink, SpanStart
from .span_writer import SpanWriter, with_encodable_text

_STARTING = contained("start a span")


class Spans:
    """The factory of our spans, which follows the app's tracer provider as that changes."""

    def __init__(
        self, provider: TracerProvider | None, on_provider: Callable[[TracerProvider], SpanSink | None]
    ) -> None:
        """Start spans on `provider`, or on the global provider if that is None.

        `on_provider` is called with each tracer provider before our first span on it. It returns the sink for copies
        of those spans, or None if no copies are wanted.
        """
        self._given_provider = provider
        self._on_provider = on_provider
        self._bound_provider: TracerProvider | None = None  # the provider that `_tracer` and `_sink` belong to
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self._sink: SpanSink | None = None
        self.running_totals = RunningTotals()  # of the calls whose spans went to that provider

    @property
    def provider(self) -> TracerProvider:
        """The provider that we were given, or else the global provider."""
        if self._given_provider is None:
            return trace.get_tracer_provider()
        return self._given_provider

    def after_fork(self) -> None:
        """Start the child's own running totals, and ask the provider for a tracer again before the next span."""
        self.running_totals = RunningTotals()
        self._bound_provider = None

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
        """Start a span under the current span of `context`, and return its writer.

        `at` is the start time in Unix nanoseconds, if that is not now. `above` is the parent's writer, if the parent
        is one of our spans.
        """
        span = None
        with _STARTING:
            name = encodable(name)
            attrs = with_encodable_text(attrs)
            provider = self.provider
            if provider is not self._bound_provider:
                self._bind(provider)
            span = self._tracer.start_span(name, context, kind, attrs, start_time=at)

        if span is None:
            # Starting the span has failed with a fault. The work goes on under its parent's ids.
            span = NonRecordingSpan(trace.get_current_span(context).get_span_context())

        if self._sink is not None:
            with _STARTING:
                parent_ids = trace.get_current_span(context).get_span_context()
                start = SpanStart(name, kind, attrs, at, parent_ids)
                return span_copies.writer_for(span, start, above, self._sink)
        return SpanWriter(span, attrs)

    def alert(
        self,
        parent: Span,
        state: AlertState,
        use: BudgetUse,
        extra: Attributes,
        above: SpanWriter | None = None,
        at: int | None = None,
    ) -> None:
        """Record the span of a budget that is nearly used up, or exhausted. `extra` has further attributes for it."""
        problem = None
        if state == "exhausted":
            problem = _describe_exhaustion(use)
            if use.action == "stop" and use.name != "iteration_limit":
                extra = {**extra, names.BUDGET_CAUSE: "spent"}
        self._record_budget_span(parent, state, use, extra, above=above, problem=problem, at=at)

    def refusal(self, parent: Span, cause: str, use: BudgetUse, extra: Attributes, above: SpanWriter | None) -> None:
        """Record the span of a budget that refuses work, although it is not exhausted."""
        problem = f"budget '{use.name}' has refused work: {cause}"
        extra = {**extra, names.BUDGET_CAUSE: cause}
        self._record_budget_span(parent, "refused", use, extra, above=above, problem=problem)

    def unseen(self, host: str, context: Context, above: SpanWriter | None, sink: SpanSink | None) -> None:
        """Record the span of a model host that was reached by a way that we do not read.

        If the sampler drops the span, `sink` still gets it, or a report of the other spans would pass for exact.
        """
        name, attrs = _describe_unseen(host)
        parent = _as_sampled(trace.get_current_span(context))
        writer = self.start(name, trace.set_span_in_context(parent, Context()), attrs, above=above)
        writer.end({}, None)
        if sink is not None and not span_copies.reaches_the_sink(writer):
            copy_unseen(host, context, sink)

    def send_last_totals(self, sink: SpanSink | None) -> None:
        """Record a span with the running totals if the sampler dropped the last call, as a reader would not miss it.

        The span goes below the last call that was sampled, so that samplers keep it. If none was, only `sink` gets it.
        """
        totals = self.running_totals
        if not totals.take_unsent():
            return

        parent = totals.latest_sent
        at = time.time_ns() if parent is None else parent.started  # A later time would lengthen the parent's trace.
        attrs = {names.KIND: "totals", names.OPERATION: "totals", names.RUNNING_TOTALS: totals.so_far(at)}
        if parent is not None:
            context = trace.set_span_in_context(NonRecordingSpan(parent.ids), Context())
            self.start("totals", context, attrs, at=at).end({}, None, at)
        elif sink is not None:
            span_copies.write_alone(SpanStart("totals", SpanKind.INTERNAL, attrs, at, INVALID_SPAN_CONTEXT), sink)

    def _record_budget_span(
        self,
        parent: Span,
        state: str,
        use: BudgetUse,
        extra: Attributes,
        *,
        above: SpanWriter | None,
        problem: str | None,
        at: int | None = None,
    ) -> None:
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
        # A parent-based sampler keeps the budget span only if its parent is passed as sampled.
        context = trace.set_span_in_context(_as_sampled(parent), Context())
        writer = self.start(f"budget {state}", context, attributes.without_none(attrs), at=at, above=above)
        writer.end({}, problem, at)

    def _bind(self, provider: TracerProvider) -> None:
        self._sink = self._on_provider(provider)
        self._tracer = provider.get_tracer(names.SCOPE, names.SCOPE_VERSION)
        use_system_ids(self._tracer)
        if self._bound_provider is not None:
            self.running_totals = RunningTotals()
        self._bound_provider = provider


def copy_unseen(host: str, context: Context, sink: SpanSink) -> None:
    """Give `sink` the span that `Spans.unseen` would record, without starting one on any tracer provider."""
    name, attrs = _describe_unseen(host)
    parent_ids = trace.get_current_span(context).get_span_context()
    span_copies.write_alone(SpanStart(name, SpanKind.INTERNAL, attrs, None, parent_ids), sink)


def _describe_unseen(host: str) -> tuple[str, Attributes]:
    """Return the name and the attributes of the span for a host."""
    return f"unseen {host}", {names.KIND: "unseen", names.OPERATION: "unseen", names.SERVER_ADDRESS: host}


def _describe_exhaustion(use: BudgetUse) -> str:
    used = format_use(use.used or 0, use.max, use.dimension)
    if use.action == "stop":
        return f"budget '{use.name}' is exhausted: used {used}; further work is refused"
    return f"budget '{use.name}' is exhausted: used {used}; this only alerts, so the work goes on"


def _as_sampled(span: Span) -> Span:
    """Return `span` if it is sampled, or else a stand-in that has the same ids and is marked as sampled."""
    ids = span.get_span_context()
    if ids.trace_flags.sampled:
        return span

    flags = TraceFlags(ids.trace_flags | TraceFlags.SAMPLED)
    sampled_ids = SpanContext(
        ids.trace_id, ids.span_id, is_remote=False, trace_flags=flags, trace_state=ids.trace_state
    )
    return NonRecordingSpan(sampled_ids)
