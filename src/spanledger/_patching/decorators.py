"""Puts a wrapper around the app's own functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from . import wrappers

P = ParamSpec("P")
R = TypeVar("R")


def decorate(function: Callable[P, R], begin: wrappers.Begin) -> Callable[P, R]:
    """The result is a real function of the same sort, as frameworks look at that and at its signature."""
    if inspect.isasyncgenfunction(function):
        return cast(Callable[P, R], functools.wraps(function)(wrappers.async_generator(begin, function)))
    if inspect.iscoroutinefunction(function):
        run = wrappers.coroutine(begin)

        async def traced_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await run(function, None, args, kwargs)

        return cast(Callable[P, R], functools.wraps(function)(traced_coroutine))
    if inspect.isgeneratorfunction(function):
        iterate = wrappers.generator(begin)

        def traced_generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from iterate(function, None, args, kwargs))

        return cast(Callable[P, R], functools.wraps(function)(traced_generator))
    call = wrappers.function(begin)
    return functools.wraps(function)(lambda *args, **kwargs: call(function, None, args, kwargs))
