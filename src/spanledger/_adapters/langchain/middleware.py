"""Agent middleware that ends a run quietly, or that would retry a refusal."""

from __future__ import annotations

from typing import Any

from ..._core import outcome
from ..._core.errors import BudgetExhausted, UsageMissing
from ..._core.faults import contained
from ..._runtime import tree
from ..._runtime.patches import Patch
from ..._runtime.wrapping import Arguments, Keywords, Wrapper
from .messages import argument

_COUNTS = ("thread_count", "run_count", "thread_limit", "run_limit")


def _limit_reached(dimension: str) -> Wrapper:
    def wrapper(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
        with contained("read an outcome"):
            thread, run, thread_limit, run_limit = (argument(args, kwargs, *place) for place in enumerate(_COUNTS))
            used, limit = (run, run_limit) if run_limit is not None and run >= run_limit else (thread, thread_limit)
            if (parent := tree.here().parent) and parent.turn and limit is not None:
                parent.turn.hit_limit(min(used, limit), limit, dimension)
        return wrapped(*args, **kwargs)

    return wrapper


def _should_retry(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A refusal would only be refused again, and then be turned into the agent's answer."""
    causes = outcome.causes(argument(args, kwargs, 0, "exc"))
    return not any(isinstance(cause, BudgetExhausted | UsageMissing) for cause in causes) and wrapped(*args, **kwargs)


_PACKAGE = "langchain.agents.middleware"

PATCHES = [
    # A graph binds its middleware's hooks when it is built, but these are looked up each time that a limit ends a run.
    Patch(f"{_PACKAGE}.model_call_limit", "_build_limit_exceeded_message", _limit_reached("model_calls")),
    Patch(
        f"{_PACKAGE}.tool_call_limit", "_build_final_ai_message_content", _limit_reached("tool_calls"), optional=True
    ),
    Patch(f"{_PACKAGE}.model_retry", "should_retry_exception", _should_retry, optional=True),
    Patch(f"{_PACKAGE}.tool_retry", "should_retry_exception", _should_retry, optional=True),
]
