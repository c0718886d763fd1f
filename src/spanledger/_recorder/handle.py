"""What the handles of all operations have in common."""

from typing import Any, Generic, Self, TypeVar

from opentelemetry.context import Context, get_current

from .._core.outcome import Ending
from .._operations import admission
from .._operations.budgeted import BudgetedOperation
from .._operations.operation import OPERATION_KEY, Operation
from .._otel.internals import enabled
from .._support import event_loops
from .refusals import raise_refusal

Op = TypeVar("Op", bound=Operation)
Budgeted = TypeVar("Budgeted", bound=BudgetedOperation)


class Handle(Generic[Op]):
    """One wrapper's way to an operation. The handle that began the operation owns it and ends it; others only join.

    A wrapper calls `admit`, then `returned` or `yielded`, and then `end`. Adapters override these to read results.
    """

    owner = False
    admits = False  # whether the wrapper is to call `admit` even though this handle is not the owner
    context: Context | None = None  # the context to attach around the wrapped function
    reads_items = False  # whether the wrapper is to call `yielded`

    def __init__(self, operation: Op) -> None:
        self._operation = operation
        self.owner = True
        self.context = operation.context()

    @classmethod
    def _of(cls, operation: Op, *, owner: bool = False) -> Self:
        """Return a handle for an operation that has already begun."""
        handle = cls.__new__(cls)
        handle._operation = operation
        handle.owner = owner
        return handle

    def admit(self) -> None:
        """Wait for the budgets' answer, and raise their refusal if they refuse."""

    async def admit_async(self) -> None:
        """Do as `admit` does, without blocking the event loop."""

    def returned(self, value: Any) -> None:
        """Read the wrapped function's result."""

    def yielded(self, item: Any) -> bool:
        """Read one item of a stream. Returns True if it is the last that the app will ask for."""
        return False

    def paused_at_yield(self, paused: bool) -> None:
        """Record whether the wrapped generator is waiting for the app to ask for its next item."""
        if self.owner:
            self._operation.paused_at_yield = paused

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        """End the operation, if this handle owns it, with the wrapped function's exception or a known ending."""
        if self.owner:
            self._operation.end(error, ending)

    end_regardless = end  # A wrapper falls back on this when an adapter's own `end` has failed.

    def raise_after_call(self, result: object) -> None:
        """Raise if the app must not simply be handed `result`. A wrapper calls this after `end`."""


class BudgetedHandle(Handle[Budgeted]):
    """The handle of an operation that a budget may refuse."""

    def admit(self) -> None:
        if self._operation.budgets:
            for until, at_most_s in admission.pauses(self._operation, is_async=False):
                until.wait(at_most_s)
        self._raise_if_refused()

    async def admit_async(self) -> None:
        if self._operation.budgets:
            for until, at_most_s in admission.pauses(self._operation, is_async=True):
                await event_loops.wait(until, at_most_s)
        self._raise_if_refused()

    def _raise_if_refused(self) -> None:
        refusal = None
        with admission.CHECKING:
            refusal = self._operation.admit()
        if refusal:
            raise_refusal(refusal)


def current_operation() -> object:
    """Return the operation that the caller is directly in, or None. Work with tracing suppressed is in none."""
    context = get_current()
    operation = context.get(OPERATION_KEY)
    if operation is not None and enabled(context):
        return operation
    return None
