"""Traces LlamaIndex's agents, workflows and tools, and keeps a refused run's work in its memory."""

import re
import sys
from contextlib import suppress
from typing import Any

from ..._core import classify
from ..._core.errors import SpanledgerError
from ..._core.outcome import SUSPENDED, Ending
from ..._patching import Arguments, Keywords, Table, argument, before, coroutine, function
from ..._recorder import RunHandle, ToolHandle, is_refusal
from ..._support import contained
from .internals import (
    AGENT_EARLY_STOP,
    FLUSH_MEMORY,
    LLAMA_INDEX,
    LLAMA_INDEX_WORKFLOWS,
    RESULT_TASK,
    WORKFLOW_EARLY_STOP,
)
from .packages import NO_TOOLS, WORK_DROPPED
from .runs import BackgroundRun
from .tools import begin_tool_call, wrap_overrides

_TOOL_METHOD = LLAMA_INDEX.target("llama_index.core.tools.types", "AsyncBaseTool.acall", NO_TOOLS)


class _LlamaIndexRun(BackgroundRun):
    """A run of one agent, of an `AgentWorkflow` with its handoffs, or of the app's own workflow."""

    awaits_input = False  # whether a tool has stopped to wait for a person, and no tool has begun since

    def __init__(self, runner: Any, name: object, *, team: bool = False, conversation: object = None) -> None:
        wrap_overrides(_TOOL_METHOD, _tool_wrapper)
        super().__init__(runner, name, team=team, conversation=conversation)

    def returned(self, handler: Any) -> None:
        if hasattr(handler, "add_done_callback"):  # The handler is itself a future.
            self.ends_with(handler)
        else:
            self.ends_with(RESULT_TASK.read(handler))

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        if type(error).__name__ == "WorkflowRuntimeError":
            limit_match = re.match(r"Max iterations of (\d+)", str(error))
            if limit_match:
                limit = int(limit_match[1])
                self.hit_limit(limit, limit)
                return None

        if error and self.awaits_input and classify.of_error(error, "app").outcome == "cancelled":
            self.ending = SUSPENDED  # An app pauses a run by saving its context and cancelling it.
            return None
        return error


class _LlamaIndexToolCall(ToolHandle):
    """A call of a LlamaIndex tool. A tool that waits for a person raises, and is run again when the answer has come."""

    run: _LlamaIndexRun | None = None

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self.run and error and classify.of_error(error, "tool") is SUSPENDED:
            self.run.awaits_input = True
        super().end(error, ending)


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _LlamaIndexRun:
    memory = argument(args, kwargs, 2, "memory")
    conversation = getattr(memory, "session_id", None)
    name = getattr(agent, "root_agent", None) or agent.name  # An `AgentWorkflow` goes by the name of its root agent.
    return _LlamaIndexRun(agent, name, conversation=conversation)


def _begin_workflow(workflow: Any, args: Arguments, kwargs: Keywords) -> _LlamaIndexRun | None:
    if RunHandle.is_running(workflow):  # An agent is a workflow too, and its run has begun already.
        return None
    return _LlamaIndexRun(workflow, None, team=True)


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> _LlamaIndexToolCall | None:
    context_parameter = getattr(tool, "ctx_param_name", None)
    named_arguments = {key: value for key, value in kwargs.items() if key != context_parameter}
    name = tool.metadata.name or type(tool).__name__

    run = _LlamaIndexRun.current()
    handle = begin_tool_call(_LlamaIndexToolCall, name, None, named_arguments or args)
    if handle and run:
        handle.run = run
        run.awaits_input = False
    return handle


def _report_limit(run: _LlamaIndexRun, _: Any, args: Arguments, kwargs: Keywords) -> None:
    """Report that an agent is out of iterations. LlamaIndex goes on to ask the model for its best guess."""
    limit = kwargs.get("max_iterations") or args[-1]
    run.hit_limit(limit, limit)


async def _take_step(wrapped: Any, agent: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run an agent's step, and if the step is refused, save the run's tool calls and results to the agent's memory.

    The agent does that by itself only when it has answered.
    """
    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if is_refusal(error):
            # The memory may call a model, and be refused too.
            with contained("save a refused run's work"), suppress(SpanledgerError):
                context = argument(args, kwargs, 0, "ctx")
                memory = argument(args, kwargs, 3, "memory")
                await agent.finalize(context, None, memory)
        raise


async def _flush_memory(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Let a memory archive its oldest messages, and put them back if the model call that takes them in is refused."""
    messages = None
    with contained("keep a memory's messages"):
        active_status = sys.modules[FLUSH_MEMORY.module].MessageStatus.ACTIVE
        if memory.memory_blocks:
            messages = await memory.aget_all(active_status)

    try:
        return await wrapped(*args, **kwargs)
    except Exception as error:
        if messages and is_refusal(error):
            with contained("keep a memory's messages"):
                await memory.sql_store.delete_messages(memory.session_id, active_status)
                await memory.sql_store.add_messages(memory.session_id, messages, active_status)
        raise


_AGENT_MODULE = "llama_index.core.agent.workflow"
_tool_wrapper = coroutine(_begin_tool)
_limit_wrapper = before(_LlamaIndexRun.current, _report_limit)

PATCHES: Table = {
    LLAMA_INDEX.target(_AGENT_MODULE, "BaseWorkflowAgent.run AgentWorkflow.run"): function(_begin_agent),
    LLAMA_INDEX_WORKFLOWS.target("workflows.workflow", "Workflow.run"): function(_begin_workflow),
    _TOOL_METHOD: _tool_wrapper,
    LLAMA_INDEX.target(_AGENT_MODULE, "FunctionAgent.take_step CodeActAgent.take_step", WORK_DROPPED): _take_step,
    FLUSH_MEMORY: _flush_memory,
    AGENT_EARLY_STOP: _limit_wrapper,
    WORKFLOW_EARLY_STOP: _limit_wrapper,
}
