"""Traces the calls of LangChain's chat, text and decision models, whatever their provider."""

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
from ..formats.json_values import count, integer, items, number, text
from ..formats.tool_choices import allowed_tools, is_forced
from . import cache, internals
from .internals import CHAT_MODULE, TEXT_MODULE, UNCOUNTED
from .messages import answers_in, as_prompt
from .model_results import DecisionHandle, EventsHandle, ModelHandle
from .run_config import keys_of, own_config

# OpenTelemetry's names for providers, by LangChain's names, where the two differ.
_PROVIDERS = {
    "azure": AZURE,
    "amazon_bedrock": BEDROCK,
    "google_genai": GEMINI,
    "google_vertexai": VERTEX,
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_TIMEOUT_FIELDS = ("request_timeout", "default_request_timeout", "timeout")  # The integrations differ in the name.
_STRUCTURED_KEYWORD = "ls_structured_output_format"  # `with_structured_output` adds this keyword to a call.
_HTTPS_PORT = 443


class _Invocation(NamedTuple):
    """The facts that a model's `invoke` has, and does not pass down to the method where we begin the call."""

    model: object = None
    config: object = None
    is_structured: bool = False
    # The ancestry of the task that called `ainvoke`. LangChain runs each prompt in a task of its own, but an agent's
    # loop is recognised by the task that drives it.
    ancestry: tuple[int, ...] | None = None


_NO_INVOCATION = _Invocation()
_invocation: ContextVar[_Invocation] = ContextVar("spanledger.caller", default=_NO_INVOCATION)


def _invoke(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Keep the facts of an `invoke` in the context while it runs."""
    config = argument(args, kwargs, 1, "config")
    is_structured = _STRUCTURED_KEYWORD in kwargs
    token = _invocation.set(_Invocation(model, config, is_structured))
    try:
        return wrapped(*args, **kwargs)
    finally:
        _invocation.reset(token)


async def _invoke_async(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    config = argument(args, kwargs, 1, "config")
    is_structured = _STRUCTURED_KEYWORD in kwargs
    outer = _invocation.get()
    _invocation.set(_Invocation(model, config, is_structured, task_ancestry()))
    try:
        return await wrapped(*args, **kwargs)
    finally:
        _invocation.set(outer)  # `reset` would fail when a pending task is destroyed.


def _describe(model: Any, kwargs: Keywords) -> dict[str, Any]:
    """Return a model's description in LangChain's `ls_*` fields, for a call that has none in its run's metadata."""
    return {
        "ls_provider": type(model).__name__.lower(),
        **internals.describe(model, kwargs),
        **(model.metadata or {}),
    }


def _read_request(description: Mapping[str, Any], prompt: object, kwargs: Keywords, keys: dict[str, Any]) -> Request:
    """Return the request of a call, from the model's description and the call's arguments."""
    provider = text(description.get("ls_provider")) or "unknown"
    is_text_model = description.get("ls_model_type") == "llm"
    tools = kwargs.get("tools")
    tool_choice = kwargs.get("tool_choice")
    return Request(
        operation="text_completion" if is_text_model else "chat",
        endpoint=Endpoint(_PROVIDERS.get(provider, provider)),
        model=text(description.get("ls_model_name")),
        prompt=Prompt(prompt, None, tools),
        max_output=count(kwargs.get("max_completion_tokens")) or count(description.get("ls_max_tokens")),
        temperature=number(description.get("ls_temperature")),
        seed=integer(kwargs.get("seed")),
        output_type=output_types.of_format(kwargs.get("response_format")),
        offers_tools=bool(tools),
        forces_tool=is_forced(tool_choice),
        allowed_tools=allowed_tools(tool_choice) if tool_choice else None,
        answers_in=answers_in,
        keys=keys,
    )


def _add_model_fields(request: Request, model: Any, kwargs: Keywords) -> None:
    """Add to a request what the model's description leaves out.

    The server, the inference profile and the tier set the price. The timeout ends a wait for room in a budget.
    """
    fields = vars(model)
    request.tier = text(kwargs.get("service_tier")) or text(fields.get("service_tier"))
    timeouts_set = filter(None, map(fields.get, _TIMEOUT_FIELDS))
    request.timeout = kwargs.get("timeout") or next(timeouts_set, None)

    provider = request.endpoint.provider
    if provider == BEDROCK:
        request.model = text(fields.get("model_id")) or request.model
    elif provider == GEMINI and internals.uses_vertex(model):
        region = text(fields.get("location")) or "global"
        host = f"{region}-aiplatform.googleapis.com".removeprefix("global-")
        request.endpoint = Endpoint(VERTEX, host=host, port=_HTTPS_PORT)


def _begin_call(handle_class: type[ModelHandle], request: Request, invocation: _Invocation) -> ModelHandle:
    if invocation.is_structured:
        # Some providers cannot force a tool. The schema's tool call is still output, which nobody will answer.
        request.forces_tool = True
    is_internal = invocation.is_structured or "lc_internal_call" in (request.keys or ())
    return handle_class(request, internal=is_internal, ancestry=invocation.ancestry)


def _begin_in_run(
    handle_class: type[ModelHandle], model: Any, prompt: object, run_manager: object, kwargs: Keywords
) -> ModelHandle:
    """Begin a call for which LangChain has started a run. The run's metadata usually describes the model."""
    metadata = getattr(run_manager, "metadata", None) or {}
    description = metadata
    if "ls_provider" not in metadata or "ls_model_type" not in metadata:
        description = _describe(model, kwargs)

    invocation = _invocation.get()
    if invocation.model is model:
        keys = keys_of(own_config(model), invocation.config)
    else:  # The call did not come through this model's `invoke`.
        invocation = _NO_INVOCATION
        keys = keys_of({"metadata": metadata})

    request = _read_request(description, prompt, kwargs, keys)
    _add_model_fields(request, model, kwargs)
    request.stream = handle_class is EventsHandle
    return _begin_call(handle_class, request, invocation)


def _begin_chat(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    prompt = argument(args, kwargs, 0, "messages")
    run_manager = argument(args, kwargs, 2, "run_manager")
    handle = _begin_in_run(ModelHandle, model, prompt, run_manager, kwargs)
    cache.watch(model, handle, uses_cache=True)
    return handle


def _begin_events(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    prompt = argument(args, kwargs, 0, "messages")
    return _begin_in_run(EventsHandle, model, prompt, kwargs.get("run_manager"), kwargs)


def _begin_completion(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    prompts = argument(args, kwargs, 0, "prompts")
    run_managers = items(argument(args, kwargs, 2, "run_managers"))
    first_run_manager = run_managers[0] if run_managers else None
    return _begin_in_run(ModelHandle, model, prompts, first_run_manager, kwargs)


def _begin_stream(model: Any, args: Arguments, kwargs: Keywords, *, is_async: bool = False) -> ModelHandle | None:
    """Begin a streamed call. A model that cannot stream falls back to `invoke`, and is traced there, with its cache."""
    chat_model_class = getattr(sys.modules.get(CHAT_MODULE), "BaseChatModel", None)
    is_chat = chat_model_class is not None and isinstance(model, chat_model_class)
    if not internals.will_stream(model, kwargs, is_chat=is_chat, is_async=is_async):
        return None

    keys = keys_of(own_config(model), argument(args, kwargs, 1, "config"))
    description = _describe(model, kwargs)
    prompt = as_prompt(argument(args, kwargs, 0, "input"))
    request = _read_request(description, prompt, kwargs, keys)
    request.stream = True
    _add_model_fields(request, model, kwargs)

    invocation = _Invocation(is_structured=_STRUCTURED_KEYWORD in kwargs)
    handle = _begin_call(ModelHandle, request, invocation)
    if is_chat:
        cache.watch(model, handle, uses_cache=False)
    return handle


def _begin_decision(model: Any, args: Arguments, kwargs: Keywords) -> ModelHandle:
    description = {"ls_provider": internals.provider_of(model), "ls_model_name": model.model}
    prompt = argument(args, kwargs, 0, "request")["state"]
    request = _read_request(description, prompt, kwargs={}, keys=keys_of())
    request.operation = "classify"
    return _begin_call(DecisionHandle, request, _Invocation(is_structured=True))


def _on_new_token(wrapped: Any, run_manager: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Read a chunk of a call that streams inside `invoke`. Those tokens are spent even if the call never returns."""
    handle = CallHandle.enclosing()
    if isinstance(handle, ModelHandle) and not handle.joined and not handle.streams:
        with READING_OUTCOME:
            chunk = getattr(kwargs.get("chunk"), "message", None) or argument(args, kwargs, 0, "token")
            handle.yielded(chunk)
    return wrapped(*args, **kwargs)


_NO_KEYS = "a call's metadata may not reach its budgets"
_NEW_TOKEN = Target(
    "langchain_core.callbacks.manager",
    "CallbackManagerForLLMRun.on_llm_new_token AsyncCallbackManagerForLLMRun.on_llm_new_token",
    lost="a call that is cut short is estimated low",
)
_stream_wrappers = streams(_begin_stream, partial(_begin_stream, is_async=True))

PATCHES: Table = {
    Target(CHAT_MODULE, "BaseChatModel.invoke BaseChatModel.ainvoke", _NO_KEYS): (_invoke, _invoke_async),
    Target(TEXT_MODULE, "BaseLLM.invoke BaseLLM.ainvoke", _NO_KEYS): (_invoke, _invoke_async),
    Target(CHAT_MODULE, "BaseChatModel.stream BaseChatModel.astream", UNCOUNTED): _stream_wrappers,
    Target(TEXT_MODULE, "BaseLLM.stream BaseLLM.astream", UNCOUNTED): _stream_wrappers,
    _NEW_TOKEN: _on_new_token,
    internals.GENERATE: calls(_begin_chat),
    internals.EVENTS: streams(_begin_events),
    internals.COMPLETE: calls(_begin_completion),
    internals.DECIDE: calls(_begin_decision),
}
