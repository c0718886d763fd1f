"""Recognises a process pool that is in no table of ours, at the moment when it starts a worker.

Such a pool is an `Executor`, or has `Pool` in its name. It takes a job's function first, in a method with a usual name.
"""

import sys
import traceback
from concurrent.futures import Executor
from inspect import getattr_static, isfunction
from itertools import islice

from ..._patching import Patches, Wrapper
from ..._patching.patcher import is_wrapped

_JOB_METHODS = (
    "submit", "schedule", "apply", "apply_async", "map", "map_async", "map_unordered", "starmap", "starmap_async",
    "imap", "imap_unordered",
)  # fmt: skip
_FRAMES_TO_A_POOL = 10

PATCHES = Patches({})
"""The wrappers on the pools that have been recognised."""


def wrap_starting_pool(wrapper: Wrapper) -> None:
    """Wrap the methods that take jobs, if the nearest callers include a method of a pool that we have not wrapped."""
    for frame, _line in islice(traceback.walk_stack(sys._getframe(1)), _FRAMES_TO_A_POOL):
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = type(frame.f_locals.get("self"))
        if not (issubclass(owner, Executor) or "Pool" in owner.__name__):
            continue

        methods = {name: getattr_static(owner, name, None) for name in _JOB_METHODS}
        if any(map(is_wrapped, methods.values())):
            return
        for name, method in methods.items():
            if isfunction(method) and method is not Executor.map:  # That one calls `submit`, and threads share it.
                PATCHES.wrap(owner, name, wrapper)
