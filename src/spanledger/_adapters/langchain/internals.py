"""All that we use of LangChain and LangGraph beyond their public API, each with its reason.

A function here that meets a missing name raises, and the fault guard around its caller warns.
"""

import sys
from collections.abc import Iterator
from typing import Any

from ..._support import Target
from ..formats.json_values import as_dict

CHAT, TEXT = "langchain_core.language_models.chat_models", "langchain_core.language_models.llms"
EXECUTOR = "langchain_classic.agents.agent"
_TOOLS, _RUNNER, _MIDDLEWARE = "langchain_core.tools.base", "langgraph.pregel._runner", "langchain.agents.middleware"
_TOOL_NODE, _APPROVAL = "langgraph.prebuilt.tool_node", f"{_MIDDLEWARE}.human_in_the_loop"

UNCOUNTED = "only model calls through the OpenAI and Anthropic clients are counted"
_NO_ROUND, _LOOKS_FINE = "tools may miss their round", "a tool's error may look like a result"
_LIMIT, _RETRIED = "a run that is stopped by a limit may look completed", "middleware retries a refused call"
_REJECTED = "a rejected tool call is not shown as one"
HISTORY_LOST = "a refused summary may cost a conversation its history"


def _twins(owner: str, name: str) -> str:
    """A private method and its async twin, such as `_run` and `_arun`."""
    return f"{owner}._{name} {owner}._a{name}"


# These run once for each prompt, also when a graph makes the model stream.
GENERATE = Target(CHAT, _twins("BaseChatModel", "generate_with_cache"), UNCOUNTED)
# `stream_events(version="v3")` on a model passes through neither those nor `stream`.
EVENTS = Target(CHAT, _twins("BaseChatModel", "iter_v2_events"), UNCOUNTED, "1.3.2")
# These get only the prompts that missed the cache.
COMPLETE = Target(TEXT, _twins("BaseLLM", "generate_helper"), UNCOUNTED)
# Routing and risk middleware ask a decision model. Subclasses override what these call.
DECIDE = Target("langchain_core.decisions.base", _twins("BaseDecisionModel", "classify_and_record"), UNCOUNTED, "1.8")

PARSE_INPUT = Target(_TOOLS, "BaseTool._parse_input", "a tool that refused its arguments seems to have run")
# After these, an error is a string like any other.
HANDLE_ERROR = Target(_TOOLS, "_handle_tool_error _handle_validation_error", _LOOKS_FINE)
FORMAT_OUTPUT = Target(_TOOLS, "_format_output", _LOOKS_FINE)
# These stand outside tool middleware, and know the call's id.
NODE_REQUEST = Target(_TOOL_NODE, _twins("ToolNode", "run_one"), _NO_ROUND)
OLD_NODE_REQUEST = Target("langchain.tools.tool_node", _twins("_ToolNode", "run_one"), _NO_ROUND, "1", "1.0.3")
EXECUTOR_REQUEST = Target(EXECUTOR, _twins("AgentExecutor", "perform_agent_action"), _NO_ROUND)

# These are given all the nodes of one step of the graph.
TICK = Target(_RUNNER, "PregelRunner.tick PregelRunner.atick", "parallel steps are numbered by chance")
# The runner's own names for running one node, with its retries.
RUN_NODE = Target(_RUNNER, "run_with_retry arun_with_retry", "a graph's nodes get no spans")
# The one place that sees every pause, and the recursion limit.
LEAVE_LOOP = Target("langgraph.pregel._loop", "SyncPregelLoop.__exit__ AsyncPregelLoop.__aexit__", _LIMIT)
# This has the thread's checkpoint beside the run's input. To ask for the state first would read it twice in every run.
TAKE_INPUT = Target(LEAVE_LOOP.module, "PregelLoop._first", "a refusal may leave a tool call without a result")
ERROR_WRITE = "__error__"  # the name under which a checkpoint keeps a node's exception

# A graph binds its middleware's hooks when it is built, but these are looked up each time that they are used.
MODEL_LIMIT = Target(f"{_MIDDLEWARE}.model_call_limit", "_build_limit_exceeded_message", _LIMIT, "1")
TOOL_LIMIT = Target(f"{_MIDDLEWARE}.tool_call_limit", "_build_final_ai_message_content", _LIMIT, "1.0.4")
OLD_TOOL_LIMIT = Target(TOOL_LIMIT.module, "_build_tool_limit_exceeded_message", _LIMIT, "1", "1.0.4")
MODEL_RETRY = Target(f"{_MIDDLEWARE}.model_retry", "should_retry_exception", _RETRIED, "1.1")
TOOL_RETRY = MODEL_RETRY._replace(module=f"{_MIDDLEWARE}.tool_retry")
OLD_TOOL_RETRY = Target(TOOL_RETRY.module, "ToolRetryMiddleware._should_retry_exception", _RETRIED, "1", "1.1")
DECISION = Target(_APPROVAL, "HumanInTheLoopMiddleware._process_decision", _REJECTED, "1")
DECISION_IN_CALL = Target(_APPROVAL, "HumanInTheLoopMiddleware._resolve_per_call", _REJECTED, "1.4.6")
# These catch every exception of the summariser's model.
SUMMARISE = Target(f"{_MIDDLEWARE}.summarization", "SummarizationMiddleware._create_summary", HISTORY_LOST, "1", "1.4")
SUMMARISE_ASYNC = SUMMARISE._replace(names="SummarizationMiddleware._acreate_summary", since="1.2")

_VERTEX = Target("langchain_google_genai", "_use_vertexai", "calls to Vertex are priced as the Gemini API's", "4")
_MESSAGES_KEY = Target(_TOOL_NODE, "ToolNode._messages_key", _NO_ROUND)


def describe(model: Any, kwargs: dict[str, Any]) -> Any:
    """What LangChain puts in a run's metadata."""
    return model._get_ls_params(**{key: kwargs[key] for key in ("model", "temperature", "max_tokens") if key in kwargs})


def provider_of(decision_model: Any) -> Any:
    return decision_model._provider


def uses_vertex(model: Any) -> bool:
    has_it = type(model).__name__ == "ChatGoogleGenerativeAI" or hasattr(model, _VERTEX.names)
    return has_it and bool(_VERTEX.read(model))


def will_stream(model: Any, kwargs: dict[str, Any], *, is_chat: bool, is_async: bool) -> bool:
    if is_chat:
        return bool(model._should_stream(async_api=is_async, **{**kwargs, "stream": True}))
    base, methods = sys.modules[TEXT].BaseLLM, ("_stream", "_astream") if is_async else ("_stream",)
    return any(getattr(type(model), name) is not getattr(base, name) for name in methods)


def agent_of(executor: Any) -> Any:
    return executor._action_agent


def growing_lists(loop: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield the key and value of each list in a graph's state that an update adds to, as it does to its messages."""
    for key, channel in loop.channels.items():
        has_reducer = type(channel).__name__ in ("BinaryOperatorAggregate", "DeltaChannel", "TranscriptChannel")
        if has_reducer and channel.is_available() and isinstance(channel.get(), list):
            yield key, channel.get()


def state_of(node: Any, runtime: Any) -> tuple[Any, str]:
    """The graph's state as a `ToolNode` was given it, and the key of the messages in that."""
    key = getattr(node, "messages_key", None) or _MESSAGES_KEY.read(node) or "messages"
    if not isinstance(runtime, dict):
        return getattr(runtime, "state", None), key
    read = as_dict(runtime.get("configurable")).get("__pregel_read")  # langgraph-prebuilt 1.0.0 passes the config.
    return read([key], False) if read and key in read.args[1] else None, key
