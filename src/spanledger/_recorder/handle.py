"""What the handles of all operations have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from opentelemetry.context import Context, get_current

from .._core.outcome import Ending
from .._operations.budgeted import BudgetedOperation
from .._operations.operation import OPERATION_KEY, Operation
from .._otel.internals import enabled
from .._support import contained, event_loops
from .._support.event_loops import Pause
from .refusals import refuse

Op = TypeVar("Op", bound=Operation)
Budgeted = TypeVar("Budgeted", bound=BudgetedOperation)

_ADMITTING = contained("check a budget")


class Handle(Generic[Op]):
    """One wrapper's way to an operation. The handle that began it is its owner and ends it; others have joined it.

    The wrapper calls `admit`, then `returned` or `yielded`, then `end`. Adapters override these to read results.
    """

    owner = False
    admits = False  # whether `admit` is to be called though it is not the owner
    context: Context | None = None  # what to attach around the wrapped function
    reads_items = False  # whether `yielded` is to be called

    def __init__(self, operation: Op) -> None:
        self._operation, self.owner, self.context = operation, True, operation.context()

    @classmethod
    def _of(cls, operation: Op, *, owner: bool = False) -> Self:
        handle = cls.__new__(cls)
        handle._operation, handle.owner = operation, owner
        return handle

    def admit(self) -> None:
        """Raises the refusal, if the budgets refuse."""

    async def admit_async(self) -> None:
        pass

    def returned(self, value: Any) -> None:
        """The wrapped function's result."""

    def yielded(self, item: Any) -> bool:
        """One item of a stream. True if it is the last that the app will ask for."""
        return False

    def paused_at_yield(self, paused: bool) -> None:
        if self.owner:
            self._operation.paused_at_yield = paused

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if self.owner:
            self._operation.end(error, ending)

    end_regardless = end  # for when an adapter's own `end` has failed

    def raise_after_call(self, result: object) -> None:
        """After `end`. Raises if the app must not simply be handed `result`."""


class BudgetedHandle(Handle[Budgeted]):
    """The handle of an operation that a budget may refuse."""

    def admit(self) -> None:
        if self._operation.budgets:
            for until, at_most_s in self._pauses(is_async=False):
                until.wait(at_most_s)
        self._check()

    async def admit_async(self) -> None:
        if self._operation.budgets:
            for until, at_most_s in self._pauses(is_async=True):
                await event_loops.wait(until, at_most_s)
        self._check()

    def _pauses(self, *, is_async: bool) -> Iterator[Pause]:
        """Put the operation to its budgets, and yield each wait that this takes."""
        with _ADMITTING:
            yield from self._ask_budgets(is_async)
            announced = self._operation.announce_refusal()
            if announced:
                yield Pause(announced)

    def _ask_budgets(self, is_async: bool) -> Iterable[Pause]:
        return map(Pause, self._operation.reserve())

    def _check(self) -> None:
        refusal = None
        with _ADMITTING:
            refusal = self._operation.admit()
        if refusal:
            refuse(refusal)


def current_operation() -> object:
    """The one that the caller is directly in. Suppressed work is in none."""
    context = get_current()
    return operation if (operation := context.get(OPERATION_KEY)) and enabled(context) else None
