"""Chat, text and decision models of any provider."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import context as otel_context

from ..._core.facts import Endpoint, Prompt, Request
from ..._core.providers import AZURE, BEDROCK, GEMINI, VERTEX
from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, async_generator, coroutine, function, generator
from ..._runtime import context
from ..._runtime.handles import CallHandle
from ..._runtime.loops import caller as places
from ..._runtime.turn import Turn
from ..formats.base import is_forced
from ..formats.json_values import count, items, number, text
from . import cache
from .messages import answers_in, as_prompt
from .model_results import DecisionHandle, EventsHandle, ModelHandle
from .observers import READING, argument, running
from .run_config import keys_of, own

# LangChain's names for providers, where the conventions have another.
_PROVIDERS = {
    "azure": AZURE,
    "amazon_bedrock": BEDROCK,
    "google_genai": GEMINI,
    "google_vertexai": VERTEX,
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_STRUCTURED = "ls_structured_output_format"  # `with_structured_output` adds this keyword
_CHAT, _TEXT = "langchain_core.language_models.chat_models", "langchain_core.language_models.llms"


class _Caller(NamedTuple):
    """What `invoke` knows and does not pass down."""

    model: object = None
    config: object = None
    structured: bool = False
    lineage: tuple[int, ...] | None = None  # Each prompt gets a task, but a loop is known by the task that drives it.


_NOBODY = _Caller()
_caller: ContextVar[_Caller] = ContextVar("spanledger.caller", default=_NOBODY)


def _invoke(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    token = _caller.set(_Caller(model, argument(args, kwargs, 1, "config"), _STRUCTURED in kwargs))
    try:
        return wrapped(*args, **kwargs)
    finally:
        _caller.reset(token)


async def _invoke_async(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    outer = _caller.get()
    _caller.set(_Caller(model, argument(args, kwargs, 1, "config"), _STRUCTURED in kwargs, places.strand()))
    try:
        return await wrapped(*args, **kwargs)
    finally:
        _caller.set(outer)  # Not `reset`, which fails when a pending task is destroyed.


def _request(about: Mapping[str, Any], prompt: object, kwargs: Keywords, keys: dict[str, Any]) -> Request:
    provider, tools = text(about.get("ls_provider")) or "unknown", kwargs.get("tools")
    return Request(
        operation="text_completion" if about.get("ls_model_type") == "llm" else "chat",
        endpoint=Endpoint(_PROVIDERS.get(provider, provider)),
        model=text(about.get("ls_model_name")),
        prompt=Prompt(prompt, None, tools),
        max_output=count(kwargs.get("max_completion_tokens")) or count(about.get("ls_max_tokens")),
        temperature=number(about.get("ls_temperature")),
        offers_tools=bool(tools),
        forces_tool=is_forced(kwargs.get("tool_choice")),
        answers_in=answers_in,
        keys=keys,
    )


def _locate(request: Request, model: Any, kwargs: Keywords) -> Request:
    """Add what sets the price and is not in LangChain's account of a model: its server, profile and tier."""
    fields, provider = vars(model), request.endpoint.provider
    request.tier = text(kwargs.get("service_tier")) or text(fields.get("service_tier"))
    if provider == BEDROCK:
        request.model = text(fields.get("model_id")) or request.model
    elif provider == GEMINI and getattr(model, "_use_vertexai", False):
        region = text(fields.get("location")) or "global"
        request.endpoint = Endpoint(VERTEX, None, f"{region}-aiplatform.googleapis.com".removeprefix("global-"), 443)
    return request


def _describe(model: Any, kwargs: Keywords) -> dict[str, Any]:
    """The model's account of itself, where no run's metadata holds it."""
    options = {name: kwargs[name] for name in ("model", "temperature", "max_tokens") if name in kwargs}
    return {"ls_provider": type(model).__name__.lower(), **model._get_ls_params(**options), **(model.metadata or {})}


def _begin(
    kind: type[ModelHandle], request: Request, structured: bool, lineage: tuple[int, ...] | None = None
) -> ModelHandle:
    # Some providers cannot force a tool. The schema's call is still output, which nobody will answer.
    request.forces_tool |= structured
    internal = structured or "lc_internal_call" in (request.keys or ())
    if not (internal and (turn := running(Turn)) and turn.style == "agent"):
        return kind(request, lineage)
    token = otel_context.attach(otel_context.set_value(context.SIDE_KEY, turn))  # Middleware made it, not the agent.
    try:
        return kind(request, lineage)
    finally:
        otel_context.detach(token)


def _in_run(kind: type[ModelHandle], model: Any, prompt: object, run: object, kwargs: Keywords) -> ModelHandle:
    caller = _caller.get()
    caller = caller if caller.model is model else _NOBODY
    metadata = getattr(run, "metadata", None) or {}
    about = metadata if "ls_provider" in metadata and "ls_model_type" in metadata else _describe(model, kwargs)
    keys = keys_of(own(model), caller.config) if caller.model is model else keys_of({"metadata": metadata})
    request = _locate(_request(about, prompt, kwargs, keys), model, kwargs)
    request.stream = kind is EventsHandle
    return _begin(kind, request, caller.structured, caller.lineage)


def _generate(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    prompt, run = argument(args, kwargs, 0, "messages"), argument(args, kwargs, 2, "run_manager")
    return cache.watch(model, _in_run(ModelHandle, model, prompt, run, kwargs), cache=True)


def _events(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    return _in_run(EventsHandle, model, argument(args, kwargs, 0, "messages"), kwargs.get("run_manager"), kwargs)


def _complete(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    run = next(iter(items(argument(args, kwargs, 2, "run_managers"))), None)
    return _in_run(ModelHandle, model, argument(args, kwargs, 0, "prompts"), run, kwargs)


def _stream(model: Any, args: Arguments, kwargs: Keywords, *, is_async: bool = False) -> ModelHandle | None:
    """A model that cannot stream falls back to `invoke`, and is traced there, with its cache."""
    is_chat = hasattr(model, "_should_stream")
    if is_chat:
        streams = model._should_stream(async_api=is_async, **{**kwargs, "stream": True})
    else:
        base, methods = sys.modules[_TEXT].BaseLLM, ("_stream", "_astream") if is_async else ("_stream",)
        streams = any(getattr(type(model), name) is not getattr(base, name) for name in methods)
    if not streams:
        return None
    keys = keys_of(own(model), argument(args, kwargs, 1, "config"))
    request = _request(_describe(model, kwargs), as_prompt(argument(args, kwargs, 0, "input")), kwargs, keys)
    request.stream = True
    handle = _begin(ModelHandle, _locate(request, model, kwargs), _STRUCTURED in kwargs)
    return cache.watch(model, handle, cache=False) if is_chat else handle


def _stream_async(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle | None:
    return _stream(model, args, kwargs, is_async=True)


def _decide(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    about = {"ls_provider": model._provider, "ls_model_name": model.model}
    request = _request(about, argument(args, kwargs, 0, "request")["state"], {}, keys_of())
    request.operation = "classify"
    return _begin(DecisionHandle, request, structured=True)


def _new_token(wrapped: Any, run: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that streams within `invoke` has spent these tokens, should it never return."""
    handle = CallHandle.current()
    if isinstance(handle, ModelHandle) and not handle.taken and not handle.streams:
        with READING:
            handle.yielded(getattr(kwargs.get("chunk"), "message", None) or argument(args, kwargs, 0, "token"))
    return wrapped(*args, **kwargs)


_CALLBACKS, _DECISIONS = "langchain_core.callbacks.manager", "langchain_core.decisions.base"

PATCHES = [
    Patch(_CHAT, "BaseChatModel.invoke", _invoke),
    Patch(_CHAT, "BaseChatModel.ainvoke", _invoke_async),
    # These two run once for each prompt, also when a graph makes the model stream.
    Patch(_CHAT, "BaseChatModel._generate_with_cache", function(_generate)),
    Patch(_CHAT, "BaseChatModel._agenerate_with_cache", coroutine(_generate)),
    Patch(_CALLBACKS, "CallbackManagerForLLMRun.on_llm_new_token", _new_token),
    Patch(_CALLBACKS, "AsyncCallbackManagerForLLMRun.on_llm_new_token", _new_token),
    Patch(_CHAT, "BaseChatModel.stream", generator(_stream)),
    Patch(_CHAT, "BaseChatModel.astream", async_generator(_stream_async)),
    # `stream_events(version="v3")` on a model passes through none of the above.
    Patch(_CHAT, "BaseChatModel._iter_v2_events", generator(_events), optional=True),
    Patch(_CHAT, "BaseChatModel._aiter_v2_events", async_generator(_events), optional=True),
    Patch(_TEXT, "BaseLLM.invoke", _invoke),
    Patch(_TEXT, "BaseLLM.ainvoke", _invoke_async),
    # These two get only the prompts that missed the cache.
    Patch(_TEXT, "BaseLLM._generate_helper", function(_complete)),
    Patch(_TEXT, "BaseLLM._agenerate_helper", coroutine(_complete)),
    Patch(_TEXT, "BaseLLM.stream", generator(_stream)),
    Patch(_TEXT, "BaseLLM.astream", async_generator(_stream_async)),
    # Routing and risk middleware ask a decision model. Subclasses override what these two call.
    Patch(_DECISIONS, "BaseDecisionModel._classify_and_record", function(_decide), optional=True),
    Patch(_DECISIONS, "BaseDecisionModel._aclassify_and_record", coroutine(_decide), optional=True),
]
