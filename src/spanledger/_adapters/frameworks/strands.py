"""Strands Agents, with its swarms and graphs."""

from typing import Any

from ..._core.finish_reasons import STOPPED_EARLY
from ..._core.outcome import SUSPENDED, cancelled, failed, incomplete
from ..._patching import READING_OUTCOME, Arguments, Keywords, Table, argument
from ..._patching.wrappers import async_generator, coroutine
from ..._recorder import RunHandle, ToolHandle
from ..formats.json_values import as_dict
from .internals import STRANDS
from .runs import NO_LIMIT, NO_TOOLS, tool_call, wrap_overrides

_TOOLS = STRANDS.target("strands.types.tools", "AgentTool.stream", NO_TOOLS)
# By an agent's stop reason, or a team's status.
_ENDINGS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use", "completed")),
    **dict.fromkeys(("interrupt", "interrupted", "checkpoint"), SUSPENDED),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), incomplete("output_truncated")),
    **dict.fromkeys(("content_filtered", "guardrail_intervened", "refusal"), incomplete("content_filtered")),
    "cancelled": cancelled("run_cancelled"),
    "failed": failed("node_failed", "app"),
}


class _Run(RunHandle):
    """An invocation. Every way to make one reads `stream_async`, whose last event has the result."""

    def yielded(self, event: object) -> bool:
        result = as_dict(event).get("result")
        reason = getattr(result, "stop_reason", None) or getattr(getattr(result, "status", None), "value", None)
        if not isinstance(reason, str):
            return False
        if reason.startswith("limit_"):
            self.hit_limit()
        else:
            self.ending = _ENDINGS.get(reason, STOPPED_EARLY)
        return True


class _Tool(ToolHandle):
    """Strands reads a tool's events no further than its result."""

    reads_items = True

    def yielded(self, event: Any) -> bool:
        if type(event).__name__ == "ToolInterruptEvent":
            self.never_ran(SUSPENDED)
        elif type(event).__name__ != "ToolResultEvent":
            return False
        elif error := getattr(event, "exception", None):
            self.returned_error(error)
        else:
            self.returned(event.tool_result)
        return True


def _agent(agent: Any, args: Arguments, kwargs: Keywords) -> _Run:
    wrap_overrides(_TOOLS, _STREAM_TOOL)
    return _Run(agent, agent.name, conversation=getattr(agent, "session_id", None))


def _team(team: Any, args: Arguments, kwargs: Keywords) -> _Run:
    return _Run(team, team.id, team=True, conversation=getattr(team.session_manager, "session_id", None))


def _should_continue(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """A team at its limit has the same status as one whose agent has failed."""
    verdict = wrapped(*args, **kwargs)
    with READING_OUTCOME:
        if not verdict[0] and (run := _Run.current()):
            run.hit_limit()
    return verdict


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    if type(tool).__name__ == "StructuredOutputTool":
        return None
    use = argument(args, kwargs, 0, "tool_use")
    name = use.get("name") or tool.tool_name
    return tool_call(name, use.get("toolUseId"), use.get("input"), _Tool, is_apps_name=name == tool.tool_name)


_STREAM_TOOL = async_generator(_tool)
PATCHES: Table = {
    _TOOLS: _STREAM_TOOL,
    STRANDS.target("strands.agent.agent", "Agent.stream_async"): async_generator(_agent),
    STRANDS.target("strands.agent.agent", "Agent.structured_output_async"): coroutine(_agent),
    STRANDS.target("strands.multiagent.swarm", "Swarm.stream_async"): async_generator(_team),
    STRANDS.target("strands.multiagent.graph", "Graph.stream_async"): async_generator(_team),
    STRANDS.target("strands.multiagent.swarm", "SwarmState.should_continue", NO_LIMIT): _should_continue,
    STRANDS.target("strands.multiagent.graph", "GraphState.should_continue", NO_LIMIT): _should_continue,
}
