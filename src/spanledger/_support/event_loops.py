"""Finds the running task of asyncio or trio, and waits in a way that lets the other tasks run."""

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
    """A request to wait, which code yields to its caller. Only the caller knows whether to block or to await."""

    until: Completion[Any]
    at_most_s: float | None = None


def current_task() -> object | None:
    """Return the running task of asyncio or trio, or None."""
    loop = asyncio._get_running_loop()
    if loop:
        return asyncio.current_task(loop) or _trio_task()
    return _trio_task()


def current_runner() -> Hashable:
    """Return a value that stands for this task, or else this thread. No later task or thread gets an equal value."""
    task = current_task()
    if task is not None:
        return runner_of(task)

    # Neither part is enough alone. The system reuses its thread ids, and greenlets share a thread's locals if gevent
    # patches after we were imported.
    token = vars(_this_thread).setdefault("token", object())
    return threading.get_ident(), token


def runner_of(task: object) -> Hashable:
    """Return the value that `current_runner` gives inside this task."""
    return weakref.ref(task)


def is_loop_running() -> bool:
    """Return whether this thread is running an event loop of asyncio or trio."""
    return asyncio._get_running_loop() is not None or _trio_task() is not None


async def wait(job: Completion[Any], timeout: float | None = None) -> None:
    """Wait until the job is done or `timeout` seconds have passed."""
    if job.done:
        return
    if _trio_task():
        await _wait_in_trio(job, timeout)
        return

    loop = asyncio._get_running_loop()
    if loop:
        await _wait_in_asyncio(job, timeout, loop)
    else:
        job.wait(timeout)


async def _wait_in_trio(job: Completion[Any], timeout: float | None) -> None:
    trio = sys.modules["trio"]
    event = trio.Event()
    call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    job.on_done(lambda: _wake(call_soon, event))

    seconds = math.inf if timeout is None else timeout
    with trio.move_on_after(seconds):
        await event.wait()


async def _wait_in_asyncio(job: Completion[Any], timeout: float | None, loop: asyncio.AbstractEventLoop) -> None:
    event = asyncio.Event()
    job.on_done(lambda: _wake(loop.call_soon_threadsafe, event))

    timer = None
    if timeout is not None:
        timer = loop.call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()


def _trio_task() -> object | None:
    lowlevel = getattr(sys.modules.get("trio"), "lowlevel", None)
    if lowlevel:
        with suppress(RuntimeError):  # trio is imported, but is not running on this thread.
            return lowlevel.current_task()  # type: ignore[no-any-return]
    return None


def _wake(call_soon: Callable[..., object], event: Any) -> None:
    """Set a waiting task's event from any thread."""
    with suppress(RuntimeError):  # The waiter was cancelled, and its loop has ended.
        call_soon(event.set)
