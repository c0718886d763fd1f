"""What every turn, step, round, tool and model call has in common: a place in the tree, a span and one ending."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind

from .._budgets import resolve
from .._budgets.reservation import Refusal, Reservation
from .._budgets.rules import State
from .._core import outcome
from .._core.budget import Amounts, Budget
from .._core.errors import BudgetExhausted, UsageMissing
from .._core.failure import Category
from .._core.ledger import Ledger, Totals
from .._core.outcome import COMPLETED, UNVERIFIED, Ending
from .._core.report import BudgetUse, Report, report
from .._otel import attributes, names, spans
from .._otel.attributes import Attributes
from .._support import deferred
from .._support.faults import contained, swallow
from .._support.lock import LOCK
from .._support.worker import Completion
from . import context as tree
from . import exception_info, state
from .context import Node, ParentContext

if TYPE_CHECKING:
    from .turn import Turn

unfinished: dict[Operation, None] = {}
"""Every open operation, oldest first. Taking one out is the right to end it."""

outermost_hooks: list[Callable[[Ending], None]] = []
"""Each is told how every outermost turn ended, and of a lone call that was incomplete, whatever the sampler decided."""

_serials = itertools.count(1)
_CONCLUDE = "conclude an operation"
_CONCLUDING, _SETTLING = contained(_CONCLUDE), contained("settle a budget")


class Operation(Node):
    kind: ClassVar[str]
    category: ClassVar[Category] = "app"
    span_kind: ClassVar[SpanKind] = SpanKind.INTERNAL
    shields: bool = False  # whether model calls below it are side calls, which do not decide the turn's outcome
    runs_app_code: ClassVar[bool] = False  # which may hand its span to another thread

    # Python gives an object with over 30 other attributes a dictionary of its own, which is slow to fill.
    __slots__ = (
        "above", "active", "closers", "depth", "ending", "hold", "keys", "name", "open", "parent", "path", "running",
        "runtime", "scopes", "side", "site", "span", "started", "thread", "totals", "turn",
    )  # fmt: skip
    runtime: state.Runtime
    turn: Turn | None  # the nearest one, itself included
    depth: int
    path: str
    inferred = objects = False
    with_app = False  # whether its generator has yielded, and has not been asked for more
    children = 0
    _decided: Ending | None = None
    _exported = False
    _span_id = 0

    def __init__(
        self,
        name: str,
        site: ParentContext,
        facts: Attributes,
        *,
        keys: Mapping[str, Any] | None = None,
        budgets: Sequence[Budget] = (),
        number: int | None = None,
        at: int | None = None,
        inferred: bool = False,
        span: Span | None = None,
    ) -> None:
        context, parent, self.above, loose, self.side = self.site = site
        self.name, self.parent, self.open = name, parent, True
        if parent is None:
            self.runtime, self.turn = state.current(), None
            self.depth, self.path = 0, "1"
        else:
            self.runtime, self.turn = parent.runtime, parent.turn
            self.depth, self.path = parent.depth + 1, f"{parent.path}.{number or parent.next_number()}"
            self.side |= parent.shields
            if parent.keys and not loose:
                keys = {**parent.keys, **keys} if keys else parent.keys
        if self.kind == "turn":
            self.turn = cast("Turn", self)
        if parent is None or self.turn is self:
            self.totals, self.serial = Ledger(), next(_serials)
        else:
            self.totals = Totals()
        self.keys: Mapping[str, Any] = keys or {}
        self.closers = {}
        self.refusals: dict[object, Refusal] = {}
        self.running: dict[Operation, None] = {}
        self.ending: Ending | None = None
        self.hold: Reservation | None = None
        self.scopes: tuple[resolve.AppliedBudget, ...] = ()
        self.started = self.active = at = at or time.time_ns()
        self.thread = threading.get_ident()

        facts[names.KIND], facts[names.DEPTH], facts[names.PATH] = self.kind, self.depth, self.path
        if inferred:
            self.inferred = facts[names.INFERRED] = True
        if keys and (conversation := keys.get(names.CONVERSATION)) is not None:
            facts[names.CONVERSATION] = str(conversation)
        self.span = span or self.runtime.spans.start(name, context, facts, at, self.span_kind)
        if budgets or self.runtime.settings.budgets or (parent and parent.scopes):
            with contained("find the budgets"):
                self.scopes = resolve.resolve(self, budgets)
        with LOCK:
            unfinished[self], state.has_traced = None, True
            if parent:
                parent.running[self] = None
        if self.runs_app_code and self.span.is_recording():
            self._span_id = tree.register(self)

    @property
    def top(self) -> Operation:
        """Not stored, as an operation that refers to itself lasts until a collection."""
        operation = self
        while operation.parent:
            operation = operation.parent
        return operation

    @property
    def home(self) -> Operation:
        """The nearest turn, or what stands in for one."""
        return self.turn or self.top

    def next_number(self) -> int:
        with LOCK:
            self.children += 1
            return self.children

    def context(self, base: Context | None = None) -> Context:
        """`base`, or the context that this began in, with this operation and its span current."""
        base = self.site.context if base is None else base
        return Context({**base, tree.SPAN_KEY: self.span, tree.OPERATION_KEY: self})

    def inside(self, base: Context | None = None, *, loose: bool = False) -> ParentContext:
        return ParentContext(self.context(base), self, (self, *self.above), loose)

    def turns(self) -> Iterator[Turn]:
        """Those that this is in, nearest first."""
        turn = self.turn
        while turn is not None:
            yield turn
            turn = turn.parent.turn if turn.parent else None

    def descendants(self) -> Iterator[Operation]:
        """Those that are still open."""
        stack = list(self.running)
        while stack:
            yield (operation := stack.pop())
            stack += operation.running

    def tell(self, update: Callable[[Totals], None]) -> None:
        """Apply `update` to the totals of everything above that is still open."""
        with LOCK:
            for node in self.above:
                if node.open:
                    update(node.totals)
                    node.changed()

    def left_unread(self) -> bool:
        """Whether the app began to read its stream, and has stopped short of the end."""
        return self.with_app

    # Budgets

    def reserve(self) -> Sequence[Completion]:
        """Ask the budgets for room. `admit` may be called once these are done."""
        return ()

    def admit(self) -> BudgetExhausted | UsageMissing | None:
        """The refusal to raise, if there is one."""
        if self.hold is None or self.hold.refusal is None:
            return None
        error = self.hold.refusal.error()
        error.report = self.home.report(outcome.of_refusal(error))
        return error

    def objection(self, result: object) -> UsageMissing | None:
        """What to raise instead of handing `result` to the app. Asked only if `objects` is set."""
        return None

    def stop_turns(self, ending: Ending, up_to: Operation) -> None:
        """Mark each turn from here up to the one whose budget refused."""
        for turn in self.turns():
            if turn.depth >= up_to.depth:
                turn.mark(ending)

    def forgive(self, identity: object) -> None:
        self.refusals.pop(identity, None)

    def exhaust(self) -> None:
        with LOCK:
            for node in (self, *self.above):
                if node.open and not node.exhausted:
                    node.exhausted = True
                    node.changed()

    def alert(self, budget_state: State, use: BudgetUse) -> None:
        conversation = self.keys.get(names.CONVERSATION)
        extra = {} if conversation is None else {names.CONVERSATION: str(conversation)}
        self.runtime.spans.alert(self.home.span, budget_state, use, extra)
        self.runtime.metrics.alert(budget_state, use)

    def budget_uses(self) -> list[BudgetUse]:
        return [use for scope in self.scopes for use in scope.uses()]

    def report(self, ending: Ending | None = None) -> Report:
        """Only for an operation that is its own `home`."""
        assert isinstance(self.totals, Ledger)
        with LOCK:
            return report(self.name, self.ending or ending, self.totals, self.budget_uses())

    # Ending

    def end(self, error: BaseException | None = None, ending: Ending | None = None, at: int | None = None) -> None:
        """The first call wins; later ones do nothing."""
        if deferred.collecting():
            deferred.defer(partial(self.end, error, ending, at))
            return
        try:
            if not unfinished.pop(self, True):
                self._end(error, ending, at)
        except BaseException as interrupt:
            if not self._exported:  # The bill and the budgets must hear of it all the same.
                unfinished.pop(self, None)
                self._end(error or interrupt, ending, at)
            raise

    def _end(self, error: BaseException | None, ending: Ending | None, at: int | None) -> None:
        """Each step goes ahead though the one before it has failed, and can be repeated after an interrupt."""
        facts: Attributes = {}
        problem = None
        try:
            result = self._decided = self._decided or self._decide(error, ending)
            if self.closers:
                for close in list(self.closers.values()):
                    close(result)
        except Exception as fault:
            self._contain(fault, decides=True)
            result = self._decided or (outcome.of_error(error, self.category) if error else ending or COMPLETED)
        if self.unverified and result is COMPLETED:
            result = UNVERIFIED
        try:
            facts = self._conclude(result)
        except Exception as fault:
            self._contain(fault, decides=False)
        if self.hold:
            spent = self.hold.requested
            with _SETTLING:
                spent = self._spent(spent)
            with _SETTLING:
                self.hold.settle(spent)
        at = max(at or time.time_ns(), self.active)
        with LOCK:
            self.ending, self.open = result, False
            if parent := self.parent:
                parent.running.pop(self, None)
                if parent.active < at:
                    parent.active = at
        facts[names.OUTCOME] = result.outcome
        if result.failure or self.totals.has_calls or self.turn is self:
            with _CONCLUDING:
                facts |= self._summary()
                if result.failure:
                    facts |= attributes.of_failure(result)
                    if result.outcome != "cancelled":
                        problem = attributes.description(result, self.totals if self.kind != "model_call" else None)
                    if error is not None:
                        self._leave(error, result)
        spans.end(self.span, facts, problem, at)
        self._exported = True
        if self._span_id:
            tree.release(self._span_id)
        try:
            self._ended(result)
        except Exception as fault:
            self._contain(fault, decides=not self.side)

    def _contain(self, fault: Exception, *, decides: bool) -> None:
        """As `contained` does, but for this operation, which need not be the one that is current."""
        if not swallow(_CONCLUDE, fault):
            raise fault
        tree.note_fault((self, *self.above), decides)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        return (ending or COMPLETED) if error is None else self._ending_of(error)

    def _conclude(self, ending: Ending) -> Attributes:
        """Last work while the ledger is still open. Returns attributes for the span."""
        return {}

    def _spent(self, reserved: Amounts) -> Amounts:
        """What takes the place of its reservation."""
        return reserved

    def _summary(self) -> Attributes:
        return attributes.of_totals(self.totals) if self.totals.has_calls else {}

    def _ended(self, ending: Ending) -> None:
        """Runs after the span has ended."""

    def _ending_of(self, error: BaseException) -> Ending:
        """An exception keeps the facts that it had where it was first seen, also when another is raised from it."""
        ending = outcome.of_error(error, self.category)
        for cause in outcome.causes(error) if ending.failure else ():
            cargo = exception_info.find(cause)
            if cargo and cargo.ending and cargo.tree == self.top.serial:
                if cause is error:
                    return cargo.ending
                if cargo.ending.outcome == ending.outcome:
                    return replace(ending, failure=cargo.ending.failure, origin=cargo.ending.origin)
        return ending

    def _leave(self, error: BaseException, ending: Ending) -> None:
        if self.parent is not None:
            cargo = exception_info.of(error)
            first = ending.outcome == "failed" and ending.origin is None
            cargo.ending, cargo.tree = replace(ending, origin=self.name) if first else ending, self.top.serial
        if self.runtime.captures_on_spans and isinstance(error, Exception):
            self.span.record_exception(error)
