"""Turns tracing on inside a process of a `spanledger run`, or in a child of any traced process.

No global provider is ever set here. So the app can set its own at any time, and a library that asks whether there is
one gets the answer that it would get without us.
"""

import atexit
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from opentelemetry import metrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.trace import Tracer, TracerProvider

from .. import _instrument
from .._core.outcome import Ending
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._otel import names
from .._otel.internals import GET_PROXY_TRACER, FallbackTracer
from .._otel.metrics import Metrics
from .._otel.span_copies import SpanSink
from .._patching import Arguments, Keywords, Patches, Table
from .._process import distro, exits, sigterm
from .._process.forks import on_fork
from .._process.install import install_basics
from .._support import Target, contained, processes
from .._support.libraries import calling_library
from . import console, engine_workers, notices, otlp_env, providers, scrubbing, totals
from .channel import Channel, Marker
from .live_events import LiveReporter
from .providers import Providers
from .shared_file import SharedFile
from .trace_file import FileProcessor

with suppress(RuntimeError):  # The module cannot be loaded once the main thread has ended.
    import concurrent.futures.thread  # noqa: F401  The SDK loads it late, when the app may have given up root.

_START_SPAN = Target("opentelemetry.sdk.trace", "Tracer.start_span", "the receipt cannot tell that spans were dropped")


def start() -> Callable[[], None] | None:
    """Start tracing. Return a function to call at exit, after the app's handlers and the SDK's, or None."""
    install_basics()  # This comes first, as the order of the fork handlers and the exit handlers depends on it.
    engine_workers.adopt_the_drivers_settings()

    channel = Channel.received()
    if channel is None:  # The parent was traced by `opentelemetry-instrument` or by `instrument()`.
        if distro.SETS_UP_SDK in os.environ:
            distro.set_up_sdk()
        _instrument.enable()
        return None

    family = state.family()
    may_have_relatives = processes.may_have_had_children() or family.folder.exists()
    family.is_alone = channel.is_only_process and not may_have_relatives

    process = _LaunchedProcess(channel)
    process.start()
    return process.exit


class _LaunchedProcess(Listener):
    """One process of a `spanledger run`. It has the fallback providers, and reports back to the command."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._written_markers: set[Marker] = set()
        self._marker_file = SharedFile(channel.markers)
        self._initial_meter_provider = metrics.get_meter_provider()  # It stays the global one until the app sets one.
        self._our_metrics: Metrics | None = None

        console_signals = otlp_env.console_signals(os.environ)
        self._local_processors: list[SpanProcessor] = []
        if channel.receipt or channel.out:
            self._local_processors.append(FileProcessor(channel.open_trace_files()))
        if "traces" in console_signals:
            self._local_processors.append(console.span_processor(channel))

        console_metrics = None
        if "metrics" in console_signals:
            console_metrics = partial(console.metric_exporter, channel)

        destinations = otlp_env.read(os.environ).destinations
        configured = OTELResourceDetector().detect()
        self._providers = Providers(self._local_processors, destinations, configured, console_metrics)

    def start(self) -> None:
        """Install the hooks that only `spanledger run` has, and then those of every way of starting."""
        notices.divert(self._channel, is_exporting=lambda: self._providers.is_exporting)

        if self._local_processors and not otlp_env.sdk_disabled(os.environ):
            note_sampling = partial(self._mark, Marker.SAMPLED)
            state.span_sink = SpanSink(self._write, note_sampling, self._resource)

        table: Table = {GET_PROXY_TRACER: self._get_tracer}
        if self._channel.receipt:
            table[_START_SPAN] = self._start_span
        table.update(providers.PATCHES)
        Patches(table).apply()

        sigterm.install()
        on_fork(after_in_child=self._reset_in_child)
        totals.put_in_force()
        _instrument.enable()

        # `exit` takes over from these handlers. It runs after all of the app's, any of which may yet end a turn.
        atexit.unregister(exits.end_everything)
        atexit.unregister(state.leave_folders)
        LISTENERS.append(self)
        if self._channel.has_feed(self._channel.live_feed):
            LISTENERS.append(LiveReporter(self._channel.live_feed))

    def exit(self) -> None:
        """End the open work and send it, as the last of the process's exit handlers."""
        exits.end_everything()
        state.leave_folders()
        self._providers.send_the_rest()

    def on_tracer_provider(self, provider: TracerProvider) -> None:
        self._route_metrics()

    def on_outcome(self, ending: Ending) -> None:
        if ending.outcome in ("incomplete", "failed"):
            self._mark(Marker.UNFINISHED)

    def providers_to_flush(self) -> Iterable[Any]:
        return self._providers.in_use()

    def _get_tracer(self, wrapped: Any, provider: Any, args: Arguments, kwargs: Keywords) -> Tracer:
        """Return a tracer that uses our fallback provider for as long as the app has set none."""
        with contained("tell a library's tracer from the app's"):
            name = args[0] if args else kwargs["instrumenting_module_name"]
            if name != names.SCOPE and calling_library():
                scrubbing.library_scopes.add(name or "")

        tracers: dict[Providers, Tracer] = {}  # A forked child has new providers, and so needs a new tracer.

        def fallback_tracer() -> Tracer | None:
            if self._providers not in tracers:
                with contained("set up the tracer provider"):
                    tracers[self._providers] = self._providers.tracer_provider.get_tracer(*args, **kwargs)
                    # Another instrumentor's calls are charged without a span of ours, and need the metrics too.
                    self._route_metrics()
            return tracers.get(self._providers)

        return FallbackTracer(fallback_tracer, *args, **kwargs)

    def _start_span(self, wrapped: Any, tracer: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Tell the command if the sampler drops a span, so that the receipt can say that some are missing."""
        span = wrapped(*args, **kwargs)
        if not span.get_span_context().trace_flags.sampled:
            self._mark(Marker.SAMPLED)
        return span

    def _write(self, span: ReadableSpan) -> None:
        """Write a span of the app's own provider to our files and console. What that provider exports is its choice."""
        scrubbed = scrubbing.scrubbed(span, keeps_usage=True)
        for processor in self._local_processors:
            processor.on_end(scrubbed)

    def _resource(self) -> Resource:
        return self._providers.resource()

    def _route_metrics(self) -> None:
        """Send our metrics to the app's meter provider if it has one, or else to our fallback provider."""
        runtime = state.existing()
        if runtime is None:
            return

        uses_ours = runtime.metrics is self._our_metrics
        app_has_set_one = metrics.get_meter_provider() is not self._initial_meter_provider
        if app_has_set_one:
            if uses_ours:
                runtime.metrics = Metrics(None)
            return

        if not uses_ours and runtime.metrics.provider is not self._initial_meter_provider:
            return  # The app has passed a provider to `instrument()`.

        meter_provider = self._providers.meter_provider
        if meter_provider is not None and meter_provider is not runtime.metrics.provider:
            our_metrics = Metrics(meter_provider)
            runtime.metrics = our_metrics
            self._our_metrics = our_metrics

    def _mark(self, marker: Marker) -> None:
        """Tell the command, once, that something has happened in this process."""
        if marker in self._written_markers:
            return
        self._written_markers.add(marker)

        # The file is gone if this process has outlived the command.
        with contained("leave a note for `spanledger run`"), suppress(FileNotFoundError):
            self._marker_file.append(f"{marker}\n".encode())

    def _reset_in_child(self) -> None:
        """Give a forked child providers of its own. Other libraries' locks are still held, so none is started yet."""
        self._providers = self._providers.replace_after_fork()
