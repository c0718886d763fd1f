"""A turn around a web request whose client goes away while an agent is streaming."""

import asyncio
import contextlib

import pytest
from langchain.agents import create_agent
from langchain_models import gpt
from scripted_provider import agent_script
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

import spanledger


def search(query: str) -> str:
    """Search."""
    return "found"


@pytest.mark.parametrize("asgi", ["2.3", "2.4"], ids=["a disconnect message", "an error from send"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("leaves", [False, True])
async def test_it_is_cancelled(asgi, is_async, leaves, provider, traces):
    provider.script = agent_script(rounds=3)
    agent, gone = create_agent(gpt(), [search]), asyncio.Event()

    async def steps_async():
        async for _ in agent.astream({"messages": "Help"}):
            yield "step"

    async def receive():
        await gone.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if leaves and message.get("body"):
            if asgi == "2.4":
                raise OSError
            gone.set()
            await asyncio.Event().wait()

    body = steps_async() if is_async else ("step" for _ in agent.stream({"messages": "Help"}))
    with spanledger.turn("request") as turn, contextlib.suppress(ClientDisconnect):
        await StreamingResponse(body)({"type": "http", "asgi": {"spec_version": asgi}}, receive, send)
    assert turn.report.outcome == ("cancelled" if leaves else "completed")
    await body.aclose() if is_async else body.close()


async def test_so_is_one_whose_agent_was_cancelled_between_two_model_calls(provider, traces):
    provider.script = agent_script()
    running = asyncio.Event()

    async def wait(query: str) -> str:
        """Wait."""
        running.set()
        await asyncio.Event().wait()

    with spanledger.turn("request") as turn:
        task = asyncio.create_task(create_agent(gpt(), [wait]).ainvoke({"messages": "Help"}))
        await running.wait()
        task.cancel()
        await asyncio.wait([task])
    assert turn.report.outcome == "cancelled"
