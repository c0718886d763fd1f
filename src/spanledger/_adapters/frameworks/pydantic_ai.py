"""Traces pydantic-ai's agents and tools. Every way to run an agent goes through `Agent.iter`."""

import inspect
from types import FrameType
from typing import Any

from ..._core.outcome import ABANDONED, SUSPENDED, Ending
from ..._patching import Arguments, Keywords, Table, argument, async_context_manager, coroutine
from ..._recorder import RunHandle, ToolHandle
from ..._support import contained
from .internals import PYDANTIC_AI
from .packages import NO_TOOLS
from .refusals import raise_refusal_last
from .tools import begin_tool_call

_WRAPPER_MODULES = ("spanledger.", "wrapt.", "contextlib")


class _PydanticAIRun(RunHandle):
    """A run that lasts for the `async with` block of `Agent.iter`."""

    _agent_run: Any = None  # the `AgentRun` that the block binds

    def yielded(self, agent_run: Any) -> bool:
        self._agent_run = agent_run
        self.join_conversation(getattr(agent_run, "conversation_id", None))
        return False

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        agent_run = self._agent_run
        self._agent_run = None
        if error is None:
            if agent_run.result is None:
                ending = ABANDONED
            elif type(agent_run.result.output).__name__ == "DeferredToolRequests":
                ending = SUSPENDED
        super().end(error, ending)


def _begin_run(agent: Any, args: Arguments, kwargs: Keywords) -> _PydanticAIRun:
    return _PydanticAIRun(agent, agent.name)


_run_wrapper = async_context_manager(_begin_run)


def _iter(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Name an agent that has no name, and trace its run.

    pydantic-ai names such an agent for the variable that its caller holds it in. It would take our wrapper for the
    caller, so we find the name ourselves.
    """
    with contained("name an agent"):
        if agent.name is None and kwargs.get("infer_name", True):
            agent.name = _variable_name_of(agent)
            kwargs = {**kwargs, "infer_name": False}
    return _run_wrapper(wrapped, agent, args, kwargs)


def _variable_name_of(agent: object) -> str | None:
    """Return the name of a local or global variable in which the agent's caller holds it, or None."""
    frame = _frame_of_caller(agent)
    if frame is None:
        return None
    for scope in (frame.f_locals, frame.f_globals):
        for name, value in list(scope.items()):
            if value is agent:
                return name
    return None


def _frame_of_caller(agent: object) -> FrameType | None:
    """Return the innermost frame that belongs to neither a wrapper nor one of the agent's own methods."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(_WRAPPER_MODULES) and frame.f_locals.get("self") is not agent:
            return frame
        frame = frame.f_back
    return None


def _begin_tool(_: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    validated = argument(args, kwargs, 0, "validated")
    is_known = validated.tool is not None
    if is_known and validated.tool.tool_def.kind == "output":  # Such a tool only carries the structured output.
        return None
    call = validated.call
    return begin_tool_call(ToolHandle, call.tool_name, call.tool_call_id, call.args, is_apps_name=is_known)


_tool_wrapper = raise_refusal_last(coroutine(_begin_tool))

PATCHES: Table = {
    PYDANTIC_AI.target("pydantic_ai.agent", "Agent.iter"): _iter,
    PYDANTIC_AI.target("pydantic_ai.tool_manager", "ToolManager.execute_tool_call", NO_TOOLS): _tool_wrapper,
}
