"""Keeps the results of the work that runs beside a refused tool or call, which a framework would cancel."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from ..._patching import Arguments, Keywords, Wrapper
from ..._recorder import RunHandle, is_refusal


class RunningWork:
    """The pieces of async work that are running side by side. Each has an event, which is set when it ends."""

    def __init__(self) -> None:
        self._events: set[Any] = set()

    def __bool__(self) -> bool:
        return bool(self._events)

    @contextmanager
    def track(self, ended: Any) -> Iterator[None]:
        """Count the block as running work, and set the event `ended` when it is over."""
        self._events.add(ended)
        try:
            yield
        finally:
            self._events.remove(ended)
            ended.set()

    async def wait(self) -> None:
        """Wait for the work that is running now, and not for any that begins meanwhile."""
        for ended in list(self._events):
            await ended.wait()


_running_tools: WeakKeyDictionary[RunHandle, RunningWork] = WeakKeyDictionary()


def raise_refusal_last(run_tool: Wrapper) -> Wrapper:
    """Extend an async tool's wrapper, so that a refusal is raised only when the tools beside it have ended.

    Use it for a framework that cancels the other tools at the first exception, and keeps only the results that it has
    by then.
    """

    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        run = RunHandle.current()
        if run is None:
            return await run_tool(wrapped, instance, args, kwargs)

        running = _running_tools.setdefault(run, RunningWork())
        try:
            with running.track(asyncio.Event()):
                return await run_tool(wrapped, instance, args, kwargs)
        except Exception as error:
            if is_refusal(error):
                await asyncio.sleep(0)  # The other tools may not have begun yet.
                while running:
                    await running.wait()
            raise

    return wrapper
