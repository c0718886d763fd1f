"""Keeps libraries from sending a trace context that exists only because of us.

Anthropic's client, like others, sends the current span's `traceparent`. Without us, an app that sets no tracer provider
has no such span, and so sends no header. The app's own `inject`, and OpenTelemetry's instrumentations, do send our
spans.
"""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, get_current

from .._operations import state
from .._operations.operation import OPERATION_KEY, Operation
from .._operations.position import AppSpan
from .._patching import Arguments, Keywords, Patches, argument
from .._support import Target, contained
from .._support.libraries import calling_library

_INSTRUMENTATION_PREFIX = "opentelemetry.instrumentation."


def _inject(wrapped: Any, propagator: object, args: Arguments, kwargs: Keywords) -> Any:
    with contained("keep our spans out of a request"):
        if _must_hide_our_spans():
            context = argument(args, kwargs, 1, "context")
            if context is None:
                context = get_current()
            context = trace.set_span_in_context(_span_without_us(context), context)

            if len(args) > 1:
                args = (args[0], context, *args[2:])
            else:
                kwargs = {**kwargs, "context": context}
    return wrapped(*args, **kwargs)


def _must_hide_our_spans() -> bool:
    """Return whether the app has no tracer provider, and the caller is a library but no instrumentation."""
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return False
    library = calling_library()
    return library is not None and not library.startswith(_INSTRUMENTATION_PREFIX)


def _span_without_us(context: Context) -> trace.Span:
    """Return the span that would be current without ours, and without those of the launcher's fallback provider."""
    while True:
        span = trace.get_current_span(context)
        span_id = span.get_span_context().span_id

        node = context.get(OPERATION_KEY)
        is_the_operations_span = isinstance(node, Operation) and node.span.get_span_context().span_id == span_id
        if not is_the_operations_span:
            node = state.open_spans.get(span_id)

        if isinstance(node, Operation) or (isinstance(node, AppSpan) and node.scrubbed):
            context = node.position.context  # The span exists only because of us, so look at its parent.
        else:
            return span


_LOST = "requests may gain a traceparent header"
PATCHES = Patches({
    Target("opentelemetry.propagators.composite", "CompositePropagator.inject", _LOST): _inject,
    Target("opentelemetry.trace.propagation.tracecontext", "TraceContextTextMapPropagator.inject", _LOST): _inject,
})  # fmt: skip
