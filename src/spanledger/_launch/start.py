"""Turns tracing on inside each of the app's Python processes, for `spanledger run` and in the app's children.

No global provider is ever set here. So the app can set its own at any time, and a library that asks whether there is
one gets the answer that it would get without us.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  The SDK loads it late, when the app may have given up root.
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from opentelemetry import metrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Tracer, TracerProvider

from .. import _instrument
from .._core.outcome import Ending
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._otel import names
from .._otel.internals import GET_PROXY_TRACER, FallbackTracer
from .._otel.metrics import Metrics
from .._otel.span_copies import SpanSink
from .._patching import Arguments, Keywords, Patches
from .._process import distro, exits, sigterm
from .._support import Target, contained, processes
from .._support.libraries import calling_library
from . import notices, otlp_env, providers, scrubbing, totals
from .channel import Channel, Marker
from .providers import Providers
from .shared_file import SharedFile
from .trace_file import FileProcessor

_START_SPAN = Target("opentelemetry.sdk.trace", "Tracer.start_span", "the receipt cannot tell that spans were dropped")


def start() -> Callable[[], None] | None:
    """Returns what is to be called at exit, after the app's handlers and the SDK's."""
    if channel := Channel.received():
        family = state.family()
        may_have_company = processes.may_have_had_children() or family.folder.exists()
        family.is_alone = channel.is_only_process and not may_have_company
        run = _Run(channel)
        run.start()
        return run.exit
    if distro.SETS_UP_SDK in os.environ:
        distro.set_up_sdk()
    _instrument.enable()
    return None


class _Run(Listener):
    """One process's part in a `spanledger run`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._files = FileProcessor(channel.open_trace_files())
        self._markers: set[Marker] = set()
        self._marker_file = SharedFile(channel.markers)
        self._unset_meters = metrics.get_meter_provider()
        self._our_metrics: Metrics | None = None
        self.providers = Providers(self._files, otlp_env.read(os.environ)[0], OTELResourceDetector().detect())

    def start(self) -> None:
        notices.divert(self._channel, lambda: self.providers.exports)
        if (self._channel.receipt or self._channel.out) and not otlp_env.sdk_disabled(os.environ):
            state.span_sink = SpanSink(self._write, partial(self._mark, Marker.SAMPLED), self._resource)
        sampling = {_START_SPAN: self._start_span} if self._channel.receipt else {}
        Patches({GET_PROXY_TRACER: self._get_tracer, **sampling, **providers.PATCHES}).apply()
        sigterm.install()
        exits.on_fork(after_in_child=self._in_child)
        totals.put_in_force()
        _instrument.enable()
        atexit.unregister(exits.end_everything)  # The app's earlier handlers may yet end a turn.
        atexit.unregister(state.leave_folders)
        LISTENERS.append(self)

    def _get_tracer(self, wrapped: Any, provider: Any, args: Arguments, kwargs: Keywords) -> Tracer:
        with contained("tell a library's tracer from the app's"):
            name = args[0] if args else kwargs["instrumenting_module_name"]
            if name != names.SCOPE and calling_library():
                scrubbing.library_scopes.add(name or "")
        made: dict[Providers, Tracer] = {}

        def ours() -> Tracer | None:
            if self.providers not in made:  # A forked child has new ones.
                with contained("set up the tracer provider"):
                    made[self.providers] = self.providers.tracers.get_tracer(*args, **kwargs)
                    self.route_metrics()  # Another instrumentor's calls are charged with no span of ours.
            return made.get(self.providers)

        return FallbackTracer(ours, *args, **kwargs)

    def _start_span(self, wrapped: Any, tracer: Any, args: Arguments, kwargs: Keywords) -> Any:
        span = wrapped(*args, **kwargs)
        if not span.get_span_context().trace_flags.sampled:
            self._mark(Marker.SAMPLED)
        return span

    def _write(self, span: ReadableSpan) -> None:
        """Write a span of the app's own provider to our files. What else that exports is the app's choice."""
        self._files.on_end(scrubbing.scrubbed(span, keeps_usage=True))

    def _resource(self) -> Resource:
        return self.providers.resource()

    def on_tracer_provider(self, provider: TracerProvider) -> None:
        self.route_metrics()

    def providers_to_flush(self) -> Iterable[Any]:
        return self.providers.in_use()

    def route_metrics(self) -> None:
        """To the app's meter provider if it has one, or else to ours."""
        if (runtime := state.existing()) is None:
            return
        ours = runtime.metrics is self._our_metrics
        if metrics.get_meter_provider() is not self._unset_meters:
            if ours:
                runtime.metrics = Metrics(None)
        elif ours or runtime.metrics.provider is self._unset_meters:
            meters = self.providers.meters
            if meters and meters is not runtime.metrics.provider:
                runtime.metrics = self._our_metrics = Metrics(meters)

    def on_outcome(self, ending: Ending) -> None:
        if ending.outcome in ("incomplete", "failed"):
            self._mark(Marker.UNFINISHED)

    def _mark(self, marker: Marker) -> None:
        if marker not in self._markers:
            self._markers.add(marker)
            # The file is gone if this process has outlived the command.
            with contained("leave a note for `spanledger run`"), suppress(FileNotFoundError):
                self._marker_file.append(f"{marker}\n".encode())

    def _in_child(self) -> None:
        """Other libraries' locks are still held at this point, so the rest waits for the child's first span."""
        self.providers = self.providers.afresh()

    def exit(self) -> None:
        exits.end_everything()
        state.leave_folders()
        self.providers.send_the_rest()
