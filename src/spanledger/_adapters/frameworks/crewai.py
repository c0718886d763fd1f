"""CrewAI's crews, flows and agents."""

import sys
from typing import Any

from ..._core.outcome import SUSPENDED
from ..._patching import Arguments, Keywords, Table, argument, before, calls
from ..._patching.wrappers import coroutine, function
from ..._recorder import RunHandle, StepHandle
from ..._support.event_loops import current_task
from ..formats.json_values import as_dict
from .internals import CREWAI, role_of
from .runs import NO_LIMIT, NO_TOOLS, tool_call, wrap_overrides


class _Run(RunHandle):
    """A kickoff, or an agent's work on one task with its retries."""

    def __init__(self, runner: Any, name: object, **options: Any) -> None:
        for method, wrapper in _TOOLS.items():
            wrap_overrides(method, wrapper)
        super().__init__(runner, name, **options)

    def returned(self, result: object) -> None:
        if type(result).__name__ == "HumanFeedbackPending":
            self.ending = SUSPENDED


def _crew(crew: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    if getattr(crew, "stream", False):  # It calls itself again, without that, once the app reads the stream.
        return None
    lone = crew.name in (None, "crew") and len(crew.agents) == 1
    return _Run(crew, role_of(crew.agents[0]) if lone else crew.name, team=True)


def _flow(flow: Any, args: Arguments, kwargs: Keywords) -> _Run | StepHandle | None:
    """CrewAI builds an agent's loop and its memory from flows too."""
    if (module := type(flow).__module__).startswith("crewai.memory."):
        return StepHandle(None, side=True)
    if getattr(flow, "stream", False) or module.startswith("crewai.agent") or _Run.is_running(flow):
        return None
    return _Run(flow, flow.name, team=True, conversation=as_dict(argument(args, kwargs, 0, "inputs")).get("id"))


def _agent(agent: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    return None if _Run.is_running(agent) else _Run(agent, role_of(agent))


def _kickoff(agent: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    """In an event loop it only returns the coroutine of `kickoff_async`."""
    return None if current_task() else _agent(agent, args, kwargs)


def _best_guess(run: RunHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    most = getattr(run.runner, "max_iter", None) or getattr(run.runner, "max_iterations", None)
    run.hit_limit(most, most)


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    """By the name that the model knows it by."""
    name = sys.modules["crewai.utilities.string_utils"].sanitize_tool_name(tool.name)
    return tool_call(name, None, kwargs.get("input", kwargs) if "config" in kwargs else kwargs or args)


_TOOLS = {
    CREWAI.target("crewai.tools.base_tool", "BaseTool.run", NO_TOOLS): function(_tool),
    CREWAI.target("crewai.tools.base_tool", "BaseTool.arun", NO_TOOLS): coroutine(_tool),
}
_STRUCTURED, _AT_LIMIT = "CrewStructuredTool.invoke CrewStructuredTool.ainvoke", "handle_max_iterations_exceeded"
PATCHES: Table = {
    CREWAI.target("crewai.crew", "Crew.kickoff Crew.akickoff"): calls(_crew),
    CREWAI.target("crewai.flow.runtime", "Flow.kickoff_async Flow.resume_async"): coroutine(_flow),
    CREWAI.target("crewai.agent.core", "Agent.execute_task Agent.aexecute_task"): calls(_agent),
    CREWAI.target("crewai.agent.core", "Agent.kickoff Agent.kickoff_async"): (function(_kickoff), coroutine(_agent)),
    CREWAI.target("crewai.lite_agent", "LiteAgent.kickoff"): function(_agent),
    CREWAI.target("crewai.tools.structured_tool", _STRUCTURED, NO_TOOLS): calls(_tool),
    **_TOOLS,
    **{
        CREWAI.target(module, _AT_LIMIT, NO_LIMIT): before(RunHandle.current, _best_guess)
        for module in ("crewai.agents.agent_executor", "crewai.lite_agent")
    },
}
