"""Closes a library's generator when the generator of ours that relays its items is closed.

The app takes our generator for the library's. When it closes ours, it expects the library's `finally` blocks to run.
"""

import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from operator import attrgetter
from types import GeneratorType
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class relaying(Generic[T]):
    """A context manager that gives an iterator over `source`, and closes it afterwards if it is a generator."""

    def __init__(self, source: Iterable[T]) -> None:
        self._iterator = iter(source)

    def __enter__(self) -> Iterator[T]:
        return self._iterator

    def __exit__(self, *error: object) -> None:
        if isinstance(self._iterator, GeneratorType):
            self._iterator.close()


class relaying_async(Generic[T]):
    """An async context manager that gives an iterator over `source`, and closes it afterwards if it is a generator."""

    def __init__(self, source: AsyncIterable[T]) -> None:
        self._iterator = aiter(source)
        self._next: Callable[[], Awaitable[T]] = self._first

    async def __aenter__(self) -> AsyncIterator[T]:
        return self

    async def __aexit__(self, *error: object) -> None:
        if isinstance(self._iterator, AsyncGenerator):
            await self._iterator.aclose()

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    __anext__: Any = property(attrgetter("_next"))  # A method would add a Python call to every item.

    def _first(self) -> Awaitable[T]:
        """Ask for the first item, and let all later requests go straight to the source."""
        self._next = self._iterator.__anext__
        return first_step(self._iterator)


def first_step(iterator: AsyncIterator[T]) -> Awaitable[T]:
    """Ask an async generator for its first item, without registering the generator with the event loop.

    The loop would otherwise close the generator at the same time as we do.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return anext(iterator)
    finally:
        sys.set_asyncgen_hooks(*hooks)
