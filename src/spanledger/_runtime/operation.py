"""What every turn, step, round, tool and model call has in common: a place in the tree, a span and one ending."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind

from .._core import carried, outcome
from .._core.budget import Budget
from .._core.errors import BudgetExhausted, UsageMissing
from .._core.failure import Category
from .._core.faults import contained
from .._core.ledger import Ledger, Totals
from .._core.lock import LOCK
from .._core.outcome import COMPLETED, Ending
from .._core.report import BudgetUse, Report, report
from .._core.tally import State
from .._otel import attributes, content, names, spans
from .._otel.attributes import Attributes
from . import background, scopes, state, tree
from .hold import Hold, Refusal
from .tree import Node, Site

if TYPE_CHECKING:
    from .turns import Turn

unfinished: dict[Operation, None] = {}
"""Every open operation, oldest first. Taking one out is the right to end it."""

outermost_hooks: list[Callable[[Ending], None]] = []
"""Each is told how every outermost turn ended, and of a lone call that was incomplete, whatever the sampler decided."""

_serials = itertools.count(1)
_CONCLUDING = contained("conclude an operation")


class Operation(Node):
    kind: ClassVar[str]
    category: ClassVar[Category] = "app"
    span_kind: ClassVar[SpanKind] = SpanKind.INTERNAL
    shields: bool = False  # whether model calls below it are side calls, which do not decide the turn's outcome

    turn: Turn | None = None  # the nearest one, itself included
    ending: Ending | None = None
    hold: Hold | None = None
    scopes: tuple[scopes.Scope, ...] = ()
    children = 0

    def __init__(
        self,
        name: str,
        site: Site,
        facts: Attributes,
        *,
        keys: Mapping[str, Any] | None = None,
        budgets: Sequence[Budget] = (),
        number: int | None = None,
        at: int | None = None,
        inferred: bool = False,
    ) -> None:
        parent = self.parent = site.parent
        self.name, self.site, self.above, self.inferred = name, site, site.above, inferred
        self.runtime: state.Runtime = parent.runtime if parent else state.current()
        self.serial = next(_serials)
        self.top: Operation = parent.top if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        self.path: str = f"{parent.path}.{number or parent.next_number()}" if parent else "1"
        self.side = site.side or (parent is not None and parent.shields)
        inherited = parent.keys if parent and not site.loose else {}
        self.keys: Mapping[str, Any] = {**inherited, **keys} if keys else inherited
        if parent and self.turn is None:
            self.turn = parent.turn
        self.totals = Ledger() if self.home is self else Totals()
        self.closers = {}
        self.refusals: dict[object, Refusal] = {}
        self.running: dict[Operation, None] = {}
        self.started = self.active = at or time.time_ns()

        facts |= {names.KIND: self.kind, names.DEPTH: self.depth, names.PATH: self.path}
        if inferred:
            facts[names.INFERRED] = True
        if (conversation := self.keys.get(names.CONVERSATION)) is not None:
            facts[names.CONVERSATION] = str(conversation)
        self.span = self._start_span(facts)
        if budgets or self.runtime.settings.budgets or (parent and parent.scopes):
            with contained("find the budgets"):
                self.scopes = scopes.resolve(self, budgets)
        with LOCK:
            unfinished[self] = None
            if parent:
                parent.running[self] = None

    def _start_span(self, facts: Attributes) -> Span:
        return self.runtime.spans.start(self.name, self.site.context, facts, self.started, self.span_kind)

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

    def inside(self, base: Context | None = None, *, loose: bool = False) -> Site:
        return Site(self.context(base), self, (self, *self.above), loose)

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

    # Budgets

    def reserve(self) -> Sequence[Future[None]]:
        """Ask the budgets for room. `admit` may be called once the futures are done."""
        return ()

    def admit(self) -> BudgetExhausted | UsageMissing | None:
        """The refusal to raise, if there is one."""
        if self.hold is None or self.hold.refusal is None:
            return None
        error = self.hold.refusal.error()
        error.report = self.home.report(outcome.of_refusal(error))
        return error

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
        if background.collecting():
            background.defer(partial(self.end, error, ending, at))
            return
        with LOCK:
            if unfinished.pop(self, True):
                return
        facts: Attributes = {}
        problem, result = None, ending or COMPLETED
        with _CONCLUDING:
            result = self._decide(error, ending)
            for close in list(self.closers.values()) if self.closers else ():
                close(result)
        with _CONCLUDING:
            facts = self._conclude(result)
        with LOCK:
            self.ending, self.open, at = result, False, max(at or time.time_ns(), self.active)
            if self.parent:
                self.parent.running.pop(self, None)
                self.parent.active = max(self.parent.active, at)
        with _CONCLUDING:
            facts |= self._summary() | attributes.of_ending(result)
            if result.outcome in ("failed", "incomplete"):
                problem = attributes.description(result, self.totals if self.kind != "model_call" else None)
            if error is not None and result.failure:
                self._leave(error, result)
        spans.end(self.span, facts, problem, at)
        with _CONCLUDING:
            self._ended(result)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        return (ending or COMPLETED) if error is None else self._ending_of(error)

    def _conclude(self, ending: Ending) -> Attributes:
        """Last work while the ledger is still open. Returns attributes for the span."""
        return {}

    def _summary(self) -> Attributes:
        return attributes.of_totals(self.totals) if self.totals.has_calls else {}

    def _ended(self, ending: Ending) -> None:
        """Runs after the span has ended."""

    def _ending_of(self, error: BaseException) -> Ending:
        """An exception keeps the facts that it had where it was first seen, also when another is raised from it."""
        ending = outcome.of_error(error, self.category)
        for cause in outcome.causes(error) if ending.failure else ():
            cargo = carried.find(cause)
            if cargo and cargo.ending and cargo.tree == self.top.serial:
                if cause is error:
                    return cargo.ending
                if cargo.ending.outcome == ending.outcome:
                    return replace(ending, failure=cargo.ending.failure, origin=cargo.ending.origin)
        return ending

    def _leave(self, error: BaseException, ending: Ending) -> None:
        if self.parent is not None:
            cargo = carried.of(error)
            first = ending.outcome == "failed" and ending.origin is None
            cargo.ending, cargo.tree = replace(ending, origin=self.name) if first else ending, self.top.serial
        if self.runtime.settings.content in content.ON_SPANS and isinstance(error, Exception):
            self.span.record_exception(error)


class Container(Operation):
    """An operation in which the app's own code runs, and may hand its span to another thread."""

    def __init__(self, name: str, site: Site, facts: Attributes, **options: Any) -> None:
        super().__init__(name, site, facts, **options)
        self._span_id = tree.register(self) if self.span.is_recording() else 0

    def _ended(self, ending: Ending) -> None:
        tree.release(self._span_id)


class Step(Container):
    """One node of a hand-built graph."""

    kind = "step"

    def __init__(self, name: str, site: Site, number: int | None = None) -> None:
        super().__init__(f"step {name}", site, {}, number=number)
