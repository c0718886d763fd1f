"""A request inherits nothing from the one before it on its connection."""

import asyncio
import contextvars
import socket
from contextlib import asynccontextmanager, nullcontext

import pytest
import uvicorn
from tenants import DAILY, WAIT_S, charged, turn_of

from spanledger.asgi import BudgetMiddleware

LARGE = 300_000  # more than a server reads before the app asks for it


def request(tenant, size=0):
    return b"POST /?%s HTTP/1.1\r\nhost: shop\r\ncontent-length: %d\r\n\r\n%s" % (tenant.encode(), size, b"x" * size)


def keys_of(scope):
    return {"tenant.id": scope["query_string"].decode()} if scope["query_string"] else None


def shop(api, marking=lambda keys: nullcontext()):
    async def serve(scope, receive, send):
        keys = keys_of(scope)
        with marking(keys) if keys else nullcontext():
            while (await receive()).get("more_body"):
                pass
            api.create()
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"4")]})
            await send({"type": "http.response.body", "body": b"done"})

    return serve


@asynccontextmanager
async def connected_to(web):
    server = uvicorn.Server(uvicorn.Config(web, lifespan="off", log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        async with asyncio.timeout(WAIT_S):
            yield reader, writer
        writer.close()
        server.should_exit = True
        await serving


@pytest.mark.parametrize("way", ["middleware", "turn", "span"])
@pytest.mark.parametrize("order", ["after a large body", "pipelined"])
async def test_a_request_with_no_tenant_is_not_charged_to_the_one_before(way, order, api, traces):
    traces.instrument(budgets=[DAILY])
    webs = {
        "middleware": BudgetMiddleware(shop(api), attributes=keys_of),
        "turn": shop(api, lambda keys: turn_of(keys["tenant.id"])),
        "span": shop(api, lambda keys: traces.tracer.start_as_current_span("request", attributes=keys)),
    }
    async with connected_to(webs[way]) as (reader, writer):
        if order == "pipelined":
            writer.write(request("acme") + request(""))
            await reader.readuntil(b"done")
        else:
            writer.write(request("acme", LARGE))
            await reader.readuntil(b"done")
            writer.write(request(""))
        await reader.readuntil(b"done")
    assert charged(traces) == {"acme": 1, None: 1}


async def test_the_middleware_drops_what_an_unknown_server_has_kept_of_an_earlier_request(api, traces):
    kept = []

    async def receive():
        kept.append(contextvars.copy_context())
        return {}

    async def send(message):
        pass

    web = BudgetMiddleware(shop(api), attributes=keys_of)
    await web({"type": "http", "query_string": b"acme"}, receive, send)
    await asyncio.create_task(web({"type": "http", "query_string": b""}, receive, send), context=kept[0])
    assert charged(traces) == {"acme": 1, None: 1}
