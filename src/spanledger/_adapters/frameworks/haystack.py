"""Traces Haystack's agents, pipelines and tools. An agent says in its result how it ended, so it is a row."""

import sys
from typing import Any, NoReturn

from ..._core.agents import Endings
from ..._core.errors import STOPPED, SpanledgerError
from ..._core.outcome import Ending
from ..._patching import Arguments, Keywords, Table, async_generator, calls, coroutine, function
from ..._recorder import RunHandle, ToolHandle
from ..._support import Target
from .internals import HAYSTACK
from .packages import NO_TOOLS, NO_TURN
from .runs import RowRun, side_work_in
from .tools import begin_tool_call, override_patches, wrap_overrides

_FIRST_RELEASE = "3.1"  # An earlier agent's result has no `exit_reason`, so inference does better there.
_LIMITS = ["max_agent_steps", "token_budget_exceeded"]


class _AgentRun(RowRun):
    """A run of an agent, which is a step of the pipeline that runs it."""

    def __init__(self, agent: Any) -> None:
        for method, wrapper in _TOOL_PATCHES.items():
            wrap_overrides(method, wrapper)
        _wrap_hooks(agent)

        # Any other reason is that of a spoilt reply, or one for which a hook has stopped the run.
        endings = Endings(
            completed={"exit_reason": ["text", *agent.exit_conditions]},
            iteration_limit={"exit_reason": _LIMITS},
        )
        pipeline = _PipelineRun.current()
        name = pipeline.runner.get_component_name(agent) if pipeline and pipeline.runner else None
        super().__init__(agent, name, endings)

    def returned(self, result: Any) -> None:
        if result.get("exit_reason") == "max_agent_steps":
            self.hit_limit(result.get("step_count"), self.runner.max_agent_steps)
        super().returned(result)


class _PipelineRun(RunHandle):
    """A run of a pipeline."""


class _ToolCall(ToolHandle):
    """A call of a tool. Haystack raises an error of its own from the tool's, and the span names the tool's."""

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if error is not None and type(error).__name__ == "ToolInvocationError":
            error = error.__cause__ or error
        super().end(error, ending)


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _AgentRun:
    return _AgentRun(agent)


def _begin_pipeline(pipeline: Any, args: Arguments, kwargs: Keywords) -> _PipelineRun | None:
    """Begin a turn for a pipeline, unless it is only a part of a tool or of another pipeline."""
    if ToolHandle.current() or _PipelineRun.current():
        return None
    return _PipelineRun(pipeline, None, team=True)


# A hook's model calls, such as a summary or a review, are not the agent's answer.
_begin_hook = side_work_in(_AgentRun)


def _wrap_hooks(agent: Any) -> None:
    """Wrap the classes of an agent's hooks. They follow a protocol, so there is no base class to wrap."""
    for hooks in agent.hooks.values():
        for hook in hooks:
            for name, wrapper in _HOOK_WRAPPERS.items():
                if hasattr(type(hook), name):
                    override_patches.wrap(type(hook), name, wrapper)


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    return begin_tool_call(_ToolCall, tool.name, None, kwargs)


def _invoke(wrapped: Any, tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return _tool_wrapper(wrapped, tool, args, kwargs)
    except SpanledgerError as refusal:
        _raise_as_tool_error(refusal, tool)


async def _invoke_async(wrapped: Any, tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return await _async_tool_wrapper(wrapped, tool, args, kwargs)
    except SpanledgerError as refusal:
        _raise_as_tool_error(refusal, tool)


def _raise_as_tool_error(refusal: SpanledgerError, tool: Any) -> NoReturn:
    """Raise the one kind of error that an agent takes for a tool's result. At any other, it drops the whole round."""
    error_class = sys.modules["haystack.tools.errors"].ToolInvocationError
    raise error_class(STOPPED, tool_name=tool.name) from refusal


def _target(module: str, names: str, lost: str = NO_TURN) -> Target:
    return Target(f"haystack.{module}", names, lost, since=_FIRST_RELEASE, package=HAYSTACK.name)


_tool_wrapper = function(_begin_tool)
_async_tool_wrapper = coroutine(_begin_tool)
_HOOK_WRAPPERS = {"run": function(_begin_hook), "run_async": coroutine(_begin_hook)}
_TOOL_PATCHES = {
    _target("tools.tool", "Tool.invoke", NO_TOOLS): _invoke,
    _target("tools.tool", "Tool.invoke_async", NO_TOOLS): _invoke_async,
}

PATCHES: Table = {
    _target("components.agents.agent", "Agent.run Agent.run_async"): calls(_begin_agent),
    _target("core.pipeline.pipeline", "Pipeline.run"): function(_begin_pipeline),
    # `run_async` and `stream` both read this generator.
    _target("core.pipeline.pipeline", "Pipeline.run_async_generator"): async_generator(_begin_pipeline),
    **_TOOL_PATCHES,
}
