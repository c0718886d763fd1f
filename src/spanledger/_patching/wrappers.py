"""Builds the wrappers that trace a function, one for each kind of function.

A wrapper has wrapt's signature, `wrapper(wrapped, instance, args, kwargs)`. An adapter seldom writes one. It writes a
`begin` function, which reads a call's arguments and returns a handle, and passes that to the builder that fits:

    def _begin_run(agent, args, kwargs):
        return RunHandle(agent, agent.name)

    function(_begin_run)               # for `def`
    coroutine(_begin_run)              # for `async def`
    generator(_begin_run)              # for `def` with `yield`
    async_generator(_begin_run)        # for `async def` with `yield`
    context_manager(_begin_run)        # for a function that is used in `with`
    async_context_manager(_begin_run)  # for a function that is used in `async with`
    calls(_begin_run)                  # for a function and its async twin
    streams(_begin_run)                # for a generator and its async twin

On each call, the wrapper takes these steps:

1. It calls `begin`. If that returns None or has a fault, or tracing is off, the function runs untraced.
2. It attaches `handle.context`, so that the work inside the function becomes a child of the handle's operation.
3. If the handle owns its operation, it calls `handle.admit()`, which raises if a budget refuses the work. `function`
   and `coroutine` also do so for a handle that sets `admits`.
4. It runs the function. A result goes to `handle.returned`. If the handle sets `reads_items`, a generator's items go
   to `handle.yielded`, and a value that it returns goes to `handle.returned`.
5. It calls `handle.end`, with the exception if there was one.
6. If there was no exception, it calls `handle.raise_after_call`, which may raise in place of the result.

The two context managers leave out steps 3 and 6. `before` builds a wrapper that begins nothing, and only reports a call
to the handle that is already running.

Three rules hold for all the code here:

- The wrapped function runs outside every fault guard, so its exceptions reach the app unchanged.
- A generator never leaves its context attached across a `yield`.
- An interrupt, such as a signal handler's exception, can land between any two calls. The handle must still be ended
  and the context restored, which is why the `try` blocks are nested as they are.

The sync and async wrappers repeat each other, as a shared helper would add a Python call to every traced call.
"""

import time
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from opentelemetry.context import Context, attach, detach, get_current, get_value

from .._operations.operation import OPERATION_KEY, discard_begun
from .._recorder import Handle, enabled
from .._support import contained, swallow
from .._support.relaying import first_step
from .._support.stack import require_stack_space

HandleT = TypeVar("HandleT")

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

Wrapper = Callable[[Any, Any, Arguments, Keywords], Any]
"""A function of `(wrapped, instance, args, kwargs)` that runs in place of `wrapped`. `args` does not hold `self`."""

Begin = Callable[[Any, Arguments, Keywords], Handle[Any] | None]
"""A function of `(instance, args, kwargs)` that returns a call's handle, or None to leave the call untraced."""

HandOver = Callable[[Handle[Any], Any], Any]
"""A function of an open handle and a coroutine or generator. It returns a replacement that will end the handle."""

READING_OUTCOME = contained("read an outcome", decides=True)
"""The fault guard for an adapter's code that finds out how some work ended."""

_READING_RESULT = contained("read a result", decides=True)
_ENDING_SPAN = contained("end a span", decides=True)
_NOT_YET_RUN = (CoroutineType, GeneratorType, AsyncGeneratorType)


def argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    """Return the argument that a call passed at this position or by this name, or None if it passed neither."""
    if len(args) > position:
        return args[position]
    return kwargs.get(name)


def with_argument(
    args: Arguments, kwargs: Keywords, position: int, name: str, value: object
) -> tuple[Arguments, Keywords]:
    """Return a call's arguments and keywords with one argument replaced, whichever way it was passed."""
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def function(begin: Begin, hand_over: HandOver | None = None) -> Wrapper:
    """Build the wrapper for a plain function. The handle ends when the function returns or raises.

    With `hand_over`, a function that returns a coroutine or a generator has not finished its work. The handle then
    stays open, and the caller gets what `hand_over` returns.
    """

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        handle = _begin_handle(begin, instance, args, kwargs, outer)
        if handle is None:
            return wrapped(*args, **kwargs)

        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner or handle.admits:
                    handle.admit()
                result = wrapped(*args, **kwargs)
                if hand_over is not None and type(result) in _NOT_YET_RUN:
                    return hand_over(handle, result)
                with _READING_RESULT:
                    handle.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(handle)
        except BaseException as error:
            try:
                _restore_context(context, outer)
            finally:
                fail(handle, error)
            raise

        handle.raise_after_call(result)
        return result

    return wrapper


def coroutine(begin: Begin, hand_over: HandOver | None = None) -> Wrapper:
    """Build the wrapper for an async function. The handle begins when the coroutine starts to run, and ends with it.

    `hand_over` is as for `function`.
    """

    async def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        outer = get_current()
        handle = _begin_handle(begin, instance, args, kwargs, outer)
        if handle is None:
            return await wrapped(*args, **kwargs)

        context = handle.context
        try:
            token = None if context is None else attach(context)
            try:
                if handle.owner or handle.admits:
                    await handle.admit_async()
                result = await wrapped(*args, **kwargs)
                if hand_over is not None and type(result) in _NOT_YET_RUN:
                    return hand_over(handle, result)
                with _READING_RESULT:
                    handle.returned(result)
            finally:
                if token is not None:
                    detach(token)
            finish(handle)
        except BaseException as error:
            try:
                _restore_context(context, outer)
            finally:
                fail(handle, error)
            raise

        handle.raise_after_call(result)
        return result

    return wrapper


def generator(begin: Begin) -> Wrapper:
    """Build the wrapper for a generator function.

    The handle begins when the first item is asked for. It ends when the generator is exhausted, fails or is closed, or
    as soon as `handle.yielded` returns True. What the caller sends or throws in is passed on, as `yield from` does.
    """

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Generator[Any, Any, Any]:
        handle = _begin_handle(begin, instance, args, kwargs)
        if handle is None:
            return (yield from wrapped(*args, **kwargs))

        step_context = _StepContext(handle)
        items: Any = None
        try:
            with step_context:
                if handle.owner:
                    handle.admit()
                items = iter(wrapped(*args, **kwargs))

            resume = None  # `items.send` or `items.throw`, or None for a plain `next`
            passed_in = None  # the argument for `resume`
            while True:
                try:
                    with step_context:
                        item = next(items) if resume is None else resume(passed_in)
                except StopIteration as stop:
                    result = stop.value
                    break
                finally:
                    passed_in = None  # An exception would refer to itself through this frame.

                if handle.reads_items:
                    _read_item(handle, item)

                try:
                    handle.paused_at_yield(True)
                    passed_in = yield item
                    resume = None if passed_in is None else items.send
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "throw"):
                        raise
                    resume = items.throw
                    passed_in = thrown
                handle.paused_at_yield(False)

            if handle.reads_items and result is not None:
                with _READING_RESULT:
                    handle.returned(result)
            finish(handle)
        except BaseException as error:
            try:
                step_context.restore_outer()
                close = getattr(items, "close", None)
                if close:
                    with step_context:
                        close()
            finally:
                fail(handle, error)
            raise

        handle.raise_after_call(result)
        return result

    return wrapper


def async_generator(begin: Begin, decorated: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Build the wrapper for an async generator function. It treats the handle as the wrapper from `generator` does.

    Python has no `async yield from`, so a decorator cannot delegate to this wrapper. A decorator passes its function as
    `decorated` instead, and gets a replacement that takes that function's own arguments.
    """

    async def wrapper(*positional: Any, **named: Any) -> AsyncGenerator[Any, Any]:
        if decorated is None:
            wrapped, instance, args, kwargs = positional
        else:
            wrapped = decorated
            instance = None
            args = positional
            kwargs = named

        # An untraced generator has to be relayed by the loop below too, so `handle` may be None throughout.
        handle = _begin_handle(begin, instance, args, kwargs)
        step_context = _StepContext(handle) if handle else nullcontext()
        is_paused = False
        items: Any = None
        try:
            with step_context:
                if handle and handle.owner:
                    await handle.admit_async()
                items = aiter(wrapped(*args, **kwargs))

            resume: Any = first_step
            passed_in = items  # the argument for `resume`
            while True:
                try:
                    with step_context:
                        item = await resume(passed_in)
                except StopAsyncIteration:
                    break
                finally:
                    passed_in = None  # An exception would refer to itself through this frame.

                if handle and handle.reads_items:
                    _read_item(handle, item)

                try:
                    if handle:
                        handle.paused_at_yield(True)
                    is_paused = True
                    passed_in = yield item
                    if handle:
                        handle.paused_at_yield(False)
                    is_paused = False

                    if passed_in is None:
                        resume = anext
                        passed_in = items
                    else:
                        resume = items.asend
                except BaseException as thrown:
                    if isinstance(thrown, GeneratorExit) or not hasattr(items, "athrow"):
                        raise
                    resume = items.athrow
                    passed_in = thrown
            if handle:
                finish(handle)
        except BaseException as error:
            try:
                if isinstance(step_context, _StepContext):
                    step_context.restore_outer()
                close = getattr(items, "aclose", None)
                if close:
                    with step_context:
                        await close()
            finally:
                if handle and is_paused and isinstance(error, CancelledError):
                    # An event loop that is shutting down cancels the task that would have closed the generator.
                    fail(handle, GeneratorExit())
                elif handle:
                    fail(handle, error)
            raise

        if handle:
            handle.raise_after_call(None)

    return wrapper


def context_manager(begin: Begin) -> Wrapper:
    """Build the wrapper for a function that returns a context manager.

    The handle lasts as long as the `with` block. The value that the block binds goes to `handle.yielded`.
    """

    @contextmanager
    def traced(manager: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Iterator[Any]:
        outer = get_current()
        handle = _begin_handle(begin, instance, args, kwargs)
        if handle is None:
            with manager as value:
                yield value
            return

        context = handle.context or outer
        try:
            try:
                attach(context)
                with manager as value:
                    with READING_OUTCOME:
                        handle.yielded(value)
                    yield value
            finally:
                # `detach` would fail for a block in an abandoned generator, which is left in another context.
                if get_value(OPERATION_KEY) is context.get(OPERATION_KEY):
                    attach(outer)
            finish(handle)
        except BaseException as error:
            fail(handle, error)
            raise

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        manager = wrapped(*args, **kwargs)
        return traced(manager, instance, args, kwargs)

    return wrapper


def async_context_manager(begin: Begin) -> Wrapper:
    """Build the wrapper for a function that returns an async context manager.

    The handle lasts as long as the `async with` block. The value that the block binds goes to `handle.yielded`.
    """

    @asynccontextmanager
    async def traced(manager: Any, instance: Any, args: Arguments, kwargs: Keywords) -> AsyncIterator[Any]:
        outer = get_current()
        handle = _begin_handle(begin, instance, args, kwargs)
        if handle is None:
            async with manager as value:
                yield value
            return

        context = handle.context or outer
        try:
            try:
                attach(context)
                async with manager as value:
                    with READING_OUTCOME:
                        handle.yielded(value)
                    yield value
            finally:
                # `detach` would fail for a block in an abandoned generator, which is left from another task.
                if get_value(OPERATION_KEY) is context.get(OPERATION_KEY):
                    attach(outer)
            finish(handle)
        except BaseException as error:
            fail(handle, error)
            raise

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        manager = wrapped(*args, **kwargs)
        return traced(manager, instance, args, kwargs)

    return wrapper


def calls(begin: Begin) -> tuple[Wrapper, Wrapper]:
    """Build the wrappers for a function and its async twin, in that order."""
    return function(begin), coroutine(begin)


def streams(begin: Begin, begin_async: Begin | None = None) -> tuple[Wrapper, Wrapper]:
    """Build the wrappers for a generator function and its async twin, in that order."""
    return generator(begin), async_generator(begin_async or begin)


def before(current: Callable[[], HandleT | None], read: Callable[[HandleT, Any, Arguments, Keywords], None]) -> Wrapper:
    """Build a wrapper that begins no operation, and reports each call to a running one before the call is made.

    Use it where the mere call tells you something, as when a framework calls its handler for too many steps.

    Args:
        current: Returns the handle to report to, or None if there is none. An example is `RunHandle.current`.
        read: Is called with that handle, and with the call's `instance`, `args` and `kwargs`.
    """

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        with READING_OUTCOME:
            handle = current()
            if handle:
                read(handle, instance, args, kwargs)
        return wrapped(*args, **kwargs)

    return wrapper


def finish(handle: Handle[Any]) -> None:
    """End a handle whose work raised nothing. It is ended even if the adapter's own `end` has a fault."""
    with _ENDING_SPAN:
        handle.end()
        return
    handle.end_regardless()


def fail(handle: Handle[Any], error: BaseException) -> None:
    """End a handle whose work raised `error`. Neither an interrupt nor a fault keeps its reservation from settling."""
    try:
        with _ENDING_SPAN:
            handle.end(error)
            return
    except BaseException:  # The guard has let an interrupt pass.
        handle.end_regardless(error)
        raise
    handle.end_regardless(error)  # The guard has swallowed a fault.


def _begin_handle(
    begin: Begin, instance: object, args: Arguments, kwargs: Keywords, current: Context | None = None
) -> Handle[Any] | None:
    """Return the handle that `begin` makes for a call, or None if tracing is off or `begin` has a fault.

    `current` is the current context, if the caller has looked it up already.
    """
    require_stack_space()
    since = time.time_ns()
    try:
        if enabled(current):
            return begin(instance, args, kwargs)
    except BaseException as error:
        discard_begun(since)
        if not swallow("begin a span", error, decides=True):
            raise
    return None


def _read_item(handle: Handle[Any], item: object) -> None:
    """Show a generator's item to the handle, and end the handle if the app will ask for no more."""
    with _READING_RESULT:
        is_last = handle.yielded(item)
        if is_last:
            handle.end()


def _restore_context(context: Context | None, outer: Context) -> None:
    """Go back to `outer` if `context` is still attached.

    An interrupt that lands inside `attach` or `detach` leaves the context attached, with no token to detach it.
    """
    if get_current() is context:
        attach(outer)


class _StepContext:
    """A context manager that attaches a handle's context for one step of a generator.

    If a step attaches a context of its own and then yields, the next step resumes in that context.
    """

    def __init__(self, handle: Handle[Any]) -> None:
        self._outer = get_current()
        self._context = handle.context or self._outer

    def __enter__(self) -> None:
        self._token = attach(self._context)

    def __exit__(self, *error: object) -> None:
        self._context = get_current()
        detach(self._token)

    def restore_outer(self) -> None:
        """Go back to the context in which the generator began, if an interrupt has left a step's context attached."""
        _restore_context(self._context, self._outer)
