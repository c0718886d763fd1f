"""An MCP server for the tests, on either release of the SDK. Run it with no argument for stdio, or with a socket's fd.

Over HTTP it serves `/mcp` and `/sse`, and `/seen` gives all that it has been sent.
"""

import json
import os
import signal
import socket
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import anyio
import requests
from mcp.types import CreateMessageResult, SamplingMessage, TextContent

IS_V1 = version("mcp").startswith("1.")
if IS_V1:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer
else:
    from mcp.server.mcpserver import Context, MCPServer, Resolve, Sample

server = MCPServer("research", log_level="CRITICAL")


def ask(url, question="Hello"):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}], "max_tokens": 100}
    requests.post(f"{url}/v1/chat/completions", json=body).raise_for_status()


def message(text):
    return SamplingMessage(role="user", content=TextContent(type="text", text=text))


@server.tool()
async def research(url: str, calls: int) -> str:
    for _ in range(calls):
        await anyio.to_thread.run_sync(ask, url)
    return "Found it."


@server.tool()
def research_and_explain(url: str, calls: int) -> str:
    try:
        for _ in range(calls):
            ask(url)
    except RuntimeError as error:
        return f"Failed: {error}"
    return "Found it."


@server.tool()
def research_and_die(url: str) -> str:
    ask(url)
    os.kill(os.getpid(), signal.SIGKILL)


@server.tool()
def show_meta(ctx: Context) -> str:
    meta = ctx.request_context.meta
    return json.dumps(meta.model_extra if IS_V1 and meta else meta or {})


@server.tool()
def show_environment() -> str:
    return json.dumps(dict(os.environ))


_arrived = []


@server.tool()
async def summarize(text: str, ctx: Context, together: int = 1, is_related: bool = False) -> str:
    """Asks for sampling on the handshake protocol, once `together` calls are open."""
    _arrived.append(text)
    while len(_arrived) % together:
        await anyio.sleep(0.01)

    related = ctx.request_context.request_id if is_related else None
    try:
        with warnings.catch_warnings(action="ignore"):
            asking = ctx.session.create_message([message(text)], max_tokens=10, related_request_id=related)
        return (await asking).content.text
    except Exception as error:
        return f"Failed: {error}"


if not IS_V1:

    def _sample(text: str):
        return Sample([message(text)], max_tokens=10)

    @server.tool()
    def summarize_by_round_trip(text: str, summary: Annotated[CreateMessageResult, Resolve(_sample)]) -> str:
        return summary.content.text


def serve_http(descriptor):
    import uvicorn
    from starlette.responses import JSONResponse

    streamable, sse = server.streamable_http_app(), server.sse_app()
    seen = []

    async def app(scope, receive, send):
        if scope.get("path") == "/seen":
            await JSONResponse(seen)(scope, receive, send)
            seen.clear()
            return

        request = {"headers": [name.decode() for name, _ in scope.get("headers", ())], "body": ""}
        seen.append(request)

        async def receive_and_record():
            event = await receive()
            request["body"] += event.get("body", b"").decode()
            return event

        is_sse = scope.get("path", "").startswith(("/sse", "/messages"))
        await (sse if is_sse else streamable)(scope, receive_and_record, send)

    with suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_http(int(sys.argv[1]))
    else:
        server.run()
