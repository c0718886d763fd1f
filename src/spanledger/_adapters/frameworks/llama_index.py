"""LlamaIndex's agents and workflows."""

import re
from typing import Any

from ..._core import classify
from ..._core.outcome import SUSPENDED, Ending
from ..._patching import Arguments, Keywords, Table
from ..._patching.observers import argument, before
from ..._patching.wrappers import coroutine, function
from ..._runtime.recorder import ToolHandle
from .internals import BEST_GUESS, LLAMA_INDEX, RESULT_TASK, WORKFLOWS
from .runs import NO_TOOLS, BackgroundRun, tool_call, wrap_overrides

_TOOLS = LLAMA_INDEX.target("llama_index.core.tools.types", "AsyncBaseTool.acall", NO_TOOLS)


class _Run(BackgroundRun):
    """A run of one agent, of an `AgentWorkflow` with its handoffs, or of the app's own workflow."""

    awaits_input = False

    def __init__(self, runner: Any, name: object, **options: Any) -> None:
        wrap_overrides(_TOOLS, _CALL_TOOL)
        super().__init__(runner, name, **options)

    def returned(self, handler: Any) -> None:
        self.ends_with(handler if hasattr(handler, "add_done_callback") else RESULT_TASK.read(handler))

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        if type(error).__name__ == "WorkflowRuntimeError" and (
            most := re.match(r"Max iterations of (\d+)", str(error))
        ):
            self.hit_limit(int(most[1]), int(most[1]))
        elif error and self.awaits_input and classify.of_error(error, "app").outcome == "cancelled":
            self.ending = SUSPENDED  # An app pauses a run by saving its context and cancelling it.
        else:
            return error
        return None


class _Tool(ToolHandle):
    """One that waits for a person raises, and is run again when the answer has come."""

    run: _Run | None = None

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self.run and error and classify.of_error(error, "tool") is SUSPENDED:
            self.run.awaits_input = True
        super().end(error, ending)


def _agent(agent: Any, args: Arguments, kwargs: Keywords) -> _Run:
    conversation = getattr(argument(args, kwargs, 2, "memory"), "session_id", None)
    return _Run(agent, getattr(agent, "root_agent", None) or agent.name, conversation=conversation)


def _workflow(workflow: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    """An agent is a workflow too."""
    return None if _Run.is_running(workflow) else _Run(workflow, None, team=True)


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    arguments = {name: value for name, value in kwargs.items() if name != getattr(tool, "ctx_param_name", None)}
    run = _Run.current()
    if (handle := tool_call(tool.metadata.name or type(tool).__name__, None, arguments or args, _Tool)) and run:
        handle.run, run.awaits_input = run, False
    return handle


def _best_guess(run: _Run, _: Any, args: Arguments, kwargs: Keywords) -> None:
    most = kwargs.get("max_iterations") or args[-1]
    run.hit_limit(most, most)


_CALL_TOOL = coroutine(_tool)
PATCHES: Table = {
    LLAMA_INDEX.target("llama_index.core.agent.workflow", "BaseWorkflowAgent.run AgentWorkflow.run"): function(_agent),
    WORKFLOWS.target("workflows.workflow", "Workflow.run"): function(_workflow),
    _TOOLS: _CALL_TOOL,
    **dict.fromkeys(BEST_GUESS, before(_Run.current, _best_guess)),
}
