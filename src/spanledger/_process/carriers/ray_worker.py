"""Runs each task of a Ray worker for the caller whose ticket came with it. `ray.py` has the caller's side."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from types import MethodType
from typing import Any

from ..._patching import Arguments, Keywords, Patches
from ..._recorder.handoffs import HANDING_OFF
from ..._support import Target
from ..queue_code import opaque_queue_scope
from .engines import Task

KEYWORD = "_spanledger_ticket"
"""The keyword argument that holds a task's ticket. It is taken out before the app's function is called."""

_TAKES_TICKETS = "_spanledger_takes_tickets"  # Ray's `signature` module has this once the keyword is taken care of.


class PickledTicket:
    """A ticket on its way to a worker, where it unpickles as its text. `module` names Ray's `signature` module."""

    def __init__(self, text: str, module: str) -> None:
        self._arguments = (text, module, KEYWORD, _TAKES_TICKETS)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker may lack spanledger, or belong to another job, and its task must run all the same. Ray pickles a
        # nested function by value, and this one needs nothing of ours.
        def unpickle(text: str, module: str, keyword: str, takes_tickets: str) -> str:
            """Return the ticket's text. A worker that does not take tickets is made to drop their keyword."""
            signature: Any = sys.modules[module]
            if not hasattr(signature, takes_tickets):
                original = signature.recover_args

                def recover_args(flattened: Any) -> Any:
                    args, kwargs = original(flattened)
                    kwargs.pop(keyword, None)
                    return args, kwargs

                signature.recover_args = recover_args
                setattr(signature, takes_tickets, True)
            return text

        return unpickle, self._arguments


def serve_tasks(function_manager: object, signature: object) -> None:
    """Take the tickets of this worker's tasks from now on. Call this before its first task.

    It is never undone, as Ray keeps the functions that it has been given.
    """
    _PATCHES.apply()
    if _EXECUTION_INFO.read(function_manager) is not None:
        setattr(signature, _TAKES_TICKETS, True)


def _get_execution_info(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    info = wrapped(*args, **kwargs)
    return info._replace(function=_as_a_task(info.function))


def _as_a_task(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a remote function or an actor's method. Only its result shows whether it is async or a generator."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        ticket = kwargs.pop(KEYWORD, None)
        task = Task(ticket, serves_others=bool(ticket) and _serves_a_queue(function, args, kwargs))
        try:
            with task:
                result = function(*args, **kwargs)
        except BaseException:
            task.finish()
            raise

        if inspect.iscoroutine(result):
            return _await(task, result)
        if inspect.isgenerator(result):
            return _iterate(task, result)
        if inspect.isasyncgen(result):
            return _iterate_async(task, result)
        task.finish()
        return result

    return run


def _serves_a_queue(function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> bool:
    """Return whether a task loops over a queue that other callers can put jobs into."""
    with HANDING_OFF:
        if not hasattr(function, "method"):
            return opaque_queue_scope(inspect.unwrap(function), args, kwargs) == "shared"
        actor, *arguments = args
        method = MethodType(inspect.unwrap(function.method), actor)
        return opaque_queue_scope(method, arguments, kwargs) == "shared"
    return False


async def _await(task: Task, coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        with task:
            return await coroutine
    finally:
        await task.finish_async()


def _iterate(task: Task, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Yield a task's items, and flush before each, as a caller that has what it needs may end the job."""
    sent = None
    try:
        while True:
            with task:
                item = generator.send(sent)
            task.flush()
            sent = yield item
            del item  # It may be a large block of data.
    except StopIteration as stop:
        return stop.value
    finally:
        try:
            with task:
                generator.close()
        finally:
            task.finish()


async def _iterate_async(task: Task, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
    sent = None
    try:
        while True:
            with task:
                item = await generator.asend(sent)
            await task.flush_async()
            sent = yield item
            del item
    except StopAsyncIteration:
        return
    finally:
        try:
            with task:
                await generator.aclose()
        finally:
            await task.finish_async()


# Ray has no public hook around a task. Its tracing hook is private too, and would change every job on the cluster.
_EXECUTION_INFO = Target(
    "ray._private.function_manager",
    "FunctionActorManager.get_execution_info",
    "the calls of Ray's tasks are outside their turn",
    package="ray",
)
_PATCHES = Patches({_EXECUTION_INFO: _get_execution_info})
