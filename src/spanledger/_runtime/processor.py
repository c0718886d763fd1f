"""Joins the ledger to spans that spanledger did not make."""

from __future__ import annotations

from opentelemetry.context import Context, get_value
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .._core.faults import contained
from .._core.lock import LOCK
from .._core.outcome import COMPLETED
from .._otel import names
from . import background, foreign, tree
from .calls import ModelCall
from .tree import Host

_PROCESSING = contained("process a span")


class BudgetSpanProcessor(SpanProcessor):
    """Keeps totals on the app's own spans, ends inferred turns with their root span, and charges model calls that
    other instrumentors trace. `instrument()` adds one by itself; a second does no harm.
    """

    __module__ = "spanledger"

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not _ours(span):
            with _PROCESSING:
                host = Host(span, tree.here(parent_context))
                host.began_in_a_call = isinstance(get_value(tree.OPERATION_KEY), ModelCall)
                tree.register(host)

    def _on_ending(self, span: Span) -> None:
        """The SDK's last moment at which totals can be added. Without it, a span may end as not exact."""
        if not _ours(span) and (host := tree.find(span.context.span_id)) and host.totals.in_flight:
            background.moved_on()

    def on_end(self, span: ReadableSpan) -> None:
        if _ours(span):
            return
        with _PROCESSING:
            if span.context is None or not isinstance(host := tree.release(span.context.span_id), Host):
                return
            with LOCK:
                host.open = False
                closers = list(host.closers.values())
            for close in closers:
                close(COMPLETED)
            foreign.charge(host, span)


def _ours(span: ReadableSpan) -> bool:
    scope = span.instrumentation_scope
    return scope is not None and scope.name == names.SCOPE
