"""Traces the runs of Agent Framework's agents and workflows, with their tools and their limits."""

import inspect
from functools import partial
from typing import Any

from ...._core.outcome import SUSPENDED, Ending
from ...._patching import (
    READING_OUTCOME,
    Arguments,
    Keywords,
    Table,
    Wrapper,
    argument,
    before,
    coroutine,
    function,
)
from ...._patching.wrappers import Begin
from ...._recorder import Handle, RunHandle, ToolHandle
from ...formats.json_values import as_dict
from ..returned_work import trace_work
from ..runs import side_work_in
from ..tools import begin_tool_call, wrap_overrides
from . import history, internals, streams

_GENERATED_NAME = "WorkflowBuilder-"  # A random id follows, so no two workflows would share a name.
_WAITING = "IDLE_WITH_PENDING_REQUESTS"


class _AgentRun(streams.StreamedRun):
    """A run of an agent with its middleware, or of the tool loop of a chat client that the app calls itself."""

    # These count the work of the client's tool loop, and tell which of its limits has ended it.
    _requests = 0
    _tool_calls = 0

    def __init__(self, runner: Any, name: object, client: Any, session: Any = None) -> None:
        wrap_overrides(internals.FUNCTION_TOOL_INVOKE, _tool_wrapper)
        self.client = client
        super().__init__(runner, name, conversation=_conversation_of(session))
        if session is not None:
            history.watch_session(self, session)

    def note_request(self, messages: list[Any]) -> None:
        self._requests += 1
        history.note_request(self, messages)

    def note_tool_call(self) -> None:
        self._tool_calls += 1

    def note_forced_answer(self) -> None:
        """Report the limit at which the model was made to answer without its tools."""
        limits = getattr(self.client, "function_invocation_configuration", {})
        max_calls = limits.get("max_function_calls")
        iterations = self._requests - 1
        if max_calls and self._tool_calls >= max_calls:
            self.hit_limit(self._tool_calls, max_calls, "tool_calls")
        elif iterations == limits.get("max_iterations"):
            self.hit_limit(iterations, iterations)
        else:  # The limit is on time or on errors, or an earlier run has used a part of it.
            self.hit_limit()

    def yielded(self, update: Any) -> bool:
        if _asks_for_input(update):
            self.asked_for_input()
        return False

    def read_result(self, response: Any) -> None:
        if response is None:  # Middleware has ended the run, and set no result.
            return
        is_in_background = getattr(response, "continuation_token", None) is not None
        if is_in_background or any(_asks_for_input(message) for message in response.messages):
            self.ending = SUSPENDED

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error, ending)
        if self.runner is None:
            self.client = None
            history.forget_session(self)


class _WorkflowRun(streams.StreamedRun):
    """A run of a workflow, until it is idle. Each orchestration is a workflow."""

    def __init__(self, workflow: Any, name: str | None = None, session: Any = None) -> None:
        if name is None and not workflow.name.startswith(_GENERATED_NAME):
            name = workflow.name
        super().__init__(workflow, name, team=True, conversation=_conversation_of(session))

    def yielded(self, event: Any) -> bool:
        if event.type == "request_info":
            self.asked_for_input()
        if event.type != "status":
            return False
        self._read_state(event.state)
        return bool(event.state.name.startswith("IDLE"))

    def read_result(self, result: Any) -> None:
        self._read_state(result.get_final_state())

    def _read_state(self, state: Any) -> None:
        if state.name == _WAITING:
            self.ending = SUSPENDED


class _WorkflowAgentRun(_WorkflowRun):
    """A run of a workflow as an agent, which gives an agent's updates and response in place of events."""

    def yielded(self, update: Any) -> bool:
        if _asks_for_input(update):
            self.asked_for_input()
        return False

    def read_result(self, response: Any) -> None:
        self._read_state(self.runner.status)


class _FunctionToolCall(ToolHandle):
    """A call of a function tool, or of an MCP server's. Its result is a list of the framework's `Content` items."""

    def returned(self, result: Any) -> None:
        if isinstance(result, list) and all(getattr(item, "type", None) == "text" for item in result):
            result = "\n".join(item.text or "" for item in result)
        super().returned(result)


def _asks_for_input(message: Any) -> bool:
    """Return whether a message or an update asks the app for an approval, or for the result of a tool that it runs."""
    return any(getattr(content, "user_input_request", None) for content in message.contents)


def _conversation_of(session: Any) -> object:
    """Return a session's id, unless the run is inside another. An agent that is a tool gets a new session each time."""
    if session is None or RunHandle.is_inside():
        return None
    return session.session_id


def _entry_point(begin: Begin) -> Wrapper:
    """Build the wrapper for a method that returns a `ResponseStream` if `stream` is set, and else a coroutine.

    A streamed run begins with the call, as the framework's own span does. That span then stands below the turn.
    """
    streamed = function(begin)
    whole = coroutine(begin)

    def awaited(work: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
        return whole(partial(history.mend_after_refusal, runner, work), runner, args, kwargs)

    def wrapper(wrapped: Any, runner: Any, args: Arguments, kwargs: Keywords) -> Any:
        if kwargs.get("stream"):
            return streamed(wrapped, runner, args, kwargs)
        work = wrapped(*args, **kwargs)
        if not inspect.iscoroutine(work):
            return work
        return trace_work(awaited, work, runner, args, kwargs)

    return wrapper


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _AgentRun | None:
    if RunHandle.is_running(agent):
        return None
    return _AgentRun(agent, agent.name, getattr(agent, "client", None), kwargs.get("session"))


def _begin_tool_loop(client: Any, args: Arguments, kwargs: Keywords) -> _AgentRun | None:
    """Begin a run for a chat client that is given tools to run, unless it is working for an agent."""
    has_tools = as_dict(kwargs.get("options")).get("tools")
    if not has_tools or _AgentRun.current() or not client.function_invocation_configuration.get("enabled", True):
        return None
    return _AgentRun(client, None, client)


def _begin_workflow(workflow: Any, args: Arguments, kwargs: Keywords) -> _WorkflowRun | None:
    if RunHandle.is_running(workflow):
        return None
    return _WorkflowRun(workflow)


def _begin_workflow_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _WorkflowAgentRun:
    return _WorkflowAgentRun(agent.workflow, agent.name, kwargs.get("session"))


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> _FunctionToolCall | None:
    run = _AgentRun.current()
    if run:
        run.note_tool_call()
    return begin_tool_call(_FunctionToolCall, tool.name, kwargs.get("tool_call_id"), kwargs.get("arguments"))


_begin_side_work = side_work_in(_AgentRun)


def _begin_loop_check(loop: Any, args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
    """Report the limit of `AgentLoopMiddleware`, which below that limit may ask a model to judge the answer."""
    run = _AgentRun.current()
    iterations = argument(args, kwargs, 1, "work_iterations")
    if run and loop.max_iterations is not None and iterations >= loop.max_iterations:
        run.hit_limit(iterations, loop.max_iterations)
    return _begin_side_work(loop, args, kwargs)


def _note_request(run: _AgentRun, client: Any, args: Arguments, kwargs: Keywords) -> None:
    if client is run.client:
        run.note_request(argument(args, kwargs, 0, "messages"))


def _report_forced_answer(run: _AgentRun, _: Any, args: Arguments, kwargs: Keywords) -> None:
    run.note_forced_answer()


def _check_group_chat(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    is_at_limit = wrapped(*args, **kwargs)
    if is_at_limit:
        _report_orchestration_limit()
    return is_at_limit


async def _check_magentic(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    is_within_limits = await wrapped(*args, **kwargs)
    if not is_within_limits:
        _report_orchestration_limit()
    return is_within_limits


def _report_orchestration_limit() -> None:
    with READING_OUTCOME:
        run = _WorkflowRun.current()
        if run:
            run.hit_limit()


_tool_wrapper = coroutine(_begin_tool)

PATCHES: Table = {
    internals.AGENT_MIDDLEWARE_RUN: _entry_point(_begin_agent),
    internals.RAW_AGENT_RUN: _entry_point(_begin_agent),
    internals.CLIENT_TOOL_LOOP: _entry_point(_begin_tool_loop),
    internals.GRAPH_WORKFLOW_RUN: _entry_point(_begin_workflow),
    internals.FUNCTIONAL_WORKFLOW_RUN: _entry_point(_begin_workflow),
    internals.WORKFLOW_AGENT_RUN: _entry_point(_begin_workflow_agent),
    internals.FUNCTION_TOOL_INVOKE: _tool_wrapper,
    internals.AFTER_RUN_PROVIDERS: coroutine(_begin_side_work),
    internals.CHAT_REQUEST: before(_AgentRun.current, _note_request),
    internals.FORCED_ANSWER: before(_AgentRun.current, _report_forced_answer),
    internals.LOOP_SHOULD_STOP: coroutine(_begin_loop_check),
    internals.GROUP_CHAT_AT_LIMIT: _check_group_chat,
    internals.MAGENTIC_WITHIN_LIMITS: _check_magentic,
}
