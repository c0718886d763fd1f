"""The patches on OpenTelemetry's SDK, by which we see the app's own spans and hear of a provider's shutdown.

A vendor's provider may be a proxy for one of the SDK's, a subclass, or something else altogether, so we assume nothing
about it. We watch which SDK provider is asked for our tracer, and deal with that one alone.
"""

import atexit
import random
from types import ModuleType
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.trace import NonRecordingSpan, ProxyTracerProvider

from .._operations import state
from .._operations.foreign_spans import BudgetSpanProcessor
from .._otel import dropped_spans, names
from .._otel.ids import use_system_ids
from .._patching import Arguments, Keywords, Patches, argument
from .._patching.imports import when_imported
from .._support import LOCK, Target, contained
from .._support.identity import IdentityMap
from . import exits

_TRACES = "opentelemetry.sdk.trace"
_METRICS = "opentelemetry.sdk.metrics"
_EXPORTER_MODULES = (
    "opentelemetry.exporter.otlp.common.http",
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
    # These have their own retries before 1.46.
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.exporter.otlp.proto.http.metric_exporter",
)
_ADDING = contained("add the span processor")

_has_our_processor: IdentityMap[TracerProvider, bool] = IdentityMap()


class _AppSpanProcessor(BudgetSpanProcessor):
    """The processor that we add to the app's provider. It also hands the app's spans to the sink, if there is one."""

    def on_end(self, span: ReadableSpan) -> None:
        super().on_end(span)
        if state.span_sink is not None and not self._is_ours(span):
            with contained("write the trace file"):
                state.span_sink.write(span)


def note_processor(provider: TracerProvider) -> None:
    """Record that a provider has a `BudgetSpanProcessor` already, and is to get no other."""
    _has_our_processor.set(provider, True)


def find_provider(runtime: state.Runtime) -> None:
    """Ask for our tracer early, so that the provider behind it gets our processor before the app's first span."""
    with _ADDING:
        runtime.spans.provider.get_tracer(names.SCOPE, names.SCOPE_VERSION)


def end_turns_before_its_exit(provider: object) -> None:
    """Have open turns end before a vendor's exit handler runs, as we do not hear of a vendor provider's shutdown."""
    if not isinstance(provider, TracerProvider | ProxyTracerProvider):
        atexit.unregister(exits.end_everything)
        atexit.register(exits.end_everything)  # The handler that is registered last runs first.


def keep_exporters_off_the_apps_random_numbers() -> None:
    """Give the OTLP exporters a random generator of their own, so that they leave the app's sequence alone.

    They draw the jitter of their retries from the `random` module, and over HTTP they do so for every export.
    """
    for name in _EXPORTER_MODULES:
        when_imported(name, _use_system_random)


def _use_system_random(module: ModuleType) -> None:
    if vars(module).get("random") is random:
        vars(module)["random"] = random.SystemRandom()


def _add_processor(provider: TracerProvider) -> None:
    with LOCK:
        if not _has_our_processor.get(provider):
            note_processor(provider)
            # We bypass a subclass's method, because Phoenix's lets a new processor replace its exporter.
            TracerProvider.add_span_processor(provider, _AppSpanProcessor())


def _get_tracer(wrapped: Any, provider: TracerProvider, args: Arguments, kwargs: Keywords) -> Any:
    """Add our processor to a provider that is asked for our tracer, or that is the runtime's."""
    tracer = wrapped(*args, **kwargs)
    with _ADDING:
        is_our_tracer = argument(args, kwargs, 0, "instrumenting_module_name") == names.SCOPE
        if is_our_tracer:
            use_system_ids(tracer)

        runtime = state.existing()
        is_our_provider = runtime is not None and provider is runtime.spans.provider
        if is_our_tracer or is_our_provider:
            _add_processor(provider)
    return tracer


def _set_tracer_provider(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> None:
    wrapped(*args, **kwargs)
    runtime = state.existing()
    if runtime is not None:
        find_provider(runtime)


def shut_down(wrapped: Any, provider: Any, args: Arguments, kwargs: Keywords) -> Any:
    """End the open work before a provider that we use shuts down.

    Our processor would hear of the shutdown only after the exporters had closed.
    """
    runtime = state.existing()
    if runtime is not None and _is_in_use(provider, runtime):
        exits.end_everything()
    return wrapped(*args, **kwargs)


def _is_in_use(provider: Any, runtime: state.Runtime) -> bool:
    """Return whether our spans or metrics go to this provider of the SDK's."""
    tracer_provider = runtime.spans.provider
    if provider is tracer_provider or provider is runtime.metrics.provider:
        return True

    # A proxy does not say which provider is behind it, so we take any that has our processor.
    is_proxy = not isinstance(tracer_provider, TracerProvider)
    return is_proxy and bool(_has_our_processor.get(provider))


def _start_span(wrapped: Any, tracer: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Have a span that the sampler drops keep its attributes, since a budget's key may be among them."""
    span = wrapped(*args, **kwargs)
    if type(span) is NonRecordingSpan:
        with contained("keep the attributes of a dropped span"):
            return dropped_spans.keeping_attributes(span, *args, **kwargs)
    return span


def _exit(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> None:
    """Send the open work before `os._exit`, which runs no exit handlers.

    The workers of Celery, RQ and multiprocessing leave that way.
    """
    try:
        exits.before_hard_exit()
    finally:
        wrapped(*args, **kwargs)


_NO_TOTALS = "the app's spans may get no totals"
SDK_PATCHES = Patches({
    Target("opentelemetry.trace", "set_tracer_provider", _NO_TOTALS): _set_tracer_provider,
    Target(_TRACES, "TracerProvider.get_tracer", _NO_TOTALS): _get_tracer,
    Target(_TRACES, "TracerProvider.shutdown", "turns that are open at shutdown are lost"): shut_down,
    Target(_METRICS, "MeterProvider.shutdown", "turns that are open at shutdown are not counted"): shut_down,
    Target("os", "_exit", "forked workers export nothing"): _exit,
})  # fmt: skip
# These are applied only once a budget is counted by a key.
KEY_PATCHES = Patches({
    Target(_TRACES, "Tracer.start_span", "a span that the sampler drops gives budgets no key"): _start_span,
})  # fmt: skip
