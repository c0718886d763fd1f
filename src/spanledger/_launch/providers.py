"""The fallback providers, for an app that sets none. Each process makes its own, when it first needs them."""

from __future__ import annotations

import contextvars
import os
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from .._otel.ids import SYSTEM_IDS
from .._patching import Arguments, Keywords, Table
from .._process import exits, sdk
from .._support import Target, contained, run_contained
from .._support.worker import threads_take_no_signals
from .otlp_env import Destination
from .otlp_export import MetricExport, SpanExport
from .scrubbing import ScrubbingProcessor

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricExporter

T = TypeVar("T")

_skipping_fork_hooks = contextvars.ContextVar("spanledger.skipping_fork_hooks", default=False)


class Providers:
    """One process's fallback providers.

    A forked child makes new ones, because the inherited providers hold the parent's metric sums and locks.

    Args:
        local_processors: The processors that write spans to the trace files and to the console.
        destinations: Where each signal is exported, if anywhere.
        configured: What the environment said of the resource when the process began.
        console_metrics: Makes the exporter that prints metrics, if they are to be printed.
    """

    def __init__(
        self,
        local_processors: Sequence[SpanProcessor],
        destinations: dict[str, Destination],
        configured: Resource,
        console_metrics: Callable[[], MetricExporter] | None,
    ) -> None:
        self._local_processors = local_processors
        self._console_metrics = console_metrics
        self._destinations = destinations
        self._configured = configured
        self._resource: Resource | None = None
        self._tracer_provider: TracerProvider | None = None
        self._meter_provider: MeterProvider | None = None
        self._processors = list(local_processors)  # These get each span once it is scrubbed.
        self._exports: list[SpanExport | MetricExport] = []
        self._exiting = threading.Event()
        self._exit_threads: list[threading.Thread] = []
        self._successor: Providers | None = None  # In a forked child, the providers that have replaced these.

    def replace_after_fork(self) -> Providers:
        """Retire these providers in a forked child, and return the child's own."""
        self._successor = Providers(self._local_processors, self._destinations, self._configured, self._console_metrics)
        return self._successor

    @property
    def tracer_provider(self) -> TracerProvider:
        if self._tracer_provider is None:
            with self._lock:
                if self._tracer_provider is None:
                    # The context is empty, so that the exporter's threads do not inherit the current turn.
                    self._tracer_provider = contextvars.Context().run(self._make_tracer_provider)
        return self._tracer_provider

    @property
    def meter_provider(self) -> MeterProvider | None:
        """The meter provider, or None if metrics have nowhere to go."""
        is_exported = "metrics" in self._destinations or self._console_metrics is not None
        if self._meter_provider is None and is_exported:
            with self._lock, contained("set up the export of metrics"):
                if self._meter_provider is None:
                    self._meter_provider = contextvars.Context().run(self._make_meter_provider)
        return self._meter_provider

    @property
    def is_exporting(self) -> bool:
        """Whether an exporter has been started."""
        return bool(self._exit_threads)

    @property
    def is_behind(self) -> bool:
        """Whether spans or metrics are waiting for a collector that is down."""
        return any(export.queue.is_behind for export in self._exports)

    def in_use(self) -> list[object]:
        """Return the providers that have been made so far."""
        providers = (self._tracer_provider, self._meter_provider)
        return [provider for provider in providers if provider is not None]

    def resource(self) -> Resource:
        """Return this process's resource. It has an id of its own, so workers' metrics do not overwrite each other."""
        if self._resource is not None:
            return self._resource

        try:
            detected = Resource.create()
        except RuntimeError:  # Detection uses a thread pool, which stops working once the main thread has ended.
            detected = Resource({SERVICE_NAME: "unknown_service"})

        configured_id = self._configured.attributes.get(SERVICE_INSTANCE_ID)
        instance_id = f"{configured_id!s}-{os.getpid()}" if configured_id else str(uuid.uuid4())

        self._resource = detected.merge(self._configured).merge(Resource({SERVICE_INSTANCE_ID: instance_id}))
        return self._resource

    def send_the_rest(self) -> None:
        """Flush the spans and the metrics at exit, once, and wait for them for a bounded time."""
        if self._exiting.is_set():
            return
        self._exiting.set()

        deadline = time.monotonic() + exits.FLUSH_WAIT_S
        for thread in self._exit_threads:
            thread.join(max(deadline - time.monotonic(), 0))
        is_in_time = not any(thread.is_alive() for thread in self._exit_threads)

        self.finish_sending(deadline)
        if not is_in_time:
            exits.warn_of_loss()

    def finish_sending(self, deadline: float) -> None:
        """Make a last attempt to send the queues, wait for it until `deadline`, and say what has been lost."""
        queues = [export.queue for export in self._exports if not export.queue.is_inherited]
        flushes = [queue.start_flush() for queue in queues]
        for flush in flushes:
            flush.wait(deadline - time.monotonic())
        for queue in queues:
            queue.give_up()

    @property
    def _lock(self) -> threading.RLock:
        """The lock for making a provider.

        It is made on first use, because a lock that was made before gevent's patches would admit every greenlet.
        """
        return vars(self).setdefault("_made_lock", threading.RLock())  # type: ignore[no-any-return]

    def _current_processors(self) -> list[SpanProcessor]:
        """Return the processors of the running process, since a span that began before a fork can end in the child."""
        if self._successor is None:
            return self._processors
        _ = self._successor.tracer_provider  # Making the provider starts the child's exporter.
        return self._successor._current_processors()

    def _make_tracer_provider(self) -> TracerProvider:
        # The SDK's default obeys a remote caller's sampled flag, by which anyone could hide a server's spend.
        sampler = None if os.environ.get("OTEL_TRACES_SAMPLER") else ALWAYS_ON
        provider = _make_without_fork_hooks(
            TracerProvider, sampler=sampler, resource=self.resource(), id_generator=SYSTEM_IDS, shutdown_on_exit=False
        )

        if "traces" in self._destinations:
            with contained("set up the export of spans"):
                span_export = SpanExport(self._destinations["traces"])
                self._processors.append(span_export)
                self._exports.insert(0, span_export)  # An exit's one warning is about the spans, if any are lost.
                self._flush_at_exit(span_export.force_flush)

        provider.add_span_processor(ScrubbingProcessor(self._current_processors))
        sdk.note_processor(provider)
        return provider

    def _make_meter_provider(self) -> MeterProvider:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        exporters = []
        if "metrics" in self._destinations:
            metric_export = MetricExport(self._destinations["metrics"])
            self._exports.append(metric_export)
            exporters.append(self._until_retired(metric_export.exporter))
        if self._console_metrics is not None:
            exporters.append(self._until_retired(self._console_metrics()))

        readers = [_make_without_fork_hooks(PeriodicExportingMetricReader, exporter) for exporter in exporters]
        provider = _make_without_fork_hooks(MeterProvider, readers, self.resource(), shutdown_on_exit=False)
        for reader in readers:
            self._flush_at_exit(reader.force_flush)
        return provider

    def _until_retired(self, exporter: Any) -> Any:
        """Return the exporter, changed so that it exports nothing once a fork has retired these providers."""
        export = exporter.export

        def export_unless_retired(*args: Any, **kwargs: Any) -> Any:
            # gevent's threads live on in a forked child, where they would send their parent's data again.
            if self._successor is not None:
                return None
            return export(*args, **kwargs)

        exporter.export = export_unless_retired
        return exporter

    def _flush_at_exit(self, flush: Callable[[], object]) -> None:
        """Start the thread that will call `flush` at exit. Python 3.12 starts no thread from an exit handler."""

        def wait_and_flush() -> None:
            self._exiting.wait()
            run_contained("flush at exit", flush)

        thread = threading.Thread(target=wait_and_flush, name="spanledger-exit", daemon=True)
        with threads_take_no_signals():
            thread.start()
        self._exit_threads.append(thread)


def _make_without_fork_hooks(make: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Make an object of the SDK's, without the hooks by which the SDK restarts its threads in a forked child.

    The child gets providers of its own anyway. And gevent forks for every subprocess, where starting a thread would let
    all the app's greenlets run on in the child.
    """
    token = _skipping_fork_hooks.set(True)
    try:
        with threads_take_no_signals():
            return make(*args, **kwargs)
    finally:
        _skipping_fork_hooks.reset(token)


def _register_at_fork(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> None:
    """Drop the SDK's hooks during `_make_without_fork_hooks`. A module that is imported meanwhile keeps its own."""
    hooks_module = str(getattr(kwargs.get("after_in_child"), "__module__", ""))
    if _skipping_fork_hooks.get() and hooks_module.startswith("opentelemetry.sdk"):
        return
    wrapped(*args, **kwargs)


_AT_FORK = Target("os", "register_at_fork", "a forked child restarts its parent's exporters")
PATCHES: Table = {_AT_FORK: _register_at_fork} if hasattr(os, "fork") else {}
