"""Follows the agent middleware that ends a run quietly, answers for a tool, or would retry a refusal."""

from functools import partial
from typing import Any

from opentelemetry import context as otel_context

from ..._core import classify, outcome
from ..._core.errors import SpanledgerError
from ..._core.outcome import COMPLETED, Ending
from ..._patching import READING_OUTCOME, Arguments, Keywords, Table, Wrapper, argument, before
from ..._recorder import ToolHandle, TurnHandle
from ..formats.json_values import field
from . import internals
from .graphs import HOOK_STATE_KEY
from .messages import asked_with

_REJECTED = outcome.cancelled("rejected")


def _limit_wrapper(dimension: str) -> Wrapper:
    """Build the wrapper that reports a limit when middleware builds its message for too many model or tool calls."""

    def report_limit(turn: TurnHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
        limit = _limit_that_ended_run(args, kwargs)
        if limit is not None:
            turn.hit_limit(limit, limit, dimension)

    return before(TurnHandle.current, report_limit)


def _limit_that_ended_run(args: Arguments, kwargs: Keywords) -> Any:
    """Return the run's limit or the thread's, whichever its count is further past. Return None if neither is set."""
    thread_count = argument(args, kwargs, 0, "thread_count")
    run_count = argument(args, kwargs, 1, "run_count")
    thread_limit = argument(args, kwargs, 2, "thread_limit")
    run_limit = argument(args, kwargs, 3, "run_limit")

    if thread_limit is None:
        return run_limit
    if run_limit is None:
        return thread_limit
    if thread_count - thread_limit > run_count - run_limit:
        return thread_limit
    return run_limit


def _should_retry(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Keep middleware from retrying a refused call, which would only be refused again.

    We raise the refusal. Returning False would not do, as older releases make an answer of what they do not retry.
    """
    error = argument(args, kwargs, 0, "exc")
    if any(isinstance(cause, SpanledgerError) for cause in classify.causes(error)):
        raise error
    return wrapped(*args, **kwargs)


def _process_decision(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Record a tool call that a person has rejected, or has answered for the tool. Such a call reaches no tool."""
    result = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        call = argument(args, kwargs, 1, "tool_call")
        answer = result[1]  # It is None if the tool is to run.
        turn = TurnHandle.current()
        if answer is not None and turn:
            state = otel_context.get_value(HOOK_STATE_KEY)
            siblings = partial(asked_with, field(state, "messages"), call["id"])
            turn.tool_skipped(call["name"], call["id"], siblings, _ending_of(answer))
    return result


def _process_decision_in_call(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Record a person's rejection or answer under `interrupt_mode="per_call"`, which asks inside the tool call."""
    result = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        is_answer = not isinstance(result, tuple)
        tool = ToolHandle.current()
        if is_answer and tool:
            tool.never_ran(_ending_of(result))
    return result


def _ending_of(answer: Any) -> Ending:
    """Return how a tool call ended, given the message that was written for a person's decision."""
    return _REJECTED if answer.status == "error" else COMPLETED


PATCHES: Table = {
    internals.MODEL_LIMIT: _limit_wrapper("model_calls"),
    internals.TOOL_LIMIT: _limit_wrapper("tool_calls"),
    internals.OLD_TOOL_LIMIT: _limit_wrapper("tool_calls"),
    internals.MODEL_RETRY: _should_retry,
    internals.TOOL_RETRY: _should_retry,
    internals.OLD_TOOL_RETRY: _should_retry,
    internals.DECISION: _process_decision,
    internals.DECISION_IN_CALL: _process_decision_in_call,
}
