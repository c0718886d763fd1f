"""Turns spanledger on and off, from code or as OpenTelemetry's entry points."""

import atexit
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from ._adapters import frameworks, langchain, litellm
from ._adapters.stainless import patches as stainless
from ._adapters.stainless import sdks
from ._adapters.transports import aiohttp, botocore, httpx, outgoing, requests, websockets
from ._config.loading import load
from ._config.settings import is_disabled
from ._core.budget import SCOPES_WITHOUT_KEY, Budget
from ._grouping import inferred
from ._operations import state
from ._operations.listeners import LISTENERS, Listener
from ._patching import Patches
from ._process import children, context, default_executor, exits, propagation, sdk, sigterm, threads
from ._process.sdk import KEY_PATCHES, SDK_PATCHES
from ._support import contained, deferred, interrupts


class _ProviderListener(Listener):
    def on_tracer_provider(self, provider: TracerProvider) -> None:
        sdk.end_turns_before_its_exit(provider)
        sigterm.install_in_a_worker()


_PROVIDER_LISTENER = _ProviderListener()


def _start() -> None:
    if not SDK_PATCHES.active:
        with contained("keep the turn in the context"):
            context.keep_our_entries()
        SDK_PATCHES.apply()
        propagation.PATCHES.apply()
        threads.PATCHES.apply()
        default_executor.PATCHES.apply()
        sdk.keep_exporters_off_the_apps_random_numbers()
        deferred.watch_collector()
        interrupts.pass_through(True)
        atexit.register(exits.end_everything)
        LISTENERS.append(_PROVIDER_LISTENER)
    children.hand_on(state.current().settings)
    sdk.find_provider(state.current())
    if any(budget.when or budget.per not in SCOPES_WITHOUT_KEY for budget in state.current().settings.budgets):
        KEY_PATCHES.apply()


def _stop() -> None:
    with contained("end open turns"):
        deferred.drain()
        inferred.close_all()
    SDK_PATCHES.remove()
    KEY_PATCHES.remove()
    propagation.PATCHES.remove()
    threads.PATCHES.remove()
    default_executor.PATCHES.remove()
    children.take_back()
    deferred.unwatch_collector()
    interrupts.pass_through(False)
    atexit.unregister(exits.end_everything)
    LISTENERS.remove(_PROVIDER_LISTENER)
    with contained("use the budget store"):
        state.current().store.flush()
    state.reset()


class _Instrumentor(BaseInstrumentor):
    """Turns one library's patches on and off, and what all libraries share with the first and the last."""

    library: ClassVar[str]
    patches: ClassVar[Sequence[Patches]]
    sender: ClassVar[str | None] = None  # a package whose requests the transports leave alone while this is off

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()  # The library is patched if and when the app imports it.

    def instrument(self, **kwargs: Any) -> None:
        """Take the providers also if tracing is on already, as it is from the start in a child of a traced process."""
        if self.is_instrumented_by_opentelemetry:
            self._instrument(**kwargs)
        else:
            super().instrument(**kwargs)

    def _instrument(self, **kwargs: Any) -> None:
        providers = kwargs.get("tracer_provider"), kwargs.get("meter_provider")
        if any(provider is not None for provider in providers):
            state.configure(state.current().settings, *providers)
        _start()
        state.traced_libraries.add(self.library)
        outgoing.untraced.discard(self.sender or "")
        for patches in self.patches:
            patches.apply()

    def _uninstrument(self, **kwargs: Any) -> None:
        for patches in self.patches:
            patches.remove()
        state.traced_libraries.discard(self.library)
        outgoing.untraced.update(filter(None, [self.sender]))
        if not state.traced_libraries:
            _stop()


class OpenAIInstrumentor(_Instrumentor):
    """The entry point for the OpenAI client."""

    library = sender = "openai"
    patches = (Patches(stainless.table(sdks.OPENAI)),)


class AnthropicInstrumentor(_Instrumentor):
    """The entry point for the Anthropic client."""

    library = sender = "anthropic"
    patches = (Patches(stainless.table(sdks.ANTHROPIC)),)


class LangChainInstrumentor(_Instrumentor):
    """The entry point for LangChain and LangGraph."""

    library = "langchain"
    patches = langchain.PATCHES


class FrameworksInstrumentor(_Instrumentor):
    """The entry point for the runs and tools of the other agent frameworks."""

    library, patches = "frameworks", frameworks.PATCHES


class GroqInstrumentor(_Instrumentor):
    """The entry point for the Groq client."""

    library = sender = "groq"
    patches = (Patches(stainless.table(sdks.GROQ)),)


class LiteLLMInstrumentor(_Instrumentor):
    """The entry point for what LiteLLM needs beyond the clients and transports below it."""

    library, patches = "litellm", (Patches(litellm.PATCHES),)


class HttpxInstrumentor(_Instrumentor):
    """The entry point for httpx and httpx2."""

    library, patches = "httpx", (Patches(httpx.PATCHES),)


class AiohttpInstrumentor(_Instrumentor):
    """The entry point for aiohttp's client."""

    library, patches = "aiohttp", (Patches(aiohttp.PATCHES),)


class RequestsInstrumentor(_Instrumentor):
    """The entry point for requests."""

    library, patches = "requests", (Patches(requests.PATCHES),)


class BotocoreInstrumentor(_Instrumentor):
    """The entry point for botocore and aiobotocore."""

    library, patches, sender = "botocore", (Patches(botocore.PATCHES),), "aiobotocore"


class WebsocketsInstrumentor(_Instrumentor):
    """The entry point for the websockets package's clients."""

    library, patches = "websockets", (Patches(websockets.PATCHES),)


INSTRUMENTORS = tuple(_Instrumentor.__subclasses__())


def instrument(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    config: str | os.PathLike[str] | None = None,
    budgets: Sequence[Budget] | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    tools: Mapping[str, Mapping[str, float]] | None = None,
    routes: Mapping[str, str] | None = None,
    update_prices: bool | None = None,
    require_usage: bool | None = None,
    stream_usage: bool | None = None,
    normal_finish_reasons: Sequence[str] | None = None,
    span_attributes: Sequence[str] | None = None,
    store_url: str | None = None,
    store_namespace: str | None = None,
    on_outage: Literal["ration", "refuse", "local"] | None = None,
    on_unpriced: Literal["refuse", "warn"] | None = None,
    max_wait: float | None = None,
) -> None:
    """Trace the model calls of every supported library, whether the app has imported it yet or not.

    Arguments come before the environment, and that before the `config` file. A later call changes only what it
    names, for turns that begin afterwards. A malformed setting raises `ValueError`, and nothing is changed.
    """
    runtime = state.existing()
    settings, problems = load(
        earlier=runtime.settings if runtime else None,
        config=config,
        budgets=budgets,
        prices=prices,
        tools=tools,
        routes=routes,
        update_prices=update_prices,
        require_usage=require_usage,
        stream_usage=stream_usage,
        normal_finish_reasons=normal_finish_reasons,
        span_attributes=span_attributes,
        store_url=store_url,
        store_namespace=store_namespace,
        on_outage=on_outage,
        on_unpriced=on_unpriced,
        max_wait=max_wait,
    )
    if problems:
        raise ValueError("\n".join(problems))
    state.configure(settings, tracer_provider, meter_provider)
    enable()


def enable() -> None:
    """With the settings that are in force."""
    for kind in INSTRUMENTORS:
        if not kind().is_instrumented_by_opentelemetry and not is_disabled(kind.library):
            kind().instrument()
    if state.traced_libraries:
        _start()


def uninstrument() -> None:
    """Stop tracing new calls, and end the inferred turns that are open. Work in flight still ends as usual."""
    for kind in INSTRUMENTORS:
        if kind().is_instrumented_by_opentelemetry:
            kind().uninstrument()
