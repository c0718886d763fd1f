"""Puts a wrapper around the app's own functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from .._core.outcome import Ending
from .._recorder import Handle
from . import wrappers

P = ParamSpec("P")
R = TypeVar("R")


def decorate(function: Callable[P, R], begin: wrappers.Begin) -> Callable[P, R]:
    """The result is a real function of the same sort, as frameworks look at that and at its signature."""
    if _is_of_sort(function, inspect.isasyncgenfunction):
        return cast(Callable[P, R], functools.wraps(function)(wrappers.async_generator(begin, function)))
    if _is_of_sort(function, inspect.iscoroutinefunction):
        run = wrappers.coroutine(begin)

        async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await run(function, None, args, kwargs)

        return cast(Callable[P, R], functools.wraps(function)(traced_coroutine))
    if _is_of_sort(function, inspect.isgeneratorfunction):
        iterate = wrappers.generator(begin)

        def traced_generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from iterate(function, None, args, kwargs))

        return cast(Callable[P, R], functools.wraps(function)(traced_generator))
    call = wrappers.function(begin, _hand_over)
    return functools.wraps(function)(lambda *args, **kwargs: call(function, None, args, kwargs))


def _is_of_sort(function: object, test: Callable[[object], bool]) -> bool:
    """A callable object is of the sort that its `__call__` is."""
    return test(function) or test(type(function).__call__)


def _hand_over(handle: Handle[Any], work: Any) -> Any:
    """Keep the handle open over a coroutine or generator that a plain function has returned.

    Only the result can tell: a decorator over an async function may pass its coroutine on, or may run it.
    """
    rest = _Rest(handle, work)
    if inspect.iscoroutine(work):
        shape = wrappers.coroutine
    elif inspect.isgenerator(work):
        shape = wrappers.generator
    else:
        shape = wrappers.async_generator
    traced = shape(lambda *_: rest)(lambda: work, None, (), {})
    traced.__name__ = work.__name__
    traced.__qualname__ = work.__qualname__
    return traced


class _Rest(Handle[Any]):
    """Stands in for a handle that has been admitted, while the work that its function returned is run."""

    def __init__(self, handle: Handle[Any], work: Any) -> None:
        self._handle = handle
        self._work = work
        self._ended = False
        self.context = handle.context

    def returned(self, value: Any) -> None:
        self._handle.returned(value)

    def paused_at_yield(self, paused: bool) -> None:
        self._handle.paused_at_yield(paused)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._ended = True
        self._handle.end(error, ending)

    def end_regardless(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._handle.end_regardless(error, ending)

    def __del__(self) -> None:
        """Work that is closed or dropped before its first step runs no code, and so would never end the handle."""
        if not self._ended:
            if inspect.iscoroutine(self._work) and inspect.getcoroutinestate(self._work) == inspect.CORO_CREATED:
                self._work.close()  # Ours has had the warning that it was never awaited, if one was due.
            wrappers.fail(self._handle, GeneratorExit())
