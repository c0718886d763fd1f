"""Anthropic's tool runner. Its turns and tools are inferred, and it makes a result of any exception in a tool."""

from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..._recorder import Withholding
from .internals import RUN_EAGER_TOOL


def _run_tools(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding():
        return wrapped(*args, **kwargs)


async def _run_tools_async(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding():
        return await wrapped(*args, **kwargs)


_RESPOND = "BaseSyncToolRunner.generate_tool_call_response BaseAsyncToolRunner.generate_tool_call_response"
PATCHES: Table = {
    RUN_EAGER_TOOL._replace(names=_RESPOND, since="0.68"): (_run_tools, _run_tools_async),
    RUN_EAGER_TOOL: (_run_tools, _run_tools_async),
}
