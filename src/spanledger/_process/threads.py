"""Carries the OpenTelemetry context, and so the turn and its budgets, into work that is handed to another thread.

opentelemetry-instrumentation-threading pins one SDK release, and has none for 1.46.
"""

import contextvars
import os
import sys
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
from . import queues
from .context import outside_any_turn, within
from .queue_code import is_library, opaque_queue_of

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_OUR_THREADS = ("spanledger", "spanledger-flush")  # A generator's turn would reach them through the call stack.
_CARRYING = contained("carry a turn to another thread")
# `spanledger run` has the app's own spans in its receipt. Elsewhere they keep the parents that they have without us.
_CARRIES_EVERY_CONTEXT = "_SPANLEDGER_RUN" in os.environ


def _context_to_carry() -> Context | None:
    context = otel_context.get_current()
    if context:
        with _CARRYING:
            if _CARRIES_EVERY_CONTEXT or JOB_KEY in context or has_owner(context):
                note_handed_on(context)
                return context
    return None


def _context_to_start_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Context | None:
    """Return the context for a new thread or greenlet: its starter's, unless it serves an opaque queue."""
    context = _context_to_carry()
    with _CARRYING:
        if context is None and is_library(getattr(getattr(function, "__code__", None), "co_filename", "")):
            return None
        reach = opaque_queue_of(function, args, kwargs)
        if reach is not None:
            starter = context or Context()
            return Context({JOB_KEY: UnknownJobs(starter, work_of(starter), is_shared=reach == "shared")})
    return context


def _start(wrapped: Any, thread: threading.Thread, args: Arguments, kwargs: Keywords) -> Any:
    attributes = vars(thread)
    if thread.ident is not None or attributes.get("_name") in _OUR_THREADS:
        return outside_any_turn(wrapped, thread, args, kwargs)
    function = attributes.get("_target") or thread.run
    context = _context_to_start_in(function, attributes.get("_args", ()), attributes.get("_kwargs", {}))
    if context is not None:
        own = attributes.get("run")
        carried = within(context, thread.run)

        def run() -> None:
            del attributes["run"]  # The thread object may live on, and must not keep the turn.
            if own:
                attributes["run"] = own
            carried()

        attributes["run"] = run
    return wrapped(*args, **kwargs)


def _as_a_job(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `function` in the caller's turn, and leaves nothing behind on the pool's thread."""
    context = _context_to_carry()
    if context is not None:
        return within(context, function)
    return lambda *args, **kwargs: within(otel_context.get_current(), function)(*args, **kwargs)


def _submit(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    # Python 3.14's pool of interpreters is a subclass, but has to pickle its work.
    if type(pool).__module__ == "concurrent.futures.interpreter":
        return _to_another_process(wrapped, pool, args, kwargs)
    if args:
        job = args[0]
        with _CARRYING:
            job = queues.for_the_asking_task(job)
        args = (_as_a_job(job), *args[1:])
    return outside_any_turn(wrapped, pool, args, kwargs)


def _add_done_callback(wrapped: Any, future: object, args: Arguments, kwargs: Keywords) -> Any:
    """A callback is run by whoever finishes the future, and that may be another caller's job."""
    callback = args[0] if args else kwargs.get("fn")
    if not callable(callback):
        return wrapped(*args, **kwargs)
    context = _context_to_carry()
    if context is not None:
        return wrapped(within(context, callback))

    def run(done: object) -> object:
        if _context_to_carry() is None:
            return callback(done)
        return within(Context(), callback)(done)

    return wrapped(run)


def _hand_to_pool(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    carried = ["callback", "error_callback"]
    if isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        carried.append("func")
        if args:
            args = (_as_a_job(args[0]), *args[1:])
    else:
        _note_unfollowed()
    jobs = {name: _as_a_job(kwargs[name]) for name in carried if kwargs.get(name) is not None}
    return wrapped(*args, **{**kwargs, **jobs})


def _to_another_process(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    _note_unfollowed()
    return outside_any_turn(wrapped, pool, args, kwargs)


def _start_process(wrapped: Any, process: object, args: Arguments, kwargs: Keywords) -> Any:
    _note_unfollowed()
    return wrapped(*args, **kwargs)


def _note_unfollowed() -> None:
    """The caller's turn will not hear of the calls that are made in another process."""
    with _CARRYING:
        withdraw_exactness(current_position().parent)


def _carry_into(greenlet: Any, context: Context | None) -> None:
    if context is not None and greenlet.gr_context is None:
        greenlet.gr_context = contextvars.Context()
        greenlet.gr_context.run(otel_context.attach, context)


def _gevent_spawned(greenlet: Any) -> None:
    if PATCHES.active:
        with _CARRYING:
            function = getattr(greenlet, "_run", None)
            # A thread is such a greenlet too, and has been given its context.
            if not isinstance(getattr(function, "__self__", None), threading.Thread):
                _carry_into(greenlet, _context_to_start_in(function, greenlet.args or (), greenlet.kwargs or {}))


def _eventlet_spawn(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    greenlet = wrapped(*args, **kwargs)
    if args:
        with _CARRYING:
            _carry_into(greenlet, _context_to_start_in(args[0], args[1:], kwargs))
    return greenlet


class _ContextPatches(Patches):
    """The patches of threads, queues and servers, with the hook that gevent offers in place of one."""

    def apply(self) -> None:
        super().apply()
        when_imported("gevent", _hook_into_gevent)

    def wrap(self, owner: object, name: str, wrapper: Wrapper) -> None:
        """gevent and eventlet put their own classes in place of `queue.Queue`, and those count as opaque."""
        if not (isinstance(owner, type) and owner.__module__.startswith(("gevent.", "eventlet."))):
            super().wrap(owner, name, wrapper)


def _hook_into_gevent(gevent: Any) -> None:
    with contained("patch a library"):
        gevent.Greenlet.add_spawn_callback(_gevent_spawned)


_LOST = "work on another thread or process has the wrong turn"
PATCHES = _ContextPatches({
    Target("threading", "Thread.start", _LOST): _start,
    Target("concurrent.futures", "Future.add_done_callback", _LOST): _add_done_callback,
    Target("concurrent.futures.thread", "ThreadPoolExecutor.submit", _LOST): _submit,
    Target("concurrent.futures.process", "ProcessPoolExecutor.submit", _LOST): _to_another_process,
    Target("multiprocessing.process", "BaseProcess.start", _LOST): _start_process,
    Target("multiprocessing.pool", "Pool.__init__", _LOST): outside_any_turn,
    **{Target("multiprocessing.pool", f"Pool.{method}", _LOST): _hand_to_pool for method in _POOL_METHODS},
    Target("eventlet", "spawn", _LOST): _eventlet_spawn,
    Target("eventlet.greenthread", "spawn", _LOST): _eventlet_spawn,
    **queues.TABLE,
})  # fmt: skip
