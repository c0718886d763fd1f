"""Holds every use of OpenTelemetry beyond its public API. Each use has a fallback, or warns if its target is gone."""

import importlib
import importlib.util
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, detach, get_current
from opentelemetry.instrumentation.utils import is_instrumentation_enabled, suppress_instrumentation
from opentelemetry.sdk.trace import Span, SpanProcessor

from .._support import Target
from .._support.targets import warn_gone
from . import names

_ON_ENDING = Target("opentelemetry.sdk.trace", "SpanProcessor._on_ending", "the app's spans may end as not exact")
_PROXY = Target("opentelemetry.trace", "ProxyTracer._tracer", "an app that sets no tracer provider gives no spans")
GET_PROXY_TRACER = _PROXY._replace(names="ProxyTracerProvider.get_tracer")
_DATADOG_SPAN = Target("ddtrace.internal.opentelemetry.span", "Span._ddspan", "budgets find no key on Datadog's spans")
_SUMS = Target("opentelemetry.sdk.metrics", "_measurement_consumer", "a forked worker repeats its parent's metrics")


def _find_context_keys(probe: Callable[[], Iterable[str]]) -> list[str]:
    """Return the keys of the context that `probe` makes from an empty one, or no keys if it fails.

    OpenTelemetry keeps its context keys private. Knowing them saves several calls at each of our steps.
    """
    token = attach(Context())
    try:
        return list(probe())
    except Exception:
        return []
    finally:
        detach(token)


def _context_with_span() -> Context:
    return trace.set_span_in_context(trace.INVALID_SPAN)


def _suppressed_context() -> Context:
    with suppress_instrumentation():
        return get_current()


_SPAN_KEYS = _find_context_keys(_context_with_span)
_SUPPRESSION_KEYS = frozenset(_find_context_keys(_suppressed_context))

SPAN_KEY = _SPAN_KEYS[0] if len(_SPAN_KEYS) == 1 else ""
"""The key under which a context holds its current span, or an empty string if we could not find that key."""

NO_SPAN = trace.set_span_in_context(trace.INVALID_SPAN, Context())
"""The context in which counters are recorded. Inside a span, the SDK would pick exemplars with the app's `random`."""


def with_span(context: Context, span: trace.Span, key: str, value: object) -> Context:
    """Return a copy of `context` in which `span` is current and `key` has `value`."""
    if SPAN_KEY:
        return Context({**context, SPAN_KEY: span, key: value})
    return trace.set_span_in_context(span, Context({**context, key: value}))


def enabled(current: Context | None = None) -> bool:
    """Return False inside `suppress_instrumentation()`. Passing the `current` context saves looking it up."""
    if _SUPPRESSION_KEYS:
        if current is None:
            current = get_current()
        if _SUPPRESSION_KEYS.isdisjoint(current):
            return True
    return is_instrumentation_enabled()


class EndingSpanProcessor(SpanProcessor):
    """A span processor whose `_before_end` is called at the last moment at which a span still takes attributes."""

    def __init__(self) -> None:
        _ON_ENDING.read(SpanProcessor)  # This warns if the SDK lacks the hook.

    def _on_ending(self, span: Span) -> None:
        self._before_end(span)

    def _before_end(self, span: Span) -> None:
        raise NotImplementedError


class FallbackTracer(trace.ProxyTracer):
    """A proxy tracer that uses the tracer from `fallback` until the app sets a provider."""

    def __init__(self, fallback: Callable[[], trace.Tracer | None], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fallback = fallback
        _PROXY.read(trace.ProxyTracer)  # This warns if the base class lacks the property below.

    @property
    def _tracer(self) -> trace.Tracer:
        """The tracer to use now. Every use of a proxy goes through this property, even its use as a decorator."""
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            tracer = self._fallback()
            if tracer:
                return tracer
        return super()._tracer


def attribute_of(span: trace.Span, name: str) -> object:
    """Return an attribute of a span, or None. The API has no way to read one, but the SDK and Datadog each do."""
    attributes = getattr(span, "attributes", None)
    if attributes is not None:
        return attributes.get(name)
    if type(span).__module__ == _DATADOG_SPAN.module:
        return _datadog_tag(_DATADOG_SPAN.read(span), name)
    return None


def _datadog_tag(span: Any, name: str) -> object:
    """Return a tag from a Datadog span or from the nearest span above it that has the tag, or None.

    We search upwards because Datadog does not tell us of the app's spans. The search stops at one of our own spans.
    """
    while span is not None:
        value = span.get_tag(name)
        if value is None:
            value = span.get_metric(name)
        if value is not None:
            return value

        span = getattr(span, "_parent", None)
        if span is not None and span.get_tag(names.KIND):
            return None
    return None


def is_api_meter_provider(provider: object) -> bool:
    """Return whether a meter provider is one of the API's, which record nothing by themselves."""
    return type(provider).__module__.startswith("opentelemetry.metrics")


def is_sdk_meter_provider(provider: object) -> bool:
    """Return whether a meter provider is the SDK's own, without the cost of importing the SDK's metrics."""
    return type(provider).__module__.startswith(_SUMS.module)


def forget_sums(provider: Any, scope: str) -> None:
    """Clear, in a forked child, what the parent recorded on the instruments of `scope`.

    The SDK, as of 1.46, lets a forked child export its parent's sums again, and has no public way to clear them.
    """
    try:
        consumer = provider._measurement_consumer

        # The SDK dates an observable's sum from the instrument's creation, and workers are told apart by that date.
        for instrument in consumer._async_instruments:
            if instrument.instrumentation_scope.name == scope:
                instrument._creation_time_unix_nano = time.time_ns()

        for storage in consumer._reader_storages.values():
            sums = storage._instrument_view_instrument_matches
            for instrument in list(sums):
                if instrument.instrumentation_scope.name == scope:
                    del sums[instrument]
    except AttributeError:
        if is_sdk_meter_provider(provider):
            warn_gone(_SUMS.module, {_SUMS.names: _SUMS})


@cache
def logs_api() -> Any:
    """Return the module of OpenTelemetry's logs API. Release 1.46 made it public, and warns of the private name."""
    if importlib.util.find_spec("opentelemetry.logs"):
        return importlib.import_module("opentelemetry.logs")
    return importlib.import_module("opentelemetry._logs")
