"""The adapters' one way to record work. Each wrapper makes a handle, and tells it what the library does.

An adapter never reaches the operation behind a handle, so operations can change without any adapter changing.
"""

from .._grouping.caller import task_ancestry
from .._operations.turn import AGENT, CHAIN, GRAPH, LOOP
from .._otel.internals import enabled
from .calls import CallHandle, gateways, is_our_tracer_provider
from .handle import Handle
from .refusals import RefusalInTransit, RefusalScope, is_refusal
from .runs import RunHandle
from .tools import ToolHandle
from .turns import StepHandle, TurnHandle
from .withholding import Withholding, stop_withholding

__all__ = [
    "AGENT",
    "CHAIN",
    "GRAPH",
    "LOOP",
    "CallHandle",
    "Handle",
    "RefusalInTransit",
    "RefusalScope",
    "RunHandle",
    "StepHandle",
    "ToolHandle",
    "TurnHandle",
    "Withholding",
    "enabled",
    "gateways",
    "is_our_tracer_provider",
    "is_refusal",
    "stop_withholding",
    "task_ancestry",
]
