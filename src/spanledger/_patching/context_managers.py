"""The wrapper for a function that returns an async context manager."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry.context import attach, get_current, get_value

from .._operations.operation import OPERATION_KEY
from .observers import READING
from .wrappers import Arguments, Begin, Keywords, Wrapper, begin_handle, fail, finish


def async_context_manager(begin: Begin) -> Wrapper:
    """The handle lasts as long as the `async with` block. It is told of the block's value by `yielded`."""

    @asynccontextmanager
    async def traced(manager: Any, instance: Any, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
        outer = get_current()
        if (handle := begin_handle(begin, instance, args, kwargs)) is None:
            async with manager as value:
                yield value
            return
        context = handle.context or outer
        try:
            try:
                attach(context)
                async with manager as value:
                    with READING:
                        handle.yielded(value)
                    yield value
            finally:
                # Not `detach`: a block in an abandoned generator is left from another task, where that would fail.
                if get_value(OPERATION_KEY) is context.get(OPERATION_KEY):
                    attach(outer)
            finish(handle)
        except BaseException as error:
            fail(handle, error)
            raise

    return lambda wrapped, instance, args, kwargs: traced(wrapped(*args, **kwargs), instance, args, kwargs)
