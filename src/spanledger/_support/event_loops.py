"""What we need of asyncio and trio: which task is running, and a wait that lets the others run."""

import asyncio
import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from .worker import Completion

_this_thread = threading.local()


class Pause(NamedTuple):
    """A wait that some work asks of its caller, who knows whether to block or to await."""

    until: Completion[Any]
    at_most_s: float | None = None


def current_task() -> object | None:
    if loop := asyncio._get_running_loop():
        return asyncio.current_task(loop) or _trio_task()
    return _trio_task()


def current_runner() -> Hashable:
    """Return a value that stands for this task, or else this thread. No later task or thread gets an equal one."""
    task = current_task()
    if task is not None:
        return runner_of(task)
    # The system reuses its ids, and greenlets share a thread's locals if gevent patches after we were imported.
    return threading.get_ident(), vars(_this_thread).setdefault("token", object())


def runner_of(task: object) -> Hashable:
    return weakref.ref(task)


def is_loop_running() -> bool:
    return asyncio._get_running_loop() is not None or _trio_task() is not None


async def wait(job: Completion[Any], timeout: float | None = None) -> None:
    """Wait until the job is done or `timeout` seconds have passed."""
    if job.done:
        return
    if _trio_task():
        await _wait_in_trio(job, timeout)
    elif loop := asyncio._get_running_loop():
        await _wait_in_asyncio(job, timeout, loop)
    else:
        job.wait(timeout)


async def _wait_in_trio(job: Completion[Any], timeout: float | None) -> None:
    trio = sys.modules["trio"]
    event = trio.Event()
    call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    job.on_done(lambda: _wake(call_soon, event))
    with trio.move_on_after(math.inf if timeout is None else timeout):
        await event.wait()


async def _wait_in_asyncio(job: Completion[Any], timeout: float | None, loop: asyncio.AbstractEventLoop) -> None:
    event = asyncio.Event()
    job.on_done(lambda: _wake(loop.call_soon_threadsafe, event))
    timer = None if timeout is None else loop.call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()


def _trio_task() -> object | None:
    if lowlevel := getattr(sys.modules.get("trio"), "lowlevel", None):
        with suppress(RuntimeError):
            return lowlevel.current_task()  # type: ignore[no-any-return]
    return None


def _wake(call_soon: Callable[..., object], event: Any) -> None:
    with suppress(RuntimeError):  # The waiter was cancelled, and its loop has ended.
        call_soon(event.set)
