"""Traces the agents, swarms, graphs and tools of Strands Agents."""

from typing import Any

from ..._core.finish_reasons import STOPPED_EARLY
from ..._core.outcome import SUSPENDED, Ending, cancelled, failed, incomplete
from ..._patching import READING_OUTCOME, Arguments, Keywords, Table, argument, async_generator, coroutine
from ..._recorder import RunHandle, ToolHandle
from ..formats.json_values import as_dict
from .internals import STRANDS
from .packages import NO_LIMIT, NO_TOOLS
from .tools import begin_tool_call, wrap_overrides

_TOOL_METHOD = STRANDS.target("strands.types.tools", "AgentTool.stream", NO_TOOLS)

# How a run ended, by an agent's stop reason or a team's status. None is a normal end.
_ENDINGS: dict[str, Ending | None] = {
    "end_turn": None,
    "stop_sequence": None,
    "tool_use": None,
    "completed": None,
    "interrupt": SUSPENDED,
    "interrupted": SUSPENDED,
    "checkpoint": SUSPENDED,
    "max_tokens": incomplete("output_truncated"),
    "model_context_window_exceeded": incomplete("output_truncated"),
    "content_filtered": incomplete("content_filtered"),
    "guardrail_intervened": incomplete("content_filtered"),
    "refusal": incomplete("content_filtered"),
    "cancelled": cancelled("run_cancelled"),
    "failed": failed("node_failed", "app"),
}


class _StrandsRun(RunHandle):
    """An invocation of an agent or a team.

    Every way to invoke one reads `stream_async`, whose last event has the result.
    """

    def yielded(self, event: object) -> bool:
        result = as_dict(event).get("result")
        reason = getattr(result, "stop_reason", None)
        if not reason:  # A team's result has a status instead.
            status = getattr(result, "status", None)
            reason = getattr(status, "value", None)
        if not isinstance(reason, str):
            return False

        if reason.startswith("limit_"):
            self.hit_limit()
        else:
            self.ending = _ENDINGS.get(reason, STOPPED_EARLY)
        return True


class _StrandsToolCall(ToolHandle):
    """A call of a Strands tool. It ends at the event with the result, as Strands reads no further."""

    reads_items = True

    def yielded(self, event: Any) -> bool:
        event_class = type(event).__name__
        if event_class == "ToolInterruptEvent":
            self.never_ran(SUSPENDED)
            return True
        if event_class != "ToolResultEvent":
            return False

        error = getattr(event, "exception", None)
        if error:
            self.returned_error(error)
        else:
            self.returned(event.tool_result)
        return True


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _StrandsRun:
    wrap_overrides(_TOOL_METHOD, _tool_wrapper)
    return _StrandsRun(agent, agent.name, conversation=getattr(agent, "session_id", None))


def _begin_team(team: Any, args: Arguments, kwargs: Keywords) -> _StrandsRun:
    conversation = getattr(team.session_manager, "session_id", None)
    return _StrandsRun(team, team.id, team=True, conversation=conversation)


def _should_continue(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Report a limit when a team decides not to go on. Its status would be the same as if an agent had failed."""
    decision = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        goes_on = decision[0]
        if not goes_on:
            run = _StrandsRun.current()
            if run:
                run.hit_limit()
    return decision


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> _StrandsToolCall | None:
    if type(tool).__name__ == "StructuredOutputTool":
        return None

    tool_use = argument(args, kwargs, 0, "tool_use")
    name = tool_use.get("name") or tool.tool_name
    return begin_tool_call(
        _StrandsToolCall,
        name,
        call_id=tool_use.get("toolUseId"),
        arguments=tool_use.get("input"),
        is_apps_name=name == tool.tool_name,
    )


_tool_wrapper = async_generator(_begin_tool)

PATCHES: Table = {
    _TOOL_METHOD: _tool_wrapper,
    STRANDS.target("strands.agent.agent", "Agent.stream_async"): async_generator(_begin_agent),
    STRANDS.target("strands.agent.agent", "Agent.structured_output_async"): coroutine(_begin_agent),
    STRANDS.target("strands.multiagent.swarm", "Swarm.stream_async"): async_generator(_begin_team),
    STRANDS.target("strands.multiagent.graph", "Graph.stream_async"): async_generator(_begin_team),
    STRANDS.target("strands.multiagent.swarm", "SwarmState.should_continue", NO_LIMIT): _should_continue,
    STRANDS.target("strands.multiagent.graph", "GraphState.should_continue", NO_LIMIT): _should_continue,
}
