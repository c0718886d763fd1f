"""Looks at a web request's stop budgets before it has made a model call."""

from opentelemetry import trace
from opentelemetry.context import Context

from ._budgets import accounts, resolve
from ._budgets.records import CounterId, Record
from ._budgets.reservation import Reservation
from ._budgets.resolve import AppliedBudget
from ._budgets.rules import limits_for
from ._budgets.verdict import Verdict
from ._core.budget import NOTHING, TOOLS, Amounts, Need
from ._core.errors import BudgetExhausted
from ._operations import state
from ._operations.keys import keys_at, own_key
from ._operations.position import current_position
from ._operations.web_request import WebRequest
from ._support import event_loops

_SMALLEST_CALL = Amounts(cost_usd=1, tokens=1, input_tokens=1, output_tokens=1, model_calls=1)
_CALLS_TO_SPARE = 3


class Room:
    """What the store says of the stop budgets that a request's calls would draw on. It makes no operation."""

    is_tight = False  # whether a call might well be refused

    def __init__(self, request: WebRequest, context: Context) -> None:
        self._request, self._context, self._runtime = request, context, state.current()
        self._span = trace.get_current_span(context)
        self._full: list[AppliedBudget] = []
        self._wanted = _SMALLEST_CALL

    async def read(self) -> None:
        applied: list[AppliedBudget] = []
        resolve.add(applied, self._runtime.budgets, self._keys(), resolve.Owner(0, inferred=False))
        store, general = self._runtime.store, resolve.select(applied, None, None)
        # A turn may yet give the key that is missing here.
        self.is_tight = any(each.lacks_key and each.budget.on_missing_key == "refuse" for each in applied)
        shared = [each for each in applied if each.budget.per not in ("turn", "trace") and not each.lacks_key]
        stops = [each for found in shared for each in found.each_candidate() if each.budget.action == "stop"]
        answers = [store.read(CounterId.at(each.budget, each.key, store.clock())) for each in stops]
        for each, answer in zip(stops, answers, strict=True):
            await event_loops.wait(answer)
            if isinstance(answer.result, Record):
                self._judge(each, answer.result, for_any_model=each in general)
            else:
                self.is_tight |= self._runtime.settings.on_outage != "local"

    async def refusal(self) -> BudgetExhausted | None:
        """If no room is left. The budgets are asked as for a call, so that they alert as they would for one."""
        if not self._full:
            return None
        reservation = Reservation(self._full, self._runtime.store, Need(self._wanted, self._wanted))
        try:
            await self._follow(reservation.reserve(enforce=True, may_wait=True))
        finally:
            settled = reservation.settle(NOTHING)
        await self._follow(settled)
        refusal = reservation.refusal
        if refusal is None:
            return None
        self._runtime.metrics.refusal(refusal.use.name, refusal.cause)
        return refusal.error()

    def _judge(self, applied: AppliedBudget, record: Record, *, for_any_model: bool) -> None:
        limits = limits_for(applied.budget, record.overrides)
        for limit in limits:
            used, has_refused = record.used.of(limit.dimension), accounts.is_exhausted(record, limit, limits)
            near = used >= min(limit.warn, limit.soft_max)
            usual_call = used / max(1, record.used.model_calls)
            self.is_tight |= near or has_refused or used + _CALLS_TO_SPARE * usual_call > limit.soft_max
            # A limit on cost is seldom reached exactly. What is left is no room if it has been too little for a call.
            full = used >= limit.soft_max or (near and has_refused)
            if full and for_any_model and (limit.dimension not in TOOLS or used > limit.max):
                self._full.append(applied)
                if limit.dimension not in TOOLS:
                    self._wanted = self._wanted._replace(**{limit.dimension: max(1, limit.soft_max - used + 1)})

    async def _follow(self, verdict: Verdict | None) -> None:
        while verdict:
            for budget_state, use in verdict.alerts:
                self._runtime.spans.alert(self._span, budget_state, use, {})
                self._runtime.metrics.alert(budget_state, use)
            if pending := verdict.pending:
                await event_loops.wait(pending)
            verdict = pending.result if pending else None

    def _keys(self) -> resolve.Keys:
        above = keys_at(current_position(self._context).ancestors, self._context, self._span)

        def nearest(name: str) -> object:
            own = own_key(self._request.keys, self._context, name)
            return above.attribute(name) if own is None else own

        return above._replace(attribute=nearest)
