"""Serves `OTEL_TRACES_EXPORTER=console` and `OTEL_METRICS_EXPORTER=console`, with the SDK's own exporters.

Their text goes to the command, which prints it. A process's own stdout may be a tool's result or an MCP connection.
"""

from __future__ import annotations

import sys
from typing import IO, TYPE_CHECKING, cast

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from .channel import Channel
from .shared_file import SharedFile

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricExporter


def span_processor(channel: Channel) -> SpanProcessor:
    """Return a processor that prints each sampled span as it ends."""
    return SimpleSpanProcessor(ConsoleSpanExporter(out=_stream(channel)))


def metric_exporter(channel: Channel) -> MetricExporter:
    """Return an exporter that prints metrics."""
    from opentelemetry.sdk.metrics.export import ConsoleMetricExporter

    return ConsoleMetricExporter(out=_stream(channel))


def print_lines(lines: list[bytes]) -> None:
    """Print the exporters' text. This runs in the command's own process."""
    if lines and sys.stdout is not None:
        # `sys.stdout` would keep the text if its pipe has been closed, and fail on it again at exit.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.write(b"".join(lines))


def _stream(channel: Channel) -> IO[str]:
    if not channel.has_feed(channel.console_feed):  # The variable was set for this process, and not for the command.
        return sys.stdout
    return cast("IO[str]", _FeedWriter(channel))


class _FeedWriter:
    """As much of a text stream as the SDK's exporters use. They write each span or batch of metrics in one piece."""

    def __init__(self, channel: Channel) -> None:
        self._file = SharedFile(channel.console_feed, is_temporary=True)

    def write(self, text: str) -> None:
        self._file.append(text.encode(errors="replace"))

    def flush(self) -> None:
        """Do nothing, as `write` keeps nothing back."""
