"""Knows which server is behind each open MCP transport, and so whether its requests get a ticket.

A session sees only a pair of streams. So we note each transport's write stream while the transport is open.
"""

import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.context import get_current

from ..._config import services
from ..._operations import state
from ..._patching import Arguments, Keywords, Table, Wrapper, argument
from ..._recorder.handoffs import CHILD_PROCESS, OTHER_PROGRAM, REQUEST, HandoffKind, for_no_caller
from ..._support import Target, contained
from ..context import attached
from ..programs import runs_a_python

_JAVASCRIPT_PROGRAMS = ("node", "npx", "npm", "pnpm", "pnpx", "yarn", "bun", "bunx", "deno")
_PROVIDERS_KEY = re.compile(
    r"(OPENAI|AZURE_OPENAI|ANTHROPIC|GEMINI|GROQ|MISTRAL|COHERE|DEEPSEEK|OPENROUTER|PERPLEXITY|TOGETHER|XAI)_API_KEY"
)
_LOST = "an MCP server's calls are outside their turn"
_READING = contained("follow a connection to an MCP server")


class Server(NamedTuple):
    """What a caller may expect of an MCP server.

    Attributes:
        kind: How work is handed to the server, or None if it is not. Only a kind that is stored sends a ticket.
        is_awaited: Whether the server may call models on the app's bill, so that its silence withdraws `exact`.
        is_http: Whether the requests pass through an HTTP client, whose own carrier must leave them alone.
        is_in_process: Whether the server runs in the caller's process, and so needs no store.
    """

    kind: HandoffKind | None
    is_awaited: bool = False
    is_http: bool = False
    is_in_process: bool = False


_UNKNOWN = Server(OTHER_PROGRAM, is_awaited=True)  # It may be anywhere, so it is sent nothing.
_servers: dict[object, Server] = {}  # by the write stream of each open transport


def server_behind(write_stream: object) -> Server:
    """Return the server that a session with this write stream talks to."""
    return _servers.get(write_stream, _UNKNOWN)


def _stdio_server(args: Arguments, kwargs: Keywords) -> Server:
    parameters = argument(args, kwargs, 0, "server")
    command = [parameters.command, *parameters.args]
    env = parameters.env or {}

    if Path(parameters.command).stem in _JAVASCRIPT_PROGRAMS:  # It cannot join, and may relay to any host.
        return _UNKNOWN if _is_given_a_providers_key(env) else Server(None)
    if runs_a_python(command, {**os.environ, **env}, parameters.cwd) or _is_given_a_providers_key(env):
        return Server(REQUEST, is_awaited=True)
    return Server(CHILD_PROCESS)  # Another kind of program may start a Python of the app's, which then joins.


def _is_given_a_providers_key(env: Mapping[str, str]) -> bool:
    """Return whether the app picks a model provider's key for a server. Passing on all its variables says nothing."""
    inherited = env.keys() & os.environ.keys()
    is_whole_environment = "PATH" in inherited and len(inherited) > len(os.environ) / 2  # It may leave a few out.
    return not is_whole_environment and any(map(_PROVIDERS_KEY.fullmatch, env))


def _remote_server(args: Arguments, kwargs: Keywords) -> Server:
    url = str(argument(args, kwargs, 0, "url"))
    if _is_listed(url):
        return Server(REQUEST, is_awaited=True, is_http=True)
    return Server(None, is_http=True)  # What a third party's server spends is not on the app's bill.


def _is_listed(url: str) -> bool:
    """Return whether the setting `services` names a URL's host."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
    return services.is_listed(state.current().settings.services, host, port)


class _ForNoCaller:
    """A transport that opens and closes for no caller, since its process and its tasks serve every later turn too."""

    def __init__(self, transport: AbstractAsyncContextManager[Any]) -> None:
        self._transport = transport

    async def __aenter__(self) -> Any:
        with attached(for_no_caller(get_current())):
            return await self._transport.__aenter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        with attached(for_no_caller(get_current())):
            return await self._transport.__aexit__(*error)


def _transport(find_server: Callable[[Arguments, Keywords], Server]) -> Wrapper:
    """Return the wrapper for the generator of a client's transport."""

    async def connect(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
        transport = asynccontextmanager(wrapped)(*args, **kwargs)
        async with _ForNoCaller(transport) as streams:
            server = _UNKNOWN
            with _READING:
                server = find_server(args, kwargs)
            with _noted(streams[1], server):
                yield streams

    return connect


async def _connect_in_memory(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
    async with asynccontextmanager(wrapped)(*args, **kwargs) as both_ends:
        client_streams = both_ends[0]
        with _noted(client_streams[1], Server(None, is_in_process=True)):
            yield both_ends


@contextmanager
def _noted(write_stream: object, server: Server) -> Iterator[None]:
    _servers[write_stream] = server
    try:
        yield
    finally:
        del _servers[write_stream]


def target(module: str, name: str, since: str = "1.10", until: str | None = None) -> Target:
    """Return a target in the `mcp` package."""
    return Target(f"mcp.{module}", name, _LOST, since, until, package="mcp")


# On mcp 1.x, the Agents SDK has a private copy of the HTTP transport for `ignore_initialized_notification_failure`.
_AGENTS_COPY = Target(
    "agents.mcp.server", "_streamablehttp_client_with_transport", _LOST, since="0.30", package="openai-agents"
)
TABLE: Table = {
    _AGENTS_COPY: _transport(_remote_server),
    target("client.stdio", "stdio_client"): _transport(_stdio_server),
    target("client.sse", "sse_client"): _transport(_remote_server),
    target("client.streamable_http", "streamable_http_client", since="1.24"): _transport(_remote_server),
    target("client.streamable_http", "streamablehttp_client", until="1.24"): _transport(_remote_server),
    target("client.websocket", "websocket_client", until="2"): _transport(_remote_server),
    target("shared.memory", "create_client_server_memory_streams"): _connect_in_memory,
}
