"""Agent middleware that ends a run quietly, answers for a tool, or would retry a refusal."""

from __future__ import annotations

from functools import partial
from typing import Any

from opentelemetry import context as otel_context

from ..._core import outcome
from ..._core.errors import BudgetExhausted, UsageMissing
from ..._core.outcome import COMPLETED, Ending
from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, Wrapper
from ..._runtime import context
from ..._runtime.loops import inference
from ..._runtime.tool_call import ToolCall
from ..._runtime.turn import Turn
from ..formats.json_values import field
from .graphs import HOOK_STATE
from .messages import asked_with
from .observers import READING, argument, before, running

_COUNTS = ("thread_count", "run_count", "thread_limit", "run_limit")
_REJECTED = outcome.cancelled("rejected")


def _limit_reached(dimension: str) -> Wrapper:
    def read(turn: Turn, _: Any, args: Arguments, kwargs: Keywords) -> None:
        thread, run, thread_limit, run_limit = (argument(args, kwargs, *place) for place in enumerate(_COUNTS))
        limits = [(used - most, most) for used, most in ((run, run_limit), (thread, thread_limit)) if most is not None]
        if limits:  # The one that is furthest past its maximum has ended the run.
            most = max(limits, key=lambda limit: limit[0])[1]
            turn.hit_limit(most, most, dimension)

    return before(Turn, read)


def _should_retry(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A refusal would only be refused again, and then be turned into the agent's answer."""
    causes = outcome.causes(argument(args, kwargs, 0, "exc"))
    return not any(isinstance(cause, BudgetExhausted | UsageMissing) for cause in causes) and wrapped(*args, **kwargs)


def _decided(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that a person rejects, or answers for the tool, reaches no tool."""
    result = wrapped(*args, **kwargs)
    with READING:
        call, message = argument(args, kwargs, 1, "tool_call"), result[1]
        if message is not None and running(Turn):
            siblings = partial(asked_with, field(otel_context.get_value(HOOK_STATE), "messages"), call["id"])
            tool = inference.begin_tool(call["name"], call["id"], context.here(), siblings=siblings, real=False)
            tool.end(ending=_ending_of(message))
    return result


def _decided_in_call(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """With `interrupt_mode="per_call"` the person is asked inside the tool call."""
    result = wrapped(*args, **kwargs)
    with READING:
        if not isinstance(result, tuple) and (tool := running(ToolCall)):
            tool.never_ran(_ending_of(result))
    return result


def _ending_of(answer: Any) -> Ending:
    return _REJECTED if answer.status == "error" else COMPLETED


_PACKAGE = "langchain.agents.middleware"
_TOOL_LIMIT, _APPROVAL = f"{_PACKAGE}.tool_call_limit", f"{_PACKAGE}.human_in_the_loop"

PATCHES = [
    # A graph binds its middleware's hooks when it is built, but these are looked up each time that a limit ends a run.
    Patch(f"{_PACKAGE}.model_call_limit", "_build_limit_exceeded_message", _limit_reached("model_calls")),
    Patch(_TOOL_LIMIT, "_build_final_ai_message_content", _limit_reached("tool_calls"), optional=True),
    Patch(_TOOL_LIMIT, "_build_tool_limit_exceeded_message", _limit_reached("tool_calls"), optional=True),  # 1.0.0
    Patch(f"{_PACKAGE}.model_retry", "should_retry_exception", _should_retry, optional=True),
    Patch(f"{_PACKAGE}.tool_retry", "should_retry_exception", _should_retry, optional=True),
    Patch(f"{_PACKAGE}.tool_retry", "ToolRetryMiddleware._should_retry_exception", _should_retry, optional=True),  # 1.0
    Patch(_APPROVAL, "HumanInTheLoopMiddleware._process_decision", _decided),
    Patch(_APPROVAL, "HumanInTheLoopMiddleware._resolve_per_call", _decided_in_call, optional=True),
]
