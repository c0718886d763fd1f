"""A layer is one wrapped function's hold on an operation. Several layers can share one, and only the first ends it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._core import outcome
from .._core.facts import Request
from .._core.outcome import COMPLETED, Ending
from .._support import event_loops
from .._support.faults import contained
from .._support.lock import LOCK
from .._support.worker import Completion
from . import context as tree
from .loops import inference
from .model_call import ModelCall
from .operation import Operation

Op = TypeVar("Op", bound=Operation)

_SEAT = otel_context.create_key("spanledger.seat")
_ADMITTING = contained("check a budget")


class Handle(Generic[Op]):
    owner = False
    context: Context | None = None  # what to attach around the wrapped function
    reads_items = False

    def __init__(self, operation: Op) -> None:
        """For the layer that begins `operation`. One that joins it only sets `self.operation`."""
        self.operation, self.owner, self.context = operation, True, operation.context()

    def admit(self) -> None:
        """Raises the refusal, if the budgets refuse. Only for the owner."""
        if self.operation.scopes:
            for ready in self._reserve():
                ready.wait()
        self._check()

    async def admit_async(self) -> None:
        for ready in self._reserve() if self.operation.scopes else ():
            await event_loops.wait(ready)
        self._check()

    def returned(self, value: object) -> None:
        """Read the wrapped function's result."""

    def yielded(self, item: object) -> bool:
        """Read one item of a stream. True if it is the last that the app will ask for."""
        return False

    def end(self, error: BaseException | None = None) -> None:
        if self.owner:
            self.operation.end(error)

    def raise_objection(self, result: object) -> None:
        """After `end`, if the app must not simply be handed `result`."""
        objection = None
        with _ADMITTING:
            objection = self.operation.objection(result)
        if objection and self.owner:
            raise objection

    def _reserve(self) -> Sequence[Completion]:
        with _ADMITTING:
            return self.operation.reserve()
        return ()

    def _check(self) -> None:
        refusal = None
        with _ADMITTING:
            refusal = self.operation.admit()
        if refusal:
            raise refusal


class CallHandle(Handle[ModelCall]):
    """The first call made directly inside a framework's model call is that same call. Any further one is its own."""

    taken = False  # by a layer below, which sees the reply better

    def __init__(self, request: Request, *, framework: bool, lineage: tuple[int, ...] | None = None) -> None:
        site = tree.here()
        if outer := _SEAT in site.context and self._take_seat(request, site):
            self.operation = outer.operation
        else:
            super().__init__(inference.begin_call(request, site, lineage))
        if framework:
            self.context = Context({**(self.context or site.context), _SEAT: self})
        elif outer:
            tree.cover(site)
            self.operation.refine(request)

    @staticmethod
    def current() -> CallHandle | None:
        layer = otel_context.get_value(_SEAT)
        return layer if isinstance(layer, CallHandle) else None

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        call = self.operation
        if self.owner:
            call.end(error, ending)
        elif not self.taken and call.client_ending is None:
            if error is not None:
                call.attempts.broke(error)
            call.client_ending = outcome.of_error(error, "provider") if error else ending or COMPLETED

    @staticmethod
    def _take_seat(request: Request, site: tree.ParentContext) -> CallHandle | None:
        outer = site.context.get(_SEAT)
        if not isinstance(outer, CallHandle) or outer.operation is not site.parent or request.operation == "embeddings":
            return None
        with LOCK:
            if outer.taken or not outer.operation.open:
                return None
            outer.taken = True
            return outer
