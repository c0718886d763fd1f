"""Stands on an HTTP response's bytes, and shows them to a watch as they pass."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import wrapt

from ..formats.body import cut_at_event, data_of, parse, split_events

if TYPE_CHECKING:
    from .stream_state import StreamState

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")


class _UsageFilter:
    """Takes the usage event that we asked for out of a stream that the app reads as bytes."""

    def __init__(self) -> None:
        self.rest = b""

    def __call__(self, chunk: bytes) -> bytes:
        whole, self.rest = cut_at_event(self.rest + chunk)
        if b"_tokens" not in whole:
            return whole
        return b"".join(event for event in _EVENT_END.split(whole) if not self._is_usage(event))

    @staticmethod
    def _is_usage(event: bytes) -> bool:
        payload = parse(data_of(split_events(event)[0]))
        return bool(payload.get("usage")) and not payload.get("choices")


class ResponseStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The response's byte stream, passed through."""

    def __init__(self, stream: Any, watch: StreamState) -> None:
        super().__init__(stream)
        self._self_watch = watch

    def __iter__(self) -> Iterator[bytes]:
        watch, add = self._self_watch, None
        hide = _UsageFilter() if watch.filters_bytes else None
        try:
            for chunk in self.__wrapped__:
                (add := add or watch.first_bytes())(chunk)
                yield hide(chunk) if hide else chunk
        except BaseException as error:
            self._self_stop(error)
            raise
        self._self_stop(None)
        if hide:
            yield hide.rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        watch, add = self._self_watch, None
        hide = _UsageFilter() if watch.filters_bytes else None
        try:
            async for chunk in self.__wrapped__:
                (add := add or watch.first_bytes())(chunk)
                yield hide(chunk) if hide else chunk
        except BaseException as error:
            self._self_stop(error)
            raise
        self._self_stop(None)
        if hide:
            yield hide.rest

    def _self_stop(self, error: BaseException | None) -> None:
        watch = self._self_watch
        if watch.parsed:
            return
        if error:
            watch.stopped(error)
        else:
            watch.end()

    def close(self) -> None:
        try:
            self.__wrapped__.close()
        finally:
            self._self_watch.closed()

    async def aclose(self) -> None:
        try:
            await self.__wrapped__.aclose()
        finally:
            self._self_watch.closed()

    def __del__(self) -> None:
        with suppress(AttributeError, ValueError):  # from wrapt, if an interrupt has cut `__init__` short
            self._self_watch.closed()
