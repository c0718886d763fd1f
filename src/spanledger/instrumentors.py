"""OpenTelemetry instrumentors: one for everything that spanledger traces, and one for each library.

They are used as in any OpenTelemetry instrumentation::

    from spanledger.instrumentors import OpenAIInstrumentor

    OpenAIInstrumentor().instrument(tracer_provider=provider)

Each class has one instance. A library is patched if and when the app imports it, so it need not be installed.
Importing this module patches nothing and loads no client library.

The providers and the settings belong to the whole process: the latest that any instrumentor was given apply to every
library. They are forgotten when the last library is uninstrumented.

Every instrumentor also accepts `logger_provider` and `event_logger_provider`, and ignores them. Content events go to
the global logger provider.
"""

import inspect
from abc import abstractmethod
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from . import _instrument
from ._config.settings import is_disabled
from ._operations import state

__all__ = [
    "AiohttpInstrumentor",
    "AnthropicInstrumentor",
    "BotocoreInstrumentor",
    "FrameworksInstrumentor",
    "GroqInstrumentor",
    "HttpClientInstrumentor",
    "HttpxInstrumentor",
    "LangChainInstrumentor",
    "LiteLLMInstrumentor",
    "Lm15Instrumentor",
    "OpenAIInstrumentor",
    "RequestsInstrumentor",
    "SpanledgerInstrumentor",
    "WebsocketsInstrumentor",
]

_LIBRARIES_BY_NAME = {library.name: library for library in _instrument.LIBRARIES}
_PROVIDER_KEYWORDS = ("tracer_provider", "meter_provider")
_ALL_KEYWORDS = tuple(inspect.signature(_instrument.instrument).parameters)
# `opentelemetry-instrument` passes one of these, depending on its release. A distro may then add keywords of its own to
# the call of every instrumentor, and relies on each to ignore those that it does not know.
_LAUNCHER_KEYWORDS = ("skip_dep_check", "raise_exception_on_conflict")

# Apps pass the same providers to all their instrumentors, so these are accepted although we do not use them.
_UNUSED_KEYWORDS = ("logger_provider", "event_logger_provider")


class _Instrumentor(BaseInstrumentor):
    """The base of our instrumentors. It checks their arguments, which OpenTelemetry's base class leaves unchecked."""

    _keywords: ClassVar[Collection[str]]  # The keywords that `instrument()` takes.

    def __init__(self, *args: object, **kwargs: object) -> None:
        if args or kwargs:
            name = type(self).__name__
            raise TypeError(f"{name}() takes no arguments. Give them to {name}().instrument()")

    def instrumentation_dependencies(self) -> Collection[str]:
        """Return no requirements, because a library is patched only if the app imports it."""
        return ()

    def instrument(self, *args: object, **kwargs: Any) -> None:
        """Turn tracing on. The class's own docstring lists the arguments, which are keyword-only.

        If tracing is on already, as it is from the start in a child of a traced process, the arguments still take
        effect and nothing is patched twice.

        `logger_provider` and `event_logger_provider` are accepted and ignored, as content events go to the global
        logger provider.

        Raises:
            TypeError: If an argument is positional or unknown, or a provider is not one of its kind. Unknown keywords
                are ignored in a call that has `skip_dep_check` or `raise_exception_on_conflict`, as the calls of
                `opentelemetry-instrument` and its distros do.
        """
        caller = f"{type(self).__name__}.instrument()"
        if args:
            raise TypeError(f"{caller} takes only keyword arguments, such as tracer_provider=...")

        known = self._known_keywords(caller, kwargs)
        _instrument.check_providers(caller, known.get("tracer_provider"), known.get("meter_provider"))

        if self.is_instrumented_by_opentelemetry:
            self._instrument(**known)
        else:
            super().instrument(**known)

    @property
    def _is_instrumented_by_opentelemetry(self) -> bool:
        """Stand in for the base class's flag, which would miss what `spanledger.instrument()` and the launcher do."""
        return self._is_on()

    @_is_instrumented_by_opentelemetry.setter
    def _is_instrumented_by_opentelemetry(self, value: bool) -> None:
        """Ignore the base class's assignments."""

    @abstractmethod
    def _is_on(self) -> bool:
        """Return whether what this instrumentor covers is being traced."""

    def _known_keywords(self, caller: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the given keywords that this class uses. An unknown one raises, unless a launcher is calling."""
        is_from_launcher = any(keyword in given for keyword in _LAUNCHER_KEYWORDS)

        known = {}
        for keyword, value in given.items():
            if keyword in self._keywords:
                known[keyword] = value
            elif keyword not in _UNUSED_KEYWORDS and not is_from_launcher:
                raise TypeError(f"{caller} got an unexpected keyword argument {keyword!r}. {self._advice(keyword)}")
        return known

    def _advice(self, keyword: str) -> str:
        """Return a sentence that says what to write in place of an unknown keyword."""
        if keyword in _ALL_KEYWORDS:
            return "Settings apply to every library, so give it to SpanledgerInstrumentor().instrument()"

        close_matches = get_close_matches(keyword, self._keywords, n=1)
        if close_matches:
            return f"Did you mean {close_matches[0]!r}?"
        return f"It takes {', '.join(self._keywords)}"


class SpanledgerInstrumentor(_Instrumentor):
    """Traces every supported library at once, as `spanledger.instrument()` does.

    It leaves out the libraries that `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS` names, and
    `is_instrumented_by_opentelemetry` is true while all the others are traced. It has no entry point, because
    `opentelemetry-instrument` loads the instrumentors of the single libraries.

    `instrument()` takes these keywords, all optional:
        tracer_provider: The provider of the spans. By default it is the global one.
        meter_provider: The provider of the metrics. By default it is the global one.
        config, budgets, prices, tools, routes, services, update_prices, require_usage, stream_usage,
        normal_finish_reasons, final_tools, planned_rounds, agents, web, span_attributes, backend, store_url,
        store_namespace, on_outage, on_unpriced, max_wait, alert_webhook, on_budget: The settings, each of which
        `spanledger.instrument` describes.

    Raises:
        TypeError: From `instrument()`, for an unknown keyword or a provider that is not one of its kind.
        ValueError: From `instrument()`, for a malformed setting. Nothing is changed.

    Example:
        Stop any turn at 50 cents::

            budget = spanledger.Budget(cost_usd=0.50, action="stop")
            SpanledgerInstrumentor().instrument(tracer_provider=provider, budgets=[budget])
    """

    _keywords = _ALL_KEYWORDS

    def uninstrument(self, **kwargs: Any) -> None:
        """Stop tracing every library, however it was turned on, as `spanledger.uninstrument()` does."""
        if state.traced_libraries:
            self._uninstrument()
        else:
            super().uninstrument()  # This logs OpenTelemetry's usual warning.

    def _is_on(self) -> bool:
        if not state.traced_libraries:
            return False
        return all(library.is_traced or is_disabled(library.name) for library in _instrument.LIBRARIES)

    def _instrument(self, **kwargs: Any) -> None:
        try:
            _instrument.instrument(**kwargs)
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from None

    def _uninstrument(self, **kwargs: Any) -> None:
        _instrument.uninstrument()


class _LibraryInstrumentor(_Instrumentor):
    """The base of the instrumentors that turn a single library on and off."""

    _keywords = _PROVIDER_KEYWORDS
    library: ClassVar[str]  # The name of a row of `_instrument.LIBRARIES`.

    def _is_on(self) -> bool:
        return _LIBRARIES_BY_NAME[self.library].is_traced

    def _instrument(self, **kwargs: Any) -> None:
        tracer_provider = kwargs.get("tracer_provider")
        meter_provider = kwargs.get("meter_provider")
        if tracer_provider is not None or meter_provider is not None:
            state.configure(state.current().settings, tracer_provider, meter_provider)

        _LIBRARIES_BY_NAME[self.library].enable()

    def _uninstrument(self, **kwargs: Any) -> None:
        _LIBRARIES_BY_NAME[self.library].disable()


class OpenAIInstrumentor(_LibraryInstrumentor):
    """Traces the calls of OpenAI's client, sync and async, with their retries.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_openai`.
    """

    library = "openai"


class AnthropicInstrumentor(_LibraryInstrumentor):
    """Traces the calls of Anthropic's client, sync and async, with their retries.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_anthropic`.
    """

    library = "anthropic"


class GroqInstrumentor(_LibraryInstrumentor):
    """Traces the calls of Groq's client, sync and async, with their retries.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_groq`.
    """

    library = "groq"


class LangChainInstrumentor(_LibraryInstrumentor):
    """Traces the runs, tools and model calls of LangChain and LangGraph.

    Turn on the instrumentor of the client below LangChain too, as only that one sees a call's retries.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_langchain`.
    """

    library = "langchain"


class FrameworksInstrumentor(_LibraryInstrumentor):
    """Traces the runs and tools of the other agent frameworks, such as OpenAI Agents, Pydantic AI and CrewAI.

    Their model calls are traced by the instrumentor of the client or transport that they use, so turn that on too.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_frameworks`.
    """

    library = "frameworks"


class LiteLLMInstrumentor(_LibraryInstrumentor):
    """Traces the requests that LiteLLM sends from Rust, and brings a budget's refusal out of LiteLLM unchanged.

    Its other requests are traced by the instrumentor of the client or transport that it uses, so turn that on too.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_litellm`.
    """

    library = "litellm"


class HttpxInstrumentor(_LibraryInstrumentor):
    """Traces the model calls that any client sends through httpx or httpx2.

    The requests of OpenAI's, Anthropic's and Groq's clients are left to their own instrumentors.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_httpx`.
    """

    library = "httpx"


class AiohttpInstrumentor(_LibraryInstrumentor):
    """Traces the model calls that any client sends through aiohttp.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_aiohttp`.
    """

    library = "aiohttp"


class RequestsInstrumentor(_LibraryInstrumentor):
    """Traces the model calls that any client sends through requests.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_requests`.
    """

    library = "requests"


class Lm15Instrumentor(_LibraryInstrumentor):
    """Traces the model calls of lm15, which is DSPy's own engine and also a package of its own.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_lm15`.
    """

    library = "lm15"


class HttpClientInstrumentor(_LibraryInstrumentor):
    """Traces the model calls that any client sends through the standard library's `http.client`, urllib or urllib3.

    The requests of requests and botocore are left to their own instrumentors.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_http_client`.
    """

    library = "http_client"


class BotocoreInstrumentor(_LibraryInstrumentor):
    """Traces the Bedrock calls of boto3 and aiobotocore.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_botocore`.
    """

    library = "botocore"


class WebsocketsInstrumentor(_LibraryInstrumentor):
    """Traces the realtime sessions and the Responses that any client opens with the websockets package.

    `instrument()` takes `tracer_provider` and `meter_provider`, each the global one by default, and raises `TypeError`
    for an unknown argument. Settings come from the environment. The entry point is `spanledger_websockets`.
    """

    library = "websockets"
