"""Joins the ledger to spans that spanledger did not make."""

from __future__ import annotations

from opentelemetry.context import Context, get_value
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .._core.outcome import COMPLETED
from .._otel import names
from .._support import deferred
from .._support.faults import contained
from .._support.lock import LOCK
from . import context, third_party_calls
from .context import AppSpan
from .model_call import ModelCall

_PROCESSING = contained("process a span")


class BudgetSpanProcessor(SpanProcessor):
    """Keeps totals on the app's own spans, ends inferred turns with their root span, and charges model calls that
    other instrumentors trace. `instrument()` adds one by itself; a second does no harm.
    """

    __module__ = "spanledger"

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not _ours(span):
            with _PROCESSING:
                host = AppSpan(span, context.here(parent_context))
                host.began_in_a_call = isinstance(get_value(context.OPERATION_KEY), ModelCall)
                context.register(host)

    def _on_ending(self, span: Span) -> None:
        """The SDK's last moment at which totals can be added. Without it, a span may end as not exact."""
        if not _ours(span) and (host := context.find(span.context.span_id)) and host.totals.in_flight:
            deferred.moved_on()

    def on_end(self, span: ReadableSpan) -> None:
        if _ours(span):
            return
        with _PROCESSING:
            if span.context is None or not isinstance(host := context.release(span.context.span_id), AppSpan):
                return
            with LOCK:
                host.open = False
                closers = list(host.closers.values())
            for close in closers:
                close(COMPLETED)
            third_party_calls.charge(host, span)


def _ours(span: ReadableSpan) -> bool:
    scope = span.instrumentation_scope
    return scope is not None and scope.name == names.SCOPE
