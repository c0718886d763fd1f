"""Which budgets apply to an operation, and under which keys."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opentelemetry import baggage

from .._core.budget import DIMENSIONS, Budget, Limit, free_name, shown
from .._core.report import BudgetUse
from .._otel import names
from .._support.faults import contained
from .rules import BudgetCounter

if TYPE_CHECKING:
    from .._runtime.operation import Operation

MAX_KEY_LENGTH = 200
USING_STORE = contained("use the budget store")


@dataclass(slots=True)
class AppliedBudget:
    budget: Budget
    key: str | None
    owner: Operation  # the outermost turn that it applies to; a refusal sticks there
    own_tally: BudgetCounter | None = None  # for a budget per turn; the store has the others
    enforced: bool = True

    @property
    def identity(self) -> tuple[object, ...]:
        return self.own_tally, self.budget.name, self.budget.per, self.budget.window, self.key

    def tally(self) -> BudgetCounter:
        return self.own_tally or self.owner.runtime.store.tally(self.budget, self.key)

    def use(self, limit: Limit, used: int) -> BudgetUse:
        refusal = self.owner.refusals.get(self.identity)
        return BudgetUse(
            name=str(self.budget.name),
            per=self.budget.per,
            key=self.key,
            action=self.budget.action,
            dimension=DIMENSIONS[limit.dimension],
            used=shown(limit.dimension, used),
            max=shown(limit.dimension, limit.max),
            left=shown(limit.dimension, max(0, limit.max - used)),
            exhausted=used > limit.max or (refusal is not None and refusal.denial == (limit, "spent")),
        )

    def uses(self) -> list[BudgetUse]:
        with USING_STORE:
            used = self.tally().used
            return [self.use(limit, used[limit.dimension]) for limit in self.budget._limits]
        return []


def resolve(operation: Operation, own: Sequence[Budget]) -> tuple[AppliedBudget, ...]:
    """An operation draws on every budget above it, by its own keys, and on those given to it."""
    parent, scopes = operation.parent, []
    if parent is None or operation.site.loose:
        own = (*operation.runtime.settings.budgets, *own)
    if parent is not None and operation.site.loose:
        scopes = [replace(scope, enforced=False) for scope in parent.scopes if scope.budget.per in ("turn", "trace")]
    elif parent is not None:
        scopes = _inherited(parent.scopes, operation)
    for budget in own:
        if budget.per == "turn":
            scopes.append(AppliedBudget(budget, None, operation, BudgetCounter()))
        elif all(scope.budget != budget for scope in scopes):
            # Other limits under a name that is already in force get a tally of their own, so that both hold.
            alike = [s.budget.name for s in scopes if (s.budget.per, s.budget.window) == (budget.per, budget.window)]
            name = free_name(str(budget.name), alike)
            named = budget if name == budget.name else replace(budget, name=name)
            scopes.append(AppliedBudget(named, _key(budget, operation), operation))
    return tuple(scopes)


def _inherited(above: Sequence[AppliedBudget], operation: Operation) -> list[AppliedBudget]:
    """The nearest key says who pays. But a sub-agent with a thread of its own still works for the one above it."""
    scopes: list[AppliedBudget] = []
    for scope in above:
        budget = scope.budget
        key = None if budget.per in ("turn", "trace") else _key(budget, operation)
        if key is None or any(s.budget is budget and s.key == key for s in (*above, *scopes)):
            scopes.append(scope)
            continue
        scopes.append(AppliedBudget(budget, key, operation.home))
        if budget.per == "conversation" and scope.key is not None:
            scopes.append(scope)
    return scopes


def _key(budget: Budget, operation: Operation) -> str | None:
    value: object
    match budget.per.partition(":"):
        case ("all", "", _):
            return None
        case ("trace", "", _):
            return f"{operation.span.get_span_context().trace_id or uuid.uuid4().int:032x}"
        case ("conversation", "", _):
            value = operation.keys.get(names.CONVERSATION)
        case ("baggage", ":", name):
            value = baggage.get_baggage(name, operation.site.context)
        case _:
            value = operation.keys.get(budget.per.removeprefix("attribute:"))
    if value is None or not (data := str(value).encode(errors="backslashreplace")):
        return None
    key = data.decode()
    return key if len(key) <= MAX_KEY_LENGTH else f"{key[:100]}...{hashlib.sha256(data).hexdigest()}"
