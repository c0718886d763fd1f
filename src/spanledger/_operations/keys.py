"""Finds a budget's key, such as the tenant, on the nearest turn or span that has it."""

from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial

from opentelemetry import baggage, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from .._budgets.resolve import Keys
from .._otel import attributes, names
from .._otel.dropped_spans import DroppedSpan
from .._otel.internals import attribute_of
from .node import Node


def keys_at(nodes: Iterable[Node], context: Context, span: Span) -> Keys:
    """`nodes` are nearest first, and `span` is in the work's trace."""
    return Keys(partial(_nearest, nodes), baggage.get_all(context), span.get_span_context().trace_id)


def values_of(wanted: Iterable[str], keys: Keys) -> attributes.Attributes:
    """Each under its own name, without `baggage:`. An enum stands for its value, as it does in a budget."""
    found = ((name, keys.value_of(name)) for name in wanted)
    plain = {attributes.own_name(name): value.value if isinstance(value, Enum) else value for name, value in found}
    return attributes.exportable(attributes.present(plain))


def own_key(given: Mapping[str, object] | None, context: Context, name: str) -> object:
    """From what some work was given, or else from the app's span in which it began."""
    if given and (value := given.get(name)) is not None:
        return value
    around = trace.get_current_span(context)
    # Our own spans' attributes are facts, or copies of keys that a nearer node may have replaced.
    return None if key_on(around, names.KIND) else key_on(around, name)


def key_on(span: Span, name: str) -> object:
    return span.keys.get(name) if isinstance(span, DroppedSpan) else attribute_of(span, name)


def _nearest(nodes: Iterable[Node], name: str) -> object:
    for node in nodes:
        if (value := node.key(name)) is not None or not node.inherits_keys:
            return value
    return None
