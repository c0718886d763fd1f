"""Checks a web request's stop budgets before the request has made a model call."""

from opentelemetry import trace
from opentelemetry.context import Context

from ._budgets import accounts, resolve
from ._budgets.records import CounterId, Record
from ._budgets.reservation import Reservation
from ._budgets.resolve import AppliedBudget
from ._budgets.rules import limits_for
from ._budgets.verdict import Verdict
from ._core.budget import NOTHING, TOOL_DIMENSIONS, Amounts, Need
from ._core.errors import BudgetExhausted
from ._operations import state
from ._operations.budget_uses import alert_of
from ._operations.keys import keys_at, own_key
from ._operations.position import current_position
from ._operations.web_request import WebRequest
from ._support import event_loops

_SMALLEST_CALL = Amounts(cost_usd=1, tokens=1, input_tokens=1, output_tokens=1, model_calls=1)
_CALLS_TO_SPARE = 3  # A refusal is likely once a limit has room for fewer average calls than this.


class BudgetPreflight:
    """A check of the shared stop budgets that a web request's model calls would draw on.

    The middleware uses it to decide whether to hold back a stream's headers, and whether to answer 429. It begins no
    operation.
    """

    def __init__(self, request: WebRequest, context: Context) -> None:
        self.refusal_is_likely = False
        self._request = request
        self._context = context
        self._runtime = state.current()
        self._span = trace.get_current_span(context)
        self._full_budgets: list[AppliedBudget] = []
        self._amounts_to_ask = _SMALLEST_CALL  # It is raised to just more than each full budget has left.

    async def read(self) -> None:
        """Read the budgets' counters from the store, and set `refusal_is_likely`."""
        budgets: list[AppliedBudget] = []
        resolve.add(budgets, self._runtime.budgets, self._keys(), resolve.BudgetOwner(0, inferred=False))
        for_any_model = resolve.select(budgets, None, None)

        for applied in budgets:
            # A missing key is not yet a refusal, because a turn in the request may still give the key.
            if applied.lacks_key and applied.budget.on_missing_key == "refuse":
                self.refusal_is_likely = True

        # Every read is started before any is awaited, so that they can share a round trip.
        store = self._runtime.store
        stop_budgets = _shared_stop_budgets(budgets)
        answers = [store.read(CounterId.at(applied.budget, applied.key, store.clock())) for applied in stop_budgets]

        for applied, answer in zip(stop_budgets, answers, strict=True):
            await event_loops.wait(answer)
            if isinstance(answer.result, Record):
                self._check_limits(applied, answer.result, applies_to_any_model=applied in for_any_model)
            elif self._runtime.settings.on_outage != "local":
                self.refusal_is_likely = True

    async def refusal(self) -> BudgetExhausted | None:
        """Return the refusal that a model call would get from the budgets that `read` found full, or None.

        The budgets are asked for a reservation, as they are for a call, so that they raise the same alerts.
        """
        if not self._full_budgets:
            return None

        need = Need(expected=self._amounts_to_ask, least=self._amounts_to_ask)
        reservation = Reservation(self._full_budgets, self._runtime.store, need)
        try:
            await self._emit_alerts(reservation.reserve(enforce=True, may_wait=True))
        finally:
            settled = reservation.settle(NOTHING)
        await self._emit_alerts(settled)

        refusal = reservation.refusal
        if refusal is None:
            return None
        self._runtime.metrics.refusal(refusal.use.name, refusal.cause)
        return refusal.error()

    def _check_limits(self, applied: AppliedBudget, record: Record, *, applies_to_any_model: bool) -> None:
        """Note whether a budget is near any of its limits, and whether it is full."""
        limits = limits_for(applied.budget, record.overrides)
        for limit in limits:
            used = record.used.of(limit.dimension)
            has_refused = accounts.is_exhausted(record, limit, limits)
            is_near = used >= min(limit.warn, limit.soft_max)
            average_call = used / max(1, record.used.model_calls)
            if is_near or has_refused or used + _CALLS_TO_SPARE * average_call > limit.soft_max:
                self.refusal_is_likely = True

            # A limit on cost is seldom reached exactly, so it is also full once what is left was too little for a call.
            is_full = used >= limit.soft_max or (is_near and has_refused)
            if not is_full or not applies_to_any_model:
                continue

            if limit.dimension not in TOOL_DIMENSIONS:
                self._full_budgets.append(applied)
                more_than_is_left = max(1, limit.soft_max - used + 1)
                self._amounts_to_ask = self._amounts_to_ask._replace(**{limit.dimension: more_than_is_left})
            elif used > limit.max:  # A limit on tools refuses a model call only once it has been passed.
                self._full_budgets.append(applied)

    async def _emit_alerts(self, verdict: Verdict | None) -> None:
        """Emit the alerts of a verdict. If part of the verdict is still to come from the store, wait for that too."""
        while verdict:
            for budget_state, use in verdict.alerts:
                self._runtime.spans.alert(self._span, budget_state, use, {})
                self._runtime.metrics.alert(budget_state, use)
                alert = alert_of(budget_state, use, self._span, window_end=verdict.window_ends.get(use))
                self._runtime.receivers.announce(alert)

            pending = verdict.pending
            if not pending:
                return
            await event_loops.wait(pending)
            verdict = pending.result

    def _keys(self) -> resolve.KeySource:
        """Return the keys that a model call would have here. The request's own come before those of outer spans."""
        ancestors = current_position(self._context).ancestors
        outer_keys = keys_at(ancestors, self._context, self._span)

        def nearest_value(name: str) -> object:
            value = own_key(self._request.keys, self._context, name)
            if value is None:
                return outer_keys.attribute(name)
            return value

        return outer_keys._replace(attribute=nearest_value)


def _shared_stop_budgets(budgets: list[AppliedBudget]) -> list[AppliedBudget]:
    """Return each variant that can refuse a call, of the budgets that outlast a turn or a trace and have their key."""
    stop_budgets = []
    for applied in budgets:
        if applied.budget.per in ("turn", "trace") or applied.lacks_key:
            continue
        for candidate in applied.each_candidate():
            if candidate.budget.action == "stop":
                stop_budgets.append(candidate)
    return stop_budgets
