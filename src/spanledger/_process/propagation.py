"""Keeps libraries from sending a trace context that exists only because of us.

Anthropic's client, like others, sends the current span's `traceparent`. In an app that sets no tracer provider there
was no such span, and so no header. The app's own `inject`, and OpenTelemetry's instrumentations, do send our spans.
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

_ASKED_FOR = "opentelemetry.instrumentation."


def _inject(wrapped: Any, propagator: object, args: Arguments, kwargs: Keywords) -> Any:
    with contained("keep our spans out of a request"):
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            library = calling_library()
            if library is not None and not library.startswith(_ASKED_FOR):
                given = argument(args, kwargs, 1, "context")
                context = get_current() if given is None else given
                context = trace.set_span_in_context(_span_without_us(context), context)
                if len(args) > 1:
                    args = (args[0], context, *args[2:])
                else:
                    kwargs = {**kwargs, "context": context}
    return wrapped(*args, **kwargs)


def _span_without_us(context: Context) -> trace.Span:
    """Return the span that would be current without ours, and without those of the provider of `spanledger run`."""
    while True:
        span = trace.get_current_span(context)
        span_id = span.get_span_context().span_id
        node = context.get(OPERATION_KEY)
        if not (isinstance(node, Operation) and node.span.get_span_context().span_id == span_id):
            node = state.open_spans.get(span_id)
        if not (isinstance(node, Operation) or (isinstance(node, AppSpan) and node.scrubbed)):
            return span
        context = node.position.context


_LOST = "requests may gain a traceparent header"
PATCHES = Patches({
    Target("opentelemetry.propagators.composite", "CompositePropagator.inject", _LOST): _inject,
    Target("opentelemetry.trace.propagation.tracecontext", "TraceContextTextMapPropagator.inject", _LOST): _inject,
})  # fmt: skip
