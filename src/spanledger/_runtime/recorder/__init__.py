"""All that adapters know of the runtime. Each wrapper makes a handle, and tells it what the library does."""

from ..._otel.internals import enabled
from ..loops.caller import task_ancestry
from ..turn import AGENT, CHAIN, GRAPH
from .calls import CallHandle
from .handle import Handle
from .tools import ToolHandle
from .turns import StepHandle, TurnHandle

__all__ = [
    "AGENT", "CHAIN", "GRAPH", "CallHandle", "Handle", "StepHandle", "ToolHandle", "TurnHandle", "enabled",
    "task_ancestry",
]  # fmt: skip
