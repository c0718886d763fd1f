"""The routes that LiteLLM sends from Rust, where no Python transport sees them."""

import json
from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ..._core.facts import Endpoint
from ..._core.outcome import Ending
from ..._core.providers import BEDROCK, VERTEX, provider_at
from ..._patching import Arguments, Keywords, Table, Wrapper, calls
from ..._support import contained
from ..formats.anthropic_messages import Messages
from ..formats.base import WireFormat
from ..formats.mistral_ocr import Ocr
from ..formats.openai_chat import Chat, Embeddings
from ..formats.openai_responses import Responses
from ..formats.unmetered import Unmetered
from ..http.calls import Exchange
from ..http.stream_state import Incoming, StreamState
from ..transports.taps import Tap
from . import internals

_FORMATS: dict[str, type[WireFormat]] = {
    "messages": Messages,
    "chat_completions": Chat,
    "responses": Responses,
    "embeddings": Embeddings,
    "ocr": Ocr,
}
_PROVIDERS = {
    "anthropic": "anthropic",
    "azure_ai": "azure.ai.inference",
    "bedrock": BEDROCK,
    "bedrock_mantle": BEDROCK,
    "mistral": "mistral_ai",
    "openai": "openai",
    "vertex_ai": VERTEX,
}
_READING = contained("read usage")


class _Stream(Tap):
    """A native stream, sync or async, of bytes or of parsed events."""

    def __iter__(self) -> "_Stream":
        self._self_items = iter(self.__wrapped__)
        return self

    def __aiter__(self) -> "_Stream":
        self._self_items = aiter(self.__wrapped__)
        return self

    def __next__(self) -> Any:
        try:
            return self._self_saw(next(getattr(self, "_self_items", self.__wrapped__)))
        except BaseException as error:
            self._self_state.bytes_ended(None if isinstance(error, StopIteration) else error)
            raise

    async def __anext__(self) -> Any:
        try:
            return self._self_saw(await anext(getattr(self, "_self_items", self.__wrapped__)))
        except BaseException as error:
            self._self_state.bytes_ended(None if isinstance(error, StopAsyncIteration) else error)
            raise

    def close(self) -> Any:
        self._self_state.closed()
        return self.__wrapped__.close()

    def aclose(self) -> Awaitable[Any]:
        self._self_state.closed()
        return self.__wrapped__.aclose()  # type: ignore[no-any-return]

    def _self_saw(self, item: Any) -> Any:
        with _READING:
            self._self_state.add(item if isinstance(item, bytes) else b"data: %s\n\n" % _as_json(item))
        return item


class _NativeCall(Exchange):
    """One call of a Rust function, of which we see only the result."""

    tapped: _Stream | None = None  # what the app is to be given in place of a stream

    def incoming(self, result: Any) -> Incoming:
        if hasattr(result, "__aiter__") or hasattr(result, "__next__"):
            return Incoming(200, {}, None, partial(self._tap, result))
        return Incoming(200, {}, _as_json(result))

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(status := getattr(error, "status_code", None), int) and status != 408:
            self.saw(status, {})  # LiteLLM says 408 for a timeout of its own, which may have been billed.
        elif type(error).__name__ in ("RustBridgeDeclined", "ValueError"):
            self.not_sent()
        super().end(error, ending)

    def _tap(self, stream: Any, state: StreamState) -> None:
        self.tapped = _Stream(stream, state)


def _as_json(value: Any) -> bytes:
    plain = value.model_dump() if hasattr(value, "model_dump") else value
    return json.dumps(plain, default=lambda part: dict(part) if isinstance(part, Mapping) else None).encode()


class _Begun:
    """What one call is begun from, and then its handle."""

    call: _NativeCall | None = None

    def __init__(self, route: str, fields: Mapping[str, Any]) -> None:
        self._route, self._fields = route, fields

    def begin(self, args: Arguments, kwargs: Keywords) -> _NativeCall | None:
        if self._fields.get("mock_response"):
            return None
        fields, wire_format = self._fields, _FORMATS.get(self._route, Unmetered)
        prefix, _, model = str(fields.get("model")).partition("/")
        if prefix not in _PROVIDERS:
            prefix, model = str(fields.get("custom_llm_provider")), str(fields.get("model"))
        url = urlsplit(str(fields.get("api_base") or ""))
        provider = provider_at(url.hostname) or _PROVIDERS.get(prefix, wire_format.provider)
        endpoint = Endpoint(provider, url.hostname and f"{url.scheme}://{url.hostname}/", url.hostname, url.port or 443)
        request = wire_format.request({**fields, "model": model}, endpoint, fields.get("stream") is True)
        request.route = f"/{self._route}"
        self.call = _NativeCall(wire_format, request)
        _current.set(self)
        return self.call

    def result(self, value: Any) -> Any:
        call, self.call = self.call, None
        if call is None or call.tapped is None:
            return value
        value, call.tapped = call.tapped, None  # The call must not keep the stream, or dropping it would go unnoticed.
        return value


_current: ContextVar[_Begun | None] = ContextVar("spanledger.native_call", default=None)
_traced, _traced_async = calls(_Begun.begin)


def _run(native: Any, begun: _Begun, *args: Any) -> Any:
    try:
        return begun.result(_traced(native, begun, args, {}))
    finally:
        _current.set(None)


async def _run_async(native: Any, begun: _Begun, *args: Any) -> Any:
    try:
        return begun.result(await _traced_async(native, begun, args, {}))
    finally:
        _current.set(None)


def _dispatching(run: Any) -> Wrapper:
    """The `native` argument is called only if Rust is to serve the call."""

    def dispatch(wrapped: Any, dispatcher: Any, args: Arguments, kwargs: Keywords) -> Any:
        native = kwargs["native"]

        def traced(hook: Any, call: Any, *rest: Any) -> Any:
            return run(native, _Begun(dispatcher.route.value, call.resolved), hook, call, *rest)

        return wrapped(*args, **{**kwargs, "native": traced})

    return dispatch


def _transcribing(run: Any) -> Wrapper:
    """Bedrock's transcription goes past the dispatcher."""

    def transcribe(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        if args and args[0].route.value == "transcription":
            begun = _Begun("transcription", {"model": args[0].model, "custom_llm_provider": args[0].provider})
            kwargs = {**kwargs, "native": partial(run, kwargs["native"], begun)}
        return wrapped(*args, **kwargs)

    return transcribe


def _finalize(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    if (begun := _current.get()) and begun.call and (args[5] if len(args) > 5 else kwargs.get("cache_hit")):
        begun.call.cache_hit()
    return wrapped(*args, **kwargs)


PATCHES: Table = {
    internals.DISPATCH: (_dispatching(_run), _dispatching(_run_async)),
    internals.RUN_NATIVE: (_transcribing(_run), _transcribing(_run_async)),
    internals.FINALIZE: _finalize,
}
