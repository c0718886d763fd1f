"""Traces CrewAI's crews, flows, agents and tools."""

import sys
from typing import Any

from ..._core.outcome import SUSPENDED
from ..._patching import Arguments, Keywords, Table, argument, before, calls, coroutine, function
from ..._recorder import RunHandle, StepHandle, ToolHandle
from ..._support.event_loops import current_task
from ..formats.json_values import as_dict
from .internals import CREWAI, role_of
from .packages import NO_LIMIT, NO_TOOLS
from .tools import begin_tool_call, wrap_overrides


class _CrewAIRun(RunHandle):
    """A kickoff of a crew, a flow or an agent, or an agent's work on one task with its retries."""

    def __init__(self, runner: Any, name: object, *, team: bool = False, conversation: object = None) -> None:
        for method, wrapper in _BASE_TOOL_PATCHES.items():
            wrap_overrides(method, wrapper)
        super().__init__(runner, name, team=team, conversation=conversation)

    def returned(self, result: object) -> None:
        if type(result).__name__ == "HumanFeedbackPending":
            self.ending = SUSPENDED


def _begin_crew(crew: Any, args: Arguments, kwargs: Keywords) -> _CrewAIRun | None:
    # A streaming crew calls this method again, with `stream` off, once the app reads the stream.
    if getattr(crew, "stream", False):
        return None

    name = crew.name
    if name in (None, "crew") and len(crew.agents) == 1:
        name = role_of(crew.agents[0])
    return _CrewAIRun(crew, name, team=True)


def _begin_flow(flow: Any, args: Arguments, kwargs: Keywords) -> _CrewAIRun | StepHandle | None:
    """Begin a run for one of the app's flows. CrewAI builds its memory and an agent's loop from flows too."""
    module = type(flow).__module__
    if module.startswith("crewai.memory."):
        return StepHandle(None, side=True)  # The memory gets no span, and its model calls are side calls.
    if getattr(flow, "stream", False) or module.startswith("crewai.agent") or RunHandle.is_running(flow):
        return None

    inputs = as_dict(argument(args, kwargs, 0, "inputs"))
    return _CrewAIRun(flow, flow.name, team=True, conversation=inputs.get("id"))


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _CrewAIRun | None:
    if RunHandle.is_running(agent):
        return None
    return _CrewAIRun(agent, role_of(agent))


def _begin_sync_kickoff(agent: Any, args: Arguments, kwargs: Keywords) -> _CrewAIRun | None:
    if current_task():  # In an event loop, `kickoff` only returns the coroutine of `kickoff_async`.
        return None
    return _begin_agent(agent, args, kwargs)


def _report_limit(run: RunHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    """Report that an agent is out of iterations. CrewAI goes on to ask the model for its best guess."""
    agent = run.runner
    limit = getattr(agent, "max_iter", None) or getattr(agent, "max_iterations", None)
    run.hit_limit(limit, limit)


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    # The model knows the tool by its sanitised name.
    name = sys.modules["crewai.utilities.string_utils"].sanitize_tool_name(tool.name)
    arguments = kwargs or args
    if "config" in kwargs:  # A structured tool is called with `input` and `config`.
        arguments = kwargs.get("input", kwargs)
    return begin_tool_call(ToolHandle, name, None, arguments)


_BASE_TOOL_PATCHES = {
    CREWAI.target("crewai.tools.base_tool", "BaseTool.run", NO_TOOLS): function(_begin_tool),
    CREWAI.target("crewai.tools.base_tool", "BaseTool.arun", NO_TOOLS): coroutine(_begin_tool),
}
_STRUCTURED_TOOL = CREWAI.target(
    "crewai.tools.structured_tool", "CrewStructuredTool.invoke CrewStructuredTool.ainvoke", NO_TOOLS
)
_kickoff_wrappers = (function(_begin_sync_kickoff), coroutine(_begin_agent))
_limit_wrapper = before(RunHandle.current, _report_limit)

PATCHES: Table = {
    CREWAI.target("crewai.crew", "Crew.kickoff Crew.akickoff"): calls(_begin_crew),
    CREWAI.target("crewai.flow.runtime", "Flow.kickoff_async Flow.resume_async"): coroutine(_begin_flow),
    CREWAI.target("crewai.agent.core", "Agent.execute_task Agent.aexecute_task"): calls(_begin_agent),
    CREWAI.target("crewai.agent.core", "Agent.kickoff Agent.kickoff_async"): _kickoff_wrappers,
    CREWAI.target("crewai.lite_agent", "LiteAgent.kickoff"): function(_begin_agent),
    _STRUCTURED_TOOL: calls(_begin_tool),
    **_BASE_TOOL_PATCHES,
    CREWAI.target("crewai.agents.agent_executor", "handle_max_iterations_exceeded", NO_LIMIT): _limit_wrapper,
    CREWAI.target("crewai.lite_agent", "handle_max_iterations_exceeded", NO_LIMIT): _limit_wrapper,
}
