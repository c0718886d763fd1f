"""Traces the runs and tools of the OpenAI Agents SDK."""

import sys
from collections.abc import Callable
from typing import Any

from ..._core.errors import STOPPED
from ..._core.outcome import SUSPENDED, cancelled, failed
from ..._patching import Arguments, Keywords, Table, argument, before, calls, coroutine, function
from ..._recorder import ToolHandle, is_refusal
from ..._support import contained
from ..._support.targets import owner_of, warn_gone
from ..formats.json_values import field
from .internals import INVOKE_TOOL, OPENAI_AGENTS, tool_error_record
from .runs import BackgroundRun
from .tools import begin_tool_call

_RUN_TASK = OPENAI_AGENTS.target("agents.result", "RunResultStreaming.run_loop_task")
_ERROR_TO_RESULT = OPENAI_AGENTS.target(
    "agents.tool", "maybe_invoke_function_tool_failure_error_function", "a tool's error may look like a result"
)


class _OpenAIAgentsRun(BackgroundRun):
    """A run of `Runner`, with its handoffs. Only a streamed run goes on in the background."""

    _streamed_result: Any = None

    def __init__(self, agent: Any, kwargs: Keywords) -> None:
        """Begin the run. If `kwargs` has the app's handler for too many turns, wrap that handler in place."""
        conversation = _conversation_id(kwargs)
        self._max_turns = kwargs.get("max_turns")

        # With such a handler the SDK returns the handler's answer, and raises nothing to show the limit.
        handlers = kwargs.get("error_handlers")
        if handlers and handlers.get("max_turns"):
            kwargs["error_handlers"] = {**handlers, "max_turns": self._reporting_limit(handlers["max_turns"])}

        super().__init__(agent, getattr(agent, "name", None), conversation=conversation)

    def returned(self, result: Any) -> None:
        task = getattr(result, "run_loop_task", None)
        if task:
            self._streamed_result = result
            self.ends_with(task)
        elif getattr(result, "interruptions", None):
            self.ending = SUSPENDED

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        """Read how a streamed run ended from its result.

        The task does not raise for a limit or a guardrail. The SDK leaves that to the code that reads the run's events.
        """
        result = self._streamed_result
        self._streamed_result = None

        if any(guardrail.output.tripwire_triggered for guardrail in result.input_guardrail_results):
            self.ending = failed("agents.exceptions.InputGuardrailTripwireTriggered", "app")
            return None

        if result.max_turns is not None and result.current_turn > result.max_turns:
            self.hit_limit(result.max_turns, result.max_turns)
        elif getattr(result, "interruptions", None):
            self.ending = SUSPENDED
        elif result.final_output is None and result.current_agent.output_type in (None, str):
            self.ending = cancelled("run_cancelled")
        return error

    def _reporting_limit(self, apps_handler: Callable[[object], Any]) -> Callable[[object], Any]:
        """Return a handler for too many turns that reports the limit, and then calls the app's handler."""

        def handler(data: object) -> Any:
            self.hit_limit(self._max_turns, self._max_turns)
            return apps_handler(data)

        return handler


class _OpenAIAgentsToolCall(ToolHandle):
    """A call of a function tool. The SDK returns a record, which says if the SDK made up the result for a timeout."""

    def returned(self, record: Any) -> None:
        if record.is_sdk_generated_error:
            self.returned_error()
        super().returned(record.output)


def _begin_run(_: Any, args: Arguments, kwargs: Keywords) -> _OpenAIAgentsRun:
    return _OpenAIAgentsRun(argument(args, kwargs, 0, "starting_agent"), kwargs)


def _begin_streamed_run(runner: Any, args: Arguments, kwargs: Keywords) -> _OpenAIAgentsRun | None:
    """Begin a streamed run, unless this release hides its task. The run would then seem to end as it began."""
    if owner_of(sys.modules.get(_RUN_TASK.module), _RUN_TASK.names) is None:
        warn_gone(_RUN_TASK.module, {_RUN_TASK.names: _RUN_TASK})
        return None
    return _begin_run(runner, args, kwargs)


def _conversation_id(kwargs: Keywords) -> object:
    """Return the id of a run's conversation, or else of its session, or else of its group."""
    group_id = field(kwargs.get("run_config"), "group_id")
    return kwargs.get("conversation_id") or _session_id(kwargs.get("session")) or group_id


def _session_id(session: object) -> object:
    try:
        return getattr(session, "session_id", None)
    except ValueError:  # A conversation that OpenAI stores has no id before its first run.
        return None


def _begin_tool(_: Any, args: Arguments, kwargs: Keywords) -> _OpenAIAgentsToolCall | None:
    name = kwargs["function_tool"].name
    call_id = kwargs["context"].tool_call_id
    return begin_tool_call(_OpenAIAgentsToolCall, name, call_id, kwargs["arguments"])


_tool_wrapper = coroutine(_begin_tool)


async def _invoke_tool(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Trace a tool call, and turn a refusal into the tool's result if the run's next model call will be refused too.

    The SDK saves nothing of a step in which a tool raises, so it is better that the next model call raises.
    """
    try:
        return await _tool_wrapper(wrapped, instance, args, kwargs)
    except Exception as error:
        with contained("answer a refused tool call"):
            run = _OpenAIAgentsRun.current()
            if run and run.is_refused and is_refusal(error) and _calls_model_again(kwargs["context"].agent):
                return tool_error_record(STOPPED)
        raise


def _calls_model_again(agent: Any) -> bool:
    """Return whether an agent gives its tools' results to the model, and does not take them for its answer."""
    return agent is not None and agent.tool_use_behavior == "run_llm_again"


def _report_tool_error(tool: ToolHandle, _: Any, args: Arguments, kwargs: Keywords) -> None:
    tool.returned_error(kwargs["error"])


PATCHES: Table = {
    OPENAI_AGENTS.target("agents.run", "Runner.run_sync Runner.run"): calls(_begin_run),
    OPENAI_AGENTS.target("agents.run", "Runner.run_streamed"): function(_begin_streamed_run),
    INVOKE_TOOL: _invoke_tool,
    _ERROR_TO_RESULT: before(ToolHandle.current, _report_tool_error),
}
