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
from .distant_ancestors import send_updates_from_below
from .jobs import JOB_KEY, Job
from .keys import keys_at, own_key, values_of
from .nested_budgets import MAX_BUDGETS, without_repeats
from .node import Node, note_fault
from .refusals import Refusals
from .state import open_operations
from .web_request import REQUEST_KEY, WebRequest

OPERATION_KEY = create_key("spanledger.operation")
"""The key under which the OpenTelemetry context holds the current operation."""

_serials = itertools.count(1)
_CONCLUDE = "conclude an operation"
_CONCLUDING = contained(_CONCLUDE)


class Position(NamedTuple):
    """Where in the call tree a new operation begins."""

    context: Context
    parent: Operation | None = None
    ancestors: tuple[Node, ...] = ()  # nearest first, with the app's spans among them
    guessed: bool = False  # whether only the thread links it to `parent`, whose budgets then must not refuse it
    side: bool = False  # whether it is side work, even though `parent` does not make all its children so


class SideEffects(NamedTuple):
    """What a tool may have changed in the world, and the ids that the app has given for those changes."""

    effects: Effects
    receipts: tuple[str, ...]


class Operation(Node):
    """A piece of work that has a span of ours. It begins when it is constructed, and ends once.

    Subclasses take part in `end` through `_decide`, `_conclude`, `_settle`, `_summary` and `_ended`, in that order.
    """

    kind: ClassVar[str]
    category: ClassVar[Category] = "app"  # the failure category of an exception that is first seen here
    span_kind: ClassVar[SpanKind] = SpanKind.INTERNAL
    children_are_side_calls: ClassVar[bool] = False  # Side calls are charged to a turn, but do not decide its outcome.
    runs_app_code: ClassVar[bool] = False  # The app's code may hand the span to another thread.
    is_labelled: ClassVar[bool] = False  # whether the span says who pays

    # Python gives an object with over 30 other attributes a dictionary of its own, which is slow to fill.
    __slots__ = (
        "_root",
        "_tool_above",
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
    )
    runtime: state.Runtime
    turn: Operation | None  # the nearest `Turn`, which may be this operation
    runner: Hashable  # the thread or task that began the operation; set only with `runs_app_code`
    depth: int
    path: str  # the operation's number below each of its ancestors, such as "1.3.2"
    _root: Operation | None  # None at the root, as an object that refers to itself lasts until a collection
    _tool_above: Operation | None

    tool_name: str | None = None  # set only on a tool call
    conversation: object = None  # the operation's own conversation id, or else its parent's
    web_request: WebRequest | None = None
    labels: Mapping[str, Any] = {}  # the app's attributes of the turns and the web request above
    refusals: Refusals | None = None  # set on a turn, and on any other operation that has budgets
    round_tracker: Any = None  # the `RoundTracker` of a framework's run, which `_grouping` defines
    handoffs: Any = None  # the `Handoffs` of an operation in or below which work was handed to another process
    stand_in: Any = None  # the `StandIn` above an operation that is done for another process
    inferred = False  # whether we deduced the operation, and did not see it begin
    in_flight = False  # whether the ancestors' totals count it as a call whose usage is still to come
    paused_at_yield = False  # whether its generator has yielded, and has not been asked for more
    has_had_selective_refusal = False  # set on a root, once a budget has refused only some models or tools below it
    _children = 0  # how many numbers have been given to children
    _span_id = 0  # set while the span is in `state.open_spans`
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
        """Take a place in the tree, start the span and find the budgets that apply.

        Args:
            name: The span's name.
            position: Where the operation begins.
            attrs: The span's first attributes. More are added to this dictionary.
            keys: Values that budgets can be counted per, such as the tenant.
            labels: Attributes of the app's that go on each span below that says who pays.
            budgets: Budgets of the operation's own, beside those that it inherits.
            number: Its number among its siblings. The default is the next that is free.
            at: When it began, in nanoseconds since the epoch. The default is now.
            inferred: Whether we deduced the operation.
            span: Another instrumentor's span, which stands for the operation in place of one of ours.
        """
        context = position.context
        parent = position.parent
        self.name = name
        self.position = position
        self.parent = parent
        self.ancestors = position.ancestors
        self.side = position.side
        self.open = True
        self.on_end_callbacks = {}
        self.running: dict[Operation, None] = {}  # the open children, oldest first
        self.ending: Ending | None = None
        self.budgets: Sequence[resolve.AppliedBudget] = ()

        # A guessed parent may be another tenant's, so nothing that says who pays is taken from it.
        known_parent = None if position.guessed else parent
        self.own_keys = keys
        if labels:
            self.labels = labels
        if REQUEST_KEY in context:
            self._join_web_request(known_parent)
        if known_parent is not None and known_parent.labels:
            self.labels = {**known_parent.labels, **self.labels}
        if self.is_labelled and self.labels:
            attrs = {**self.labels, **attrs}
        if JOB_KEY in context:
            self._tell_job()

        if parent is None:
            self.runtime = state.current()
            self.turn = None
            self.depth = 0
            self.path = "1"
            self._root = None
            self._tool_above = None
        else:
            self.runtime = parent.runtime
            self.turn = parent.turn
            self.depth = parent.depth + 1
            self.path = self._path_below(parent, number)
            self._root = parent._root or parent
            self._tool_above = parent._tool_above if parent.tool_name is None else parent
            self.side |= parent.children_are_side_calls
            if parent.stand_in is not None:
                self._work_for_a_caller(parent, attrs)
        if self.kind == "turn":
            self.turn = self
            self.refusals = Refusals(self.depth, inferred)
        if parent is None or self.turn is self:
            self.totals = Ledger()
            self.serial = next(_serials)
        else:
            self.totals = Totals()

        self.started = at or time.time_ns()
        self.last_active = self.started
        self.thread = threading.get_ident()
        if self.runs_app_code:
            self.runner = current_runner()
        if inferred:
            self.inferred = True
        if self.own_keys:
            self.conversation = self.own_keys.get(names.CONVERSATION)
        if self.conversation is None and known_parent is not None and known_parent.conversation is not None:
            self.conversation = known_parent.conversation

        if span is None:
            self.writer = self._start_span(attrs)
        else:
            self.writer = SpanWriter(span, {})
        self.span = self.writer.span
        if budgets or self.runtime.budgets or (parent is not None and parent.budgets):
            with contained("find the budgets"):
                self._find_budgets(budgets)
        if self.is_labelled and self.runtime.settings.span_attributes and span is None:
            self.writer.set(self.named_attributes())

        open_operations[self] = None
        state.has_traced = True
        if parent is not None:
            parent.running[self] = None
        if self.runs_app_code and self.span.is_recording():
            self._span_id = state.register_span(self)

    def _path_below(self, parent: Operation, number: int | None) -> str:
        return f"{parent.path}.{number or parent.next_number()}"

    def _join_web_request(self, known_parent: Operation | None) -> None:
        """Note the middleware's request. The outermost operation in a request takes on its keys and labels."""
        request = self.position.context[REQUEST_KEY]
        if not isinstance(request, WebRequest):
            return

        self.web_request = request
        if known_parent is None or known_parent.web_request is not request:
            self.own_keys = {**request.keys, **(self.own_keys or {})}
            self.labels = {**request.labels, **self.labels}

    def _work_for_a_caller(self, parent: Operation, attrs: Attributes) -> None:
        """Note that the operation is part of work that another process has handed to this one."""
        self.stand_in = parent.stand_in
        if parent is self.stand_in:
            attrs[names.JOINED] = True
        if self.depth == 0:
            self.path = "1"

    def _tell_job(self) -> None:
        """Tell the current job of a queue's worker that an operation has begun for it."""
        job = self.position.context[JOB_KEY]
        if isinstance(job, Job):
            job.note_work(has_owner=self.parent is not None or bool(self.own_keys))

    def _start_span(self, attrs: Attributes) -> SpanWriter:
        attrs[names.KIND] = self.kind
        attrs[names.DEPTH] = self.depth
        attrs[names.PATH] = self.path
        if self.inferred:
            attrs[names.INFERRED] = True
        if self.conversation is not None:
            attrs[names.CONVERSATION] = str(self.conversation)
        attrs.setdefault(names.OPERATION, self.kind)  # Langfuse's SDK drops a span with no `gen_ai` attribute.

        parents_writer = None
        if self.ancestors and isinstance(self.ancestors[0], Operation):
            parents_writer = self.ancestors[0].writer
        return self.runtime.spans.start(
            self.name, self.position.context, attrs, at=self.started, kind=self.span_kind, above=parents_writer
        )

    def _find_budgets(self, own: Sequence[Variants]) -> None:
        """Bind each budget that applies to its key: the parent's, the operation's own, and at a root the settings'."""
        parent = self.parent
        guessed = self.position.guessed
        if self.refusals is None:
            self.refusals = Refusals(self.depth, self.inferred)
        turns_refusals = self.turn_or_root.refusals or self.refusals
        keys = self._budget_keys()

        inherited = () if parent is None else parent.budgets
        applied = resolve.inherit(inherited, keys, turns_refusals, guessed=guessed)
        if self.depth == 0 or guessed:
            own = (*self.runtime.budgets, *own)
        resolve.add(applied, own, keys, self.refusals)
        if len(applied) > MAX_BUDGETS and self.depth and self.turn is self:
            applied = without_repeats(applied, self.refusals)
        self.budgets = applied

        if self.is_labelled and self.turn is not self:  # A turn writes its keys when it ends.
            payers = [(each.budget.per, each.key) for each in applied if each.key and each.candidates]
            self.writer.set(attributes.of_keys(payers))

    def budgets_now(self) -> Sequence[resolve.AppliedBudget]:
        """Return the budgets with their keys looked up again, as the app may have set a key after the start."""
        if self.refusals is None:
            return self.budgets
        for applied in self.budgets:
            if applied.lacks_key or applied.budget.when:
                return resolve.inherit(self.budgets, self._budget_keys(), self.refusals, guessed=False)
        return self.budgets

    def named_attributes(self) -> Attributes:
        """Return the values of the keys that the setting `span_attributes` names."""
        with contained("find the span attributes"):
            return values_of(self.runtime.settings.span_attributes, self._budget_keys())
        return {}

    def _budget_keys(self) -> resolve.KeySource:
        return keys_at((self, *self.ancestors), self.position.context, self.span)

    def key(self, name: str) -> object:
        return own_key(self.own_keys, self.position.context, name)

    @property
    def inherits_keys(self) -> bool:
        return not self.position.guessed  # The turn above may be another tenant's.

    @property
    def root(self) -> Operation:
        """The outermost operation."""
        return self._root or self

    @property
    def turn_or_root(self) -> Operation:
        """The operation whose ledger has this one: the nearest turn, or the root if there is no turn."""
        return self.turn or self.root

    @property
    def in_tool(self) -> str | None:
        """The name of the nearest tool call, which may be this operation."""
        if self.tool_name is None and self._tool_above is not None:
            return self._tool_above.tool_name
        return self.tool_name

    def next_number(self) -> int:
        """Return the number for a new child's path."""
        with LOCK:
            self._children += 1
            return self._children

    def context(self, base: Context | None = None) -> Context:
        """Return a context in which this operation and its span are current.

        Its other entries are those of `base`, or by default those of the context in which the operation began.
        """
        if base is None:
            base = self.position.context
        return with_span(base, self.span, OPERATION_KEY, self)

    def inside(self, base: Context | None = None, *, guessed: bool = False) -> Position:
        """Return the position for a child of this operation. `base` is passed on to `context`."""
        return Position(self.context(base), self, (self, *self.ancestors), guessed)

    def open_descendants(self) -> Iterator[Operation]:
        """Yield each operation below this one that has not ended, at any depth."""
        stack = list(self.running)
        while stack:
            operation = stack.pop()
            yield operation
            stack += operation.running

    def left_unread(self) -> bool:
        """Return whether the app began to read this operation's stream, and stopped short of the end."""
        return self.paused_at_yield

    def streamed_so_far(self) -> Entry | None:
        """Return what an open stream has spent so far, for a turn that ends before the stream does."""
        return None

    def effects_so_far(self) -> SideEffects | None:
        """Return what a running tool may have done so far, for a turn that fails before the tool ends."""
        return None

    def note_refusal_elsewhere(self, depth: int, ending: Ending) -> None:
        """Hear that a budget whose owner is at this depth has refused work that was handed to another process."""

    def discard(self) -> None:
        """Forget the operation without ending its span."""
        open_operations.pop(self, None)
        if self.parent:
            self.parent.running.pop(self, None)

    def end(self, error: BaseException | None = None, ending: Ending | None = None, at: int | None = None) -> None:
        """End the operation. Only the first call has an effect.

        Args:
            error: The exception that ended the work, if one did.
            ending: How the work ended, where the caller knows that and there is no exception.
            at: When it ended, in nanoseconds since the epoch. The default is now.
        """
        if deferred.collecting():  # The garbage collector may have struck inside one of the SDK's locks.
            deferred.defer(partial(self.end, error, ending, at))
            return

        try:
            has_ended = open_operations.pop(self, True)  # The table's values are None.
            if not has_ended:
                self._end(error, ending, at)
        except BaseException as interrupt:
            if not self._exported:  # The totals and the budgets must still get the operation's usage.
                open_operations.pop(self, None)
                self._end(error or interrupt, ending, at)
            raise

    def _end(self, error: BaseException | None, ending: Ending | None, at: int | None) -> None:
        """Run the steps of ending. Each runs even if the one before has failed, and can repeat after an interrupt."""
        if self.handoffs is not None:  # A refusal in another process bears on the ending.
            try:
                self.handoffs.finish()
            except Exception as fault:
                self._contain(fault, decides=False)
        if self.is_distant:
            with _CONCLUDING:
                send_updates_from_below(self.depth)
        result = self._final_ending(error, ending)

        attrs: Attributes = {}
        try:
            attrs = self._conclude(result)
        except Exception as fault:
            self._contain(fault, decides=False)
        if self.budgets:
            self._settle()

        at = max(at or time.time_ns(), self.last_active)
        parent = self.parent
        with LOCK:
            self.ending = result
            self.open = False
            if parent is not None:
                parent.running.pop(self, None)
                if parent.last_active < at:
                    parent.last_active = at

        attrs[names.OUTCOME] = result.outcome
        error_description = None
        if result.failure or self.totals.has_calls or self.turn is self:
            with _CONCLUDING:
                attrs |= self._summary()
                if result.failure:
                    attrs |= attributes.of_failure(result)
                    error_description = self._describe_error(result)
                    if error is not None:
                        self._note_exception(error, result)
        self.writer.end(attrs, error_description, at)
        self._exported = True
        if self._span_id:
            state.open_spans.pop(self._span_id, None)

        try:
            self._ended(result)
            if parent is not None and parent is self.stand_in:
                parent.stand_in.child_ended()
        except Exception as fault:
            self._contain(fault, decides=not self.side)

    def _final_ending(self, error: BaseException | None, ending: Ending | None) -> Ending:
        """Decide how the operation ended, and end whatever must not outlast it."""
        try:
            if self._decided is None:
                self._decided = self._decide(error, ending)
            result = self._decided
            for callback in list(self.on_end_callbacks.values()):
                callback(result)
        except Exception as fault:
            self._contain(fault, decides=True)
            if self._decided is not None:
                result = self._decided
            elif error:
                result = classify.of_error(error, self.category)
            else:
                result = ending or COMPLETED

        if self.unverified and result is COMPLETED:
            return UNVERIFIED
        return result

    def _describe_error(self, ending: Ending) -> str | None:
        """Return the text for the span's error status, or None for a cancellation, which is no error."""
        if ending.outcome == "cancelled":
            return None
        totals = None if self.kind == "model_call" else self.totals
        return attributes.description(ending, totals)

    def _contain(self, fault: Exception, *, decides: bool) -> None:
        """Swallow a fault as `contained` does, but flag this operation, which need not be the current one."""
        if not swallow(_CONCLUDE, fault):
            raise fault
        note_fault((self, *self.ancestors), decides)

    def _decide(self, error: BaseException | None, ending: Ending | None) -> Ending:
        """Return how the operation ended, given the arguments of `end`."""
        if error is None:
            return ending or COMPLETED
        return exception_info.ending_of(error, self.category, self.root.serial)

    def _conclude(self, ending: Ending) -> Attributes:
        """Do the last work while the ledger is still open, and return attributes for the span."""
        return {}

    def _settle(self) -> None:
        """Tell the budgets what the operation has spent."""

    def _summary(self) -> Attributes:
        """Return the span attributes that sum up the calls below the operation."""
        if not self.totals.has_calls:
            return {}
        return attributes.of_totals(self.totals)

    def _ended(self, ending: Ending) -> None:
        """Do whatever must come after the span has ended."""

    def _note_exception(self, error: BaseException, ending: Ending) -> None:
        """Remember the exception for the operations that it will pass next, and record it if content is captured."""
        if self.parent is not None:
            exception_info.remember(error, ending, self.name, self.root.serial)
        if self.runtime.captures_on_spans and isinstance(error, Exception):
            self.span.record_exception(error)


def discard_begun(since: int) -> None:
    """Forget the operations that this thread has begun since the given time.

    A wrapper calls this when a fault has kept it from getting their handle, as nothing would ever end them.
    """
    thread = threading.get_ident()
    with LOCK:
        for operation in list(open_operations):
            if operation.kind == "tool_round":  # A round belongs to its reply, which will close it.
                continue
            if operation.thread == thread and operation.started >= since:
                operation.discard()
