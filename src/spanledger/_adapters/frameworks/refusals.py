"""Keeps the results of the tools that ran beside a refused one."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from ..._patching import Arguments, Keywords, Wrapper
from ..._recorder import RunHandle, is_refusal

# For each run, one event for each of its tools that is running. The event is set when the tool ends.
_running_tools: WeakKeyDictionary[RunHandle, set[asyncio.Event]] = WeakKeyDictionary()


def raise_refusal_last(run_tool: Wrapper) -> Wrapper:
    """Extend an async tool's wrapper, so that a refusal is raised only when the tools beside it have ended.

    Use it for a framework that cancels the other tools at the first exception, and keeps only the results that it has
    by then.
    """

    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        run = RunHandle.current()
        if run is None:
            return await run_tool(wrapped, instance, args, kwargs)

        running = _running_tools.setdefault(run, set())
        ended = asyncio.Event()
        running.add(ended)
        try:
            try:
                return await run_tool(wrapped, instance, args, kwargs)
            finally:
                running.remove(ended)
                ended.set()
        except Exception as error:
            if is_refusal(error):
                await asyncio.sleep(0)  # The other tools may not have begun yet.
                while running:
                    other_ended = next(iter(running))
                    await other_ended.wait()
            raise

    return wrapper
