"""Keeps a refusal's message from the model.

Frameworks, their middleware and apps' own tools all turn an exception's text into a tool's result. So a refusal reads
as `STOPPED` for as long as any of them may have it, and has its own message again when it reaches the app.
"""

from typing import Self

from opentelemetry.context import Context, attach, create_key, detach, get_value, set_value

from .._core.errors import SpanledgerError
from .._operations.operation import Operation
from .._operations.position import current_position
from .._operations.turn import Turn

_WITHHOLDING = create_key("spanledger.withholding")


class Withholding:
    """A `with` block around a library's function that catches refusals, and writes their text into a prompt."""

    open = True
    refusal: SpanledgerError | None = None  # the latest refusal that was raised in the block

    def __enter__(self) -> Self:
        self._token = attach(self.added_to(None))
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
        detach(self._token)

    def added_to(self, context: Context | None) -> Context:
        """Return `context`, or the current one, with this block in it. A generator uses this in place of `with`."""
        blocks = (*_open_blocks(), self)
        return set_value(_WITHHOLDING, blocks, context)

    def close(self) -> None:
        """End the block, so that its refusals have their own messages again."""
        self.open = False


def withhold(refusal: SpanledgerError, refused: Operation | None = None) -> None:
    """Withhold the message of a refusal that is raised here, or that has ended the operation `refused`."""
    readers: list[Withholding | Turn] = []
    for block in _open_blocks():
        block.refusal = refusal
        readers.append(block)

    if refused is None:
        position = current_position()
        readers += _runs_that_may_catch(position.parent, is_side_work=position.side)
    else:
        readers += _runs_that_may_catch(refused, is_side_work=False)

    if readers:
        refusal._withhold_while(lambda: any(reader.open for reader in readers))


def stop_withholding(refusal: SpanledgerError) -> None:
    """Give a refusal its own message before its run has ended, for a framework that logs it for the app."""
    refusal._withhold_while(lambda: False)


def _open_blocks() -> list[Withholding]:
    blocks = get_value(_WITHHOLDING)
    if not isinstance(blocks, tuple):
        return []
    return [block for block in blocks if block.open]


def _runs_that_may_catch(operation: Operation | None, *, is_side_work: bool) -> list[Turn]:
    """Return the framework's run above each tool and side call that the operation is in.

    A run whose own model call is refused is not among them. That refusal ends the run, often in an exception that
    quotes it for the app.
    """
    runs = []
    while operation is not None:
        if is_side_work and isinstance(operation, Turn) and operation.handle is not None:
            runs.append(operation)
            is_side_work = False
        if operation.side or operation.kind == "tool_call":
            is_side_work = True
        operation = operation.parent
    return runs
