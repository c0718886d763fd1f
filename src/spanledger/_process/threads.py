"""Carries the OpenTelemetry context, and so the turn and its budgets, into work that is handed to another thread.

We cannot use opentelemetry-instrumentation-threading, which pins one SDK release and has none for 1.46.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._operations.jobs import JOB_KEY, UnknownJobs, note_handed_on, withdraw_exactness
from .._operations.ownership import has_owner, work_of
from .._operations.position import current_position
from .._patching import Arguments, Keywords, Patches, Wrapper
from .._patching.imports import when_imported
from .._support import Target, contained
from .._support.processes import PROCESS_LIBRARIES
from . import queues
from .carriers import pools
from .context import outside_any_turn, within
from .queue_code import is_library, opaque_queue_scope
from .queue_takers import GetForTask, for_the_asking_task

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
# These threads are ours, and get no context. A generator's turn would otherwise reach them through the call stack.
_OUR_THREADS = ("spanledger", "spanledger-flush")
_GET_ATTRIBUTE = "_spanledger_get"  # A future has this if its job is a `GetForTask`.
_CARRYING = contained("carry a turn to another thread")
# `spanledger run` has the app's own spans in its receipt. Elsewhere they keep the parents that they have without us.
_CARRIES_EVERY_CONTEXT = "_SPANLEDGER_RUN" in os.environ


def _context_to_carry() -> Context | None:
    """Return the current context if work that is handed to another thread should get it, or else None."""
    context = otel_context.get_current()
    if context:
        with _CARRYING:
            if _CARRIES_EVERY_CONTEXT or JOB_KEY in context or has_owner(context):
                note_handed_on(context)
                return context
    return None


def _context_to_start_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Context | None:
    """Return the context for a new thread or greenlet: its starter's, unless `function` serves an opaque queue."""
    context = _context_to_carry()
    with _CARRYING:
        if context is None:
            code = getattr(function, "__code__", None)
            if is_library(getattr(code, "co_filename", "")):
                return None

        queue_scope = opaque_queue_scope(function, args, kwargs)
        if queue_scope is not None:
            starter = context or Context()
            jobs = UnknownJobs(starter, work_of(starter), is_shared=queue_scope == "shared")
            return Context({JOB_KEY: jobs})
    return context


def _start_thread(wrapped: Any, thread: threading.Thread, args: Arguments, kwargs: Keywords) -> Any:
    attributes = vars(thread)
    was_started_before = thread.ident is not None
    if was_started_before or attributes.get("_name") in _OUR_THREADS:
        return outside_any_turn(wrapped, thread, args, kwargs)

    function = attributes.get("_target") or thread.run
    context = _context_to_start_in(function, attributes.get("_args", ()), attributes.get("_kwargs", {}))
    if context is not None:
        _make_run_in(thread, context)
    return wrapped(*args, **kwargs)


def _make_run_in(thread: threading.Thread, context: Context) -> None:
    """Shadow a thread's `run` method with one that runs it in `context`."""
    attributes = vars(thread)
    instances_own_run = attributes.get("run")
    run_in_context = within(context, thread.run)

    def run() -> None:
        del attributes["run"]  # The thread object may live on, and must not keep the turn.
        if instances_own_run:
            attributes["run"] = instances_own_run
        run_in_context()

    attributes["run"] = run


def _as_a_job(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `function` in the caller's turn, and leaves nothing behind on the pool's thread."""
    context = _context_to_carry()
    if context is not None:
        return within(context, function)

    def run_and_restore(*args: Any, **kwargs: Any) -> Any:
        pool_threads_context = otel_context.get_current()
        return within(pool_threads_context, function)(*args, **kwargs)

    return run_and_restore


def _submit(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    # Python 3.14's pool of interpreters is a subclass of the thread pool, but has to pickle its work.
    if type(pool).__module__ == "concurrent.futures.interpreter":
        return _submit_to_another_interpreter(wrapped, pool, args, kwargs)

    if not args:
        return outside_any_turn(wrapped, pool, args, kwargs)

    job = args[0]
    with _CARRYING:
        job = for_the_asking_task(job)
    future = outside_any_turn(wrapped, pool, (_as_a_job(job), *args[1:]), kwargs)
    if isinstance(job, GetForTask):
        setattr(future, _GET_ATTRIBUTE, job)
    return future


def _add_done_callback(wrapped: Any, future: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = _add_callback_in_its_turn(wrapped, args, kwargs)

    # Under Python 3.15, a task that wraps a future which is done already gets its result without yielding to the loop.
    get = getattr(future, _GET_ATTRIBUTE, None)
    if get is not None and future.done():
        with _CARRYING:
            get.tell_task_now()
    return result


def _add_callback_in_its_turn(wrapped: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Keep a callback in the turn of whoever adds it. It is run by whoever finishes the future, which may differ."""
    callback = args[0] if args else kwargs.get("fn")
    if not callable(callback):
        return wrapped(*args, **kwargs)

    context = _context_to_carry()
    if context is not None:
        return wrapped(within(context, callback))

    def run_outside_any_turn(done: object) -> object:
        if _context_to_carry() is None:
            return callback(done)
        return within(Context(), callback)(done)

    return wrapped(run_outside_any_turn)


def _hand_to_pool(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a method of a `multiprocessing` pool. Its callbacks run in this process, and so do a `ThreadPool`'s jobs."""
    carried_keywords = ["callback", "error_callback"]
    if any(base.__name__ == "ThreadPool" for base in type(pool).__mro__):
        carried_keywords.append("func")
        if args:
            args = (_as_a_job(args[0]), *args[1:])
    elif args:
        args = (pools.with_ticket(args[0]), *args[1:])
    elif "func" in kwargs:
        kwargs = {**kwargs, "func": pools.with_ticket(kwargs["func"])}

    kwargs = dict(kwargs)
    for keyword in carried_keywords:
        if kwargs.get(keyword) is not None:
            kwargs[keyword] = _as_a_job(kwargs[keyword])
    return wrapped(*args, **kwargs)


def _submit_to_another_interpreter(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    """Mark the caller's turn as not exact, since nothing is traced in the interpreter that runs the job."""
    with _CARRYING:
        withdraw_exactness(current_position().parent)
    return outside_any_turn(wrapped, pool, args, kwargs)


def _carry_into(greenlet: Any, context: Context | None) -> None:
    """Give a new greenlet this context, unless it has context variables already."""
    if context is not None and greenlet.gr_context is None:
        greenlet.gr_context = contextvars.Context()
        greenlet.gr_context.run(otel_context.attach, context)


def _on_gevent_spawn(greenlet: Any) -> None:
    if not PATCHES.active:
        return

    with _CARRYING:
        function = getattr(greenlet, "_run", None)
        # Under gevent a thread is a greenlet too, and `_start_thread` has given it its context.
        is_a_thread = isinstance(getattr(function, "__self__", None), threading.Thread)
        if not is_a_thread:
            context = _context_to_start_in(function, greenlet.args or (), greenlet.kwargs or {})
            _carry_into(greenlet, context)


def _eventlet_spawn(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    greenlet = wrapped(*args, **kwargs)
    if args:
        with _CARRYING:
            context = _context_to_start_in(args[0], args[1:], kwargs)
            _carry_into(greenlet, context)
    return greenlet


class _ThreadPatches(Patches):
    """The patches of threads and queues, together with the hook that gevent offers in place of a patch."""

    def apply(self) -> None:
        super().apply()
        when_imported("gevent", _hook_into_gevent)

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """Skip the classes that gevent and eventlet put in place of `queue.Queue`, which count as opaque queues."""
        is_green_class = isinstance(owner, type) and owner.__module__.startswith(("gevent.", "eventlet."))
        if not is_green_class:
            super().wrap(owner, name, wrapper)


def _hook_into_gevent(gevent: Any) -> None:
    with contained("patch a library"):
        gevent.Greenlet.add_spawn_callback(_on_gevent_spawn)


_LOST = "work on another thread or process has the wrong turn"
PATCHES = _ThreadPatches({
    Target("threading", "Thread.start", _LOST): _start_thread,
    Target("concurrent.futures", "Future.add_done_callback", _LOST): _add_done_callback,
    Target("concurrent.futures.thread", "ThreadPoolExecutor.submit", _LOST): _submit,
    **{
        Target(f"{library}.pool", f"Pool.{method}", _LOST): _hand_to_pool
        for library in PROCESS_LIBRARIES
        for method in _POOL_METHODS
    },
    Target("eventlet", "spawn", _LOST): _eventlet_spawn,
    Target("eventlet.greenthread", "spawn", _LOST): _eventlet_spawn,
    **pools.TABLE,
    **queues.TABLE,
})  # fmt: skip
