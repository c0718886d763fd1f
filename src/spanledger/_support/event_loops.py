"""The two things that we need of asyncio and trio: which task is running, and a wait that lets the others run."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .worker import Completion


def current_task() -> object | None:
    if loop := asyncio._get_running_loop():
        return asyncio.current_task(loop) or _trio_task()
    return _trio_task()


async def wait(job: Completion[Any]) -> None:
    if job.done:
        return
    event: Any
    if _trio_task():
        trio = sys.modules["trio"]
        event, call_soon = trio.Event(), trio.lowlevel.current_trio_token().run_sync_soon
    elif loop := asyncio._get_running_loop():
        event, call_soon = asyncio.Event(), loop.call_soon_threadsafe
    else:
        job.wait()
        return
    job.on_done(lambda: _wake(call_soon, event))
    await event.wait()


def _trio_task() -> object | None:
    if lowlevel := getattr(sys.modules.get("trio"), "lowlevel", None):
        with suppress(RuntimeError):
            return lowlevel.current_task()  # type: ignore[no-any-return]
    return None


def _wake(call_soon: Callable[..., object], event: Any) -> None:
    with suppress(RuntimeError):  # The waiter was cancelled, and its loop has ended.
        call_soon(event.set)
