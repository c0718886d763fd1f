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
    """Return a replacement for `function` that traces each call with the handle that `begin` makes.

    The replacement is a real function of the same kind (plain, async, generator or async generator) and has the same
    signature, because frameworks inspect both.
    """
    traced: Callable[..., Any]
    if _is_of_kind(function, inspect.isasyncgenfunction):
        traced = wrappers.async_generator(begin, decorated=function)
    elif _is_of_kind(function, inspect.iscoroutinefunction):
        traced = _traced_coroutine(function, begin)
    elif _is_of_kind(function, inspect.isgeneratorfunction):
        traced = _traced_generator(function, begin)
    else:
        traced = _traced_function(function, begin)
    return cast(Callable[P, R], functools.wraps(function)(traced))


def _is_of_kind(function: object, test: Callable[[object], bool]) -> bool:
    """Return whether `test` holds for a function, or for the `__call__` method of a callable object."""
    return test(function) or test(type(function).__call__)


def _traced_coroutine(function: Callable[..., Any], begin: wrappers.Begin) -> Callable[..., Any]:
    wrapper = wrappers.coroutine(begin, hand_over=hand_over)

    async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(function, None, args, kwargs)

    return traced_coroutine


def _traced_generator(function: Callable[..., Any], begin: wrappers.Begin) -> Callable[..., Any]:
    wrapper = wrappers.generator(begin)

    def traced_generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from wrapper(function, None, args, kwargs))

    return traced_generator


def _traced_function(function: Callable[..., Any], begin: wrappers.Begin) -> Callable[..., Any]:
    wrapper = wrappers.function(begin, hand_over=hand_over)

    def traced_function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, None, args, kwargs)

    return traced_function


def hand_over(handle: Handle[Any], work: Any) -> Any:
    """Wrap the coroutine or generator that a function has returned, so that the handle ends when that does.

    Only the result shows that this is needed. Another decorator over an async function looks like a plain function, and
    may either return the coroutine or run it.
    """
    handed_over = _HandedOverHandle(handle, work)
    build_wrapper: Callable[[wrappers.Begin], Callable[..., Any]]
    if inspect.iscoroutine(work):
        build_wrapper = functools.partial(wrappers.coroutine, hand_over=hand_over)
    elif inspect.isgenerator(work):
        build_wrapper = wrappers.generator
    else:
        build_wrapper = wrappers.async_generator

    wrapper = build_wrapper(lambda instance, args, kwargs: handed_over)
    traced = wrapper(lambda: work, None, (), {})
    traced.__name__ = work.__name__
    traced.__qualname__ = work.__qualname__
    return traced


class _HandedOverHandle(Handle[Any]):
    """A stand-in for an open handle, while the coroutine or generator that its function returned is run.

    It is not an owner, so the second wrapper does not admit the work again.
    """

    def __init__(self, handle: Handle[Any], work: Any) -> None:
        self._handle = handle
        self._work = work
        self._ended = False
        self.context = handle.context
        self.reads_items = handle.reads_items

    def returned(self, value: Any) -> None:
        self._handle.returned(value)

    def yielded(self, item: Any) -> bool:
        return self._handle.yielded(item)

    def paused_at_yield(self, paused: bool) -> None:
        self._handle.paused_at_yield(paused)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._ended = True
        self._handle.end(error, ending)

    def end_regardless(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        self._handle.end_regardless(error, ending)

    def __del__(self) -> None:
        """End the handle of work that was closed or dropped before its first step, and so ran none of our code."""
        if self._ended:
            return
        if inspect.iscoroutine(self._work) and inspect.getcoroutinestate(self._work) == inspect.CORO_CREATED:
            # If a "never awaited" warning was due, Python has given it for our coroutine. Closing avoids a second.
            self._work.close()
        wrappers.fail(self._handle, GeneratorExit())
