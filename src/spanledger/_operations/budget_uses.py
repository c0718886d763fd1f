"""An operation's budgets as people see them: their figures for a report, their budget spans and their alerts."""

from datetime import UTC, datetime
from typing import Literal

from opentelemetry.trace import Span, format_trace_id

from .._budgets import claims, markers, resolve
from .._budgets.resolve import AppliedBudget
from .._budgets.rules import AlertState
from .._budgets.store import USING_STORE
from .._budgets.verdict import Refusal, Verdict
from .._core.alert import BudgetAlert
from .._core.errors import Cause
from .._core.report import BudgetUse
from .._otel import names
from .._otel.attributes import Attributes
from .._support import LOCK, Completion
from .operation import Operation


def fetch_unknown_figures(operation: Operation) -> None:
    """Ask the store for the figures of shared budgets that this process has not read yet, and wait for them."""
    with USING_STORE:
        store = operation.runtime.store
        lines = resolve.unread(operation.budgets_now(), store)
        if lines:
            fetched: Completion[None] = Completion()
            store.refresh(lines, lambda: fetched.run("read budgets", lambda: None))
            fetched.wait(claims.patience_s())


def budget_uses(operation: Operation) -> list[BudgetUse]:
    """Return the last known figures for each limit of the operation's budgets."""
    uses = []
    for applied in operation.budgets_now():
        uses += applied.uses(operation.runtime.store)
    return uses


def record_alert(
    operation: Operation,
    budget_state: AlertState,
    use: BudgetUse,
    at: int | None = None,
    *,
    window_end: float | None = None,
) -> None:
    """Record a budget span under the operation's turn, count it and announce it. `at` dates the span, if not now."""
    parent = operation.turn_or_root
    operation.runtime.spans.alert(parent.span, budget_state, use, _conversation_of(operation), parent.writer, at)
    operation.runtime.metrics.alert(budget_state, use)
    operation.runtime.receivers.announce(alert_of(budget_state, use, parent.span, window_end=window_end))


def record_refusal(operation: Operation, applied: AppliedBudget, refusal: Refusal) -> Completion[None] | None:
    """Record a budget span for a refusal, unless its budget, key and cause have had one in this window or outage.

    Where the store must say whether another process was first, this returns a completion to wait for.
    """
    if refusal.cause == "spent":  # A budget that is spent has its `exhausted` alert instead.
        return None

    runtime = operation.runtime
    counter = applied.counter(runtime.store)
    with LOCK:
        if not counter.claim_announcement(refusal.cause):
            return None

    def record_span() -> None:
        parent = operation.turn_or_root
        runtime.spans.refusal(parent.span, refusal.cause, refusal.use, _conversation_of(operation), parent.writer)
        runtime.receivers.announce(alert_of("refused", refusal.use, parent.span, cause=refusal.cause))

    if applied.own_counter or refusal.cause == "outage":
        record_span()
        return None

    # The marker has room for one reservation, which goes to the first process that asks.
    marker = markers.first_refusal(applied, refusal.cause, runtime.store)
    answer = marker.reserve(enforce=True).pending
    if answer is None:
        answer = Completion[Verdict]().set(Verdict())

    def record_span_if_first() -> None:
        if marker.refusal is None or marker.refusal.cause != "spent":
            record_span()

    recorded: Completion[None] = Completion()
    answer.on_done(lambda: recorded.run("record a refusal", record_span_if_first))
    return recorded


def alert_of(
    budget_state: Literal[AlertState, "refused"],
    use: BudgetUse,
    parent: Span,
    *,
    cause: Cause | None = None,
    window_end: float | None = None,
) -> BudgetAlert:
    """Return the alert that goes with a budget span under `parent`. `cause` is that of a refusal."""
    if budget_state == "exhausted" and use.action == "stop" and use.name != "iteration_limit":
        cause = "spent"

    resets_at = None
    if window_end is not None:
        resets_at = datetime.fromtimestamp(window_end, UTC)

    trace_id = parent.get_span_context().trace_id
    return BudgetAlert(
        state=budget_state,
        budget=use.name,
        per=use.per,
        key=use.key,
        action=use.action,
        dimension=use.dimension,
        used=use.used,
        max=use.max,
        cause=cause,
        resets_at=resets_at,
        trace_id=format_trace_id(trace_id) if trace_id else None,
    )


def _conversation_of(operation: Operation) -> Attributes:
    if operation.conversation is None:
        return {}
    return {names.CONVERSATION: str(operation.conversation)}
