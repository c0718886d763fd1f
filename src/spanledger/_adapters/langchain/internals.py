"""Names all that we use of LangChain and LangGraph beyond their public API, each with its reason.

A function here that meets a missing name raises, and the fault guard around its caller warns.
"""

import sys
from collections.abc import Iterator
from typing import Any

from ..._support import Target
from ..formats.json_values import as_dict, field, items

CHAT_MODULE = "langchain_core.language_models.chat_models"
TEXT_MODULE = "langchain_core.language_models.llms"
EXECUTOR_MODULE = "langchain_classic.agents.agent"
_TOOLS_MODULE = "langchain_core.tools.base"
_TOOL_NODE_MODULE = "langgraph.prebuilt.tool_node"
_RUNNER_MODULE = "langgraph.pregel._runner"
_LOOP_MODULE = "langgraph.pregel._loop"
_MIDDLEWARE = "langchain.agents.middleware"
_APPROVAL_MODULE = f"{_MIDDLEWARE}.human_in_the_loop"

# Each of these says what a user loses without a target. It completes the warning "<module> has no <name>, so ...".
UNCOUNTED = "only model calls through the OpenAI and Anthropic clients are counted"
HISTORY_LOST = "a refused summary may cost a conversation its history"
_NO_ROUND = "tools may miss their round"
_ERROR_UNSEEN = "a tool's error may look like a result"
_LIMIT_UNSEEN = "a run that is stopped by a limit may look completed"
_REFUSAL_RETRIED = "middleware retries a refused call"
_REJECTION_UNSEEN = "a rejected tool call is not shown as one"


def _twins(class_name: str, method: str) -> str:
    """Return the names of a private method and its async twin, such as `Tool._run Tool._arun` for `run`."""
    return f"{class_name}._{method} {class_name}._a{method}"


# Models

# A chat model calls these once for each prompt, even when a graph makes the model stream.
GENERATE = Target(CHAT_MODULE, _twins("BaseChatModel", "generate_with_cache"), UNCOUNTED)
# A model's `stream_events(version="v3")` passes through neither `GENERATE` nor `stream`.
EVENTS = Target(CHAT_MODULE, _twins("BaseChatModel", "iter_v2_events"), UNCOUNTED, since="1.3.2")
# A text model passes these only the prompts that missed the cache.
COMPLETE = Target(TEXT_MODULE, _twins("BaseLLM", "generate_helper"), UNCOUNTED)
# Routing and risk middleware ask a decision model. Subclasses override the methods that these call.
DECIDE = Target(
    "langchain_core.decisions.base", _twins("BaseDecisionModel", "classify_and_record"), UNCOUNTED, since="1.8"
)
_USES_VERTEX = Target(
    "langchain_google_genai", "_use_vertexai", "calls to Vertex are priced as the Gemini API's", since="4"
)

# Tools

PARSE_INPUT = Target(_TOOLS_MODULE, "BaseTool._parse_input", "a tool that refused its arguments seems to have run")
# Once these functions have run, a tool's error is a string like any other result.
HANDLE_ERROR = Target(_TOOLS_MODULE, "_handle_tool_error _handle_validation_error", _ERROR_UNSEEN)
FORMAT_OUTPUT = Target(_TOOLS_MODULE, "_format_output", _ERROR_UNSEEN)
# These methods run outside tool middleware, and know the call's id.
NODE_REQUEST = Target(_TOOL_NODE_MODULE, _twins("ToolNode", "run_one"), _NO_ROUND)
OLD_NODE_REQUEST = Target(
    "langchain.tools.tool_node", _twins("_ToolNode", "run_one"), _NO_ROUND, since="1", until="1.0.3"
)
EXECUTOR_REQUEST = Target(EXECUTOR_MODULE, _twins("AgentExecutor", "perform_agent_action"), _NO_ROUND)
_MESSAGES_KEY = Target(_TOOL_NODE_MODULE, "ToolNode._messages_key", _NO_ROUND)

# Graphs

# These methods are given all the nodes of one step of the graph.
TICK = Target(_RUNNER_MODULE, "PregelRunner.tick PregelRunner.atick", "parallel steps are numbered by chance")
# The runner calls these, by the names that it has imported, to run one node with its retries.
RUN_NODE = Target(_RUNNER_MODULE, "run_with_retry arun_with_retry", "a graph's nodes get no spans")
# Only the loop's exit sees every pause, and the recursion limit.
LEAVE_LOOP = Target(_LOOP_MODULE, "SyncPregelLoop.__exit__ AsyncPregelLoop.__aexit__", _LIMIT_UNSEEN)
# This method has both the thread's checkpoint and the run's input. Asking for the state before the run instead would
# read the checkpoint twice in every run.
TAKE_INPUT = Target(
    _LOOP_MODULE, "PregelLoop._first", "a refusal may leave a tool call unanswered, and a resumed run has a new budget"
)
ERROR_WRITE = "__error__"  # the name under which a checkpoint keeps a node's exception
_CHANNELS_WITH_REDUCERS = ("BinaryOperatorAggregate", "DeltaChannel", "TranscriptChannel")

# Middleware

# A graph binds its middleware's public hooks when it is built, so a later patch would miss them. The hooks look up
# these names each time that they use them.
MODEL_LIMIT = Target(f"{_MIDDLEWARE}.model_call_limit", "_build_limit_exceeded_message", _LIMIT_UNSEEN, since="1")
TOOL_LIMIT = Target(f"{_MIDDLEWARE}.tool_call_limit", "_build_final_ai_message_content", _LIMIT_UNSEEN, since="1.0.4")
OLD_TOOL_LIMIT = Target(
    TOOL_LIMIT.module, "_build_tool_limit_exceeded_message", _LIMIT_UNSEEN, since="1", until="1.0.4"
)
MODEL_RETRY = Target(f"{_MIDDLEWARE}.model_retry", "should_retry_exception", _REFUSAL_RETRIED, since="1.1")
TOOL_RETRY = Target(f"{_MIDDLEWARE}.tool_retry", "should_retry_exception", _REFUSAL_RETRIED, since="1.1")
OLD_TOOL_RETRY = Target(
    TOOL_RETRY.module, "ToolRetryMiddleware._should_retry_exception", _REFUSAL_RETRIED, since="1", until="1.1"
)
DECISION = Target(_APPROVAL_MODULE, "HumanInTheLoopMiddleware._process_decision", _REJECTION_UNSEEN, since="1")
DECISION_IN_CALL = Target(
    _APPROVAL_MODULE, "HumanInTheLoopMiddleware._resolve_per_call", _REJECTION_UNSEEN, since="1.4.6"
)
# `create_agent` gives these its middleware's `wrap_model_call` and `wrap_tool_call`. No callback sees those run.
COMPOSE_HOOKS = Target(
    "langchain.agents.factory",
    "_chain_model_call_handlers _chain_tool_call_wrappers",
    "a middleware's own model call may have its agent's step",
    since="1",
)
COMPOSE_ASYNC_HOOKS = COMPOSE_HOOKS._replace(names="_chain_async_model_call_handlers _chain_async_tool_call_wrappers")
# These methods catch every exception of the summariser's model.
SUMMARISE = Target(
    f"{_MIDDLEWARE}.summarization", "SummarizationMiddleware._create_summary", HISTORY_LOST, since="1", until="1.4"
)
SUMMARISE_ASYNC = SUMMARISE._replace(names="SummarizationMiddleware._acreate_summary", since="1.2")


def describe(model: Any, kwargs: dict[str, Any]) -> Any:
    """Return the `ls_*` fields by which LangChain describes a model in a run's metadata."""
    overrides = {key: kwargs[key] for key in ("model", "temperature", "max_tokens") if key in kwargs}
    return model._get_ls_params(**overrides)


def provider_of(decision_model: Any) -> Any:
    return decision_model._provider


def uses_vertex(model: Any) -> bool:
    """Return whether a Gemini model sends its calls to Vertex AI."""
    should_have_field = type(model).__name__ == "ChatGoogleGenerativeAI" or hasattr(model, _USES_VERTEX.names)
    return should_have_field and bool(_USES_VERTEX.read(model))


def will_stream(model: Any, kwargs: dict[str, Any], *, is_chat: bool, is_async: bool) -> bool:
    """Return whether a model's `stream` or `astream` will really stream, and not fall back to `invoke`."""
    if is_chat:
        stream_kwargs = {**kwargs, "stream": True}
        return bool(model._should_stream(async_api=is_async, **stream_kwargs))

    # A text model streams if it overrides the base class's method. `astream` can use either method.
    base = sys.modules[TEXT_MODULE].BaseLLM
    if type(model)._stream is not base._stream:
        return True
    return is_async and type(model)._astream is not base._astream


def agent_of(executor: Any) -> Any:
    return executor._action_agent


def growing_lists(loop: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield the key and value of each list in a graph's state that an update adds to, such as the messages."""
    for key, channel in loop.channels.items():
        has_reducer = type(channel).__name__ in _CHANNELS_WITH_REDUCERS
        if has_reducer and channel.is_available() and isinstance(channel.get(), list):
            yield key, channel.get()


def messages_of(node: Any, runtime: Any) -> object:
    """Return the messages in the graph's state, as a `ToolNode` was given them."""
    key = getattr(node, "messages_key", None) or _MESSAGES_KEY.read(node) or "messages"

    state = None
    if isinstance(runtime, dict):  # langgraph-prebuilt 1.0.0 passes the config in place of a runtime.
        read_state = as_dict(runtime.get("configurable")).get("__pregel_read")
        if read_state and key in read_state.args[1]:
            state = read_state([key], False)
    else:
        state = getattr(runtime, "state", None)

    # The state is either the list of messages itself, or has that list under the key.
    return items(state) or field(state, key)
