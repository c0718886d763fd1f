"""The four shapes of wrapper: function, coroutine, generator and async generator.

Each takes a function that makes a handle, or returns `None` to stay out. The app's call runs outside every fault
guard, and the context is never left attached across a `yield`.
"""

import time
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import nullcontext
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from opentelemetry.context import Context, attach, detach, get_current

from .._operations.operation import discard_begun
from .._recorder import Handle, enabled
from .._support import contained, swallow
from .._support.relaying import first_step
from .._support.stack import require_room

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Begin = Callable[[Any, Arguments, Keywords], Handle[Any] | None]
Wrapper = Callable[[Any, Any, Arguments, Keywords], Any]
HandOver = Callable[[Handle[Any], Any], Any]
"""Takes an open handle and the coroutine or generator that a function returned, and gives what is to end the handle."""

_NOT_YET_RUN = (CoroutineType, GeneratorType, AsyncGeneratorType)
_READING, _ENDING = contained("read a result", decides=True), contained("end a span", decides=True)


def begin_handle(
    begin: Begin, instance: object, args: Arguments, kwargs: Keywords, current: Context | None = None
) -> Handle[Any] | None:
    require_room()
    since = time.time_ns()
    try:
        return begin(instance, args, kwargs) if enabled(current) else None
    except BaseException as error:
        discard_begun(since)
        if not swallow("begin a span", error, decides=True):
            raise
    return None


def fail(handle: Handle[Any], error: BaseException) -> None:
    try:
        with _ENDING:
            handle.end(error)
            return
    except BaseException:
        handle.end_regardless(error)  # An interrupt must not keep its reservation from being settled.
        raise
    handle.end_regardless(error)  # Nor must a fault.


def finish(handle: Handle[Any]) -> None:
    with _ENDING:
        handle.end()
        return
    handle.end_regardless()


def _leave(context: Context | None, outer: Context) -> None:
    """An interrupt that comes inside `attach` or `detach` leaves the context attached, with no token to detach it."""
    if get_current() is context:
        attach(outer)


def function(begin: Begin, hand_over: HandOver | None = None) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (handle := begin_handle(begin, instance, args, kwargs, outer)) is None:
            return wrapped(*args, **kwargs)
        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner or handle.admits:
                    handle.admit()
                result = wrapped(*args, **kwargs)
                if hand_over is not None and type(result) in _NOT_YET_RUN:
                    return hand_over(handle, result)
                with _READING:
                    handle.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(handle)
        except BaseException as error:
            try:
                _leave(context, outer)
            finally:
                fail(handle, error)
            raise
        handle.raise_after_call(result)
        return result

    return wrapper


def coroutine(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (handle := begin_handle(begin, instance, args, kwargs, outer)) is None:
            return await wrapped(*args, **kwargs)
        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner or handle.admits:
                    await handle.admit_async()
                result = await wrapped(*args, **kwargs)
                with _READING:
                    handle.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(handle)
        except BaseException as error:
            try:
                _leave(context, outer)
            finally:
                fail(handle, error)
            raise
        handle.raise_after_call(result)
        return result

    return wrapper


class _Resumed:
    """Attaches a handle's context for one step of a generator, and keeps what the step made of it for the next."""

    def __init__(self, handle: Handle[Any]) -> None:
        self._outer = get_current()
        self._context = handle.context or self._outer

    def leave(self) -> None:
        _leave(self._context, self._outer)

    def __enter__(self) -> None:
        self._token = attach(self._context)

    def __exit__(self, *error: object) -> None:
        self._context = get_current()
        detach(self._token)


def _read_item(handle: Handle[Any], item: object) -> None:
    with _READING:
        if handle.yielded(item):
            handle.end()


def generator(begin: Begin) -> Wrapper:
    """Passes on what is sent or thrown in, as `yield from` does."""

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Generator[Any, Any, Any]:
        if (handle := begin_handle(begin, instance, args, kwargs)) is None:
            return (yield from wrapped(*args, **kwargs))
        resumed, items, given = _Resumed(handle), None, None
        try:
            with resumed:
                if handle.owner:
                    handle.admit()
                items = iter(wrapped(*args, **kwargs))
            step = None
            while True:
                try:
                    with resumed:
                        item = next(items) if step is None else step(given)
                except StopIteration as stop:
                    result = stop.value
                    break
                finally:
                    given = None  # An exception would refer to itself through this frame.
                if handle.reads_items:
                    _read_item(handle, item)
                try:
                    handle.paused_at_yield(True)
                    given = yield item
                    step = None if given is None else items.send
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "throw"):
                        raise
                    step, given = items.throw, thrown
                handle.paused_at_yield(False)
            finish(handle)
        except BaseException as error:
            try:
                resumed.leave()
                if close := getattr(items, "close", None):
                    with resumed:
                        close()
            finally:
                fail(handle, error)
            raise
        handle.raise_after_call(result)
        return result

    return wrapper


def _pause(handle: Handle[Any] | None, paused: bool) -> bool:
    if handle:
        handle.paused_at_yield(paused)
    return paused


def async_generator(begin: Begin, decorated: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Passes on what is sent or thrown in. As there is no `async yield from`, a decorator cannot hand over to this
    wrapper: with `decorated`, it is itself the function that takes that one's place.
    """

    async def wrapper(*call: Any, **named: Any) -> AsyncGenerator[Any, Any]:
        wrapped, instance, args, kwargs = call if decorated is None else (decorated, None, call, named)
        handle = begin_handle(begin, instance, args, kwargs)
        resumed, paused = _Resumed(handle) if handle else nullcontext(), False
        items = given = None
        try:
            with resumed:
                if handle and handle.owner:
                    await handle.admit_async()
                items = aiter(wrapped(*args, **kwargs))
            step: Any = first_step
            given = items
            while True:
                try:
                    with resumed:
                        item = await step(given)
                except StopAsyncIteration:
                    break
                finally:
                    given = None  # An exception would refer to itself through this frame.
                if handle and handle.reads_items:
                    _read_item(handle, item)
                try:
                    paused = _pause(handle, True)
                    given = yield item
                    paused = _pause(handle, False)
                    step, given = (anext, items) if given is None else (items.asend, given)
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "athrow"):
                        raise
                    step, given = items.athrow, thrown
            if handle:
                finish(handle)
        except BaseException as error:
            try:
                if isinstance(resumed, _Resumed):
                    resumed.leave()
                if close := getattr(items, "aclose", None):
                    with resumed:
                        await close()
            finally:
                if handle:
                    # A loop that is shutting down cancels the task that would have closed the generator.
                    fail(handle, GeneratorExit() if paused and isinstance(error, CancelledError) else error)
            raise
        if handle:
            handle.raise_after_call(None)

    return wrapper


def calls(begin: Begin) -> tuple[Wrapper, Wrapper]:
    """For a function and its async twin."""
    return function(begin), coroutine(begin)


def streams(begin: Begin, begin_async: Begin | None = None) -> tuple[Wrapper, Wrapper]:
    return generator(begin), async_generator(begin_async or begin)
