"""Keeps the results of the tools that ran beside a refused one."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from ..._patching import Arguments, Keywords, Wrapper
from ..._recorder import RunHandle, is_refusal

_running_tools: WeakKeyDictionary[RunHandle, set[asyncio.Event]] = WeakKeyDictionary()


def raising_last(run_tool: Wrapper) -> Wrapper:
    """Extend an async tool's wrapper, so that a refusal is raised only when the tools beside it have ended.

    It is for a framework that cancels them at the first exception, and keeps the results that it has by then.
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
                await asyncio.sleep(0)  # The others may not have begun yet.
                while running:
                    await next(iter(running)).wait()
            raise

    return wrapper
