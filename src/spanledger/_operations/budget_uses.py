"""An operation's budgets as people see them: their figures for a report, and their alerts."""

from .._budgets import claims, markers, resolve
from .._budgets.resolve import AppliedBudget
from .._budgets.rules import State
from .._budgets.store import USING_STORE
from .._budgets.verdict import Refusal, Verdict
from .._core.report import BudgetUse
from .._otel import names
from .._otel.attributes import Attributes
from .._support import LOCK, Completion
from .operation import Operation


def read_unknown(operation: Operation) -> None:
    """Wait for the figures of shared budgets that this process has not read yet."""
    with USING_STORE:
        store, read = operation.runtime.store, Completion[None]()
        if lines := resolve.unread(operation.budgets_now(), store):
            store.refresh(lines, lambda: read.run("read budgets", lambda: None))
            read.wait(claims.patience_s())


def budget_uses(operation: Operation) -> list[BudgetUse]:
    return [use for applied in operation.budgets_now() for use in applied.uses(operation.runtime.store)]


def alert(operation: Operation, budget_state: State, use: BudgetUse) -> None:
    """Record a budget span under the operation's turn, and count it in the metrics."""
    parent = operation.turn_or_root
    operation.runtime.spans.alert(parent.span, budget_state, use, _conversation_of(operation), parent.writer)
    operation.runtime.metrics.alert(budget_state, use)


def announce(operation: Operation, applied: AppliedBudget, refusal: Refusal) -> Completion[None] | None:
    """Record a span for a refusal, unless its budget, key and cause have had one in this window or outage.

    Returns what to wait for, if the store has yet to say that. A budget that is spent has its alert instead.
    """
    runtime = operation.runtime
    counter = applied.counter(runtime.store)
    with LOCK:
        if refusal.cause == "spent" or refusal.cause in counter.announced:
            return None
        counter.announced |= {refusal.cause}

    def record_span() -> None:
        parent = operation.turn_or_root
        runtime.spans.refusal(parent.span, refusal.cause, refusal.use, _conversation_of(operation), parent.writer)

    if applied.own_counter or refusal.cause == "outage":
        record_span()
        return None
    marker = markers.first_refusal(applied, refusal.cause, runtime.store)
    answer = marker.reserve(enforce=True).pending or Completion[Verdict]().set(Verdict())

    def record_span_if_first() -> None:
        if marker.refusal is None or marker.refusal.cause != "spent":
            record_span()

    announced: Completion[None] = Completion()
    answer.on_done(lambda: announced.run("record a refusal", record_span_if_first))
    return announced


def _conversation_of(operation: Operation) -> Attributes:
    return {} if operation.conversation is None else {names.CONVERSATION: str(operation.conversation)}
