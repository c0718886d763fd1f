"""Postpones a refusal in a `ToolNode`, so that the conversation can go on afterwards.

Providers reject a history in which a tool call has no result. A `ToolNode` that raises leaves such a call in the
checkpoint, and loses the results of the tools beside it. So we give the refused call a result and let the step finish,
and the graph raises the refusal after that.
"""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from opentelemetry.context import create_key, get_value

from ..._core.errors import STOPPED
from ..._patching import Arguments, Keywords, Wrapper, argument
from ..._recorder import is_refusal
from ..._support import contained

POSTPONED_REFUSAL_KEY = create_key("spanledger.postponed_refusal")
"""The context key of the `PostponedRefusal` that belongs to the nearest graph's run."""

_ANSWERING = contained("answer a refused tool call")


class PostponedRefusal:
    """A place for the refusal that one run of a graph is to raise, once its current step has been saved."""

    open = True
    error: Exception | None = None

    def close(self) -> None:
        """Record that the run has ended, so that a later refusal is raised at once."""
        self.open = False

    def take(self) -> Exception | None:
        """Return the refusal, if there is one, and forget it."""
        error = self.error
        self.error = None
        return error


def answer_refused_calls(wrappers: tuple[Wrapper, Wrapper]) -> tuple[Wrapper, Wrapper]:
    """Extend the sync and async wrappers of a `ToolNode`'s call, so that a refused call has a result."""
    run_call, run_call_async = wrappers

    def wrapper(wrapped: Any, node: Any, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return run_call(wrapped, node, args, kwargs)
        except Exception as error:
            answer = _postpone(error, argument(args, kwargs, 0, "call"))
            if answer is None:
                raise
            return answer

    async def wrapper_async(wrapped: Any, node: Any, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return await run_call_async(wrapped, node, args, kwargs)
        except Exception as error:
            answer = _postpone(error, argument(args, kwargs, 0, "call"))
            if answer is None:
                raise
            return answer

    return wrapper, wrapper_async


def _postpone(error: Exception, call: Any) -> object:
    """Postpone a refusal, and return the result for its call. Return None if the error is to be raised at once."""
    with _ANSWERING:
        postponed = get_value(POSTPONED_REFUSAL_KEY)
        if isinstance(postponed, PostponedRefusal) and postponed.open and is_refusal(error):
            answer = stopped_message(call["id"], call["name"])
            if not postponed.error:  # The step's first refusal is the one to raise.
                postponed.error = error
            return answer
    return None


def stopped_message(call_id: str | None, name: str) -> object:
    """Return the `ToolMessage` that tells the model that a tool call was stopped."""
    message_class = sys.modules["langchain_core.messages"].ToolMessage
    return message_class(STOPPED, tool_call_id=call_id, name=name, status="error")


def raise_postponed_refusal(run_step: Wrapper) -> tuple[Wrapper, Wrapper]:
    """Extend the wrapper of a graph's step, so that a postponed refusal is raised in place of the next step.

    Return the wrappers for the sync and the async method, both of which return an iterator.
    """

    def build_wrapper(failing_step: Callable[[Any], object]) -> Wrapper:
        def wrapper(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
            postponed = get_value(POSTPONED_REFUSAL_KEY)
            if isinstance(postponed, PostponedRefusal) and postponed.error:
                return failing_step(postponed.take())
            return run_step(wrapped, runner, args, kwargs)

        return wrapper

    return build_wrapper(_failing_step), build_wrapper(_failing_step_async)


def _failing_step(error: Exception) -> Iterator[None]:
    yield  # This lets the graph stream what the last step wrote.
    raise error


async def _failing_step_async(error: Exception) -> AsyncIterator[None]:
    yield
    raise error
