"""Summarisers that would lose the history when their model call is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._core.errors import STOPPED, SpanledgerError
from ..._patching import Arguments, Keywords, Table
from ..._recorder import Withholding
from ..._support import Target, contained
from . import internals


def _summarise(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding() as block:
        summary = wrapped(*args, **kwargs)
    return _checked(summary, block)


async def _summarise_async(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding() as block:
        summary = await wrapped(*args, **kwargs)
    return _checked(summary, block)


def _checked(summary: object, block: Withholding) -> object:
    """Before langchain 1.4 an error's text is taken for the summary, and replaces the history."""
    if block.refusal and isinstance(summary, str) and summary.endswith(STOPPED):
        raise block.refusal
    return summary


@contextmanager
def _restoring(memory: Any) -> Iterator[None]:
    """A classic memory takes its oldest messages out of its list before it has their summary."""
    messages: list[object] = []
    with contained("keep a memory's messages"):
        messages = vars(memory.chat_memory).get("messages", messages)  # A history in a database gives out copies.
    before = list(messages)
    try:
        yield
    except SpanledgerError:
        messages[:] = before
        raise


def _prune(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    with _restoring(memory):
        return wrapped(*args, **kwargs)


async def _prune_async(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    with _restoring(memory):
        return await wrapped(*args, **kwargs)


_PRUNE = "ConversationSummaryBufferMemory.prune ConversationSummaryBufferMemory.aprune"
PATCHES: Table = {
    internals.SUMMARISE: _summarise,
    internals.SUMMARISE_ASYNC: _summarise_async,
    Target("langchain_classic.memory.summary_buffer", _PRUNE, internals.HISTORY_LOST): (_prune, _prune_async),
}
