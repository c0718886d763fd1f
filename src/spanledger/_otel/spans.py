"""Starts and ends spans on the app's provider, whenever that is set."""

from collections.abc import Callable

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags, TracerProvider

from .._budgets.rules import State
from .._core.outcome import used_of
from .._core.report import BudgetUse
from .._support import contained
from . import attributes, names
from .attributes import Attributes

_STARTING, _ENDING = contained("start a span"), contained("end a span")


class Spans:
    """Starts our spans. `on_provider` is called with each tracer provider before the first span on it."""

    def __init__(self, provider: TracerProvider | None, on_provider: Callable[[TracerProvider], None]) -> None:
        self._given, self.on_provider = provider, on_provider
        self._bound: TracerProvider | None = None
        self._tracer: trace.Tracer = trace.NoOpTracer()

    @property
    def provider(self) -> TracerProvider:
        return self._given or trace.get_tracer_provider()

    def rebind(self) -> None:
        """Before the next span."""
        self._bound = None

    def start(
        self, name: str, context: Context, attrs: Attributes, at: int | None = None, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        with _STARTING:
            if (provider := self._given or trace.get_tracer_provider()) is not self._bound:
                self.on_provider(provider)
                self._tracer, self._bound = provider.get_tracer(names.SCOPE, names.SCOPE_VERSION), provider
            return self._tracer.start_span(name, context, kind, attrs, start_time=at)
        return NonRecordingSpan(trace.get_current_span(context).get_span_context())

    def alert(self, parent: Span, state: State, use: BudgetUse, extra: Attributes) -> None:
        """One budget span, ended at once. Its parent is passed as sampled, so a parent-based sampler keeps it."""
        ids = parent.get_span_context()
        flags = TraceFlags(ids.trace_flags | TraceFlags.SAMPLED)
        sampled = NonRecordingSpan(SpanContext(ids.trace_id, ids.span_id, False, flags, ids.trace_state))
        attrs = {
            **extra,
            **attributes.of_keys([(use.per, use.key)]),
            **attributes.of_budget(use),
            names.KIND: "budget",
            names.BUDGET_STATE: state,
            names.BUDGET_PER: use.per,
            names.BUDGET_KEY: use.key,
            names.BUDGET_ACTION: use.action,
        }
        span = self.start(f"budget {state}", trace.set_span_in_context(sampled, Context()), attributes.present(attrs))
        sequel = "further work is refused" if use.action == "stop" else "this only alerts, so the work goes on"
        problem = f"budget '{use.name}' is exhausted: used {used_of(use.used or 0, use.max, use.dimension)}; {sequel}"
        end(span, {}, problem if state == "exhausted" else None)


def end(span: Span, attrs: Attributes, problem: str | None, at: int | None = None) -> None:
    with _ENDING:
        if len(attrs) == 1:  # The SDK takes long to check a mapping.
            span.set_attribute(*next(iter(attrs.items())))
        elif attrs:
            span.set_attributes(attrs)
        if problem:
            span.set_status(StatusCode.ERROR, problem)
        span.end(at)
