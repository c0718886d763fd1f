"""Keeps a request's context from passing to the next request on its connection.

asyncio reads a socket in the context of whoever last asked it to go on reading, and that is the app once it has taken
a large body (CPython issue 140947). uvicorn also begins a request that has been waiting from inside the one before it.
"""

from typing import Any

from .._patching import Arguments, Keywords, Table
from .._support import Target
from .context import outside_any_turn


def _resume_reading(wrapped: Any, transport: Any, args: Arguments, kwargs: Keywords) -> Any:
    below = getattr(getattr(transport, "_ssl_protocol", None), "_transport", transport)
    if getattr(below, "_server", True) is None:  # It is a client's, and anyio resumes it for every chunk.
        return wrapped(*args, **kwargs)
    return outside_any_turn(wrapped, transport, args, kwargs)


def _uvicorns(module: str, protocol: str, since: str = "0") -> Target:
    return Target(f"uvicorn.protocols.http.{module}", f"{protocol}.on_response_complete", _LOST, since, None, "uvicorn")


_LOST = "a request can be charged to the one before it on its connection"
# asyncio's transports have no public classes but abstract ones.
TABLE: Table = {
    Target("asyncio.selector_events", "_SelectorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.proactor_events", "_ProactorSocketTransport.resume_reading", _LOST): _resume_reading,
    Target("asyncio.sslproto", "_SSLProtocolTransport.resume_reading", _LOST): _resume_reading,
    _uvicorns("h11_impl", "H11Protocol"): outside_any_turn,
    _uvicorns("httptools_impl", "HttpToolsProtocol"): outside_any_turn,
    _uvicorns("zttp_impl", "ZttpProtocol", since="0.58"): outside_any_turn,
}
