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
from .._runtime.handles import Layer
from .._runtime.operation import unfinished
from .._support.faults import contained, swallow
from .._support.lock import LOCK

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Begin = Callable[[Any, Arguments, Keywords], Layer[Any] | None]
Wrapper = Callable[[Any, Any, Arguments, Keywords], Any]

_READING, _ENDING = contained("read a result", decides=True), contained("end a span", decides=True)


def begin_layer(begin: Begin, instance: object, args: Arguments, kwargs: Keywords) -> Layer[Any] | None:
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


def fail(layer: Layer[Any], error: BaseException) -> None:
    try:
        with _ENDING:
            layer.end(error)
            return
    except BaseException:
        if layer.owner:  # An interrupt must not keep its reservation from being settled.
            layer.operation.end(error)
        raise
    if layer.owner:  # Nor must a fault.
        layer.operation.end(error)


def finish(layer: Layer[Any]) -> None:
    with _ENDING:
        layer.end()
        return
    if layer.owner:
        layer.operation.end()


def _hand_back(layer: Layer[Any], result: Any = None) -> Any:
    if layer.operation.objects:
        layer.raise_objection(result)
    return result


def _leave(context: Context | None, outer: Context) -> None:
    """An interrupt that comes inside `attach` or `detach` leaves the context attached, with no token to detach it."""
    if get_current() is context:
        attach(outer)


def function(begin: Begin) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return wrapped(*args, **kwargs)
        context = layer.context
        try:
            token = None if context is None else attach(context)
            try:
                if layer.owner:
                    layer.admit()
                result = wrapped(*args, **kwargs)
                with _READING:
                    layer.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(layer)
        except BaseException as error:
            try:
                _leave(context, outer)
            finally:
                fail(layer, error)
            raise
        return _hand_back(layer, result)

    return wrapper


def coroutine(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return await wrapped(*args, **kwargs)
        context = layer.context
        try:
            token = None if context is None else attach(context)
            try:
                if layer.owner:
                    await layer.admit_async()
                result = await wrapped(*args, **kwargs)
                with _READING:
                    layer.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(layer)
        except BaseException as error:
            try:
                _leave(context, outer)
            finally:
                fail(layer, error)
            raise
        return _hand_back(layer, result)

    return wrapper


class _Resumed:
    """Attaches a layer's context for one step of a generator, and keeps what the step made of it for the next."""

    def __init__(self, layer: Layer[Any]) -> None:
        self._outer = get_current()
        self._context = layer.context or self._outer

    def leave(self) -> None:
        _leave(self._context, self._outer)

    def __enter__(self) -> None:
        self._token = attach(self._context)

    def __exit__(self, *error: object) -> None:
        self._context = get_current()
        detach(self._token)


def _read_item(layer: Layer[Any], item: object) -> None:
    with _READING:
        if layer.yielded(item):
            layer.end()


def _paused_marker(layer: Layer[Any] | None) -> Any:
    """The object on which to note that the generator waits at a `yield`."""
    return layer.operation if layer and layer.owner else SimpleNamespace(with_app=False)


def generator(begin: Begin) -> Wrapper:
    """Passes on what is sent or thrown in, as `yield from` does."""

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Generator[Any, Any, Any]:
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return (yield from wrapped(*args, **kwargs))
        resumed, marker = _Resumed(layer), _paused_marker(layer)
        items = given = None
        try:
            with resumed:
                if layer.owner:
                    layer.admit()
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
                if layer.reads_items:
                    _read_item(layer, item)
                try:
                    marker.with_app = True
                    given = yield item
                    step = None if given is None else items.send
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "throw"):
                        raise
                    step, given = items.throw, thrown
                marker.with_app = False
            finish(layer)
        except BaseException as error:
            try:
                resumed.leave()
                if close := getattr(items, "close", None):
                    with resumed:
                        close()
            finally:
                fail(layer, error)
            raise
        return _hand_back(layer, result)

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
        layer = begin_layer(begin, instance, args, kwargs)
        resumed, marker = _Resumed(layer) if layer else nullcontext(), _paused_marker(layer)
        items = given = None
        try:
            with resumed:
                if layer and layer.owner:
                    await layer.admit_async()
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
                if layer and layer.reads_items:
                    _read_item(layer, item)
                try:
                    marker.with_app = True
                    given = yield item
                    marker.with_app = False
                    step, given = (anext, items) if given is None else (items.asend, given)
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "athrow"):
                        raise
                    step, given = items.athrow, thrown
            if layer:
                finish(layer)
        except BaseException as error:
            try:
                if isinstance(resumed, _Resumed):
                    resumed.leave()
                if close := getattr(items, "aclose", None):
                    with resumed:
                        await close()
            finally:
                if layer:
                    # A loop that is shutting down cancels the task that would have closed the generator.
                    fail(layer, GeneratorExit() if marker.with_app and isinstance(error, CancelledError) else error)
            raise
        if layer:
            _hand_back(layer)

    return wrapper
