"""Leaves a conversation fit to go on after a refusal.

Providers reject a history in which a tool call has no result. A `ToolNode` that raises leaves one in the checkpoint,
and loses the results of the tools beside it. So its step is allowed to finish, and the graph raises after that.
"""

import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from opentelemetry.context import create_key, get_value

from ..._core.errors import STOPPED
from ..._patching import Arguments, Keywords, Wrapper, argument
from ..._recorder import is_refusal
from ..._support import contained

POSTPONED = create_key("spanledger.postponed_refusal")
"""The `PostponedRefusal` of the nearest graph's run."""

_ANSWERING = contained("answer a refused tool call")


class PostponedRefusal:
    """The refusal that one run of a graph is to raise, once its current step has been saved."""

    open = True  # until the run ends
    error: Exception | None = None

    def take(self) -> Exception | None:
        error = self.error
        self.error = None
        return error


def answering(request: tuple[Wrapper, Wrapper]) -> tuple[Wrapper, Wrapper]:
    """Extend the wrappers of a `ToolNode`'s call, so that a refused call has a result."""

    def run(wrapped: Any, node: Any, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return request[0](wrapped, node, args, kwargs)
        except Exception as error:
            answer = _postpone(error, argument(args, kwargs, 0, "call"))
            if answer is None:
                raise
            return answer

    async def run_async(wrapped: Any, node: Any, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return await request[1](wrapped, node, args, kwargs)
        except Exception as error:
            answer = _postpone(error, argument(args, kwargs, 0, "call"))
            if answer is None:
                raise
            return answer

    return run, run_async


def _postpone(error: Exception, call: Any) -> object:
    """Return the result for a call that a refusal has stopped, or None if the error is to be raised at once."""
    with _ANSWERING:
        postponed = get_value(POSTPONED)
        if isinstance(postponed, PostponedRefusal) and postponed.open and is_refusal(error):
            answer = stopped_message(call["id"], call["name"])
            postponed.error = postponed.error or error
            return answer
    return None


def stopped_message(call_id: str | None, name: str) -> object:
    kind = sys.modules["langchain_core.messages"].ToolMessage
    return kind(STOPPED, tool_call_id=call_id, name=name, status="error")


def raising(tick: Wrapper) -> tuple[Wrapper, Wrapper]:
    """Extend the wrapper of a graph's step, so that a postponed refusal is raised in place of the next one."""

    def stop(error: Exception) -> Iterator[None]:
        yield  # The graph now streams what the last step wrote.
        raise error

    async def stop_async(error: Exception) -> AsyncIterator[None]:
        yield
        raise error

    def extended(stop_with: Any) -> Wrapper:
        def wrapper(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
            postponed = get_value(POSTPONED)
            if isinstance(postponed, PostponedRefusal) and postponed.error:
                return stop_with(postponed.take())
            return tick(wrapped, runner, args, kwargs)

        return wrapper

    return extended(stop), extended(stop_async)
