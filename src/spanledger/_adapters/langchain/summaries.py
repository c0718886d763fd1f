"""Keeps LangChain's summarisers from losing the history when their model call is refused."""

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
    _raise_if_refused(summary, block)
    return summary


async def _summarise_async(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    with Withholding() as block:
        summary = await wrapped(*args, **kwargs)
    _raise_if_refused(summary, block)
    return summary


def _raise_if_refused(summary: object, block: Withholding) -> None:
    """Raise the refusal that the middleware has caught, if the summary is only that refusal's text.

    Before langchain 1.4, the middleware takes an error's text for the summary, and replaces the history with it.
    """
    if block.refusal and isinstance(summary, str) and summary.endswith(STOPPED):
        raise block.refusal


@contextmanager
def _restore_on_refusal(memory: Any) -> Iterator[None]:
    """Put a memory's messages back if the block is refused.

    A memory of langchain-classic takes its oldest messages out of its list before it has their summary.
    """
    messages: list[object] = []
    with contained("keep a memory's messages"):
        # A history in a database has no such field. It gives out copies, so it loses nothing here.
        messages = vars(memory.chat_memory).get("messages", messages)

    saved = list(messages)
    try:
        yield
    except SpanledgerError:
        messages[:] = saved
        raise


def _prune(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    with _restore_on_refusal(memory):
        return wrapped(*args, **kwargs)


async def _prune_async(wrapped: Any, memory: Any, args: Arguments, kwargs: Keywords) -> Any:
    with _restore_on_refusal(memory):
        return await wrapped(*args, **kwargs)


_PRUNE = Target(
    "langchain_classic.memory.summary_buffer",
    "ConversationSummaryBufferMemory.prune ConversationSummaryBufferMemory.aprune",
    lost=internals.HISTORY_LOST,
)

PATCHES: Table = {
    internals.SUMMARISE: _summarise,
    internals.SUMMARISE_ASYNC: _summarise_async,
    _PRUNE: (_prune, _prune_async),
}
