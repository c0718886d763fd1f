"""What an app calls in its own code: turns, tools, charges and flushing."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ._operations import exception_info
from ._operations import turn as turns
from ._operations.budgeted import WRAPPING_UP
from ._operations.charge import charge as record_charge
from ._operations.position import current_position
from ._operations.tool_call import ToolCall
from ._otel import names
from ._otel.attributes import as_labels, exportable
from ._patching.decorators import decorate
from ._process import blocks, exits
from ._recorder import Handle, ToolHandle
from ._support import contained, deferred, parsing, warn_once
from ._support.stack import require_room

P = ParamSpec("P")
R = TypeVar("R")

_MAX_CHARGE_NAME = 200


class Turn:
    """A turn that is running or has ended. `turn()` and `current_turn()` give one."""

    __module__ = "spanledger"

    def __init__(self, running: turns.Turn) -> None:
        self._turn = running

    @property
    def report(self) -> Report:
        """Live while the turn runs, and final once it has ended."""
        self._turn.read_budgets()
        return self._turn.report()

    def mark_incomplete(
        self, reason: Reason = "iteration_limit", *, used: float | None = None, max: float | None = None
    ) -> None:
        """Say that the turn gave up, whatever the model says next."""
        known = cast(Reason, parsing.one_of(reason, REASONS, "reason"))
        for name, value in (("used", used), ("max", max)):
            if isinstance(value, str):
                raise TypeError(f"{name} must be a number, not text")
            if value is not None:
                parsing.number(value, name)
        if known == "iteration_limit":
            self._turn.hit_limit(used, max)
        else:
            self._turn.mark(outcome.incomplete(known, used, max))

    @contextmanager
    def wrap_up(self) -> Iterator[None]:
        """Let calls spend what the budgets' `keep_back` held back, even after a refusal. The limits still hold."""
        inside = self._turn.context(otel_context.get_current())
        block = blocks.enter(otel_context.set_value(WRAPPING_UP, True, inside))
        try:
            yield
        finally:
            block.leave()


class _TurnBlock:
    """What `turn()` returns: a context manager, sync or async, and a decorator."""

    def __init__(self, name: str, budgets: Sequence[Variants], attributes: Mapping[str, Any]) -> None:
        self._name, self._budgets, self._attributes = name, budgets, attributes
        self._entered: tuple[turns.Turn, blocks.Block] | None = None

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return decorate(function, lambda *_: Handle(self._begin()))

    def __enter__(self) -> Turn:
        if self._entered:
            raise RuntimeError("this turn() is already running. Call turn() again for each `with`")
        require_room()
        running = self._begin()
        self._entered = running, blocks.enter(running.context())
        return _public(running)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        assert self._entered is not None
        running, block = self._entered
        self._entered = None
        try:
            block.leave()
        finally:
            running.end(error)

    async def __aenter__(self) -> Turn:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.__exit__(kind, error, trace)

    def _begin(self) -> turns.Turn:
        given = self._attributes
        attrs, labels = exportable(given), as_labels(given)
        return turns.Turn(self._name, current_position(), attrs=attrs, keys=given, labels=labels, budgets=self._budgets)


def turn(
    name: str = "turn",
    *,
    budget: Budget | Sequence[Budget] | None = None,
    attributes: Mapping[str, Any] | None = None,
    conversation_id: str | None = None,
) -> _TurnBlock:
    """One unit of work, with its own totals, budgets and outcome. Use it with `with`, `async with` or `@`.

    `attributes` go on the turn's span and its model calls, and are the keys that budgets can be counted per.
    """
    if not isinstance(name, str):
        raise TypeError('turn() takes a name first. As a decorator, write @spanledger.turn("name")')
    budgets = [] if budget is None else list(budget) if isinstance(budget, list | tuple) else [budget]
    if not all(isinstance(item, Budget) for item in budgets):
        raise TypeError("budget must be a spanledger.Budget, or a list of them")
    given = {**(attributes or {}), **({} if conversation_id is None else {names.CONVERSATION: conversation_id})}
    return _TurnBlock(name, _named(budgets), {key: value for key, value in given.items() if value is not None})


def _named(budgets: Sequence[Any]) -> list[Variants]:
    named: dict[str, Variants] = {}
    for budget in budgets:
        name = usual = budget.name or variants.default_name(budget, "turn")
        if name in named and not (budget.name and variants.is_variant(budget, named[name])):
            name = variants.free_name(usual, named)
            if budget.per != "turn":  # whose totals end with the turn, so its name decides nothing
                warn_once(("numbered", name), "%s", variants.numbered(usual, name))
        named[name] = named.get(name, ()) + variants.renamed((budget,), name)
    return list(named.values())


def _public(running: turns.Turn) -> Turn:
    if not isinstance(running.public, Turn):
        running.public = Turn(running)
    return running.public


def current_turn() -> Turn | None:
    """The nearest turn that the caller is in."""
    running = turns.turn_of(current_position().parent)
    return _public(running) if running else None


def report_of(error: BaseException) -> Report | None:
    """The report of the outermost turn that `error`, or an exception that it was raised from, has left."""
    for cause in classify.causes(error):
        if (info := exception_info.find(cause)) and info.report:
            return info.report
        if isinstance(cause, SpanledgerError):
            return cause.report
    return refusal.report if (refusal := classify.refusal_behind(error)) else None


@overload
def tool(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def tool(*, name: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def tool(function: Any = None, /, *, name: str | None = None) -> Any:
    """Give a function an exact tool span. `name` is the one that the model calls it by, if that is another."""
    if function is None:
        return functools.partial(tool, name=name)
    if not callable(function):
        raise TypeError('to name a tool, write @spanledger.tool(name="search")')
    title = name or getattr(function, "__name__", type(function).__name__)
    return decorate(
        function, lambda _, args, kwargs: ToolHandle("function", title, None, [*args, kwargs] if args else kwargs)
    )


def charge(cost_usd: float | Decimal, *, name: str | None = None) -> None:
    """Add a cost of the app's own, such as a paid search, to the tool or turn that the caller is in. It never raises.

    `name` is what reports call it, by default the tool's. Past a stop limit, the next tool or call is refused.
    """
    with contained("record a charge"):
        try:
            dollars = parsing.number(cost_usd, "cost_usd")
        except ValueError as error:  # The money is spent by now, so raising would not help.
            warn_once("charge", "charge() has recorded an unknown cost: %s.", error)
            dollars = None
        position = current_position()
        tool_name = next((node.tool_name for node in position.ancestors if isinstance(node, ToolCall)), "other")
        record_charge(str(name or tool_name)[:_MAX_CHARGE_NAME], dollars, position)


def add_receipt(receipt: str) -> None:
    """Note the id of something that the running tool has done, for the facts of a later failure."""
    text = str(receipt).strip() if isinstance(receipt, str | int | UUID) else None
    if text is None or not is_receipt(text):
        # The deed is done by now, so raising would do more harm than the missing id.
        warn_once("receipt", "add_receipt() left out an id, which must be %s.", RECEIPT_RULE)
    elif receipts := _receipts():
        receipts.add(text)


def set_effects(effects: Effects) -> None:
    """Say whether the running tool has changed anything: `none`, `possible` or `confirmed`."""
    known = cast(Effects, parsing.one_of(effects, EFFECTS, "effects"))
    if receipts := _receipts():
        receipts.effects = known


def flush(*, timeout: float = 10) -> bool:
    """Send the spans that have ended, the metrics and the budgets' figures now. False if that took over `timeout` s.

    For a process that may be frozen or killed next, such as a serverless handler's. It ends no open turn.
    """
    seconds = float(parsing.number(timeout, "timeout"))
    with contained("flush"):
        deferred.drain()
        deferred.moved_on()
        return exits.flush(min(seconds, threading.TIMEOUT_MAX))
    return False


def _receipts() -> turns.Receipts | None:
    ancestors = current_position().ancestors
    return next((node.receipts for node in ancestors if isinstance(node, ToolCall | turns.Turn)), None)
