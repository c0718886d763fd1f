"""Joins the SDK's spans and metrics to the queues from which they are sent to a collector."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from .._operations import state
from . import otlp_env
from .export_losses import MetricLosses, SpanLosses
from .export_queue import ExportQueue
from .otlp_env import Destination, QueueLimits
from .otlp_sender import Sender, SendFailure, make_exporter

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricExporter, MetricsData

_METRIC_LIMITS = QueueLimits(queue_size=10, batch_size=1, delay_s=5)  # An item is one collection of all the metrics.


class SpanExport(SpanProcessor):
    """The span processor that sends each sampled span to a collector."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.queue = self._make_queue()

    def on_end(self, span: ReadableSpan) -> None:
        if span.context is None or not span.context.trace_flags.sampled:
            return
        if self.queue.is_inherited:  # A server that is written in C can fork without running Python's handlers.
            self.queue = self._make_queue()
        self.queue.put(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return self.queue.flush(timeout_millis / 1000)

    def _make_queue(self) -> ExportQueue[ReadableSpan]:
        sender = Sender("traces", self._destination)
        limits = otlp_env.span_queue_limits(os.environ, has_content=state.current().captures_on_spans)
        return ExportQueue(sender.send, limits, SpanLosses(limits.queue_size))


class MetricExport:
    """The queue of metrics for a collector, and the exporter through which a metric reader fills it."""

    def __init__(self, destination: Destination) -> None:
        self._sender = Sender("metrics", destination)
        self.queue: ExportQueue[MetricsData] = ExportQueue(self._send, _METRIC_LIMITS, MetricLosses())

        # This exporter sends nothing. The reader takes the temporality and the aggregation from it.
        exporter = make_exporter("metrics", destination)
        exporter.export = self._export
        exporter.force_flush = self._force_flush
        self.exporter: MetricExporter = exporter

    def _send(self, batch: list[MetricsData], is_in_outage: bool) -> SendFailure | None:
        return self._sender.send(batch[0], is_in_outage)

    def _export(self, metrics_data: MetricsData, *args: Any, **kwargs: Any) -> Any:
        from opentelemetry.sdk.metrics.export import MetricExportResult

        self.queue.put(metrics_data)
        return MetricExportResult.SUCCESS

    def _force_flush(self, timeout_millis: float = 10_000) -> bool:
        return self.queue.flush(timeout_millis / 1000)
