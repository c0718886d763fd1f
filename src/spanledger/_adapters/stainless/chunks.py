"""Hands on the items of a parsed stream. It hides a usage chunk that we asked for, and may hold back the last item."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any

from ..._support.relaying import relaying, relaying_async
from ..formats.base import ChunkKind
from ..http.stream_state import StreamState


def wrap_chunks(stream: StreamState, items: Any) -> Any:
    chunks = _Chunks(stream)
    generator = chunks.relay_async(items) if hasattr(items, "__anext__") else chunks.relay(items)
    stream.items = weakref.ref(generator)
    return generator


class _Chunks:
    """The items of one stream, on their way to the app."""

    def __init__(self, stream: StreamState) -> None:
        self._stream, self._kind_of = stream, stream.body.wire_format.chunk_kind
        assert stream.call is not None
        self._call, self._choices_left = stream.call, stream.call.request.choices
        self._held: list[Any] = []

    def relay(self, items: Iterator[Any]) -> Iterator[Any]:
        stream, kind_of, held = self._stream, self._kind_of, self._held
        stream.parsed = True
        with relaying(items) as source:
            try:
                for item in source:
                    stream.was_read = True
                    if not (kind_of(item) or held):
                        yield item
                    else:
                        yield from self._pass(item)
            except BaseException as error:
                stream.end(error)
                if isinstance(error, Exception):
                    yield from held
                raise
        stream.end()
        yield from held
        self._call.raise_after_call(None)

    async def relay_async(self, items: AsyncIterator[Any]) -> AsyncIterator[Any]:
        stream, kind_of, held = self._stream, self._kind_of, self._held
        stream.parsed = True
        async with relaying_async(items) as source:
            try:
                async for item in source:
                    stream.was_read = True
                    if not (kind_of(item) or held):
                        yield item
                    else:
                        for passed in self._pass(item):
                            yield passed
            except BaseException as error:
                stream.end(error)
                if isinstance(error, Exception):
                    for passed in held:
                        yield passed
                raise
        stream.end()
        for passed in held:
            yield passed
        self._call.raise_after_call(None)

    def _pass(self, item: Any) -> list[Any]:
        """The items to hand on now.

        Many apps, and the client's own parsing helper, stop at the item that finishes the answer. So that is held
        until the usage behind it has been read, if any is due.
        """
        stream, kind, held = self._stream, self._kind_of(item), self._held
        finishes = kind in (ChunkKind.FINISH, ChunkKind.FINISH_WITH_USAGE)
        self._choices_left -= finishes
        if kind == ChunkKind.TRAILER and held:
            held.append(item)
            return []
        if kind == ChunkKind.LAST or (kind == ChunkKind.USAGE and (held or stream.delivered)):
            stream.end()
        passed = held[:]
        held.clear()
        if finishes and self._choices_left <= 0:
            if kind == ChunkKind.FINISH and stream.usage_follows and not stream.delivered:
                held.append(item)
                return passed
            stream.answer_delivered()
        return passed if kind == ChunkKind.USAGE and stream.hides_usage else [*passed, item]
