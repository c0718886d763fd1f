"""Agent middleware that ends a run quietly, answers for a tool, or would retry a refusal."""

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
from .graphs import HOOK_STATE
from .messages import asked_with

_COUNTS = ("thread_count", "run_count", "thread_limit", "run_limit")
_REJECTED = outcome.cancelled("rejected")


def _limit_reached(dimension: str) -> Wrapper:
    def read(turn: TurnHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
        thread, run, thread_limit, run_limit = (argument(args, kwargs, *place) for place in enumerate(_COUNTS))
        limits = [(used - most, most) for used, most in ((run, run_limit), (thread, thread_limit)) if most is not None]
        if limits:  # The one that is furthest past its maximum has ended the run.
            most = max(limits, key=lambda limit: limit[0])[1]
            turn.hit_limit(most, most, dimension)

    return before(TurnHandle.current, read)


def _should_retry(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Raise a refusal, which would only be refused again. Older releases make an answer of what they do not retry."""
    error = argument(args, kwargs, 0, "exc")
    if any(isinstance(cause, SpanledgerError) for cause in classify.causes(error)):
        raise error
    return wrapped(*args, **kwargs)


def _decided(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A call that a person rejects, or answers for the tool, reaches no tool."""
    result = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        call, message = argument(args, kwargs, 1, "tool_call"), result[1]
        if message is not None and (turn := TurnHandle.current()):
            siblings = partial(asked_with, field(otel_context.get_value(HOOK_STATE), "messages"), call["id"])
            turn.tool_skipped(call["name"], call["id"], siblings, _ending_of(message))
    return result


def _decided_in_call(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """With `interrupt_mode="per_call"` the person is asked inside the tool call."""
    result = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        if not isinstance(result, tuple) and (tool := ToolHandle.current()):
            tool.never_ran(_ending_of(result))
    return result


def _ending_of(answer: Any) -> Ending:
    return _REJECTED if answer.status == "error" else COMPLETED


PATCHES: Table = {
    internals.MODEL_LIMIT: _limit_reached("model_calls"),
    **dict.fromkeys((internals.TOOL_LIMIT, internals.OLD_TOOL_LIMIT), _limit_reached("tool_calls")),
    **dict.fromkeys((internals.MODEL_RETRY, internals.TOOL_RETRY, internals.OLD_TOOL_RETRY), _should_retry),
    internals.DECISION: _decided,
    internals.DECISION_IN_CALL: _decided_in_call,
}
