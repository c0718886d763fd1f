"""Traces the work that an entry point hands back undone: a coroutine, a generator or an async generator.

One such entry point serves for streamed runs and whole ones, so only its result shows which wrapper fits. The handle
begins when the work first runs, as the app may do that much later, in another task, or never.
"""

import inspect
from typing import Any

from ..._patching import Arguments, Keywords, Wrapper


class _Work:
    """A stand-in for the function that has already returned `work`."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._work

    def __del__(self) -> None:
        """Close a coroutine whose replacement never started, or Python would warn that it was never awaited."""
        work = self._work
        if inspect.iscoroutine(work) and inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
            work.close()


def trace_work(wrapper: Wrapper, work: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Return a replacement for `work`, which a call with these arguments has returned, that runs it under `wrapper`."""
    traced = wrapper(_Work(work), instance, args, kwargs)
    traced.__name__ = work.__name__
    traced.__qualname__ = work.__qualname__
    return traced
