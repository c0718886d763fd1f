"""Finds a budget's key, such as the tenant, on the nearest turn or span that has it."""

from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial

from opentelemetry import baggage, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from .._budgets.resolve import KeySource
from .._otel import attributes, names
from .._otel.dropped_spans import DroppedSpan
from .._otel.internals import attribute_of
from .node import Node


def keys_at(nodes: Iterable[Node], context: Context, span: Span) -> KeySource:
    """Return the budget keys for some work. `nodes` are nearest first, and `span` is any span of the work's trace."""
    trace_id = span.get_span_context().trace_id
    return KeySource(partial(nearest_value, nodes), baggage.get_all(context), trace_id)


def values_of(wanted: Iterable[str], keys: KeySource) -> attributes.Attributes:
    """Return the wanted keys as span attributes, named without a prefix such as `baggage:`."""
    values = {}
    for name in wanted:
        value = keys.value_of(name)
        if isinstance(value, Enum):  # A budget also takes an enum member for its value.
            value = value.value
        values[attributes.own_name(name)] = value
    return attributes.exportable(attributes.without_none(values))


def own_key(given: Mapping[str, object] | None, context: Context, name: str) -> object:
    """Return a key from those that some work was given, or else from the app's span in which the work began."""
    if given:
        value = given.get(name)
        if value is not None:
            return value

    span = trace.get_current_span(context)
    is_ours = key_on(span, names.KIND)
    if is_ours:  # Our spans hold only copies of keys, which a nearer node may have replaced.
        return None
    return key_on(span, name)


def key_on(span: Span, name: str) -> object:
    """Return a span's attribute, even if the sampler has dropped the span, or None."""
    if isinstance(span, DroppedSpan):
        return span.keys.get(name)
    return attribute_of(span, name)


def nearest_value(nodes: Iterable[Node], name: str) -> object:
    """Return a key from the first of these nodes that has it, or None."""
    for node in nodes:
        value = node.key(name)
        if value is not None or not node.inherits_keys:
            return value
    return None
