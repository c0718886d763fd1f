"""pydantic-ai. Every way to run an agent goes through `Agent.iter`."""

import inspect
from typing import Any

from ..._core.outcome import ABANDONED, SUSPENDED, Ending
from ..._patching import Arguments, Keywords, Table, argument, async_context_manager
from ..._patching.wrappers import coroutine
from ..._recorder import RunHandle
from ..._support import contained
from .internals import PYDANTIC_AI
from .refusals import raising_last
from .runs import NO_TOOLS, tool_call


class _Run(RunHandle):
    """The `async with` block of `Agent.iter`."""

    _run: Any = None

    def __init__(self, agent: Any, args: Arguments, kwargs: Keywords) -> None:
        super().__init__(agent, agent.name)

    def yielded(self, run: Any) -> bool:
        self._run = run
        self.join_conversation(getattr(run, "conversation_id", None))
        return False

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        run, self._run = self._run, None
        if error is None and run.result is None:
            ending = ABANDONED
        elif error is None and type(run.result.output).__name__ == "DeferredToolRequests":
            ending = SUSPENDED
        super().end(error, ending)


_traced = async_context_manager(_Run)


def _iter(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    with contained("name an agent"):
        if agent.name is None and kwargs.get("infer_name", True):
            agent.name, kwargs = _variable_of(agent), {**kwargs, "infer_name": False}
    return _traced(wrapped, agent, args, kwargs)


def _variable_of(agent: object) -> str | None:
    """pydantic-ai names an agent for the variable that its caller holds it in. It would take us for the caller."""
    frame = inspect.currentframe()
    while frame and (
        str(frame.f_globals.get("__name__")).startswith(("spanledger.", "wrapt.", "contextlib"))
        or frame.f_locals.get("self") is agent
    ):
        frame = frame.f_back
    scopes = (frame.f_locals, frame.f_globals) if frame else ()
    return next((name for scope in scopes for name, value in list(scope.items()) if value is agent), None)


def _tool(_: Any, args: Arguments, kwargs: Keywords) -> Any:
    validated = argument(args, kwargs, 0, "validated")
    if validated.tool is not None and validated.tool.tool_def.kind == "output":
        return None
    call = validated.call
    return tool_call(call.tool_name, call.tool_call_id, call.args, is_apps_name=validated.tool is not None)


_RUN_TOOL = raising_last(coroutine(_tool))
PATCHES: Table = {
    PYDANTIC_AI.target("pydantic_ai.agent", "Agent.iter"): _iter,
    PYDANTIC_AI.target("pydantic_ai.tool_manager", "ToolManager.execute_tool_call", NO_TOOLS): _RUN_TOOL,
}
