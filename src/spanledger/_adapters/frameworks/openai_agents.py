"""The OpenAI Agents SDK."""

import sys
from typing import Any

from ..._core.errors import STOPPED
from ..._core.outcome import SUSPENDED, cancelled, failed
from ..._patching import Arguments, Keywords, Table, argument, before, calls
from ..._patching.wrappers import coroutine, function
from ..._recorder import ToolHandle, is_refusal
from ..._support import contained
from ..._support.targets import owner_of, warn_gone
from .internals import INVOKE_TOOL, OPENAI_AGENTS, tool_error_record
from .runs import BackgroundRun, tool_call

_RUN_TASK = OPENAI_AGENTS.target("agents.result", "RunResultStreaming.run_loop_task")


class _Run(BackgroundRun):
    """A run of `Runner`, with its handoffs."""

    _streamed: Any = None

    def __init__(self, _: Any, args: Arguments, kwargs: Keywords) -> None:
        agent, self._max_turns = argument(args, kwargs, 0, "starting_agent"), kwargs.get("max_turns")
        config = kwargs.get("run_config")
        group = config.get("group_id") if isinstance(config, dict) else getattr(config, "group_id", None)
        conversation = kwargs.get("conversation_id") or _session_id(kwargs.get("session")) or group
        if (handlers := kwargs.get("error_handlers")) and (best_guess := handlers.get("max_turns")):
            kwargs["error_handlers"] = {**handlers, "max_turns": lambda data: self._out_of_turns(best_guess, data)}
        super().__init__(agent, getattr(agent, "name", None), conversation=conversation)

    def returned(self, result: Any) -> None:
        if task := getattr(result, "run_loop_task", None):
            self._streamed = result
            self.ends_with(task)
        elif getattr(result, "interruptions", None):
            self.ending = SUSPENDED

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        """A streamed run leaves it to the reader of its events to raise for a limit or a guardrail."""
        result, self._streamed = self._streamed, None
        if any(checked.output.tripwire_triggered for checked in result.input_guardrail_results):
            self.ending, error = failed("agents.exceptions.InputGuardrailTripwireTriggered", "app"), None
        elif result.max_turns is not None and result.current_turn > result.max_turns:
            self.hit_limit(result.max_turns, result.max_turns)
        elif getattr(result, "interruptions", None):
            self.ending = SUSPENDED
        elif result.final_output is None and result.current_agent.output_type in (None, str):
            self.ending = cancelled("run_cancelled")
        return error

    def _out_of_turns(self, best_guess: Any, data: object) -> Any:
        self.hit_limit(self._max_turns, self._max_turns)
        return best_guess(data)


class _Tool(ToolHandle):
    """The SDK puts a result in a record, which says if it made that up for a timeout."""

    def returned(self, record: Any) -> None:
        if record.is_sdk_generated_error:
            self.returned_error()
        super().returned(record.output)


def _streamed(runner: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    """Without its task, the run would seem to be complete as soon as it had begun."""
    if owner_of(sys.modules.get(_RUN_TASK.module), _RUN_TASK.names) is None:
        warn_gone(_RUN_TASK.module, {_RUN_TASK.names: _RUN_TASK})
        return None
    return _Run(runner, args, kwargs)


def _session_id(session: object) -> object:
    try:
        return getattr(session, "session_id", None)
    except ValueError:  # A conversation that OpenAI stores has no id before its first run.
        return None


def _tool(_: Any, args: Arguments, kwargs: Keywords) -> Any:
    return tool_call(kwargs["function_tool"].name, kwargs["context"].tool_call_id, kwargs["arguments"], _Tool)


_traced_tool = coroutine(_tool)


async def _invoke_tool(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The SDK saves nothing of a step in which a tool raises. So it is left to the next model call to raise."""
    try:
        return await _traced_tool(wrapped, instance, args, kwargs)
    except Exception as error:
        with contained("answer a refused tool call"):
            run = _Run.current()
            if run and run.is_refused and is_refusal(error) and _calls_model_again(kwargs["context"].agent):
                return tool_error_record(STOPPED)
        raise


def _calls_model_again(agent: Any) -> bool:
    return agent is not None and agent.tool_use_behavior == "run_llm_again"


def _tool_failed(tool: ToolHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    tool.returned_error(kwargs["error"])


_ERROR_AS_RESULT = "maybe_invoke_function_tool_failure_error_function"
PATCHES: Table = {
    OPENAI_AGENTS.target("agents.run", "Runner.run_sync Runner.run"): calls(_Run),
    OPENAI_AGENTS.target("agents.run", "Runner.run_streamed"): function(_streamed),
    INVOKE_TOOL: _invoke_tool,
    OPENAI_AGENTS.target("agents.tool", _ERROR_AS_RESULT, "a tool's error may look like a result"): before(
        ToolHandle.current, _tool_failed
    ),
}
