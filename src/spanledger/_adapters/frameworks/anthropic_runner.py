"""Hides a refusal's message from the model in Anthropic's tool runner.

The runner turns any exception in a tool into that tool's result. Its turns and tools need no patch, as they are
inferred from its requests.
"""

from typing import Any

from ..._patching import Arguments, Keywords, Table
from ..._recorder import Withholding
from ..._support import Target
from .internals import RUN_EAGER_TOOL
from .packages import REFUSAL_SHOWN

_RUN_TOOLS = Target(
    RUN_EAGER_TOOL.module,
    "BaseSyncToolRunner.generate_tool_call_response BaseAsyncToolRunner.generate_tool_call_response",
    lost=REFUSAL_SHOWN,
    since="0.68",
)


def _run_tools(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding():
        return wrapped(*args, **kwargs)


async def _run_tools_async(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding():
        return await wrapped(*args, **kwargs)


PATCHES: Table = {
    _RUN_TOOLS: (_run_tools, _run_tools_async),
    RUN_EAGER_TOOL: (_run_tools, _run_tools_async),
}
