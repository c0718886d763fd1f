"""Brings a refusal out of DSPy unchanged, and keeps it and our own frames out of what a model is told."""

from types import TracebackType
from typing import Any

from ...._core.errors import STOPPED, SpanledgerError
from ...._patching import Arguments, Keywords, Table, argument
from ...._recorder import Withholding, is_refusal
from ...._support import contained
from ..packages import REFUSAL_SHOWN
from . import batches, internals
from .internals import target

_WRAPPER_MODULES = ("spanledger.", "wrapt.")


def _wrap_error(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Let our exceptions pass as they are. DSPy would take them for a fault in its engine."""
    error = argument(args, kwargs, 0, "exc")
    if not isinstance(error, SpanledgerError):
        return wrapped(*args, **kwargs)

    batches.watch(error)
    return error


def _format_tool_error(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Return what the model is told of a tool's exception.

    DSPy shows it the first few frames of the traceback. Ours would change the prompt, and crowd out the tool's own.
    """
    error = argument(args, kwargs, 0, "error")
    with contained("describe a tool's error"):
        if is_refusal(error):
            return STOPPED
        _drop_our_frames(error)
    return wrapped(*args, **kwargs)


def _drop_our_frames(error: BaseException) -> None:
    """Take our wrappers' frames out of the traceback of an exception, and of each that it was raised from or during."""
    chain = [error]
    for member in chain:  # The list grows as it is read.
        member.__traceback__ = _without_our_frames(member.__traceback__)
        for linked in (member.__cause__, member.__context__):
            if linked is not None and all(linked is not seen for seen in chain):
                chain.append(linked)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        module = str(traceback.tb_frame.f_globals.get("__name__"))
        if not module.startswith(_WRAPPER_MODULES):
            kept.append(traceback)
        traceback = traceback.tb_next

    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _run_flex(wrapped: Any, flex: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Raise the refusal that has ended a `Flex`. Its code runs in a sandbox, from which only text comes back."""
    with Withholding() as block:
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            if block.refusal is None or STOPPED not in str(error):
                raise
    raise block.refusal


PATCHES: Table = {
    internals.WRAP_ERROR: _wrap_error,
    internals.FORMAT_TOOL_ERROR: _format_tool_error,
    target("dspy.predict.flex.flex", "Flex.forward", REFUSAL_SHOWN): _run_flex,
}
