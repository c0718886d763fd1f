"""Tells the user, in a few lines, what did not reach the collector."""

import os
import time
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan

from .._core.facts import PICO
from .._core.outcome import format_amount
from .._otel import names, third_party_spans
from .._process import exits
from .._support import count_dropped, warn_once
from .._support.faults import log
from .._support.lock import RLock
from .._support.text import counted
from .notices import ONCE_IN_A_RUN
from .otlp_sender import Cause, SendFailure

FIRST_INTERVAL_S = 60  # While losses go on, their sum is logged after this time, which doubles with each line.
MAX_INTERVAL_S = 3600
_UNBILLED_SOURCES = ("none", "cache")


class SpanLosses:
    """The count of the spans that one process has dropped, and of the model calls and dollars on them."""

    def __init__(self, queue_size: int) -> None:
        self._queue_size = queue_size
        self._lock = RLock()
        self._spans = 0
        self._calls = 0
        self._picodollars = 0
        self._has_unpriced = False
        self._reason = ""  # Why the latest span was dropped.
        self._interval_s = FIRST_INTERVAL_S
        self._log_at: float | None = None  # When the next line is due, or None if every loss has been logged.
        self._has_logged = False

    def on_outage(self, failure: SendFailure) -> None:
        message = "the collector is not taking spans (%s). Each process keeps its latest %s until it does."
        warn_once("span outage", message, failure.detail, f"{self._queue_size:,}", logger=ONCE_IN_A_RUN)

    def on_overflow(self, item: ReadableSpan) -> None:
        self._count([item], "the queue was full; OTEL_BSP_MAX_QUEUE_SIZE sets its size")

    def on_refusal(self, batch: Sequence[ReadableSpan], failure: SendFailure) -> None:
        message = "the collector has refused spans (%s). Those are dropped, and later ones are still sent."
        warn_once(("spans refused", failure.detail), message, failure.detail, logger=ONCE_IN_A_RUN)
        self._count(batch, f"refused with {failure.detail}")

    def on_round(self, *, is_up: bool) -> None:
        if self._log_at is None:
            return
        is_first_recovery = is_up and not self._has_logged
        if is_first_recovery or time.monotonic() >= self._log_at:
            self._log_sum()

    def on_exit(self, unsent: Sequence[ReadableSpan], failure: SendFailure | None) -> None:
        if unsent:
            self._count(unsent, _why_unsent(failure))
            warn_once(exits.LOSS_TOPIC, "gave up on the collector: %s", self._describe())
        elif self._log_at is not None:
            self._log_sum()
        self._log_at = None

    def _count(self, spans: Sequence[ReadableSpan], reason: str) -> None:
        with self._lock:
            for span in spans:
                count_dropped("export_queue")
                self._spans += 1
                self._count_spend(span)
            self._reason = reason
            if self._log_at is None:
                self._log_at = time.monotonic() + self._interval_s

    def _count_spend(self, span: ReadableSpan) -> None:
        attributes = span.attributes or {}
        kind = attributes.get(names.KIND)
        if kind is None:  # Scrubbing leaves the usage on another instrumentor's span only if we have charged it.
            call = third_party_spans.read(attributes, failed=False)
            if call is not None and call.has_usage:
                self._calls += 1
                self._count_cost(call.cost_usd)
        elif kind == "charge" or (kind == "model_call" and attributes.get(names.USAGE_SOURCE) not in _UNBILLED_SOURCES):
            self._calls += kind == "model_call"
            self._has_unpriced |= names.UNPRICED in attributes
            self._count_cost(attributes.get(names.COST))

    def _count_cost(self, dollars: object) -> None:
        if isinstance(dollars, int | float):
            self._picodollars += round(dollars * PICO)
        else:
            self._has_unpriced = True

    def _log_sum(self) -> None:
        self._log_at = None
        self._has_logged = True
        self._interval_s = min(self._interval_s * 2, MAX_INTERVAL_S)
        log.warning("spanledger: %s", self._describe())

    def _describe(self) -> str:
        """Return a sentence with all that this process has dropped since it began."""
        cost = format_amount(self._picodollars / PICO, "cost_usd")
        if self._has_unpriced:
            cost = f"at least {cost}" if self._picodollars else "an unknown cost"
        spend = f"{counted(self._calls, 'model call')} and {cost}"
        spans = counted(self._spans, "span")
        return f"the export of process {os.getpid()} dropped {spend} in all, on {spans} ({self._reason})."


class MetricLosses:
    """The warnings about metrics. Nothing is counted, as each export by default repeats the sums of those before."""

    def on_outage(self, failure: SendFailure) -> None:
        warn_once("metric outage", "the collector is not taking metrics (%s).", failure.detail, logger=ONCE_IN_A_RUN)

    def on_overflow(self, item: object) -> None:
        count_dropped("metric_exports")

    def on_refusal(self, batch: Sequence[object], failure: SendFailure) -> None:
        message = "the collector has refused metrics (%s)."
        if failure.cause is Cause.NOT_SERVED:
            message = "the endpoint takes no metrics (%s). Set OTEL_METRICS_EXPORTER=none to send only spans."
        warn_once(("metrics refused", failure.detail), message, failure.detail, logger=ONCE_IN_A_RUN)

    def on_round(self, *, is_up: bool) -> None:
        """Do nothing, as there is no sum to log."""

    def on_exit(self, unsent: Sequence[object], failure: SendFailure | None) -> None:
        if unsent:
            message = "gave up on the collector: the last metrics are lost (%s)."
            warn_once(exits.LOSS_TOPIC, message, _why_unsent(failure), logger=ONCE_IN_A_RUN)


def _why_unsent(failure: SendFailure | None) -> str:
    if failure is None:
        return f"unsent {exits.FLUSH_WAIT_S} s after the exit began"
    return failure.detail
