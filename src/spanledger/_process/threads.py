"""Carries the OpenTelemetry context, and so the turn and its budgets, into work that is handed to another thread.

opentelemetry-instrumentation-threading pins one SDK release, and has none for 1.46.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._patching import Arguments, Keywords, Patches
from .._support import Target

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


def _within(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        token = otel_context.attach(context)
        try:
            return function(*args, **kwargs)
        finally:
            otel_context.detach(token)

    return run


def _start(wrapped: Any, thread: threading.Thread, args: Arguments, kwargs: Keywords) -> Any:
    if (context := otel_context.get_current()) and thread.ident is None:
        own, carried = vars(thread).get("run"), _within(context, thread.run)

        def run() -> None:
            del vars(thread)["run"]  # The thread object may live on, and must not keep the turn.
            if own:
                vars(thread)["run"] = own
            carried()

        vars(thread)["run"] = run
    return wrapped(*args, **kwargs)


def _outside_any_turn(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    """For a call that may start a pool's workers, which go on to serve other turns."""
    return _within(Context(), wrapped)(*args, **kwargs)


def _submit(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    if not (context := otel_context.get_current()):
        return wrapped(*args, **kwargs)
    # Python 3.14's pool of interpreters is a subclass, but has to pickle its work.
    if args and type(pool).__module__ != "concurrent.futures.interpreter":
        args = (_within(context, args[0]), *args[1:])
    return _outside_any_turn(wrapped, pool, args, kwargs)


def _hand_to_pool(wrapped: Any, pool: object, args: Arguments, kwargs: Keywords) -> Any:
    if (context := otel_context.get_current()) and isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
        if args:
            args = (_within(context, args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs = {**kwargs, "func": _within(context, kwargs["func"])}
    return wrapped(*args, **kwargs)


_LOST = "work on another thread or process has the wrong turn"
PATCHES = Patches({
    Target("threading", "Thread.start", _LOST): _start,
    Target("concurrent.futures.thread", "ThreadPoolExecutor.submit", _LOST): _submit,
    Target("concurrent.futures.process", "ProcessPoolExecutor.submit", _LOST): _outside_any_turn,
    Target("multiprocessing.pool", "Pool.__init__", _LOST): _outside_any_turn,
    **{Target("multiprocessing.pool", f"Pool.{method}", _LOST): _hand_to_pool for method in _POOL_METHODS},
})  # fmt: skip
