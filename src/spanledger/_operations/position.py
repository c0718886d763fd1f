"""Finds where new work begins, among our operations and the app's spans between them."""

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

SIDE_KEY = create_key("spanledger.side")
"""A context key whose value is an operation. Work that begins directly in that operation is then side work."""

_TOTALLING = contained("total a span")


class AppSpan(Node):
    """A span that the app or another library made."""

    counted = False  # whether a model call below the span has been charged
    began_in_a_call = False  # whether it began during one of our model calls, whatever parent it was given
    scrubbed = False  # whether `spanledger run` exports it, and so leaves out usage that was not charged
    charged: Attributes | None = None  # for a model call that we charged: the attributes that our own span would have
    runner: Hashable = None  # the thread or task that began it; set only if it may hold a budget key
    _written: Mapping[str, object] = {}  # the totals that are on the span

    def __init__(self, span: Span, position: Position) -> None:
        self.span = span
        self.position = position
        self.ancestors = position.ancestors
        self.totals = Totals()
        self.on_end_callbacks = {}
        runtime = state.existing()
        if runtime is not None and runtime.named_keys:
            self.runner = current_runner()

    def changed(self) -> None:
        """Write the totals to the span at once, as most SDK releases let no processor write to a span that ends."""
        if not (self.totals.has_calls and self.span.is_recording()):
            return

        with _TOTALLING:
            current = attributes.of_totals(self.totals)
            current[names.BUDGET_EXHAUSTED] = self.exhausted
            if names.TOTAL_HANDOFF_GAPS in self._written:  # An attribute cannot be removed.
                current[names.TOTAL_HANDOFF_GAPS] = self.totals.handoff_gaps
            changes = {name: value for name, value in current.items() if self._written.get(name) != value}
            if changes:
                self.span.set_attributes(changes)
                self._written = current

    def key(self, name: str) -> object:
        return key_on(self.span, name)

    @property
    def is_model_call(self) -> bool:
        """Whether the span is another instrumentor's record of a model call."""
        span_attributes = getattr(self.span, "attributes", None) or {}
        return span_attributes.get(names.OPERATION) in CALLS


def current_position(context: Context | None = None) -> Position:
    """Return the position of work that begins in `context`, which is by default the current one."""
    if context is None:
        context = get_current()
    parent: Operation | None = context.get(OPERATION_KEY)  # type: ignore[assignment]

    # The two usual cases come first: directly in one of our operations, and in nothing at all.
    if parent is not None and context.get(SPAN_KEY) is parent.span:
        is_side = context.get(SIDE_KEY) is parent
        return Position(context, parent, (parent, *parent.ancestors), False, is_side)
    if not context:
        return Position(context)

    job = context.get(JOB_KEY)
    if parent is None and isinstance(job, Job):
        context = job.adjust(context)
        parent = context.get(OPERATION_KEY)  # type: ignore[assignment]

    ancestors = _nodes_of_current_span(context, parent)
    if parent is None:  # The app may have handed only the span to another thread.
        parent = next((node for node in ancestors if isinstance(node, Operation)), None)
    elif parent not in ancestors:  # The app has given its span a parent outside the operation.
        app_spans = [node for node in ancestors if isinstance(node, AppSpan) and node not in parent.ancestors]
        ancestors = (*app_spans, parent, *parent.ancestors)

    is_side = parent is not None and context.get(SIDE_KEY) is parent
    return Position(context, parent, ancestors, False, is_side)


def _nodes_of_current_span(context: Context, parent: Operation | None) -> tuple[Node, ...]:
    """Return the node of the context's span and that node's ancestors, or nothing if we do not follow the span."""
    span = trace.get_current_span(context)
    node = state.open_spans.get(span.get_span_context().span_id)
    if node is not None:
        return (node, *node.ancestors)

    is_sdk_span = span.is_recording() and hasattr(span, "attributes")
    if not is_sdk_span:  # Only the SDK tells us when a span ends.
        return ()

    # The span began before our processor was attached.
    ancestors = () if parent is None else (parent, *parent.ancestors)
    node = AppSpan(span, Position(context, parent, ancestors))
    state.register_span(node)
    return (node, *ancestors)


def mark_counted(position: Position) -> Position:
    """Mark the app's spans around `position` as having a counted call below them.

    Returns the position outside any span that is another instrumentor's record of that same call.
    """
    for node in position.ancestors:
        if isinstance(node, AppSpan):
            node.counted = True

    while position.ancestors:
        nearest = position.ancestors[0]
        if not (isinstance(nearest, AppSpan) and nearest.is_model_call):
            break
        position = nearest.position
    return position
