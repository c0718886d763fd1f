"""The SDK providers that stand in for an app that sets none. They are made on first use, afresh in each process."""

from __future__ import annotations

import contextvars
import importlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from .._otel.ids import SYSTEM_IDS
from .._patching import Arguments, Keywords
from .._process import exits, sdk
from .._support import Target, contained, run_contained
from .._support.worker import threads_take_no_signals
from .fork_gate import ForkGate
from .otlp_env import Destination
from .scrubbing import ScrubbingProcessor

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics import MeterProvider

T = TypeVar("T")

_skipping_fork_hooks = contextvars.ContextVar("spanledger.skipping_fork_hooks", default=False)


class Providers:
    """This process's providers. A forked child makes new ones, as its parent's hold sums and locks."""

    def __init__(self, files: SpanProcessor, destinations: dict[str, Destination], configured: Resource) -> None:
        """`configured` is what the environment said of the resource when the process began."""
        self._files, self._destinations, self._configured = files, destinations, configured
        self._resource: Resource | None = None
        self._tracers: TracerProvider | None = None
        self._meters: MeterProvider | None = None
        self._exiting = threading.Event()
        self._senders: list[threading.Thread] = []
        self._outlets = [files]
        self._successor: Providers | None = None

    def afresh(self) -> Providers:
        self._successor = Providers(self._files, self._destinations, self._configured)
        return self._successor

    @property
    def _lock(self) -> threading.RLock:
        """Made on first use: one from before gevent's patches would let all its greenlets in."""
        return vars(self).setdefault("_made_lock", threading.RLock())  # type: ignore[no-any-return]

    @property
    def tracers(self) -> TracerProvider:
        if self._tracers is None:
            with self._lock:  # In an empty context, so that the exporter's threads do not inherit the current turn.
                self._tracers = self._tracers or contextvars.Context().run(self._make_tracers)
        return self._tracers

    @property
    def meters(self) -> MeterProvider | None:
        """`None` when metrics have nowhere to go."""
        if self._meters is None and "metrics" in self._destinations:
            with self._lock, contained("set up the export of metrics"):
                self._meters = self._meters or contextvars.Context().run(self._make_meters)
        return self._meters

    @property
    def exports(self) -> bool:
        """Whether an exporter has been started."""
        return bool(self._senders)

    def in_use(self) -> list[object]:
        return [provider for provider in (self._tracers, self._meters) if provider]

    def send_the_rest(self) -> None:
        """Once, at exit. The SDK ignores a flush's timeout, and retries a dead collector for ten seconds a batch."""
        if self._exiting.is_set():
            return
        self._exiting.set()
        deadline = time.monotonic() + exits.FLUSH_WAIT_S
        for sender in self._senders:
            sender.join(max(deadline - time.monotonic(), 0))
        if any(sender.is_alive() for sender in self._senders):
            exits.warn_of_loss()

    def _current_outlets(self) -> list[SpanProcessor]:
        """A span that began before a fork can end in the child."""
        if self._successor is None:
            return self._outlets
        _ = self._successor.tracers
        return self._successor._current_outlets()

    def _make_tracers(self) -> TracerProvider:
        provider = _unforked(TracerProvider, resource=self.resource(), id_generator=SYSTEM_IDS, shutdown_on_exit=False)
        if "traces" in self._destinations:
            with contained("set up the export of spans"):
                batches = _unforked(BatchSpanProcessor, self._exporter("traces", "trace_exporter", "OTLPSpanExporter"))
                self._outlets.append(batches)
                self._at_exit(batches.force_flush)
        provider.add_span_processor(ScrubbingProcessor(self._current_outlets))
        sdk.note_processor(provider)
        return provider

    def _make_meters(self) -> MeterProvider:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        exporter = self._exporter("metrics", "metric_exporter", "OTLPMetricExporter")
        reader = _unforked(PeriodicExportingMetricReader, exporter)
        provider = _unforked(MeterProvider, [reader], self.resource(), shutdown_on_exit=False)
        self._at_exit(reader.force_flush)
        return provider

    def resource(self) -> Resource:
        """Return this process's resource. It has an id of its own, so workers' metrics do not overwrite each other."""
        if self._resource is None:
            try:
                detected = Resource.create()
            except RuntimeError:  # It uses a thread pool, which stops working once the main thread has ended.
                detected = Resource({SERVICE_NAME: "unknown_service"})
            given = self._configured.attributes.get(SERVICE_INSTANCE_ID)
            instance = f"{given!s}-{os.getpid()}" if given else str(uuid.uuid4())
            self._resource = detected.merge(self._configured).merge(Resource({SERVICE_INSTANCE_ID: instance}))
        return self._resource

    def _exporter(self, signal: str, module: str, name: str) -> Any:
        """It reads headers, certificates, compression and its timeout from the standard variables by itself."""
        endpoint, protocol = self._destinations[signal]
        package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
        exporter = getattr(importlib.import_module(f"{package}.{module}"), name)(endpoint=endpoint)
        export = ForkGate(exporter.export) if protocol == "grpc" else exporter.export
        # gevent's threads live on in a forked child, where they would send their parent's data again.
        exporter.export = lambda *args, **kwargs: None if self._successor else export(*args, **kwargs)
        return exporter

    def _at_exit(self, flush: Callable[[], object]) -> None:
        def send() -> None:
            self._exiting.wait()
            run_contained("flush at exit", flush)

        # Started now, because Python 3.12 starts no thread from an exit handler.
        sender = threading.Thread(target=send, name="spanledger-exit", daemon=True)
        with threads_take_no_signals():
            sender.start()
        self._senders.append(sender)


def _unforked(make: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Without the hooks by which the SDK restarts its threads in a forked child, which gets providers of its own.

    gevent forks for every subprocess, and starting a thread there lets all the app's greenlets run on in the child.
    """
    token = _skipping_fork_hooks.set(True)
    try:
        with threads_take_no_signals():
            return make(*args, **kwargs)
    finally:
        _skipping_fork_hooks.reset(token)


def _register_at_fork(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> None:
    """Any other module that is first imported meanwhile keeps its hooks."""
    owner = str(getattr(kwargs.get("after_in_child"), "__module__", ""))
    if not (_skipping_fork_hooks.get() and owner.startswith("opentelemetry.sdk")):
        wrapped(*args, **kwargs)


_AT_FORK = Target("os", "register_at_fork", "a forked child restarts its parent's exporters")
PATCHES = {_AT_FORK: _register_at_fork} if hasattr(os, "fork") else {}
