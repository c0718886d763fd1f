"""smolagents."""

from typing import Any

from ..._core.errors import STOPPED
from ..._core.outcome import Ending, cancelled
from ..._patching import Arguments, Keywords, Table, argument
from ..._patching.wrappers import function, generator
from ..._recorder import RunHandle, is_refusal
from .internals import SMOLAGENTS
from .runs import FORGOTTEN, NO_TOOLS, tool_call


class _Run(RunHandle):
    """A run of an agent that calls tools, or of one that writes code."""

    def __init__(self, agent: Any, args: Arguments, kwargs: Keywords) -> None:
        super().__init__(agent, agent.name)

    def yielded(self, step: object) -> bool:
        return type(step).__name__ == "FinalAnswerStep"

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if agent := self.runner:
            last = next(reversed(agent.memory.steps), None)
            if type(getattr(last, "error", None)).__name__ == "AgentMaxStepsError":
                self.hit_limit(agent.step_number - 1, agent.step_number - 1)
            elif agent.interrupt_switch and type(error).__name__ == "AgentError":
                error, ending = None, cancelled("agent_interrupted")
        super().end(error, ending)


_whole, _streamed = function(_Run), generator(_Run)


def _run(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """With `stream`, it prepares the agent at once and returns a generator that does the work."""
    if not argument(args, kwargs, 1, "stream"):
        return _whole(wrapped, agent, args, kwargs)
    steps = wrapped(*args, **kwargs)
    return _streamed(lambda: steps, agent, (), {})


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A managed agent is called as a tool is."""
    if tool.name == "final_answer":
        return None
    named = {name: value for name, value in kwargs.items() if name != "sanitize_inputs_outputs"}
    return tool_call(tool.name or type(tool).__name__, None, [*args, named] if args else named)


def _execute(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """An agent goes on after a tool's exception, but forgets the results of the tools beside it."""
    try:
        return wrapped(*args, **kwargs)
    except Exception as error:
        if argument(args, kwargs, 0, "tool_name") != "final_answer" and is_refusal(error):
            return STOPPED
        raise


PATCHES: Table = {
    SMOLAGENTS.target("smolagents.agents", "ToolCallingAgent.execute_tool_call", FORGOTTEN): _execute,
    SMOLAGENTS.target("smolagents.agents", "MultiStepAgent.run"): _run,
    SMOLAGENTS.target("smolagents.agents", "MultiStepAgent.__call__", NO_TOOLS): function(_tool),
    SMOLAGENTS.target("smolagents.tools", "Tool.__call__", NO_TOOLS): function(_tool),
}
