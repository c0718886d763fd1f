"""Chat, text and decision models of any provider."""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from ..._core.facts import Endpoint, Prompt, Request
from ..._core.providers import AZURE, BEDROCK, GEMINI, VERTEX
from ..._patching import READING_OUTCOME, Arguments, Keywords, Table, argument, calls, streams
from ..._recorder import CallHandle, task_ancestry
from ..._support import Target
from ..formats import output_types
from ..formats.base import is_forced
from ..formats.json_values import count, integer, items, number, text
from . import cache, internals
from .internals import CHAT, TEXT, UNCOUNTED
from .messages import answers_in, as_prompt
from .model_results import DecisionHandle, EventsHandle, ModelHandle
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
_TIMEOUTS = ("request_timeout", "default_request_timeout", "timeout")  # as the integrations name that field
_STRUCTURED = "ls_structured_output_format"  # `with_structured_output` adds this keyword


class _Caller(NamedTuple):
    """What `invoke` knows and does not pass down."""

    model: object = None
    config: object = None
    structured: bool = False
    ancestry: tuple[int, ...] | None = None  # Each prompt gets a task, but a loop is known by the task that drives it.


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
    _caller.set(_Caller(model, argument(args, kwargs, 1, "config"), _STRUCTURED in kwargs, task_ancestry()))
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
        seed=integer(kwargs.get("seed")),
        output_type=output_types.of_format(kwargs.get("response_format")),
        offers_tools=bool(tools),
        forces_tool=is_forced(kwargs.get("tool_choice")),
        answers_in=answers_in,
        keys=keys,
    )


def _locate(request: Request, model: Any, kwargs: Keywords) -> Request:
    """Add what sets the price and is not in LangChain's account of a model: its server, profile and tier.

    Its timeout is added too, as that ends a wait for room.
    """
    fields, provider = vars(model), request.endpoint.provider
    request.tier = text(kwargs.get("service_tier")) or text(fields.get("service_tier"))
    request.timeout = kwargs.get("timeout") or next(filter(None, map(fields.get, _TIMEOUTS)), None)
    if provider == BEDROCK:
        request.model = text(fields.get("model_id")) or request.model
    elif provider == GEMINI and internals.uses_vertex(model):
        region = text(fields.get("location")) or "global"
        request.endpoint = Endpoint(VERTEX, None, f"{region}-aiplatform.googleapis.com".removeprefix("global-"), 443)
    return request


def _describe(model: Any, kwargs: Keywords) -> dict[str, Any]:
    """The model's account of itself, where no run's metadata holds it."""
    return {"ls_provider": type(model).__name__.lower(), **internals.describe(model, kwargs), **(model.metadata or {})}


def _begin(kind: type[ModelHandle], request: Request, caller: _Caller) -> ModelHandle:
    # Some providers cannot force a tool. The schema's call is still output, which nobody will answer.
    request.forces_tool |= caller.structured
    return kind(request, caller.structured or "lc_internal_call" in (request.keys or ()), caller.ancestry)


def _in_run(kind: type[ModelHandle], model: Any, prompt: object, run: object, kwargs: Keywords) -> ModelHandle:
    caller = _caller.get()
    caller = caller if caller.model is model else _NOBODY
    metadata = getattr(run, "metadata", None) or {}
    about = metadata if "ls_provider" in metadata and "ls_model_type" in metadata else _describe(model, kwargs)
    keys = keys_of(own(model), caller.config) if caller.model is model else keys_of({"metadata": metadata})
    request = _locate(_request(about, prompt, kwargs, keys), model, kwargs)
    request.stream = kind is EventsHandle
    return _begin(kind, request, caller)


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
    is_chat = isinstance(model, getattr(sys.modules.get(CHAT), "BaseChatModel", ()))
    if not internals.will_stream(model, kwargs, is_chat=is_chat, is_async=is_async):
        return None
    keys = keys_of(own(model), argument(args, kwargs, 1, "config"))
    request = _request(_describe(model, kwargs), as_prompt(argument(args, kwargs, 0, "input")), kwargs, keys)
    request.stream = True
    handle = _begin(ModelHandle, _locate(request, model, kwargs), _Caller(structured=_STRUCTURED in kwargs))
    return cache.watch(model, handle, cache=False) if is_chat else handle


def _decide(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    about = {"ls_provider": internals.provider_of(model), "ls_model_name": model.model}
    request = _request(about, argument(args, kwargs, 0, "request")["state"], {}, keys_of())
    request.operation = "classify"
    return _begin(DecisionHandle, request, _Caller(structured=True))


def _new_token(wrapped: Any, run: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that streams within `invoke` has spent these tokens, should it never return."""
    handle = CallHandle.enclosing()
    if isinstance(handle, ModelHandle) and not handle.joined and not handle.streams:
        with READING_OUTCOME:
            handle.yielded(getattr(kwargs.get("chunk"), "message", None) or argument(args, kwargs, 0, "token"))
    return wrapped(*args, **kwargs)


_NEW_TOKEN = "CallbackManagerForLLMRun.on_llm_new_token AsyncCallbackManagerForLLMRun.on_llm_new_token"
_NO_KEYS, _STREAMS = "a call's metadata may not reach its budgets", streams(_stream, partial(_stream, is_async=True))

PATCHES: Table = {
    Target(CHAT, "BaseChatModel.invoke BaseChatModel.ainvoke", _NO_KEYS): (_invoke, _invoke_async),
    Target(TEXT, "BaseLLM.invoke BaseLLM.ainvoke", _NO_KEYS): (_invoke, _invoke_async),
    Target(CHAT, "BaseChatModel.stream BaseChatModel.astream", UNCOUNTED): _STREAMS,
    Target(TEXT, "BaseLLM.stream BaseLLM.astream", UNCOUNTED): _STREAMS,
    Target("langchain_core.callbacks.manager", _NEW_TOKEN, "a call that is cut short is estimated low"): _new_token,
    internals.GENERATE: calls(_generate),
    internals.EVENTS: streams(_events),
    internals.COMPLETE: calls(_complete),
    internals.DECIDE: calls(_decide),
}
