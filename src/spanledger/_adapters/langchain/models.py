"""Chat and text models of any provider."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from ..._core.facts import Endpoint, Prompt, Reply, Request, ToolRequest
from ..._core.outcome import Ending
from ..._runtime import places
from ..._runtime.layers import CallLayer
from ..._runtime.patches import Patch, Patches
from ..._runtime.wrapping import Arguments, Keywords, async_generator, coroutine, function, generator
from ..wire.chat import is_forced
from ..wire.values import count, items, number, table, tables, text
from .messages import (
    add_usage,
    answers_in,
    argument,
    keys_of,
    keys_of_config,
    read_legacy_usage,
    read_message,
    tool_requests,
)

# LangChain's names for providers, where the conventions have another.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "amazon_bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}

_caller: ContextVar[tuple[int, ...] | None] = ContextVar("spanledger.caller", default=None)

caches = Patches(())
"""Wraps the look-up of each cache class that we meet."""


class _ModelLayer(CallLayer):
    """Its own reading of the reply counts only when no client of ours is below it."""

    awaiting_cache = False

    def __init__(self, model: Any, prompt: object, kwargs: Keywords, keys: dict[str, Any], *, stream: bool) -> None:
        super().__init__(_request(model, prompt, kwargs, keys, stream), framework=True, lineage=_caller.get())
        self._reply, self._stream = Reply(), stream
        self._requests: dict[object, ToolRequest] = {}
        self.is_async = False

    def admit(self) -> None:
        if not self.awaiting_cache:
            super().admit()

    async def admit_async(self) -> None:
        self.is_async = True
        if not self.awaiting_cache:
            await super().admit_async()

    def returned(self, result: Any) -> None:
        # A chat model gives a list of choices, and a text model one such list for each prompt.
        choices = [c for found in result.generations for c in (found if isinstance(found, list) else [found])]
        message = getattr(choices[0], "message", None) if choices else None
        if message is not None:
            self.operation.tool_requests = tool_requests(message)
        if self.taken:
            return
        reply = self._seen()
        for choice in choices[:1] if message is not None else choices:  # Every choice repeats the whole usage.
            read_message(reply, message or choice.text, result.llm_output, choice.generation_info)
        read_legacy_usage(reply, result.llm_output, getattr(message, "response_metadata", None))
        if self.operation.cached:
            reply.usage = ()

    def yielded(self, chunk: Any) -> bool:
        if not self.taken:
            read_message(self._seen(), chunk)
            for part in tables(getattr(chunk, "tool_call_chunks", None) or getattr(chunk, "tool_calls", None)):
                slot = part.get("id") if part.get("index") is None else part["index"]
                if slot not in self._requests or part.get("id") not in (None, "", self._requests[slot].id):
                    self._requests[slot] = ToolRequest(text(part.get("id")), text(part.get("name")) or "")
                    self._reply.tool_requests.append(self._requests[slot])
        return getattr(chunk, "chunk_position", None) == "last" and not self.taken and bool(self._reply.usage)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._reply.complete = error is None
        self._reply.final_usage = error is None or (bool(self._reply.finish_reasons) and self._stream)
        super().end(error, ending)

    def _seen(self) -> Reply:
        self.operation.read, self.operation.streaming = lambda: self._reply, self._stream
        return self._reply


class _EventsLayer(_ModelLayer):
    """The v3 event stream, whose consumer stops at `message-finish` without exhausting it."""

    def yielded(self, event: Any) -> bool:
        kind = event.get("event")
        if not self.taken:
            reply, block = self._seen(), table(event.get("content"))
            read_message(reply, text(table(event.get("delta")).get("text")) or "", event.get("metadata"), event)
            if kind == "content-block-finish" and block.get("type") == "tool_call":
                reply.tool_requests.append(ToolRequest(text(block.get("id")), text(block.get("name")) or ""))
            elif kind == "message-finish":
                reply.id = None
                add_usage(reply, table(event.get("usage")))
        return bool(kind == "message-finish")


def _request(model: Any, prompt: object, kwargs: Keywords, keys: dict[str, Any], stream: bool) -> Request:
    # A run's metadata already holds the model's own account of itself.
    about = keys if not stream and "ls_model_type" in keys else model._get_ls_params(**_plain_options(kwargs))
    provider = text(about.get("ls_provider")) or type(model).__name__.lower()
    return Request(
        operation="text_completion" if about.get("ls_model_type") == "llm" else "chat",
        endpoint=Endpoint(_PROVIDERS.get(provider, provider)),
        model=text(about.get("ls_model_name")),
        prompt=Prompt(prompt, None, kwargs.get("tools")),
        stream=stream,
        max_output=count(kwargs.get("max_completion_tokens")) or count(about.get("ls_max_tokens")),
        temperature=number(about.get("ls_temperature")),
        offers_tools=bool(kwargs.get("tools")),
        forces_tool=is_forced(kwargs.get("tool_choice")) or "ls_structured_output_format" in kwargs,
        answers=answers_in(prompt),
        keys=keys,
    )


def _plain_options(kwargs: Keywords) -> Keywords:
    return {name: kwargs[name] for name in ("model", "temperature", "max_tokens") if name in kwargs}


def _metadata(run_manager: object) -> dict[str, Any]:
    return keys_of(getattr(run_manager, "metadata", None))


def _generate(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer:
    keys = _metadata(argument(args, kwargs, 2, "run_manager"))
    layer = _ModelLayer(model, argument(args, kwargs, 0, "messages"), kwargs, keys, stream=False)
    cache = (
        model.cache if model.cache not in (None, True, False) else _global_cache() if model.cache is not False else None
    )
    if cache is not None and caches.active:
        caches.wrap(type(cache), "lookup", _lookup)
        caches.wrap(type(cache), "alookup", _lookup_async)
        layer.awaiting_cache = True
    return layer


def _global_cache() -> object:
    return sys.modules["langchain_core.globals"].get_llm_cache()


def _after_lookup(found: object, is_async: bool) -> _ModelLayer | None:
    """The layer to admit now. A hit costs nothing, so only a miss is put to the budgets."""
    layer = CallLayer.current()
    if not isinstance(layer, _ModelLayer) or not layer.awaiting_cache or layer.is_async != is_async:
        return None
    layer.awaiting_cache = False
    layer.operation.cached = isinstance(found, list)
    return None if layer.operation.cached else layer


def _lookup(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    found = wrapped(*args, **kwargs)
    if layer := _after_lookup(found, is_async=False):
        layer.admit()
    return found


async def _lookup_async(wrapped: Any, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    found = await wrapped(*args, **kwargs)
    if layer := _after_lookup(found, is_async=True):
        await layer.admit_async()
    return found


def _stream(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer | None:
    if not _can_stream(model, kwargs, is_async=False):
        return None
    return _streaming_layer(model, args, kwargs)


def _stream_async(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer | None:
    if not _can_stream(model, kwargs, is_async=True):
        return None
    return _streaming_layer(model, args, kwargs)


def _can_stream(model: Any, kwargs: Keywords, *, is_async: bool) -> bool:
    """A model that cannot falls back to `invoke`, which is traced there, with its cache."""
    if hasattr(model, "_should_stream"):
        return bool(model._should_stream(async_api=is_async, **{**kwargs, "stream": True}))
    base = sys.modules["langchain_core.language_models.llms"].BaseLLM
    methods = ("_stream", "_astream") if is_async else ("_stream",)
    return any(getattr(type(model), name) is not getattr(base, name) for name in methods)


def _streaming_layer(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer:
    prompt = argument(args, kwargs, 0, "input")
    inherited = sys.modules["langchain_core.runnables.config"].var_child_runnable_config.get()
    keys = keys_of_config(inherited, {"metadata": model.metadata}, argument(args, kwargs, 1, "config"))
    return _ModelLayer(model, getattr(prompt, "messages", getattr(prompt, "text", prompt)), kwargs, keys, stream=True)


def _events(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer:
    keys = _metadata(kwargs.get("run_manager"))
    return _EventsLayer(model, argument(args, kwargs, 0, "messages"), kwargs, keys, stream=True)


def _complete(model: Any, args: Arguments, kwargs: Keywords) -> _ModelLayer:
    keys = _metadata(next(iter(items(argument(args, kwargs, 2, "run_managers"))), None))
    return _ModelLayer(model, argument(args, kwargs, 0, "prompts"), kwargs, keys, stream=False)


async def _note_caller(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    """`agenerate` runs each prompt in a task of its own, but a loop is known by the task that drives it."""
    outer = _caller.get()
    _caller.set(places.strand())
    try:
        return await wrapped(*args, **kwargs)
    finally:
        _caller.set(outer)


_CHAT, _TEXT = "langchain_core.language_models.chat_models", "langchain_core.language_models.llms"

PATCHES = [
    # These two run once for each prompt, also when a graph makes the model stream.
    Patch(_CHAT, "BaseChatModel._generate_with_cache", function(_generate)),
    Patch(_CHAT, "BaseChatModel._agenerate_with_cache", coroutine(_generate)),
    Patch(_CHAT, "BaseChatModel.agenerate", _note_caller),
    Patch(_CHAT, "BaseChatModel.stream", generator(_stream)),
    Patch(_CHAT, "BaseChatModel.astream", async_generator(_stream_async)),
    # `stream_events(version="v3")` on a model passes through none of the above.
    Patch(_CHAT, "BaseChatModel._iter_v2_events", generator(_events), optional=True),
    Patch(_CHAT, "BaseChatModel._aiter_v2_events", async_generator(_events), optional=True),
    # These two get only the prompts that missed the cache.
    Patch(_TEXT, "BaseLLM._generate_helper", function(_complete)),
    Patch(_TEXT, "BaseLLM._agenerate_helper", coroutine(_complete)),
    Patch(_TEXT, "BaseLLM.stream", generator(_stream)),
    Patch(_TEXT, "BaseLLM.astream", async_generator(_stream_async)),
]
