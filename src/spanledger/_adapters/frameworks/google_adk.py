"""Google's Agent Development Kit."""

from asyncio import CancelledError
from typing import Any

from ..._core.outcome import SUSPENDED, Ending, cancelled, failed
from ..._patching import Arguments, Keywords, Table
from ..._patching.wrappers import async_generator, coroutine
from ..._recorder import RunHandle, ToolHandle
from .internals import GOOGLE_ADK
from .refusals import raising_last
from .runs import NO_TOOLS, tool_call, wrap_overrides

_TOOLS = GOOGLE_ADK.target("google.adk.tools.base_tool", "BaseTool.run_async", NO_TOOLS)


class _Run(RunHandle):
    """An invocation, or one agent's part in it. It has no result, so its events tell how it ended."""

    _answered = _erred = _escalated = False

    def __init__(self, agent: Any, abort: Any = None, **options: Any) -> None:
        wrap_overrides(_TOOLS, _RUN_TOOL)
        team = not hasattr(agent, "model")
        self._abort, self._awaited = abort, set[str]()
        self._followed = {member.name for member in getattr(agent, "sub_agents", ())[:-1] if team}
        super().__init__(agent, agent.name, team=team, **options)

    def yielded(self, event: Any) -> bool:
        self._awaited |= event.long_running_tool_ids or set()
        self._awaited -= {answer.id for answer in event.get_function_responses()}
        self._escalated |= bool(event.actions.escalate)
        if (event.content or event.error_code) and event.author != "user":
            self._answered = event.is_final_response() and event.author not in self._followed
            self._erred = bool(event.error_code)
        return False

    def paused_at_yield(self, paused: bool) -> None:
        super().paused_at_yield(paused and not self._answered)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        most = getattr(self.runner, "max_iterations", None)  # of a `LoopAgent`
        if self._abort and self._abort.is_set() and not (self._answered and not self._erred):
            ending = cancelled("run_aborted")
        elif self._awaited:
            ending = SUSPENDED
        elif self._erred:
            ending = failed("error_event", "provider")
        elif most and error is None and not self._escalated:
            self.hit_limit(most, most)
        if self._answered and isinstance(error, GeneratorExit | CancelledError):
            error = None  # Most apps stop reading at the final response.
        super().end(error, ending)


class _Tool(ToolHandle):
    """One that needs confirmation says so as an error."""

    tool_context: Any = None

    def returned(self, value: object) -> None:
        if self.tool_context.function_call_id in self.tool_context.actions.requested_tool_confirmations:
            self.never_ran(SUSPENDED)
        else:
            super().returned(value)


def _invocation(runner: Any, args: Arguments, kwargs: Keywords) -> _Run:
    return _Run(runner.agent, kwargs.get("abort_signal"), conversation=kwargs.get("session_id"))


def _agent(agent: Any, args: Arguments, kwargs: Keywords) -> _Run | None:
    """By name, as an invocation may run a copy of its agent."""
    run = _Run.current()
    return None if run and run.runner and run.runner.name == agent.name else _Run(agent, member=True)


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    context = kwargs.get("tool_context")
    if context is None or tool.name == "set_model_response":  # which holds the structured output
        return None
    if tool.is_long_running and (run := _Run.current()):
        run.suspend()  # What the function returns is only an interim answer. The app sends the last in a later run.
    # ADK makes up an id for a call that came without one.
    call_id = None if (context.function_call_id or "").startswith("adk-") else context.function_call_id
    if handle := tool_call(tool.name, call_id, kwargs.get("args"), _Tool):
        handle.tool_context = context
    return handle


_RUN_TOOL = raising_last(coroutine(_tool))
PATCHES: Table = {
    _TOOLS: _RUN_TOOL,
    GOOGLE_ADK.target("google.adk.runners", "Runner.run_async"): async_generator(_invocation),
    GOOGLE_ADK.target("google.adk.agents.base_agent", "BaseAgent.run_async"): async_generator(_agent),
}
