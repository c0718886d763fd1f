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
    _our_scope: object = object()  # that of our latest span, which is known quicker than by its name

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if span.instrumentation_scope is not self._our_scope and not self._is_ours(span):
            with _PROCESSING:
                node = AppSpan(span, current_position(parent_context))
                node.began_in_a_call = isinstance(get_value(OPERATION_KEY), ModelCall)
                state.register_span(node)

    def _before_end(self, span: Span) -> None:
        if span.instrumentation_scope is self._our_scope:
            return
        if isinstance(node := state.open_spans.get(span.context.span_id), AppSpan) and node.totals.in_flight:
            deferred.moved_on()

    def on_end(self, span: ReadableSpan) -> None:
        if span.instrumentation_scope is self._our_scope or self._is_ours(span):
            return
        with _PROCESSING:
            if span.context is None or not isinstance(
                node := state.open_spans.pop(span.context.span_id, None), AppSpan
            ):
                return
            with LOCK:
                node.open = False
                callbacks = list(node.on_end_callbacks.values())
            for callback in callbacks:
                callback(COMPLETED)
            third_party_calls.charge(node, span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Return True. In SDK 1.41 the base class returns `None`, and the processors behind it are then not flushed."""
        return True

    def _is_ours(self, span: ReadableSpan) -> bool:
        if (scope := span.instrumentation_scope) is None or scope.name != names.SCOPE:
            return False
        self._our_scope = scope
        return True
