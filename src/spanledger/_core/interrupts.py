"""Tells an exception that was thrown into our code from a fault of that code.

A signal handler runs on top of whatever the main thread is doing, and so does its exception. That is how workers
enforce a time limit, so it belongs to the app even where it looks like ours.
"""

from __future__ import annotations

import dis
import functools
import inspect
import signal
import sys
from types import CodeType, FrameType, TracebackType


def is_interrupt(error: BaseException) -> bool:
    if not isinstance(error, Exception):
        return True
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    entry = last = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_code in handlers or (entry is not last and _is_handler_call(entry.tb_frame, last)):
            return True
        last, entry = entry, entry.tb_next
    return last is not None and _came_from_another_thread(error, last)


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _is_handler_call(frame: FrameType, caller: TracebackType | None) -> bool:
    """For a handler that has removed itself: it was given the frame that it interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and isinstance(more := values.get(rest), tuple):
        given += more
    return caller is not None and any(value is caller.tb_frame for value in given)


def _came_from_another_thread(error: Exception, origin: TracebackType) -> bool:
    """`PyThreadState_SetAsyncExc` shows as a Python class's exception at a place that has no `raise`."""
    module = type(error).__module__
    if module.partition(".")[0] in sys.stdlib_module_names or origin.tb_lasti < 0:
        return False
    compiled = not str(getattr(sys.modules.get(module), "__file__", ".py")).endswith(".py")
    return not compiled and dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] != "RAISE_VARARGS"
