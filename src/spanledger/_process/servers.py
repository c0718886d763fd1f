"""Keeps a request's context with that request, where a server would lose it or pass it to the next request.

asyncio reads a socket in the context of whoever last asked it to resume reading, which is the app once it has received
a large body (CPython issue 140947). uvicorn also begins a waiting request from inside the one before it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry.context import Context, get_current, get_value

from .._operations.operation import OPERATION_KEY
from .._patching import Arguments, Keywords, Patches
from .._support import Target
from .blocks import Block
from .context import outside_any_turn


def _resume_reading(wrapped: Any, transport: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Resume reading a server's socket in an empty context, which the next request on it will inherit."""
    ssl_protocol = getattr(transport, "_ssl_protocol", None)
    socket_transport = getattr(ssl_protocol, "_transport", transport)
    is_a_clients = getattr(socket_transport, "_server", True) is None
    if is_a_clients:  # anyio resumes a client's transport for every chunk, so this has to be cheap.
        return wrapped(*args, **kwargs)
    return outside_any_turn(wrapped, transport, args, kwargs)


class _Dependency:
    """A proxy for a sync dependency's context manager, which records the context if entering it opens a turn."""

    context: Context | None = None

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        operation_before = get_value(OPERATION_KEY)
        value = self._manager.__enter__()
        if get_value(OPERATION_KEY) is not operation_before:
            self.context = get_current()
        return value

    def __exit__(self, *error: object) -> Any:
        return self._manager.__exit__(*error)


@asynccontextmanager
async def _enter_dependency(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
    """Make a turn that a sync dependency opens current for the request's handler too.

    FastAPI enters such a dependency in a copy of the context, which the handler never sees.
    """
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


def _uvicorn_target(module: str, protocol: str, since: str = "0") -> Target:
    """Return the method in which one of uvicorn's protocols begins the next request of a connection."""
    return Target(
        f"uvicorn.protocols.http.{module}", f"{protocol}.on_response_complete", _LOST, since, package="uvicorn"
    )


_LOST = "a request can be charged to the one before it on its connection"
_MISSED = "a turn that a sync dependency opens misses its handler's calls"
PATCHES = Patches({
    # The only public classes of asyncio's transports are abstract.
    Target("asyncio.selector_events", "_SelectorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.proactor_events", "_ProactorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.sslproto", "_SSLProtocolTransport.resume_reading", _LOST): _resume_reading,
    _uvicorn_target("h11_impl", "H11Protocol"): outside_any_turn,
    _uvicorn_target("httptools_impl", "HttpToolsProtocol"): outside_any_turn,
    _uvicorn_target("zttp_impl", "ZttpProtocol", since="0.58"): outside_any_turn,
    Target("fastapi.dependencies.utils", "contextmanager_in_threadpool", _MISSED): _enter_dependency,
})  # fmt: skip
