"""Says whose work a context is for, so that we carry it to other threads only where that bears on a bill."""

from collections.abc import Hashable

from opentelemetry import trace
from opentelemetry.context import Context

from . import state
from .keys import key_on, keys_at
from .node import Node
from .operation import OPERATION_KEY, Operation
from .position import AppSpan, current_position
from .visits import VISIT_KEY, Visit
from .web_request import REQUEST_KEY, WebRequest

Work = Operation | WebRequest | Visit | AppSpan
"""Anything that model calls can be made for."""


def has_owner(context: Context) -> bool:
    """Return whether work in this context is in one of our operations, web requests or visits, or has a budget key."""
    if OPERATION_KEY in context or _served_in(context) is not None:
        return True
    runtime = state.existing()
    if not context or runtime is None:
        return False
    position = current_position(context)
    if position.parent is not None:
        return True

    span = trace.get_current_span(context)
    keys = keys_at((_CurrentSpan(span), *position.ancestors), context, span)
    for budget in runtime.settings.budgets:
        if budget.per == "trace" and keys.trace_id:
            return True
        key_names = (budget.per, *(budget.when or ()))
        if any(keys.value_of(name) is not None for name in key_names):
            return True
    return False


def work_of(context: Context) -> Work | None:
    """Return the nearest turn or lone operation, or else the web request or visit, or else the app's outermost span."""
    position = current_position(context)
    if position.parent is not None:
        return position.parent.turn_or_root

    served = _served_in(position.context)
    if served is not None:
        return served

    if position.ancestors and isinstance(position.ancestors[-1], AppSpan):
        return position.ancestors[-1]
    return None


def is_within(context: Context, work: Work | None) -> bool:
    """Return whether this context is inside `work`, at any depth."""
    if work is None:
        return False
    return _served_in(context) is work or work in current_position(context).ancestors


def is_own_work(context: Context, runner: Hashable) -> bool:
    """Return whether the thread or task `runner` itself began what is open in the context, and did not inherit it."""
    position = current_position(context)
    served = _served_in(context)
    if served is not None and served.open and served.runner == runner:
        return True
    return any(node.open and getattr(node, "runner", None) == runner for node in position.ancestors)


def _served_in(context: Context) -> WebRequest | Visit | None:
    """Return the web request that the context serves, or else the job that another process has handed to this one."""
    served = context.get(REQUEST_KEY) or context.get(VISIT_KEY)
    return served if isinstance(served, WebRequest | Visit) else None


class _CurrentSpan(Node):
    """The current span as a source of budget keys. The tree has no node for it if the sampler has dropped it."""

    def __init__(self, span: trace.Span) -> None:
        self.span = span

    def key(self, name: str) -> object:
        return key_on(self.span, name)
