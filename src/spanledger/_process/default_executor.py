"""Keeps calls that wait in asyncio's default executor from holding up the async calls that they wait for.

Sync calls under `asyncio.to_thread` can fill that executor while they wait for room in a budget. An async call that has
reserved the room needs one of the executor's threads too, to look up a host name. So its job is made a `PoolJob`, which
`stalls` can start on another thread.
"""

import asyncio
from functools import partial
from typing import Any

from opentelemetry.context import get_current, get_value

from .._operations.model_call import ModelCall
from .._operations.operation import OPERATION_KEY
from .._patching import Arguments, Keywords, Patches
from .._support import Target
from .._support.pool_jobs import PoolJob
from .context import within


def _run_in_executor(wrapped: Any, loop: asyncio.AbstractEventLoop, args: Arguments, kwargs: Keywords) -> Any:
    """Make a `PoolJob` of a job for the default executor, if it comes from an open call that others may wait for."""
    call = get_value(OPERATION_KEY)
    uses_default_executor = len(args) > 1 and args[0] is None
    if not (uses_default_executor and isinstance(call, ModelCall) and call.progress.ticket and call.open):
        return wrapped(*args, **kwargs)

    function = partial(args[1], *args[2:])
    job = PoolJob(within(get_current(), function))
    wrapped(None, job.run)
    call.progress.pool_job = job
    return asyncio.wrap_future(job.future, loop=loop)


_LOST = "sync calls that wait for room can hold up async calls until `max_wait`"
PATCHES = Patches({Target("asyncio.base_events", "BaseEventLoop.run_in_executor", _LOST): _run_in_executor})
