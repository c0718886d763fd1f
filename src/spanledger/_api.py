"""The functions that an app calls in its own code, for turns, tools, charges and flushing."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, cast, overload
from uuid import UUID

from opentelemetry import context as otel_context

from ._core import classify, outcome, variants
from ._core.budget import Budget
from ._core.errors import SpanledgerError
from ._core.failure import EFFECTS, RECEIPT_RULE, Effects, is_receipt
from ._core.outcome import REASONS, Reason
from ._core.report import Report
from ._core.variants import Variants
from ._grouping import inferred
from ._operations import exception_info
from ._operations import turn as turns
from ._operations.budgeted import WRAPPING_UP
from ._operations.charge import charge as record_charge
from ._operations.position import current_position
from ._operations.tool_call import ToolCall
from ._operations.visits import work_position
from ._otel import names
from ._otel.attributes import as_labels, exportable
from ._patching.decorators import decorate
from ._process import blocks, exits
from ._recorder import Handle, ToolHandle
from ._support import contained, deferred, parsing, warn_once
from ._support.stack import require_stack_space

P = ParamSpec("P")
R = TypeVar("R")

_MAX_CHARGE_NAME_LENGTH = 200


class Turn:
    """One unit of work that is running or has ended, such as an agent's run.

    Get one from `with spanledger.turn(...) as turn` or from `spanledger.current_turn()`.

    Raises:
        TypeError: If the class is called directly.
    """

    _turn: turns.Turn

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError('a Turn cannot be created directly. Write: with spanledger.turn("name") as turn')

    @classmethod
    def _of(cls, operation: turns.Turn) -> "Turn":
        """Return the public view of a turn. A turn has only one, so that an app can compare turns with `is`."""
        if isinstance(operation.public, Turn):
            return operation.public

        public = object.__new__(cls)
        public._turn = operation
        operation.public = public
        return public

    @property
    def report(self) -> Report:
        """What the turn has spent and how it ended: the figures so far while it runs, and the final ones afterwards."""
        self._turn.read_store()
        return self._turn.report()

    def mark_incomplete(
        self, reason: Reason = "iteration_limit", *, used: float | None = None, max: float | None = None
    ) -> None:
        """Record that the turn gave up, so that it ends as `incomplete` whatever the model says next.

        Args:
            reason: Why the turn gave up: `iteration_limit`, `budget_exhausted`, `output_truncated`,
                `content_filtered`, `tool_calls_unanswered`, `stopped_early` or `unverified`.
            used: How much of a limit the turn had used, such as its number of iterations.
            max: The value of that limit.

        Raises:
            ValueError: If the reason is unknown, or if `used` or `max` is negative or not a finite number.
            TypeError: If `used` or `max` is a string.

        Example:
            if steps == MAX_STEPS:
                turn.mark_incomplete("iteration_limit", used=steps, max=MAX_STEPS)
        """
        known_reason = cast(Reason, parsing.one_of(reason, REASONS, "reason"))
        _check_optional_number(used, "used")
        _check_optional_number(max, "max")

        if known_reason == "iteration_limit":
            self._turn.hit_limit(used, max)
        else:
            self._turn.mark(outcome.incomplete(known_reason, used, max))

    def mark_completed(self) -> None:
        """Record that the turn's loop ends as it is meant to, so that nothing is inferred from its last call.

        Call this if the loop takes its tools away on purpose, or ends on a tool call that it does not answer. An
        exception, a refusal, `mark_incomplete()` or a last reply that was cut off or filtered still decides.

        Example:
            with spanledger.turn("research") as turn:
                notes = search(rounds=3)
                answer = write_up(notes)
                turn.mark_completed()
        """
        self._turn.mark_completed()

    @contextmanager
    def wrap_up(self) -> Iterator[None]:
        """Let the calls in a `with` block spend the share that budgets hold in reserve with `keep_back`.

        This works even after a budget has refused a call of the turn. The budgets' full limits still hold.

        Returns:
            A context manager.

        Example:
            try:
                answer = run_agent()
            except spanledger.BudgetExhausted:
                with turn.wrap_up():
                    answer = summarise_progress()
        """
        turn_context = self._turn.context(otel_context.get_current())
        block = blocks.enter(otel_context.set_value(WRAPPING_UP, True, turn_context))
        try:
            yield
        finally:
            block.leave()


def _check_optional_number(value: float | None, name: str) -> None:
    if isinstance(value, str):
        raise TypeError(f"{name} must be a number, not text")
    if value is not None:
        parsing.number(value, name)


class TurnBlock:
    """What `spanledger.turn()` returns: a context manager for `with` and `async with`, and a decorator.

    As a context manager it gives the `Turn`, and can be in use by only one `with` at a time. As a decorator it makes
    each call of the function a turn.

    Raises:
        TypeError: If the class is called directly.
        RuntimeError: If the block is entered while it is already in use.
    """

    _name: str
    _budgets: Sequence[Variants]
    _attributes: Mapping[str, Any]
    _running: turns.Turn | None = None
    _block: blocks.Block | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError('a TurnBlock cannot be created directly. Call spanledger.turn("name")')

    @classmethod
    def _create(cls, name: str, budgets: Sequence[Variants], attributes: Mapping[str, Any]) -> "TurnBlock":
        turn_block = object.__new__(cls)
        turn_block._name = name
        turn_block._budgets = budgets
        turn_block._attributes = attributes
        return turn_block

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """Make each call of a function a turn.

        Args:
            function: A plain function, a coroutine function, or a sync or async generator function.

        Returns:
            A function of the same kind, with the same signature.
        """
        return decorate(function, lambda *_: Handle(self._begin()))

    def __enter__(self) -> Turn:
        if self._block is not None:
            raise RuntimeError("this turn() is already running. Call turn() again for each `with`")
        require_stack_space()

        running = self._begin()
        self._running = running
        self._block = blocks.enter(running.context())
        return Turn._of(running)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        running = self._running
        block = self._block
        assert running is not None
        assert block is not None
        self._running = None
        self._block = None

        try:
            block.leave()
        finally:
            running.end(error)

    async def __aenter__(self) -> Turn:
        return self.__enter__()

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.__exit__(error_type, error, traceback)

    def _begin(self) -> turns.Turn:
        span_attributes = exportable(self._attributes)
        labels = as_labels(self._attributes)
        return turns.Turn(
            self._name,
            work_position(),
            attrs=span_attributes,
            keys=self._attributes,
            labels=labels,
            budgets=self._budgets,
        )


def turn(
    name: str = "turn",
    *,
    budget: Budget | Sequence[Budget] | None = None,
    attributes: Mapping[str, Any] | None = None,
    conversation_id: str | None = None,
) -> TurnBlock:
    """Group some work into a turn, which has its own span, totals, budgets and outcome.

    Turns can be nested. A model call draws on the budgets of every turn around it.

    Args:
        name: The turn's name, for its span and for reports.
        budget: A `Budget`, or a list of them, that applies in addition to the budgets in the settings.
        attributes: Attributes for the turn's span, and for the model calls and charges in the turn. They are also the
            keys that a budget can be counted per. An attribute whose value is None is left out.
        conversation_id: The conversation that the turn belongs to. It becomes `gen_ai.conversation.id`, and the key of
            budgets per `conversation`.

    Returns:
        A `TurnBlock`, to use with `with`, with `async with` or as a decorator.

    Raises:
        TypeError: If `name` is not a string, or `budget` is not a `Budget` or a list of them.
        ValueError: If budgets that share their totals by having one name differ in `per` or `window`.

    Example:
        budget = spanledger.Budget(cost_usd=0.50, action="stop")
        with spanledger.turn("support", budget=budget, attributes={"tenant.id": "acme"}) as turn:
            agent.invoke(question)
        print(turn.report.usage.cost_usd)
    """
    if not isinstance(name, str):
        raise TypeError('turn() takes a name first. As a decorator, write @spanledger.turn("name")')

    budgets: list[Any] = []
    if isinstance(budget, list | tuple):
        budgets.extend(budget)
    elif budget is not None:
        budgets.append(budget)
    if not all(isinstance(item, Budget) for item in budgets):
        raise TypeError("budget must be a spanledger.Budget, or a list of them")

    given = {**(attributes or {})}
    if conversation_id is not None:
        given[names.CONVERSATION] = conversation_id
    present = {key: value for key, value in given.items() if value is not None}

    return TurnBlock._create(name, _group_by_name(budgets), present)


def _group_by_name(budgets: Sequence[Budget]) -> list[Variants]:
    """Give each budget a name, and group those that are variants of each other.

    A budget whose name is taken, and which is not a variant of the budgets with that name, gets a number after it.
    """
    groups: dict[str, Variants] = {}
    for budget in budgets:
        wanted_name = budget.name or variants.default_name(budget, "turn")
        name = wanted_name
        if name in groups and not (budget.name and variants.is_variant(budget, groups[name])):
            name = variants.free_name(wanted_name, groups)
            if budget.per != "turn":  # The totals of a budget per turn end with the turn, so its name does not matter.
                warn_once(("numbered", name), "%s", variants.renaming_warning(wanted_name, name))
        groups[name] = groups.get(name, ()) + variants.renamed((budget,), name)
    return list(groups.values())


def current_turn() -> Turn | None:
    """Find the innermost turn that the calling code is running in.

    Returns:
        The `Turn`, which may be an agent framework's run, or None outside any turn.

    Example:
        turn = spanledger.current_turn()
        if turn is not None and turn.report.usage.model_calls > 10:
            model = "gpt-4o-mini"
    """
    running = turns.turn_of(current_position().parent)
    if running is None:
        return None
    return Turn._of(running)


def report_of(error: BaseException) -> Report | None:
    """Find the report of the turn that an exception ended. The exception is not changed.

    Args:
        error: An exception that the app has caught. The exceptions that it was raised from are searched too.

    Returns:
        The report of the outermost turn that the exception has left. If a library raised the exception because of a
        refusal, that refusal's report. Otherwise None.

    Example:
        try:
            agent.invoke(question)
        except Exception as error:
            print(spanledger.report_of(error))
    """
    for cause in classify.causes(error):
        info = exception_info.find(cause)
        if info and info.report:
            return info.report
        if isinstance(cause, SpanledgerError):
            return cause.report

    refusal = classify.refusal_behind(error)
    if refusal is None:
        return None
    return refusal.report


@overload
def tool(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def tool(*, name: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def tool(function: Any = None, /, *, name: str | None = None) -> Any:
    """Decorate a hand-written tool, so that each call of it gets an exact span in place of an inferred one.

    A budget with `action="stop"` can refuse the tool. The decorated function then raises `BudgetExhausted` and does
    not run.

    Args:
        function: The tool: a plain function, a coroutine function, or a sync or async generator function.
        name: The name that the model calls the tool by. The default is the function's own name.

    Returns:
        A function of the same kind, with the same signature. If `function` is left out, a decorator that makes one.

    Raises:
        TypeError: If `function` is not callable, as when the name is passed without `name=`.

    Example:
        @spanledger.tool(name="search")
        def search_help_pages(query):
            return index.find(query)
    """
    if function is None:
        return functools.partial(tool, name=name)
    if not callable(function):
        raise TypeError('to name a tool, write @spanledger.tool(name="search")')

    tool_name = name or getattr(function, "__name__", type(function).__name__)

    def begin(_instance: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolHandle:
        arguments = [*args, kwargs] if args else kwargs
        return ToolHandle("function", tool_name, None, arguments)

    return decorate(function, begin)


def charge(cost_usd: float | Decimal, *, name: str | None = None) -> None:
    """Add a cost of the app's own, such as a paid search, to the tool or turn that the calling code is running in.

    This function never raises. If the cost passes a stop limit, the next tool or model call is refused.

    Args:
        cost_usd: The cost in US dollars. An amount that is not valid is recorded as unknown, with a warning.
        name: What reports call the charge. The default is the running tool's name, or `other` outside a tool.

    Example:
        @spanledger.tool
        def search(query):
            spanledger.charge(0.005)
            return paid_search(query)
    """
    with contained("record a charge"):
        try:
            dollars = parsing.number(cost_usd, "cost_usd")
        except ValueError as error:  # The money is already spent, so raising would not help.
            warn_once("charge", "charge() has recorded an unknown cost: %s.", error)
            dollars = None

        position = work_position()
        charge_name = str(name or _default_charge_name(position.ancestors))
        record_charge(charge_name[:_MAX_CHARGE_NAME_LENGTH], dollars, position)


def _default_charge_name(ancestors: Iterable[object]) -> str:
    for node in ancestors:
        if isinstance(node, ToolCall):
            return node.tool_name
    return "other"


def add_receipt(receipt: str) -> None:
    """Record the id of something that the running tool has done, such as a payment.

    If the work fails later, the id is in its `Failure.receipts`. Outside a tool, the id is recorded for the turn.

    Args:
        receipt: The id, of 1 to 100 letters, digits or any of `_ . : = + @ -`. An int or a UUID is converted to a
            string. Anything else is left out with a warning.

    Example:
        payment = payments.create(order)
        spanledger.add_receipt(payment.id)
    """
    text = None
    if isinstance(receipt, str | int | UUID):
        text = str(receipt).strip()
    if text is None or not is_receipt(text):
        # The tool has already acted, so raising would do more harm than the missing id.
        warn_once("receipt", "add_receipt() left out an id, which must be %s.", RECEIPT_RULE)
        return

    receipts = _current_receipts()
    if receipts is not None:
        receipts.add(text)


def set_effects(effects: Effects) -> None:
    """Record whether the running tool has changed anything, so that a caller knows whether a retry is safe.

    If the work fails later, this goes into its `Failure.effects`. Outside a tool, it is recorded for the turn.

    Args:
        effects: `none`, `possible` or `confirmed`.

    Raises:
        ValueError: If `effects` is not one of those three.

    Example:
        payments.create(order)
        spanledger.set_effects("confirmed")
    """
    known_effects = cast(Effects, parsing.one_of(effects, EFFECTS, "effects"))
    receipts = _current_receipts()
    if receipts is not None:
        receipts.effects = known_effects


def _current_receipts() -> turns.Receipts | None:
    """Return the record of side effects of the innermost tool or turn, or None outside both."""
    for node in current_position().ancestors:
        if isinstance(node, ToolCall | turns.Turn):
            return node.receipts
    return None


def flush(*, timeout: float = 10) -> bool:
    """Send the spans that have ended, the metrics, the budgets' figures and their alerts now.

    Call this in a process that may be frozen or killed next, such as a serverless handler's. It ends no turn that is
    still running, or that waits for its tools.

    Args:
        timeout: How many seconds to wait at most.

    Returns:
        True if the sending finished within the timeout, and False otherwise. Under `spanledger run`, a collector that
        is down gives False sooner, and the spans are kept for a later attempt.

    Raises:
        ValueError: If `timeout` is negative or not a finite number.

    Example:
        with spanledger.turn("handler"):
            answer = agent.invoke(event)
        spanledger.flush(timeout=2)
    """
    seconds = float(parsing.number(timeout, "timeout"))
    with contained("flush"):
        deferred.drain()
        deferred.moved_on()
        inferred.close_answered()
        return exits.flush(min(seconds, threading.TIMEOUT_MAX))
    return False
