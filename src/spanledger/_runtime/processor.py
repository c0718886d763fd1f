"""Joins the ledger to spans that spanledger did not make."""

from opentelemetry.context import Context, get_value
from opentelemetry.sdk.trace import ReadableSpan, Span

from .._core.outcome import COMPLETED
from .._otel import names
from .._otel.internals import EndingSpanProcessor
from .._support import LOCK, contained, deferred
from . import state, third_party_calls
from .model_call import ModelCall
from .operation import OPERATION_KEY
from .position import AppSpan, current_position

_PROCESSING = contained("process a span")


class BudgetSpanProcessor(EndingSpanProcessor):
    """Keeps totals on the app's own spans, ends inferred turns with their root span, and charges model calls that
    other instrumentors trace. `instrument()` adds one by itself; a second does no harm.
    """

    __module__ = "spanledger"

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not _ours(span):
            with _PROCESSING:
                node = AppSpan(span, current_position(parent_context))
                node.began_in_a_call = isinstance(get_value(OPERATION_KEY), ModelCall)
                state.register_span(node)

    def _before_end(self, span: Span) -> None:
        if not _ours(span) and (node := state.open_spans.get(span.context.span_id)) and node.totals.in_flight:
            deferred.moved_on()

    def on_end(self, span: ReadableSpan) -> None:
        if _ours(span):
            return
        with _PROCESSING:
            if span.context is None or not isinstance(node := state.release_span(span.context.span_id), AppSpan):
                return
            with LOCK:
                node.open = False
                callbacks = list(node.on_end_callbacks.values())
            for callback in callbacks:
                callback(COMPLETED)
            third_party_calls.charge(node, span)


def _ours(span: ReadableSpan) -> bool:
    scope = span.instrumentation_scope
    return scope is not None and scope.name == names.SCOPE
