"""Keeps a request's context with that request, where a server would lose it or pass it to the next.

asyncio reads a socket in the context of whoever last asked it to go on reading, and that is the app once it has taken
a large body (CPython issue 140947). uvicorn also begins a request that has been waiting from inside the one before it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry.context import Context, get_current, get_value

from .._operations.operation import OPERATION_KEY
from .._patching import Arguments, Keywords, Table
from .._support import Target
from .blocks import Block
from .context import outside_any_turn


def _resume_reading(wrapped: Any, transport: Any, args: Arguments, kwargs: Keywords) -> Any:
    below = getattr(getattr(transport, "_ssl_protocol", None), "_transport", transport)
    if getattr(below, "_server", True) is None:  # It is a client's, and anyio resumes it for every chunk.
        return wrapped(*args, **kwargs)
    return outside_any_turn(wrapped, transport, args, kwargs)


class _Dependency:
    """Stands in for a sync dependency's context manager, and notes the context that entering it has made."""

    context: Context | None = None

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        before = get_value(OPERATION_KEY)
        value = self._manager.__enter__()
        if get_value(OPERATION_KEY) is not before:
            self.context = get_current()
        return value

    def __exit__(self, *error: object) -> Any:
        return self._manager.__exit__(*error)


@asynccontextmanager
async def _enter_dependency(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
    """FastAPI enters a sync dependency in a copy of the context, so a turn that it opens would miss the handler."""
    dependency = _Dependency(args[0])
    block = None
    try:
        async with wrapped(dependency, *args[1:], **kwargs) as value:
            if dependency.context is not None:
                block = Block(dependency.context)
            yield value
    finally:
        if block is not None:
            block.leave()


def _uvicorns(module: str, protocol: str, since: str = "0") -> Target:
    return Target(f"uvicorn.protocols.http.{module}", f"{protocol}.on_response_complete", _LOST, since, None, "uvicorn")


_LOST = "a request can be charged to the one before it on its connection"
_MISSED = "a turn that a sync dependency opens misses its handler's calls"
# asyncio's transports have no public classes but abstract ones.
TABLE: Table = {
    Target("asyncio.selector_events", "_SelectorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.proactor_events", "_ProactorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.sslproto", "_SSLProtocolTransport.resume_reading", _LOST): _resume_reading,
    _uvicorns("h11_impl", "H11Protocol"): outside_any_turn,
    _uvicorns("httptools_impl", "HttpToolsProtocol"): outside_any_turn,
    _uvicorns("zttp_impl", "ZttpProtocol", since="0.58"): outside_any_turn,
    Target("fastapi.dependencies.utils", "contextmanager_in_threadpool", _MISSED): _enter_dependency,
}
