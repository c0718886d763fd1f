"""Lets a process run threads before tracing starts, without losing track of what those threads do afterwards.

`_spanledger_autostart.py` loads this file for a process's first thread. It can import nothing of spanledger's without
starting it.
"""

import os
import sys
from collections import deque
from contextlib import suppress
from functools import partial, wraps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_TAKING_METHODS = frozenset(("get", "get_nowait", "popleft"))
_FOLLOWED_QUEUES = ("queue", "asyncio.queues")
_PROCESS_MODULES = ("multiprocessing.process", "multiprocess.process")
# The first two have channels, and the others serve requests that may be in a caller's turn.
_OTHER_SOURCES_OF_JOBS = ("anyio", "trio", "http.server", "wsgiref.handlers")


def is_a_feeder(thread: "Any") -> bool:
    """Return whether this is the thread that writes a `multiprocessing` queue's items, which calls no model."""
    return getattr(vars(thread).get("_target"), "__module__", None) == "multiprocessing.queues"


def is_a_worker_process() -> bool:
    """Return whether this is a worker of `multiprocessing`, or a child that is still loading its script to be one."""
    for name in _PROCESS_MODULES:
        module = sys.modules.get(name)
        if module is not None and (module.parent_process() or hasattr(module.current_process(), "_inheriting")):
            return True
    return False


def may_take_unseen_jobs(thread: "Any") -> bool:
    """Return whether a thread may get jobs that `watch_queue` cannot follow, so that tracing must see it start.

    The look is rough: it must not miss a worker that `_process/queue_code.py` knows.
    """
    if any(name in sys.modules for name in _OTHER_SOURCES_OF_JOBS):
        return True

    attributes = vars(thread)
    function = attributes.get("_target") or thread.run
    values = list(attributes["_kwargs"].values())
    if isinstance(attributes["_args"], (list, tuple)):  # Reading an iterator would use it up.
        values += attributes["_args"]
    while isinstance(function, partial):
        values += [*function.args, *function.keywords.values()]
        function = function.func

    code = getattr(function, "__code__", None)
    if code is None or code.co_filename.startswith(_STANDARD_LIBRARY) or _TAKING_METHODS.isdisjoint(code.co_names):
        return False

    values += getattr(getattr(function, "__self__", None), "__dict__", {}).values()
    values += [function.__globals__.get(name) for name in code.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return any(_may_be_opaque(type(value)) for value in values)


def _may_be_opaque(kind: type) -> bool:
    return kind is deque or (kind.__name__.endswith("Queue") and kind.__module__ not in _FOLLOWED_QUEUES)


def watch_queue(name: str, module: "Any", new_wrapper: "Callable[[type, str, Any], Any]") -> None:
    """Wrap `Queue.get`, so that a worker which was waiting as tracing started still learns who has sent its job.

    Args:
        name: The name of the module, which is `queue` or `asyncio.queues`.
        module: The module.
        new_wrapper: Returns the wrapper that tracing has put on a class's method since that was as given, or None.
    """
    queue_class = module.Queue
    original = queue_class.get

    @wraps(original)
    def get(queue: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        method_before = vars(queue_class)["get"]
        item = original(queue, *args, **kwargs)

        wrapper = new_wrapper(queue_class, "get", method_before)
        if wrapper is None:
            return item
        return wrapper(lambda *_, **__: item, queue, args, kwargs)

    @wraps(original)
    async def get_async(queue: "Any") -> "Any":
        method_before = vars(queue_class)["get"]
        item = await original(queue)

        async def get_again() -> "Any":
            return item

        wrapper = new_wrapper(queue_class, "get", method_before)
        if wrapper is None:
            return item
        return await wrapper(get_again, queue, (), {})

    queue_class.get = get if name == "queue" else get_async
