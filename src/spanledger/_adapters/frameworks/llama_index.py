"""LlamaIndex's agents and workflows."""

import re
import sys
from contextlib import suppress
from typing import Any

from ..._core import classify
from ..._core.errors import SpanledgerError
from ..._core.outcome import SUSPENDED, Ending
from ..._patching import Arguments, Keywords, Table, argument, before
from ..._patching.wrappers import coroutine, function
from ..._recorder import ToolHandle, is_refusal
from ..._support import contained
from .internals import BEST_GUESS, FLUSH_MEMORY, LLAMA_INDEX, RESULT_TASK, WORKFLOWS
from .runs import FORGOTTEN, NO_TOOLS, BackgroundRun, tool_call, wrap_overrides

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


async def _take_step(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """An agent moves its tools' calls and results into its memory only when it has answered."""
    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if is_refusal(error):
            with contained("save a refused run's work"), suppress(SpanledgerError):  # The memory may call a model too.
                await agent.finalize(argument(args, kwargs, 0, "ctx"), None, argument(args, kwargs, 3, "memory"))
        raise


async def _flush(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Put back the messages that a memory has archived, if one of its blocks is refused the call that takes them in."""
    messages = None
    with contained("keep a memory's messages"):
        active = sys.modules[FLUSH_MEMORY.module].MessageStatus.ACTIVE
        if memory.memory_blocks:
            messages = await memory.aget_all(active)
    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if messages and is_refusal(error):
            with contained("keep a memory's messages"):
                await memory.sql_store.delete_messages(memory.session_id, active)
                await memory.sql_store.add_messages(memory.session_id, messages, active)
        raise


_TAKE_STEP = "FunctionAgent.take_step CodeActAgent.take_step"
_CALL_TOOL = coroutine(_tool)
PATCHES: Table = {
    LLAMA_INDEX.target("llama_index.core.agent.workflow", "BaseWorkflowAgent.run AgentWorkflow.run"): function(_agent),
    WORKFLOWS.target("workflows.workflow", "Workflow.run"): function(_workflow),
    _TOOLS: _CALL_TOOL,
    LLAMA_INDEX.target("llama_index.core.agent.workflow", _TAKE_STEP, FORGOTTEN): _take_step,
    FLUSH_MEMORY: _flush,
    **dict.fromkeys(BEST_GUESS, before(_Run.current, _best_guess)),
}
