"""Traces the invocations, agents and tools of Google's Agent Development Kit."""

from asyncio import CancelledError
from typing import Any

from ..._core.outcome import SUSPENDED, Ending, cancelled, failed
from ..._patching import Arguments, Keywords, Table, async_generator, coroutine
from ..._recorder import RunHandle, ToolHandle
from .internals import GOOGLE_ADK
from .packages import NO_TOOLS
from .refusals import raise_refusal_last
from .tools import begin_tool_call, wrap_overrides

_TOOL_METHOD = GOOGLE_ADK.target("google.adk.tools.base_tool", "BaseTool.run_async", NO_TOOLS)


class _AdkRun(RunHandle):
    """An invocation, or one agent's part in it. A run has no result in ADK, so we read how it ended from its events."""

    def __init__(
        self, agent: Any, *, abort_signal: Any = None, member: bool = False, conversation: object = None
    ) -> None:
        wrap_overrides(_TOOL_METHOD, _tool_wrapper)
        self._abort_signal = abort_signal
        self._awaited_calls: set[str] = set()  # the ids of long-running tool calls that have no response yet
        self._answered = False  # whether the latest event with content or an error was the run's final response
        self._erred = False  # whether that event was an error
        self._escalated = False  # whether an agent has escalated, which is how it ends a loop

        # A team's answer is that of its last member, so an earlier member's final response is not the run's.
        is_team = not hasattr(agent, "model")
        self._earlier_members: set[str] = set()
        if is_team:
            sub_agents = getattr(agent, "sub_agents", ())
            self._earlier_members = {sub_agent.name for sub_agent in sub_agents[:-1]}

        super().__init__(agent, agent.name, team=is_team, member=member, conversation=conversation)

    def yielded(self, event: Any) -> bool:
        if event.long_running_tool_ids:
            self._awaited_calls |= event.long_running_tool_ids
        for response in event.get_function_responses():
            self._awaited_calls.discard(response.id)

        if event.actions.escalate:
            self._escalated = True
        if (event.content or event.error_code) and event.author != "user":
            self._answered = event.is_final_response() and event.author not in self._earlier_members
            self._erred = bool(event.error_code)
        return False

    def paused_at_yield(self, paused: bool) -> None:
        """Record the pause, unless it is at the final response, where an app that stops reading has lost nothing."""
        super().paused_at_yield(paused and not self._answered)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        loop_limit = getattr(self.runner, "max_iterations", None)  # Only a `LoopAgent` has one.
        was_aborted = self._abort_signal and self._abort_signal.is_set()
        has_good_answer = self._answered and not self._erred
        if was_aborted and not has_good_answer:
            ending = cancelled("run_aborted")
        elif self._awaited_calls:
            ending = SUSPENDED
        elif self._erred:
            ending = failed("error_event", "provider")
        elif loop_limit and error is None and not self._escalated:
            self.hit_limit(loop_limit, loop_limit)

        if self._answered and isinstance(error, GeneratorExit | CancelledError):
            error = None  # Most apps stop reading at the final response.
        super().end(error, ending)


class _AdkToolCall(ToolHandle):
    """A call of an ADK tool. A tool that needs confirmation returns an error, which we record as a pause."""

    tool_context: Any = None

    def returned(self, value: object) -> None:
        context = self.tool_context
        if context.function_call_id in context.actions.requested_tool_confirmations:
            self.never_ran(SUSPENDED)
        else:
            super().returned(value)


def _begin_invocation(runner: Any, args: Arguments, kwargs: Keywords) -> _AdkRun:
    return _AdkRun(runner.agent, abort_signal=kwargs.get("abort_signal"), conversation=kwargs.get("session_id"))


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _AdkRun | None:
    """Begin an agent's part in an invocation, unless the current run is that agent's already."""
    run = _AdkRun.current()
    # The names are compared, as an invocation may run a copy of its agent.
    if run and run.runner and run.runner.name == agent.name:
        return None
    return _AdkRun(agent, member=True)


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> _AdkToolCall | None:
    context = kwargs.get("tool_context")
    if context is None or tool.name == "set_model_response":  # That tool only carries the structured output.
        return None

    if tool.is_long_running:
        # The function returns only an interim answer. The app sends the final one in a later run.
        run = _AdkRun.current()
        if run:
            run.suspend()

    call_id = context.function_call_id
    if call_id and call_id.startswith("adk-"):  # ADK makes up an id for a call that came without one.
        call_id = None
    handle = begin_tool_call(_AdkToolCall, tool.name, call_id, kwargs.get("args"))
    if handle:
        handle.tool_context = context
    return handle


_tool_wrapper = raise_refusal_last(coroutine(_begin_tool))

PATCHES: Table = {
    _TOOL_METHOD: _tool_wrapper,
    GOOGLE_ADK.target("google.adk.runners", "Runner.run_async"): async_generator(_begin_invocation),
    GOOGLE_ADK.target("google.adk.agents.base_agent", "BaseAgent.run_async"): async_generator(_begin_agent),
}
