"""Tells an interrupt, which is an exception that was thrown into our code, from a fault of that code.

A signal handler runs on top of whatever the main thread is doing, so its exception can seem to come from any line. Job
runners enforce time limits that way. Such an exception belongs to the app, and we must not swallow it.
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
    """Return whether an exception that was caught in our code must go on to the app."""
    if not isinstance(error, Exception):
        return True
    return _came_from_signal_handler(error) or _came_from_another_thread(error)


def set_sdk_log_filters(wanted: bool) -> None:
    """Turn on or off the log filters that keep OpenTelemetry from swallowing a signal handler's exception.

    OpenTelemetry logs and swallows any exception in the work that we give it. The filters raise it again from the
    logging call.
    """
    for name in _SDK_LOGGERS:
        logger = logging.getLogger(name)
        if wanted:
            logger.addFilter(_raise_interrupt)
        else:
            logger.removeFilter(_raise_interrupt)


def _raise_interrupt(record: logging.LogRecord) -> bool:
    """Raise a log record's exception if it came from a signal handler. Let every other record be logged."""
    error = record.exc_info[1] if record.exc_info else None
    if error and _came_from_signal_handler(error):
        raise error
    return True


def _came_from_signal_handler(error: BaseException) -> bool:
    handler_codes = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, frame in itertools.pairwise(frames):
        if frame.f_code in handler_codes or _has_caller_as_argument(frame, caller):
            return True
    return False


def _code_of(handler: object) -> CodeType | None:
    """Return the code that a signal handler runs, or None if it is not written in Python."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _has_caller_as_argument(frame: FrameType, caller: FrameType) -> bool:
    """Return whether a function was passed the frame of its own caller.

    A signal handler is passed the frame that it interrupts. This finds a handler that has since removed itself.
    """
    signature = inspect.getargvalues(frame)
    arguments = [signature.locals.get(name) for name in signature.args]
    if signature.varargs:
        extra_arguments = signature.locals.get(signature.varargs)
        if isinstance(extra_arguments, tuple):
            arguments += extra_arguments
    return any(argument is caller for argument in arguments)


def _came_from_another_thread(error: Exception) -> bool:
    """Return whether another thread has thrown the exception in with `PyThreadState_SetAsyncExc`.

    The sign is an exception of a class written in Python, which arose at an instruction that is not a `raise`.
    """
    origin = error.__traceback__
    while origin is not None and origin.tb_next is not None:
        origin = origin.tb_next
    if origin is None or origin.tb_lasti < 0:
        return False

    # The standard library and compiled code raise their exceptions without a `raise` instruction too.
    module = type(error).__module__
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    module_file = str(getattr(sys.modules.get(module), "__file__", ".py"))
    if not module_file.endswith(".py"):
        return False
    code = origin.tb_frame.f_code
    if not code.co_consts and not code.co_names:  # Cython makes up such an empty frame for its tracebacks.
        return False

    instruction = dis.opname[code.co_code[origin.tb_lasti]]
    return instruction != "RAISE_VARARGS"
