"""The call tree as the ledger sees it: our operations, the app's spans between them, and where new work stands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.instrumentation.utils import is_instrumentation_enabled, suppress_instrumentation
from opentelemetry.trace import Span

from .._core.ledger import Totals
from .._core.outcome import Ending
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._otel.third_party_spans import CALLS
from .._support.faults import contained, drop, fault_hooks
from .._support.lock import LOCK

if TYPE_CHECKING:
    from .operation import Operation

MAX_OPEN_SPANS = 65536
OPERATION_KEY = otel_context.create_key("spanledger.operation")
SIDE_KEY = otel_context.create_key("spanledger.side")  # the operation in which the calls made here are side calls

# OpenTelemetry keeps these keys to itself. Knowing them saves several calls at each of our many steps.
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())
_token = otel_context.attach(Context())
with suppress_instrumentation():
    _SUPPRESSING = frozenset(otel_context.get_current())
otel_context.detach(_token)

_TOTALLING = contained("total a span")


class Node:
    """A span that keeps the totals of what happens below it."""

    span: Span
    totals: Totals
    above: tuple[Node, ...]  # nearest first
    closers: dict[object, Callable[[Ending], None]]  # what must end when this does
    open = True
    exhausted = False
    unverified = False  # a fault of ours may have hidden how it ended

    def changed(self) -> None:
        """Called under the lock, after `totals` or `exhausted` changed."""


class ParentContext(NamedTuple):
    """Where a new operation stands."""

    context: Context
    parent: Operation | None = None
    above: tuple[Node, ...] = ()
    loose: bool = False  # placed by a guess from its thread alone, so the turn's budgets must not refuse it
    side: bool = False  # a side call, though its parent does not say so


class AppSpan(Node):
    """A span that the app or another library made."""

    covered = False  # a model call below it has been charged
    began_in_a_call = False  # of ours, whatever parent it was given
    scrubbed = False  # it is exported by `spanledger run`, which leaves out usage that was not charged
    charged: Attributes | None = None  # if it is a model call that was charged: what a span of ours would say of it

    def __init__(self, span: Span, site: ParentContext) -> None:
        self.span, self.site, self.above = span, site, site.above
        self.totals = Totals()
        self.closers = {}

    def changed(self) -> None:
        if self.totals.has_calls and self.span.is_recording():
            with _TOTALLING:
                self.span.set_attributes({**attributes.of_totals(self.totals), names.BUDGET_EXHAUSTED: self.exhausted})

    @property
    def is_model_call(self) -> bool:
        return (getattr(self.span, "attributes", None) or {}).get(names.OPERATION) in CALLS


_by_span_id: dict[int, Node] = {}


def register(node: Node) -> int:
    """Returns the span's id."""
    if span_id := node.span.get_span_context().span_id:
        with LOCK:
            _by_span_id.setdefault(span_id, node)
            if len(_by_span_id) > MAX_OPEN_SPANS:
                drop("open_spans")
                del _by_span_id[next(iter(_by_span_id))]
    return span_id


def find(span_id: int) -> Node | None:
    return _by_span_id.get(span_id)


def release(span_id: int) -> Node | None:
    with LOCK:
        return _by_span_id.pop(span_id, None)


def enabled() -> bool:
    """False inside `suppress_instrumentation()`."""
    return _SUPPRESSING.isdisjoint(otel_context.get_current()) or is_instrumentation_enabled()


def here(context: Context | None = None) -> ParentContext:
    context = otel_context.get_current() if context is None else context
    parent: Operation | None = context.get(OPERATION_KEY)  # type: ignore[assignment]
    if parent is not None and context.get(SPAN_KEY) is parent.span:
        return ParentContext(context, parent, (parent, *parent.above), False, context.get(SIDE_KEY) is parent)
    if not context:
        return ParentContext(context)
    span = trace.get_current_span(context)
    node = _by_span_id.get(span.get_span_context().span_id)
    if node is None and span.is_recording():
        node = AppSpan(span, ParentContext(context, parent, (parent, *parent.above) if parent else ()))
        register(node)  # It began before our processor was attached.
    above = (node, *node.above) if node else ()
    if parent is None:
        # The app may have handed only the span to another thread.
        parent = next((n for n in above if not isinstance(n, AppSpan)), None)  # type: ignore[assignment]
    elif parent not in above:
        above = (*(n for n in above if isinstance(n, AppSpan) and n not in parent.above), parent, *parent.above)
    return ParentContext(context, parent, above, False, parent is not None and context.get(SIDE_KEY) is parent)


def cover(site: ParentContext) -> ParentContext:
    """Note that the spans around `site` have one of our calls below them, and step out of any that is that call."""
    for node in site.above:
        if isinstance(node, AppSpan):
            node.covered = True
    while site.above and isinstance(host := site.above[0], AppSpan) and host.is_model_call:
        site = host.site
    return site


def note_fault(nodes: Sequence[Node], decides: bool) -> None:
    """After a fault of ours, the totals of these nodes are not exact. `decides` is as for `contained`."""
    with LOCK:
        for node in nodes:
            if node.open:
                node.unverified |= decides
                if not node.totals.faulted:
                    node.totals.faulted = True
                    node.changed()


fault_hooks.append(lambda decides: note_fault(here().above, decides))
