"""The four shapes of wrapper: function, coroutine, generator and async generator.

Each takes a function that begins a layer, or returns `None` to stay out. The app's call runs outside every fault
guard, and the context is never left attached across a `yield`.
"""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from opentelemetry.context import attach, detach, get_current

from .._core.faults import contained
from .layers import Layer
from .tree import enabled

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Begin = Callable[[Any, Arguments, Keywords], Layer[Any] | None]
Wrapper = Callable[[Any, Any, Arguments, Keywords], Any]

_BEGINNING, _READING, _ENDING = contained("begin a span"), contained("read a result"), contained("end a span")


def begin_layer(begin: Begin, instance: object, args: Arguments, kwargs: Keywords) -> Layer[Any] | None:
    with _BEGINNING:
        return begin(instance, args, kwargs) if enabled() else None
    return None


def fail(layer: Layer[Any], error: BaseException) -> None:
    with _ENDING:
        layer.end(error)


def finish(layer: Layer[Any], result: Any = None) -> Any:
    with _ENDING:
        layer.end()
    if layer.operation.objects:
        layer.raise_objection(result)
    return result


def function(begin: Begin) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return wrapped(*args, **kwargs)
        token = None if layer.context is None else attach(layer.context)
        try:
            if layer.owner:
                layer.admit()
            result = wrapped(*args, **kwargs)
            with _READING:
                layer.returned(result)
        except BaseException as error:
            fail(layer, error)
            raise
        finally:
            if token is not None:
                detach(token)
        return finish(layer, result)

    return wrapper


def coroutine(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return await wrapped(*args, **kwargs)
        token = None if layer.context is None else attach(layer.context)
        try:
            if layer.owner:
                await layer.admit_async()
            result = await wrapped(*args, **kwargs)
            with _READING:
                layer.returned(result)
        except BaseException as error:
            fail(layer, error)
            raise
        finally:
            if token is not None:
                detach(token)
        return finish(layer, result)

    return wrapper


class _Resumed:
    """Attaches a layer's context for one step of a generator, and keeps what the step made of it for the next."""

    def __init__(self, layer: Layer[Any]) -> None:
        self._context = layer.context or get_current()

    def __enter__(self) -> None:
        self._token = attach(self._context)

    def __exit__(self, *error: object) -> None:
        self._context = get_current()
        detach(self._token)


def _read_item(layer: Layer[Any], item: object) -> None:
    with _READING:
        if layer.yielded(item):
            layer.end()


def generator(begin: Begin) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Generator[Any, Any, Any]:
        if (layer := begin_layer(begin, instance, args, kwargs)) is None:
            return (yield from wrapped(*args, **kwargs))
        resumed, items, sent = _Resumed(layer), None, None
        try:
            with resumed:
                if layer.owner:
                    layer.admit()
                items = iter(wrapped(*args, **kwargs))
            while True:
                with resumed:
                    item = next(items) if sent is None else items.send(sent)
                if layer.reads_items:
                    _read_item(layer, item)
                sent = yield item
        except StopIteration as stop:
            result = stop.value
        except BaseException as error:
            try:
                if close := getattr(items, "close", None):
                    with resumed:
                        close()
            finally:
                fail(layer, error)
            raise
        return finish(layer, result)

    return wrapper


def first_step(items: AsyncIterator[Any], default: object) -> Awaitable[Any]:
    """Hide a generator from the event loop, which would otherwise close it at the same time as we do."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return anext(items, default)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def async_generator(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
        layer = begin_layer(begin, instance, args, kwargs)
        resumed, items = _Resumed(layer) if layer else nullcontext(), None
        reading = layer.operation if layer and layer.owner else SimpleNamespace(with_app=False)
        try:
            with resumed:
                if layer and layer.owner:
                    await layer.admit_async()
                items = aiter(wrapped(*args, **kwargs))
                item = await first_step(items, resumed)
            while item is not resumed:
                if layer and layer.reads_items:
                    _read_item(layer, item)
                reading.with_app = True
                yield item
                reading.with_app = False
                with resumed:
                    item = await anext(items, resumed)
        except BaseException as error:
            try:
                if close := getattr(items, "aclose", None):
                    with resumed:
                        await close()
            finally:
                if layer:
                    # A loop that is shutting down cancels the task that would have closed the generator.
                    fail(layer, GeneratorExit() if reading.with_app and isinstance(error, CancelledError) else error)
            raise
        if layer:
            finish(layer)

    return wrapper
