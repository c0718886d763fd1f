"""Keeps the attributes of the app's spans that the sampler drops, so that a budget finds its key on those spans too."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span

from . import names

_MAX_ANCESTORS = 256  # A loop can make each span the child of the last, without end.


class DroppedSpan(NonRecordingSpan):
    """A span that the sampler dropped, which is never exported but remembers its attributes.

    `keys` holds the span's own attributes, and then those of the dropped spans above it, up to our nearest span.
    """

    def __init__(self, span: Span, keys: ChainMap[str, Any]) -> None:
        super().__init__(span.get_span_context())
        self.keys = keys

    def set_attribute(self, key: str, value: Any) -> None:
        self.keys[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.keys.update(attributes or {})


def keeping_attributes(
    span: Span,
    name: str,
    context: Context | None = None,
    kind: object = None,
    attributes: Mapping[str, Any] | None = None,
    *other_args: object,
    **other_kwargs: object,
) -> Span:
    """Return a `DroppedSpan` to use in place of `span`, which the sampler dropped, or `span` itself if it is ours.

    The other arguments are those that `Tracer.start_span` was called with.
    """
    own_attributes = dict(attributes or {})
    if names.KIND in own_attributes:
        return span

    parent = trace.get_current_span(context)
    inherited = []
    if isinstance(parent, DroppedSpan):
        inherited = parent.keys.maps[:_MAX_ANCESTORS]
    return DroppedSpan(span, ChainMap(own_attributes, *inherited))
