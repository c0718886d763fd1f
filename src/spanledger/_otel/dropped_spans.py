"""Keeps the attributes of the app's spans that the sampler drops, so that a budget finds its key on those too."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span

from . import names

_DEPTH = 256  # A loop can make each span the child of the last, for ever.


class DroppedSpan(NonRecordingSpan):
    """Records nothing. `keys` has its attributes, then those of the dropped spans above it as far as one of ours."""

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
    *rest: object,
    **more: object,
) -> Span:
    """In place of `span`. The other arguments are those of `Tracer.start_span`."""
    own = dict(attributes or {})
    if names.KIND in own:
        return span
    parent = trace.get_current_span(context)
    return DroppedSpan(span, ChainMap(own, *(parent.keys.maps[:_DEPTH] if isinstance(parent, DroppedSpan) else ())))
