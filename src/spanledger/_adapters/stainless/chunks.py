"""Passes the items of a parsed stream on to the app, and ends the call when they end."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ..._support.relaying import relaying, relaying_async
from ..formats.base import ChunkKind
from ..http.stream_state import StreamState


def wrap_chunks(state: StreamState, items: Any) -> Any:
    """Return a generator, sync or async as `items` is, that yields those items and tells `state` of them."""
    relay = _ChunkRelay(state)
    generator = relay.relay_async(items) if hasattr(items, "__anext__") else relay.relay(items)
    state.item_generator = weakref.ref(generator)
    return generator


class _ChunkRelay:
    """The relay between one parsed stream and the app. It hides a usage chunk that the app did not ask for.

    Many apps, and the client's own parsing helper, stop at the item that finishes the answer. So if a usage chunk is
    due, that item is held back until the usage has been read.
    """

    def __init__(self, state: StreamState) -> None:
        assert state.call is not None
        self._state = state
        self._call = state.call
        self._kind_of = state.body.wire_format.chunk_kind
        self._unfinished_choices = state.call.request.choices
        self._held: list[Any] = []

    def relay(self, items: Iterator[Any]) -> Iterator[Any]:
        state = self._state
        kind_of = self._kind_of
        held = self._held
        state.app_reads_items = True

        with relaying(items) as source:
            try:
                for item in source:
                    state.was_read = True
                    if kind_of(item) or held:
                        yield from self._items_to_release(item)
                    else:  # Nearly every item is plain content, whose kind is false.
                        yield item
            except BaseException as error:
                state.end(error)
                if isinstance(error, Exception):
                    yield from held
                raise

        state.end()
        yield from held
        self._call.raise_after_call(None)

    async def relay_async(self, items: AsyncIterator[Any]) -> AsyncIterator[Any]:
        state = self._state
        kind_of = self._kind_of
        held = self._held
        state.app_reads_items = True

        async with relaying_async(items) as source:
            try:
                async for item in source:
                    state.was_read = True
                    if kind_of(item) or held:
                        for released in self._items_to_release(item):
                            yield released
                    else:
                        yield item
            except BaseException as error:
                state.end(error)
                if isinstance(error, Exception):
                    for released in held:
                        yield released
                raise

        state.end()
        for released in held:
            yield released
        self._call.raise_after_call(None)

    def _items_to_release(self, item: Any) -> list[Any]:
        """Take an item near the end of the answer, and return the items that the app is to be given at this point."""
        state = self._state
        held = self._held
        kind = self._kind_of(item)

        if kind == ChunkKind.TRAILER and held:
            held.append(item)
            return []

        is_closing_usage = kind == ChunkKind.USAGE and (held or state.is_answer_delivered)
        if kind == ChunkKind.LAST or is_closing_usage:
            state.end()

        released = held[:]
        held.clear()

        if kind in (ChunkKind.FINISH, ChunkKind.FINISH_WITH_USAGE):
            self._unfinished_choices -= 1
            if self._unfinished_choices <= 0:
                if kind == ChunkKind.FINISH and state.usage_follows and not state.is_answer_delivered:
                    held.append(item)
                    return released
                state.answer_delivered()

        if kind == ChunkKind.USAGE and state.hides_usage:
            return released
        return [*released, item]
