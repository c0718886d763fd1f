"""The layer of anything that runs a tool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._core.facts import ToolRequest
from .._otel import names
from . import loops, tree
from .layers import Layer
from .tools import ToolCall


class ToolLayer(Layer[ToolCall]):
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
        site = tree.here()
        tool = site.parent
        if isinstance(tool, ToolCall) and tool.open and tool.is_same(origin, name, call_id):
            super().__init__(tool, owner=False)
            tool.enter(name)
            return
        found = keys() if keys else None
        if site.side and call_id is None:  # Middleware runs it for itself, so it belongs to no round.
            super().__init__(ToolCall(name, None, site, keys=found))
        else:
            super().__init__(loops.begin_tool(name, call_id, site, keys=found, siblings=siblings))
        self.operation.origin = origin
        self.operation.capture(names.TOOL_ARGUMENTS, arguments)

    def returned(self, value: object) -> None:
        read_result(self.operation, value)
        if self.owner:
            # Not `getattr`: the `content` of an HTTP response reads its stream.
            self.operation.capture(names.TOOL_RESULT, getattr(value, "__dict__", {}).get("content", value))

    def end(self, error: BaseException | None = None) -> None:
        if not self.owner and isinstance(error, Exception):
            self.operation.returned_error(error)  # The layer above may turn it into a message.
        super().end(error)


def read_result(tool: ToolCall, value: object) -> None:
    if _is_error(value):
        tool.returned_error(value if isinstance(value, BaseException) else None)


def _is_error(value: object) -> bool:
    """An exception, or a result that says so as LangChain's, Anthropic's and MCP's do."""
    if isinstance(value, (str, BaseException)):
        return not isinstance(value, str)
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(fields, dict):
        return False
    status, error = fields.get("status"), fields.get("error")
    flagged = fields.get("is_error") is True or fields.get("isError") is True
    described = error is True or isinstance(error, BaseException) or (isinstance(error, (str, dict)) and bool(error))
    return flagged or described or (isinstance(status, str) and status == "error")
