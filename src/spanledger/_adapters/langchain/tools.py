"""Tools, wherever they are run from: a ToolNode, an AgentExecutor or the app's own code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ..._core import outcome
from ..._core.facts import ToolRequest
from ..._patching.patcher import Patch
from ..._patching.wrappers import Arguments, Keywords, coroutine, function
from ..._runtime.loops.agent import Agent
from ..._runtime.tool_call import ToolCall
from ..._runtime.tool_handle import ToolHandle, read_result
from ..formats.json_values import as_dict, field, items, text
from .messages import asked_with
from .observers import READING, argument, before, running
from .run_config import keys_of, own

_PLUMBING = ("ExceptionTool", "InvalidTool")  # AgentExecutor's ways of telling the model of its own mistake
_UNKNOWN_TOOL = outcome.failed("unknown_tool", "tool")


class _RunHandle(ToolHandle):
    def returned(self, value: object) -> None:
        call_id = self.operation.call_id
        if call_id and not hasattr(value, "tool_call_id") and (isinstance(value, list) or hasattr(value, "goto")):
            value = next((m for m in _results_in(value) if field(m, "tool_call_id") == call_id), value)
        super().returned(value)


def _results_in(value: object) -> Iterator[object]:
    """A tool can return Commands, which carry its message inside, under any key of the state."""
    for result in items(value) or [value]:
        yield result
        update = getattr(result, "update", None) if hasattr(result, "goto") else None
        for messages in as_dict(update).values() or [update]:
            yield from items(messages)


class _RequestHandle(_RunHandle):
    """A call that the model asked for. It may never reach a tool: the name can be unknown, or middleware can answer."""

    known = True

    def returned(self, value: object) -> None:
        super().returned(value)
        # Middleware can supply a tool that the node does not know.
        if not self.known and self.operation.error_value and not self.operation.entered:
            self.operation.never_ran(_UNKNOWN_TOOL)

    def end(self, error: BaseException | None = None) -> None:
        # At once, as the app may stop reading before the agent hears of it.
        if error is not None and isinstance(agent := self.operation.turn, Agent):
            agent.note_pause(error)
        super().end(error)


class _ActionHandle(_RequestHandle):
    def returned(self, step: Any) -> None:
        if not self.known:
            self.operation.returned_error()
        super().returned(getattr(step, "observation", step))


def _node_request(node: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    call = argument(args, kwargs, 0, "call")
    siblings = partial(_siblings, node, argument(args, kwargs, 2, "tool_runtime"), call.get("id"))
    handle = _RequestHandle("request", call["name"], call.get("id"), call.get("args"), siblings=siblings)
    handle.known = call["name"] in node.tools_by_name
    return handle


def _siblings(node: Any, runtime: Any, call_id: str | None) -> Sequence[ToolRequest]:
    key = getattr(node, "_messages_key", None) or getattr(node, "messages_key", "messages")
    if isinstance(runtime, dict):  # langgraph-prebuilt 1.0.0 passes the config, which has a reader of the state.
        read = as_dict(runtime.get("configurable")).get("__pregel_read")
        state = read([key], False) if read and key in read.args[1] else None
    else:
        state = getattr(runtime, "state", None)
    return asked_with(items(state) or field(state, key), call_id)


def _executor_request(executor: Any, args: Arguments, kwargs: Keywords) -> ToolHandle:
    action = argument(args, kwargs, 2, "agent_action")
    handle = _ActionHandle("request", action.tool, text(field(action, "tool_call_id")), action.tool_input)
    handle.known = action.tool in argument(args, kwargs, 0, "name_to_tool_map")
    return handle


def _run(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    if type(tool).__name__ in _PLUMBING:
        return None
    arguments = argument(args, kwargs, 0, "tool_input")
    return _RunHandle("tool", tool.name, text(kwargs.get("tool_call_id")), arguments, keys=partial(_keys, tool, kwargs))


def _keys(tool: Any, kwargs: Keywords) -> dict[str, Any]:
    return keys_of(own(tool), kwargs.get("config"), {"metadata": kwargs.get("metadata")})


def _parse_input(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        with READING:
            if tool := running(ToolCall):
                tool.never_ran()
        raise


def _handled(tool: ToolCall, _: Any, args: Arguments, kwargs: Keywords) -> None:
    tool.returned_error(argument(args, kwargs, 0, "e"))


def _format_output(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    if not isinstance(result := argument(args, kwargs, 0, "content"), str):
        with READING:
            if tool := running(ToolCall):
                read_result(tool, result)
    return wrapped(*args, **kwargs)


_TOOLS, _NODE, _EXECUTOR = "langchain_core.tools.base", "langgraph.prebuilt.tool_node", "langchain_classic.agents.agent"

PATCHES = [
    Patch(_TOOLS, "BaseTool.run", function(_run)),
    Patch(_TOOLS, "BaseTool.arun", coroutine(_run)),
    # A tool whose arguments are refused has had no effects.
    Patch(_TOOLS, "BaseTool._parse_input", _parse_input),
    # After these three, an error is a string like any other.
    Patch(_TOOLS, "_handle_tool_error", before(ToolCall, _handled)),
    Patch(_TOOLS, "_handle_validation_error", before(ToolCall, _handled)),
    Patch(_TOOLS, "_format_output", _format_output),
    # These stand outside tool middleware, and know the call's id.
    Patch(_NODE, "ToolNode._run_one", function(_node_request)),
    Patch(_NODE, "ToolNode._arun_one", coroutine(_node_request)),
    Patch(_EXECUTOR, "AgentExecutor._perform_agent_action", function(_executor_request)),
    Patch(_EXECUTOR, "AgentExecutor._aperform_agent_action", coroutine(_executor_request)),
    # langchain 1.0.0 has a ToolNode of its own.
    Patch("langchain.tools.tool_node", "_ToolNode._run_one", function(_node_request), optional=True),
    Patch("langchain.tools.tool_node", "_ToolNode._arun_one", coroutine(_node_request), optional=True),
]
