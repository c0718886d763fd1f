"""Finds where new work stands, among our operations and the app's spans between them."""

from collections.abc import Hashable, Mapping

from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_current
from opentelemetry.trace import Span

from .._core.ledger import Totals
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._otel.internals import SPAN_KEY
from .._otel.third_party_spans import CALLS
from .._support import contained
from .._support.event_loops import current_runner
from . import state
from .jobs import JOB_KEY, Job
from .keys import key_on
from .node import Node
from .operation import OPERATION_KEY, Operation, Position

SIDE_KEY = create_key("spanledger.side")  # the operation in which the calls made here are side calls

_TOTALLING = contained("total a span")


class AppSpan(Node):
    """A span that the app or another library made."""

    counted = False  # a model call below it has been charged
    began_in_a_call = False  # of ours, whatever parent it was given
    scrubbed = False  # it is exported by `spanledger run`, which leaves out usage that was not charged
    charged: Attributes | None = None  # if it is a model call that was charged: what a span of ours would say of it
    runner: Hashable = None  # the thread or task that began it, if it may hold a budget's key
    _written: Mapping[str, object] = {}

    def __init__(self, span: Span, position: Position) -> None:
        self.span, self.position, self.ancestors = span, position, position.ancestors
        self.totals, self.on_end_callbacks = Totals(), {}
        runtime = state.existing()
        if runtime is not None and runtime.named_keys:
            self.runner = current_runner()

    def changed(self) -> None:
        """At once, as most SDK releases let no processor write to a span that is ending."""
        if self.totals.has_calls and self.span.is_recording():
            with _TOTALLING:
                now = attributes.of_totals(self.totals)
                now[names.BUDGET_EXHAUSTED] = self.exhausted
                if changes := {name: value for name, value in now.items() if self._written.get(name) != value}:
                    self.span.set_attributes(changes)
                    self._written = now

    def key(self, name: str) -> object:
        return key_on(self.span, name)

    @property
    def is_model_call(self) -> bool:
        return (getattr(self.span, "attributes", None) or {}).get(names.OPERATION) in CALLS


def current_position(context: Context | None = None) -> Position:
    context = get_current() if context is None else context
    parent: Operation | None = context.get(OPERATION_KEY)  # type: ignore[assignment]
    if parent is not None and context.get(SPAN_KEY) is parent.span:
        return Position(context, parent, (parent, *parent.ancestors), False, context.get(SIDE_KEY) is parent)
    if not context:
        return Position(context)
    if parent is None and isinstance(job := context.get(JOB_KEY), Job):
        context = job.adjust(context)
        parent = context.get(OPERATION_KEY)  # type: ignore[assignment]
    span = trace.get_current_span(context)
    node = state.open_spans.get(span.get_span_context().span_id)
    if node is None and span.is_recording() and hasattr(span, "attributes"):  # Only the SDK tells us of its end.
        node = AppSpan(span, Position(context, parent, (parent, *parent.ancestors) if parent else ()))
        state.register_span(node)  # It began before our processor was attached.
    above = (node, *node.ancestors) if node else ()
    if parent is None:  # The app may have handed only the span to another thread.
        parent = next((node for node in above if isinstance(node, Operation)), None)
    elif parent not in above:
        above = (*(n for n in above if isinstance(n, AppSpan) and n not in parent.ancestors), parent, *parent.ancestors)
    return Position(context, parent, above, False, parent is not None and context.get(SIDE_KEY) is parent)


def mark_counted(position: Position) -> Position:
    """Mark the app's spans around `position` as having a counted call below them. Step out of any that is that call."""
    for node in position.ancestors:
        if isinstance(node, AppSpan):
            node.counted = True
    while position.ancestors and isinstance(nearest := position.ancestors[0], AppSpan) and nearest.is_model_call:
        position = nearest.position
    return position
