"""Traces the agents and tools of smolagents."""

from typing import Any

from ..._core.errors import STOPPED
from ..._core.outcome import Ending, cancelled
from ..._patching import Arguments, Keywords, Table, argument, function, generator
from ..._recorder import RunHandle, ToolHandle, is_refusal
from .internals import SMOLAGENTS
from .packages import NO_TOOLS, WORK_DROPPED
from .tools import begin_tool_call

_ANSWER_TOOL = "final_answer"  # An agent gives its answer by calling this tool.


class _SmolagentsRun(RunHandle):
    """A run of an agent that calls tools, or of an agent that writes code."""

    def yielded(self, step: object) -> bool:
        return type(step).__name__ == "FinalAnswerStep"

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        agent = self.runner  # It is None if the run has ended already.
        if agent:
            last_step = next(reversed(agent.memory.steps), None)
            step_error = getattr(last_step, "error", None)
            if type(step_error).__name__ == "AgentMaxStepsError":
                steps = agent.step_number - 1
                self.hit_limit(steps, steps)
            elif agent.interrupt_switch and type(error).__name__ == "AgentError":
                error = None
                ending = cancelled("agent_interrupted")
        super().end(error, ending)


def _begin_run(agent: Any, args: Arguments, kwargs: Keywords) -> _SmolagentsRun:
    return _SmolagentsRun(agent, agent.name)


_run_wrapper = function(_begin_run)
_streamed_run_wrapper = generator(_begin_run)


def _run(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Trace a run with the wrapper that fits its `stream` argument."""
    if not argument(args, kwargs, 1, "stream"):
        return _run_wrapper(wrapped, agent, args, kwargs)

    # With `stream`, the method prepares the agent at once and returns a generator that does the work.
    steps = wrapped(*args, **kwargs)
    return _streamed_run_wrapper(lambda: steps, agent, (), {})


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    """Begin a call of a tool, or of a managed agent, which is called in the same way."""
    if tool.name == _ANSWER_TOOL:
        return None
    named_arguments = {key: value for key, value in kwargs.items() if key != "sanitize_inputs_outputs"}
    arguments = [*args, named_arguments] if args else named_arguments
    name = tool.name or type(tool).__name__
    return begin_tool_call(ToolHandle, name, None, arguments)


def _execute_tool_call(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run a tool, and turn a refusal into the tool's result.

    An agent would go on after the exception anyway, but would forget the results of the tools beside this one.
    """
    try:
        return wrapped(*args, **kwargs)
    except Exception as error:
        tool_name = argument(args, kwargs, 0, "tool_name")
        if tool_name != _ANSWER_TOOL and is_refusal(error):
            return STOPPED
        raise


PATCHES: Table = {
    SMOLAGENTS.target("smolagents.agents", "ToolCallingAgent.execute_tool_call", WORK_DROPPED): _execute_tool_call,
    SMOLAGENTS.target("smolagents.agents", "MultiStepAgent.run"): _run,
    SMOLAGENTS.target("smolagents.agents", "MultiStepAgent.__call__", NO_TOOLS): function(_begin_tool),
    SMOLAGENTS.target("smolagents.tools", "Tool.__call__", NO_TOOLS): function(_begin_tool),
}
