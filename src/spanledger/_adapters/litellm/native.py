"""Traces the calls that LiteLLM sends from Rust, where no Python transport sees them.

LiteLLM passes the function that calls into Rust as an argument named `native`, and calls it only if Rust is to serve
the call. We replace that argument with a traced function.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..._core.facts import Endpoint, Request
from ..._core.outcome import Ending
from ..._core.providers import BEDROCK, VERTEX, provider_at
from ..._patching import Arguments, Keywords, Table, Wrapper, argument, calls
from ..._support import contained
from ..formats.anthropic_messages import Messages
from ..formats.base import WireFormat
from ..formats.mistral_ocr import Ocr
from ..formats.openai_chat import Chat, Embeddings
from ..formats.openai_responses import Responses
from ..formats.unmetered import Unmetered
from ..http.calls import HttpExchange
from ..http.stream_state import IncomingResponse, StreamState
from ..transports.taps import StreamTap
from . import internals

# The wire format of each of LiteLLM's routes.
_FORMATS: dict[str, type[WireFormat]] = {
    "messages": Messages,
    "chat_completions": Chat,
    "responses": Responses,
    "embeddings": Embeddings,
    "ocr": Ocr,
}
# OpenTelemetry's names for providers, by LiteLLM's names.
_PROVIDERS = {
    "anthropic": "anthropic",
    "azure_ai": "azure.ai.inference",
    "bedrock": BEDROCK,
    "bedrock_mantle": BEDROCK,
    "mistral": "mistral_ai",
    "openai": "openai",
    "vertex_ai": VERTEX,
}
_HTTPS_PORT = 443
_STATUS_OK = 200
_STATUS_TIMEOUT = 408
_ERRORS_BEFORE_SENDING = ("RustBridgeDeclined", "ValueError")
_READING = contained("read usage")


class _NativeStream(StreamTap):
    """A proxy for a stream from Rust, which shows each item to the call's `StreamState`.

    The stream may be sync or async, and may give bytes or parsed events. wrapt keeps an attribute on the proxy only if
    its name starts with `_self_`.
    """

    def __iter__(self) -> "_NativeStream":
        self._self_items = iter(self.__wrapped__)
        return self

    def __aiter__(self) -> "_NativeStream":
        self._self_items = aiter(self.__wrapped__)
        return self

    def __next__(self) -> Any:
        try:
            items = getattr(self, "_self_items", self.__wrapped__)
            item = next(items)
            self._self_record(item)
            return item
        except StopIteration:
            self._self_state.bytes_ended(None)
            raise
        except BaseException as error:
            self._self_state.bytes_ended(error)
            raise

    async def __anext__(self) -> Any:
        try:
            items = getattr(self, "_self_items", self.__wrapped__)
            item = await anext(items)
            self._self_record(item)
            return item
        except StopAsyncIteration:
            self._self_state.bytes_ended(None)
            raise
        except BaseException as error:
            self._self_state.bytes_ended(error)
            raise

    def close(self) -> Any:
        self._self_state.closed()
        return self.__wrapped__.close()

    def aclose(self) -> Awaitable[Any]:
        self._self_state.closed()
        return self.__wrapped__.aclose()  # type: ignore[no-any-return]

    def _self_record(self, item: Any) -> None:
        """Give an item to the stream's state as bytes. A parsed event becomes a server-sent event again."""
        with _READING:
            if isinstance(item, bytes):
                self._self_state.add(item)
            else:
                self._self_state.add(b"data: %s\n\n" % _as_json(item))


class _NativeCall(HttpExchange):
    """The handle for one call of a Rust function. We see only its result, and treat that as an HTTP response."""

    _proxy: _NativeStream | None = None

    def incoming(self, result: Any) -> IncomingResponse:
        is_stream = hasattr(result, "__aiter__") or hasattr(result, "__next__")
        if is_stream:
            return IncomingResponse(_STATUS_OK, headers={}, tap=partial(self._make_proxy, result))
        return IncomingResponse(_STATUS_OK, headers={}, content=_as_json(result))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        status = getattr(error, "status_code", None)
        # LiteLLM also gives the timeout status for a timeout of its own, after which the call may have been billed.
        if isinstance(status, int) and status != _STATUS_TIMEOUT:
            self.record_response(status, {})
        elif type(error).__name__ in _ERRORS_BEFORE_SENDING:
            self.progress.not_sent()
        super().end(error, ending)

    def result_for_app(self, result: Any) -> Any:
        """Return our proxy if the call's result is a stream, or else the result itself."""
        proxy = self._proxy
        if proxy is None:
            return result
        self._proxy = None  # The call must not keep the stream, or we would not notice when the app drops it.
        return proxy

    def _make_proxy(self, stream: Any, state: StreamState) -> None:
        self._proxy = _NativeStream(stream, state)


def _as_json(value: Any) -> bytes:
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    return json.dumps(value, default=_as_plain_value).encode()


def _as_plain_value(value: object) -> dict[Any, Any] | None:
    """Convert a value that `json` cannot write. A mapping becomes a dictionary, and anything else becomes null."""
    return dict(value) if isinstance(value, Mapping) else None


class _NativeRequest:
    """The route and the fields of one call into Rust. It also holds the call's handle while the call runs.

    It is passed to the wrapper as the `instance`, so that `begin` can read the fields, and so that the caller of the
    wrapper can get at the handle afterwards.
    """

    call: _NativeCall | None = None

    def __init__(self, route: str, fields: Mapping[str, Any]) -> None:
        self._route = route
        self._fields = fields

    def begin(self, args: Arguments, kwargs: Keywords) -> _NativeCall | None:
        if self._fields.get("mock_response"):
            return None
        wire_format = _FORMATS.get(self._route, Unmetered)
        self.call = _NativeCall(wire_format, self._read(wire_format))
        _current_request.set(self)
        return self.call

    def finish(self, result: Any) -> Any:
        """Let go of the handle, and return what the app is to be given for the call's result."""
        call = self.call
        self.call = None
        if call is None:
            return result
        return call.result_for_app(result)

    def _read(self, wire_format: type[WireFormat]) -> Request:
        fields = self._fields

        # The provider is either in front of the model, as in `anthropic/claude-sonnet-4-5`, or in a field of its own.
        full_name = str(fields.get("model"))
        litellm_provider, _, model = full_name.partition("/")
        if litellm_provider not in _PROVIDERS:
            litellm_provider = str(fields.get("custom_llm_provider"))
            model = full_name

        url = urlsplit(str(fields.get("api_base") or ""))
        host = url.hostname
        endpoint = Endpoint(
            provider=provider_at(host) or _PROVIDERS.get(litellm_provider, wire_format.provider),
            url=f"{url.scheme}://{host}/" if host else None,
            host=host,
            port=url.port or _HTTPS_PORT,
        )

        is_stream = fields.get("stream") is True
        request = wire_format.request({**fields, "model": model}, endpoint, is_stream)
        request.route = f"/{self._route}"
        return request


_current_request: ContextVar[_NativeRequest | None] = ContextVar("spanledger.native_call", default=None)
_call_wrapper, _call_wrapper_async = calls(_NativeRequest.begin)


def _call_native(native: Any, request: _NativeRequest, *args: Any) -> Any:
    try:
        result = _call_wrapper(native, request, args, {})
        return request.finish(result)
    finally:
        _current_request.set(None)


async def _call_native_async(native: Any, request: _NativeRequest, *args: Any) -> Any:
    try:
        result = await _call_wrapper_async(native, request, args, {})
        return request.finish(result)
    finally:
        _current_request.set(None)


def _dispatch_wrapper(call_native: Callable[..., Any]) -> Wrapper:
    """Build the wrapper for the dispatcher's sync or async method, which most routes go through."""

    def wrapper(wrapped: Any, dispatcher: Any, args: Arguments, kwargs: Keywords) -> Any:
        native = kwargs["native"]

        def traced_native(hook: Any, call: Any, *rest: Any) -> Any:
            request = _NativeRequest(dispatcher.route.value, call.resolved)
            return call_native(native, request, hook, call, *rest)

        kwargs = {**kwargs, "native": traced_native}
        return wrapped(*args, **kwargs)

    return wrapper


def _transcription_wrapper(call_native: Callable[..., Any]) -> Wrapper:
    """Build the wrapper for the runtime's sync or async function. Bedrock's transcription skips the dispatcher."""

    def wrapper(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        if args and args[0].route.value == "transcription":
            fields = {"model": args[0].model, "custom_llm_provider": args[0].provider}
            request = _NativeRequest("transcription", fields)
            kwargs = {**kwargs, "native": partial(call_native, kwargs["native"], request)}
        return wrapped(*args, **kwargs)

    return wrapper


def _finalize(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Record that the current call was answered by LiteLLM's cache, if it was."""
    request = _current_request.get()
    if request and request.call and argument(args, kwargs, 5, "cache_hit"):
        request.call.progress.cache_hit()
    return wrapped(*args, **kwargs)


PATCHES: Table = {
    internals.DISPATCH: (_dispatch_wrapper(_call_native), _dispatch_wrapper(_call_native_async)),
    internals.RUN_NATIVE: (_transcription_wrapper(_call_native), _transcription_wrapper(_call_native_async)),
    internals.FINALIZE: _finalize,
}
