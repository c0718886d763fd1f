"""Keeps a copy of each span that we start on the app's tracer provider, for the receipt and the trace file.

OpenTelemetry's API has no way to read a span back, and a provider such as Datadog's takes no span processor.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import INVALID_SPAN, Span, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from .._support.text import encodable
from . import names
from .attributes import Attributes
from .ids import SYSTEM_IDS
from .span_writer import SpanWriter

_SCOPE = InstrumentationScope(names.SCOPE, names.SCOPE_VERSION)
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


class SpanSink(NamedTuple):
    """The receiver of the copies of our spans. The app's exporters get the spans themselves."""

    write: Callable[[ReadableSpan], None]
    on_dropped: Callable[[], None]  # It is called for each span that the provider's sampler drops.
    resource: Callable[[], Resource]  # It gives the resource for a span that does not show its own.


class SpanStart(NamedTuple):
    """The arguments that one of our spans was started with."""

    name: str
    kind: SpanKind
    attrs: Attributes
    at: int | None  # in Unix nanoseconds, or None for now
    parent: SpanContext  # an invalid context for the root of a trace


def writer_for(span: Span, start: SpanStart, above: SpanWriter | None, sink: SpanSink) -> SpanWriter:
    """Return a writer that copies the span to `sink`, unless a sampler has dropped it.

    `above` is the writer of our nearest span above this one, unless the sink also gets a span between the two.
    """
    ids = span.get_span_context()
    has_ids = ids.is_valid and ids.span_id != start.parent.span_id  # A no-op tracer returns the parent's ids.
    if has_ids and not ids.trace_flags.sampled and not span.is_recording():
        sink.on_dropped()
        return SpanWriter(span, start.attrs)

    if isinstance(above, _CopyingWriter) and (not has_ids or above.ids.trace_id == ids.trace_id):
        start = start._replace(parent=above.ids)

    if has_ids:
        trace_id = ids.trace_id
        span_id = ids.span_id
    else:
        trace_id = start.parent.trace_id or SYSTEM_IDS.generate_trace_id()
        span_id = SYSTEM_IDS.generate_span_id()
    copy_ids = SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)
    return _CopyingWriter(span, start, copy_ids, sink)


def reaches_the_sink(writer: SpanWriter) -> bool:
    """Return whether a span is copied to the sink, or is sampled by the launcher's provider, which writes there too."""
    return isinstance(writer, _CopyingWriter) or writer.span.get_span_context().trace_flags.sampled


def write_alone(start: SpanStart, sink: SpanSink) -> None:
    """Give `sink` a span of no length that no tracer provider has."""
    writer_for(INVALID_SPAN, start, None, sink).end({}, None)


class _CopyingWriter(SpanWriter):
    """A writer that also builds a copy of its span, and gives the copy to the sink when the span ends."""

    def __init__(self, span: Span, start: SpanStart, ids: SpanContext, sink: SpanSink) -> None:
        super().__init__(span, start.attrs)
        self.ids = ids
        self._start = start._replace(at=start.at or time.time_ns())
        self._attrs = dict(start.attrs)
        self._sink = sink

    def rename(self, name: str) -> None:
        self._start = self._start._replace(name=encodable(name))
        super().rename(name)

    def _write(self, attrs: Attributes) -> None:
        self._attrs.update(attrs)
        super()._write(attrs)

    def _finish(self, problem: str | None, at: int | None) -> None:
        at = at or time.time_ns()
        try:
            self._sink.write(self._copy(problem, at))
        finally:
            super()._finish(problem, at)

    def _copy(self, problem: str | None, at: int) -> ReadableSpan:
        """Return the span as we wrote it, with any attributes and events of the app's that the provider shows."""
        shown_attributes = getattr(self.span, "attributes", None) or {}
        parent = self._start.parent if self._start.parent.is_valid else None
        status = Status(StatusCode.ERROR, problem) if problem else Status()
        resource = getattr(self.span, "resource", None)
        if not isinstance(resource, Resource):
            resource = self._sink.resource()

        return ReadableSpan(
            name=self._start.name,
            context=self.ids,
            parent=parent,
            resource=resource,
            attributes={**shown_attributes, **self._attrs},
            events=getattr(self.span, "events", ()),
            kind=self._start.kind,
            status=status,
            start_time=self._start.at,
            end_time=at,
            instrumentation_scope=_SCOPE,
        )
