"""The layer of anything that runs a tool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._core.facts import ToolRequest
from .._otel import names
from . import context
from .handles import Handle
from .loops import inference
from .tool_call import ToolCall

_FLAGS = ("error", "is_error", "isError")


class ToolHandle(Handle[ToolCall]):
    """A framework's request, its tool object and a decorated function inside that are one tool call."""

    def __init__(
        self,
        origin: str,
        name: str,
        call_id: str | None,
        arguments: object,
        *,
        keys: Callable[[], dict[str, Any]] | None = None,
        siblings: Callable[[], Sequence[ToolRequest]] | None = None,
    ) -> None:
        site = context.here()
        tool = site.parent
        if isinstance(tool, ToolCall) and tool.open and tool.is_same(origin, name, call_id):
            self.operation = tool
            tool.enter(name)
            return
        found = keys() if keys else None
        if site.side and call_id is None:  # Middleware runs it for itself, so it belongs to no round.
            tool = ToolCall(name, None, site, keys=found)
        else:
            tool = inference.begin_tool(name, call_id, site, keys=found, siblings=siblings)
        super().__init__(tool)
        tool.origin = origin
        tool.capture(names.TOOL_ARGUMENTS, arguments)

    def returned(self, value: object) -> None:
        read_result(self.operation, value)
        if self.owner and self.operation.runtime.captures_on_spans:
            # Not `getattr`: the `content` of an HTTP response reads its stream.
            self.operation.capture(names.TOOL_RESULT, getattr(value, "__dict__", {}).get("content", value))

    def end(self, error: BaseException | None = None) -> None:
        if self.owner:
            self.operation.end(error)
        elif isinstance(error, Exception):
            self.operation.returned_error(error)  # The layer above may turn it into a message.


def read_result(tool: ToolCall, value: object) -> None:
    """An error can be an exception, or a result that says so as LangChain's, Anthropic's and MCP's do."""
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if isinstance(value, BaseException):
        tool.returned_error(value)
    elif isinstance(fields, dict):
        status = fields.get("status")
        if (isinstance(status, str) and status == "error") or (
            not fields.keys().isdisjoint(_FLAGS) and _is_flagged(fields)
        ):
            tool.returned_error()


def _is_flagged(fields: dict[str, Any]) -> bool:
    error = fields.get("error")
    described = isinstance(error, BaseException) or (isinstance(error, (str, dict)) and bool(error))
    return described or any(fields.get(name) is True for name in _FLAGS)
