"""OpenTelemetry instrumentors, one for each library that spanledger traces."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from ._adapters import frameworks, langchain, litellm
from ._adapters.stainless import patches as stainless
from ._adapters.stainless import sdks
from ._adapters.transports import aiohttp, botocore, httpx, outgoing, requests, websockets
from ._operations import state
from ._patching import Patches
from ._process.install import install, uninstall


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
        install()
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
            uninstall()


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
