"""Tells an exception that was thrown into our code from a fault of that code.

A signal handler runs on top of whatever the main thread is doing, and so does its exception. That is how workers
enforce a time limit, so it belongs to the app even where it looks like ours.
"""

import dis
import functools
import inspect
import itertools
import logging
import signal
import sys
import traceback
from types import CodeType, FrameType

_SDK_LOGGERS = ("opentelemetry.context", "opentelemetry.sdk.trace", "opentelemetry.sdk.trace.export")


def is_interrupt(error: BaseException) -> bool:
    return not isinstance(error, Exception) or _came_from_a_handler(error) or _came_from_another_thread(error)


def pass_through(wanted: bool) -> None:
    """OpenTelemetry logs and swallows any exception in the work that we give it. Raise an interrupt on from there."""
    for logger in map(logging.getLogger, _SDK_LOGGERS):
        (logger.addFilter if wanted else logger.removeFilter)(_raise_interrupt)


def _raise_interrupt(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]) and _came_from_a_handler(error):
        raise error
    return True


def _came_from_a_handler(error: BaseException) -> bool:
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in handlers or _was_given(frame, caller) for caller, frame in itertools.pairwise(frames))


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """For a handler that has removed itself: one of its arguments is the frame that it interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and isinstance(more := values.get(rest), tuple):
        given += more
    return any(value is caller for value in given)


def _came_from_another_thread(error: Exception) -> bool:
    """`PyThreadState_SetAsyncExc` shows as a Python class's exception at a place that has no `raise`."""
    origin, module = error.__traceback__, type(error).__module__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    if origin is None or origin.tb_lasti < 0 or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    code = origin.tb_frame.f_code
    compiled_class = not str(getattr(sys.modules.get(module), "__file__", ".py")).endswith(".py")
    compiled_place = not (code.co_consts or code.co_names)  # Cython makes up a frame for its tracebacks.
    return not (compiled_class or compiled_place) and dis.opname[code.co_code[origin.tb_lasti]] != "RAISE_VARARGS"
