"""What every turn, step, round, tool and model call has in common: a place in the tree, a span and one ending."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from opentelemetry.context import Context, create_key
from opentelemetry.trace import Span, SpanKind

from .._budgets import resolve
from .._core import classify
from .._core.failure import Category, Effects
from .._core.ledger import Entry, Ledger, Totals
from .._core.outcome import COMPLETED, UNVERIFIED, Ending
from .._core.variants import Variants
from .._otel import attributes, names
from .._otel.attributes import Attributes
from .._otel.internals import with_span
from .._otel.span_writer import SpanWriter
from .._support import LOCK, contained, deferred, swallow
from .._support.event_loops import current_runner
from . import exception_info, state
from .jobs import JOB_KEY, Job
from .keys import keys_at, own_key, values_of
from .node import Node, note_fault
from .state import open_operations
from .web_request import REQUEST_KEY, WebRequest

OPERATION_KEY = create_key("spanledger.operation")

_serials = itertools.count(1)
_CONCLUDE = "conclude an operation"
_CONCLUDING = contained(_CONCLUDE)


class Position(NamedTuple):
    """Where in the call tree a new operation stands."""

    context: Context
    parent: Operation | None = None
    ancestors: tuple[Node, ...] = ()
    guessed: bool = False  # from its thread alone, so the turn's budgets must not refuse it
    side: bool = False  # a side call, though its parent does not say so


class Operation(Node):
    """A piece of work that has a span of ours. It begins when it is made, and ends once.

    Subclasses take part in `end` through `_decide`, `_conclude`, `_settle`, `_summary` and `_ended`, in that order.
    """

    kind: ClassVar[str]
    category: ClassVar[Category] = "app"
    span_kind: ClassVar[SpanKind] = SpanKind.INTERNAL
    children_are_side_calls: ClassVar[bool] = False  # which do not decide the turn's outcome
    runs_app_code: ClassVar[bool] = False  # which may hand its span to another thread
    is_labelled: ClassVar[bool] = False  # whether its span says who pays

    # Python gives an object with over 30 other attributes a dictionary of its own, which is slow to fill.
    __slots__ = (
        "ancestors",
        "budgets",
        "depth",
        "ending",
        "last_active",
        "name",
        "on_end_callbacks",
        "open",
        "own_keys",
        "parent",
        "path",
        "position",
        "runner",
        "running",
        "runtime",
        "side",
        "span",
        "started",
        "thread",
        "totals",
        "turn",
        "writer",
    )  # fmt: skip
    runtime: state.Runtime
    turn: Operation | None  # the nearest `Turn`, itself included
    runner: Hashable  # the thread or task that began it, if it runs the app's code
    depth: int
    path: str
    tool_name: str | None = None  # of a tool call
    conversation: object = None  # its own, or that of the work above
    web_request: WebRequest | None = None
    labels: Mapping[str, Any] = {}  # the app's attributes of the turns and the request above, for spans that bill
    inferred = False
    in_flight = False  # whether the totals above count it as a call whose usage is still to come
    paused_at_yield = False  # whether its generator has yielded, and has not been asked for more
    _children = _span_id = 0
    _budget_owner: resolve.Owner | None = None
    _decided: Ending | None = None
    _exported = False

    def __init__(
        self,
        name: str,
        position: Position,
        attrs: Attributes,
        *,
        keys: Mapping[str, Any] | None = None,
        labels: Mapping[str, Any] | None = None,
        budgets: Sequence[Variants] = (),
        number: int | None = None,
        at: int | None = None,
        inferred: bool = False,
        span: Span | None = None,
    ) -> None:
        context, parent, self.ancestors, guessed, self.side = self.position = position
        self.name, self.parent, self.open = name, parent, True
        above = None if guessed else parent
        if request := context.get(REQUEST_KEY):
            assert isinstance(request, WebRequest)
            self.web_request = request
            if above is None or above.web_request is not request:
                keys, labels = {**request.keys, **(keys or {})}, {**request.labels, **(labels or {})}
        if above and above.labels:
            labels = {**above.labels, **labels} if labels else above.labels
        if labels:
            self.labels = labels
            if self.is_labelled:
                attrs = {**labels, **attrs}
        self.own_keys = keys
        if JOB_KEY in context and isinstance(job := context[JOB_KEY], Job):
            job.note_work(has_owner=parent is not None or bool(keys))
        if parent is None:
            self.runtime, self.turn = state.current(), None
            self.depth, self.path = 0, "1"
        else:
            self.runtime, self.turn = parent.runtime, parent.turn
            self.depth, self.path = parent.depth + 1, f"{parent.path}.{number or parent.next_number()}"
            self.side |= parent.children_are_side_calls
        if self.kind == "turn":
            self.turn = self
        if parent is None or self.turn is self:
            self.totals, self.serial = Ledger(), next(_serials)
        else:
            self.totals = Totals()
        self.on_end_callbacks = {}
        self.running: dict[Operation, None] = {}  # its open children
        self.ending: Ending | None = None
        self.budgets: Sequence[resolve.AppliedBudget] = ()
        self.started = self.last_active = at = at or time.time_ns()
        self.thread = threading.get_ident()
        if self.runs_app_code:
            self.runner = current_runner()

        attrs[names.KIND], attrs[names.DEPTH], attrs[names.PATH] = self.kind, self.depth, self.path
        if inferred:
            self.inferred = attrs[names.INFERRED] = True
        conversation = keys.get(names.CONVERSATION) if keys else None
        if conversation is not None or (above and (conversation := above.conversation) is not None):
            self.conversation, attrs[names.CONVERSATION] = conversation, str(conversation)
        attrs.setdefault(names.OPERATION, self.kind)  # Langfuse's SDK drops a span with no `gen_ai` attribute.
        self.writer = self._start_span(attrs) if span is None else SpanWriter(span, {})
        self.span = self.writer.span
        if budgets or self.runtime.budgets or (parent and parent.budgets):
            with contained("find the budgets"):
                self._find_budgets(budgets)
        if self.is_labelled and self.runtime.settings.span_attributes and not span:
            self.writer.set(self.named_attributes())
        open_operations[self], state.has_traced = None, True
        if parent:
            parent.running[self] = None
        if self.runs_app_code and self.span.is_recording():
            self._span_id = state.register_span(self)

    def _start_span(self, attrs: Attributes) -> SpanWriter:
        nearest = self.ancestors[0] if self.ancestors else None
        above = nearest.writer if isinstance(nearest, Operation) else None
        context = self.position.context
        return self.runtime.spans.start(self.name, context, attrs, at=self.started, kind=self.span_kind, above=above)

    def _find_budgets(self, own: Sequence[Variants]) -> None:
        _, parent, _, guessed, _ = self.position
        owner = self._budget_owner = resolve.Owner(self.depth, self.inferred)
        above, turns_owner = parent.budgets if parent else (), self.turn_or_root._budget_owner or owner
        applied = resolve.inherit(above, keys := self._budget_keys(), turns_owner, guessed=guessed)
        resolve.add(applied, own if parent and not guessed else (*self.runtime.budgets, *own), keys, owner)
        self.budgets = applied
        if self.is_labelled and self.turn is not self:
            paying = [(each.budget.per, each.key) for each in applied if each.key and each.candidates]
            self.writer.set(attributes.of_keys(paying))

    def budgets_now(self) -> Sequence[resolve.AppliedBudget]:
        """The app may have put a key on its span only after this began."""
        if self._budget_owner and any(applied.lacks_key or applied.budget.when for applied in self.budgets):
            return resolve.inherit(self.budgets, self._budget_keys(), self._budget_owner, guessed=False)
        return self.budgets

    def named_attributes(self) -> Attributes:
        """The keys that the setting `span_attributes` names."""
        with contained("find the span attributes"):
            return values_of(self.runtime.settings.span_attributes, self._budget_keys())
        return {}

    def _budget_keys(self) -> resolve.Keys:
        return keys_at((self, *self.ancestors), self.position.context, self.span)

    def key(self, name: str) -> object:
        return own_key(self.own_keys, self.position.context, name)

    @property
    def inherits_keys(self) -> bool:
        return not self.position.guessed  # The turn above may be another tenant's.

    @property
    def root(self) -> Operation:
        """Not stored, as an operation that refers to itself lasts until a collection."""
        operation = self
        while operation.parent:
            operation = operation.parent
        return operation

    @property
    def turn_or_root(self) -> Operation:
        return self.turn or self.root

    def next_number(self) -> int:
        with LOCK:
            self._children += 1
            return self._children

    def context(self, base: Context | None = None) -> Context:
        """`base`, or the context that this began in, with this operation and its span current."""
        return with_span(self.position.context if base is None else base, self.span, OPERATION_KEY, self)

    def inside(self, base: Context | None = None, *, guessed: bool = False) -> Position:
        return Position(self.context(base), self, (self, *self.ancestors), guessed)

    def open_descendants(self) -> Iterator[Operation]:
        stack = list(self.running)
        while stack:
            yield (operation := stack.pop())
            stack += operation.running

    def left_unread(self) -> bool:
        """Whether the app began to read its stream, and has stopped short of the end."""
        return self.paused_at_yield

    def streamed_so_far(self) -> Entry | None:
        """What an open stream has spent, for a turn that ends before it does."""
        return None

    def effects_so_far(self) -> tuple[Effects, Sequence[str]] | None:
        """What a running tool may have done, and its receipts, for a turn that fails before it ends."""
        return None

    def discard(self) -> None:
        """Forget it, and leave its span as it is."""
        open_operations.pop(self, None)
        if self.parent:
            self.parent.running.pop(self, None)

    def end(self, error: BaseException | None = None, ending: Ending | None = None, at: int | None = None) -> None:
        """The first call wins; later ones do nothing."""
        if deferred.collecting():
            deferred.defer(partial(self.end, error, ending, at))
            return
        try:
            if not open_operations.pop(self, True):
                self._end(error, ending, at)
        except BaseException as interrupt:
            if not self._exported:  # The bill and the budgets must hear of it all the same.
                open_operations.pop(self, None)
                self._end(error or interrupt, ending, at)
            raise

    def _end(self, error: BaseException | None, ending: Ending | None, at: int | None) -> None:
        """Each step goes ahead though the one before it has failed, and can be repeated after an interrupt."""
        attrs: Attributes = {}
        problem = None
        try:
            result = self._decided = self._decided or self._decide(error, ending)
            for callback in [*self.on_end_callbacks.values()]:
                callback(result)
        except Exception as fault:
            self._contain(fault, decides=True)
            result = self._decided or (classify.of_error(error, self.category) if error else ending or COMPLETED)
        if self.unverified and result is COMPLETED:
            result = UNVERIFIED
        try:
            attrs = self._conclude(result)
        except Exception as fault:
            self._contain(fault, decides=False)
        if self.budgets:
            self._settle()
        at = max(at or time.time_ns(), self.last_active)
        with LOCK:
            self.ending, self.open = result, False
            if parent := self.parent:
                parent.running.pop(self, None)
                if parent.last_active < at:
                    parent.last_active = at
        attrs[names.OUTCOME] = result.outcome
        if result.failure or self.totals.has_calls or self.turn is self:
            with _CONCLUDING:
                attrs |= self._summary()
                if result.failure:
                    attrs |= attributes.of_failure(result)
                    if result.outcome != "cancelled":
                        problem = attributes.description(result, self.totals if self.kind != "model_call" else None)
                    if error is not None:
                        self._note_exception(error, result)
        self.writer.end(attrs, problem, at)
        self._exported = True
        if self._span_id:
            state.open_spans.pop(self._span_id, None)
        try:
            self._ended(result)
        except Exception as fault:
            self._contain(fault, decides=not self.side)

    def _contain(self, fault: Exception, *, decides: bool) -> None:
        """As `contained` does, but for this operation, which need not be the one that is current."""
        if not swallow(_CONCLUDE, fault):
            raise fault
        note_fault((self, *self.ancestors), decides)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        if error is None:
            return ending or COMPLETED
        return exception_info.ending_of(error, self.category, self.root.serial)

    def _conclude(self, ending: Ending) -> Attributes:
        """Last work while the ledger is still open. Returns attributes for the span."""
        return {}

    def _settle(self) -> None:
        """Tell the budgets what it has spent."""

    def _summary(self) -> Attributes:
        return attributes.of_totals(self.totals) if self.totals.has_calls else {}

    def _ended(self, ending: Ending) -> None:
        """Runs after the span has ended."""

    def _note_exception(self, error: BaseException, ending: Ending) -> None:
        if self.parent is not None:
            exception_info.remember(error, ending, self.name, self.root.serial)
        if self.runtime.captures_on_spans and isinstance(error, Exception):
            self.span.record_exception(error)


def discard_begun(since: int) -> None:
    """Forget what this thread has begun since then. A fault kept it from its wrapper, so nothing would end it."""
    with LOCK:
        for operation in list(open_operations):
            mine = operation.thread == threading.get_ident() and operation.started >= since
            if mine and operation.kind != "tool_round":  # A round belongs to its reply.
                operation.discard()
