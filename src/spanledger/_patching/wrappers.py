"""The four shapes of wrapper: function, coroutine, generator and async generator.

Each takes a function that begins a layer, or returns `None` to stay out. The app's call runs outside every fault
guard, and the context is never left attached across a `yield`.
"""

from __future__ import annotations

import sys
import threading
import time
from asyncio import CancelledError
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from opentelemetry.context import Context, attach, detach, get_current

from .._runtime.context import enabled
from .._runtime.handles import Handle
from .._runtime.operation import unfinished
from .._support.faults import contained, swallow
from .._support.lock import LOCK

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Begin = Callable[[Any, Arguments, Keywords], Handle[Any] | None]
Wrapper = Callable[[Any, Any, Arguments, Keywords], Any]

_READING, _ENDING = contained("read a result", decides=True), contained("end a span", decides=True)


def begin_handle(begin: Begin, instance: object, args: Arguments, kwargs: Keywords) -> Handle[Any] | None:
    since = time.time_ns()
    try:
        return begin(instance, args, kwargs) if enabled() else None
    except BaseException as error:
        _discard_begun(since)
        if not swallow("begin a span", error, decides=True):
            raise
    return None


def _discard_begun(since: int) -> None:
    """Forget what this thread has begun since then. Its wrapper never got hold of it, so nothing would end it."""
    with LOCK:
        for operation in list(unfinished):
            mine = operation.thread == threading.get_ident() and operation.started >= since
            if mine and operation.kind != "tool_round":  # A round belongs to its reply.
                unfinished.pop(operation, None)
                if operation.parent:
                    operation.parent.running.pop(operation, None)


def fail(handle: Handle[Any], error: BaseException) -> None:
    try:
        with _ENDING:
            handle.end(error)
            return
    except BaseException:
        if handle.owner:  # An interrupt must not keep its reservation from being settled.
            handle.operation.end(error)
        raise
    if handle.owner:  # Nor must a fault.
        handle.operation.end(error)


def finish(handle: Handle[Any]) -> None:
    with _ENDING:
        handle.end()
        return
    if handle.owner:
        handle.operation.end()


def _hand_back(handle: Handle[Any], result: Any = None) -> Any:
    if handle.operation.objects:
        handle.raise_objection(result)
    return result


def _leave(context: Context | None, outer: Context) -> None:
    """An interrupt that comes inside `attach` or `detach` leaves the context attached, with no token to detach it."""
    if get_current() is context:
        attach(outer)


def function(begin: Begin) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (handle := begin_handle(begin, instance, args, kwargs)) is None:
            return wrapped(*args, **kwargs)
        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner:
                    handle.admit()
                result = wrapped(*args, **kwargs)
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
        return _hand_back(handle, result)

    return wrapper


def coroutine(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (handle := begin_handle(begin, instance, args, kwargs)) is None:
            return await wrapped(*args, **kwargs)
        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner:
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
        return _hand_back(handle, result)

    return wrapper


class _Resumed:
    """Attaches a layer's context for one step of a generator, and keeps what the step made of it for the next."""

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


def _paused_marker(handle: Handle[Any] | None) -> Any:
    """The object on which to note that the generator waits at a `yield`."""
    return handle.operation if handle and handle.owner else SimpleNamespace(with_app=False)


def generator(begin: Begin) -> Wrapper:
    """Passes on what is sent or thrown in, as `yield from` does."""

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Generator[Any, Any, Any]:
        if (handle := begin_handle(begin, instance, args, kwargs)) is None:
            return (yield from wrapped(*args, **kwargs))
        resumed, marker = _Resumed(handle), _paused_marker(handle)
        items = given = None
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
                    marker.with_app = True
                    given = yield item
                    step = None if given is None else items.send
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "throw"):
                        raise
                    step, given = items.throw, thrown
                marker.with_app = False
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
        return _hand_back(handle, result)

    return wrapper


def _first_step(items: Any) -> Awaitable[Any]:
    """Hide a generator from the event loop, which would otherwise close it at the same time as we do."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return anext(items)  # type: ignore[no-any-return]
    finally:
        sys.set_asyncgen_hooks(*hooks)


def async_generator(begin: Begin, decorated: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Passes on what is sent or thrown in. As there is no `async yield from`, a decorator cannot hand over to this
    wrapper: with `decorated`, it is itself the function that takes that one's place.
    """

    async def wrapper(*call: Any, **named: Any) -> AsyncGenerator[Any, Any]:
        wrapped, instance, args, kwargs = call if decorated is None else (decorated, None, call, named)
        handle = begin_handle(begin, instance, args, kwargs)
        resumed, marker = _Resumed(handle) if handle else nullcontext(), _paused_marker(handle)
        items = given = None
        try:
            with resumed:
                if handle and handle.owner:
                    await handle.admit_async()
                items = aiter(wrapped(*args, **kwargs))
            step: Any = _first_step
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
                    marker.with_app = True
                    given = yield item
                    marker.with_app = False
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
                    fail(handle, GeneratorExit() if marker.with_app and isinstance(error, CancelledError) else error)
            raise
        if handle:
            _hand_back(handle)

    return wrapper
