"""Which budgets apply to some work, and under which keys."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._core.budget import Budget, Limit, free_name, shown
from .._core.facts import CONVERSATION
from .._core.report import BudgetUse
from .rules import BudgetCounter, limits_for
from .store import USING_STORE, Store
from .verdict import Refusal

MAX_KEY_LENGTH = 200


class Keys(NamedTuple):
    """What budgets can be counted per."""

    attributes: Mapping[str, object]
    baggage: Mapping[str, object]
    trace_id: int


@dataclass(slots=True)
class Owner:
    """The outermost turn that a budget applies to, or what stands in for one. A refusal lasts as long as this does."""

    depth: int
    inferred: bool  # The app does not control its end, so here a refusal also ends with its window.
    refusals: dict[object, Refusal] = field(default_factory=dict)  # by `AppliedBudget.identity`


@dataclass(slots=True)
class AppliedBudget:
    """A budget, with the key that it is counted under."""

    budget: Budget
    key: str | None
    owner: Owner
    own_counter: BudgetCounter | None = None  # for a budget per turn; the store has the others
    enforced: bool = True

    @property
    def identity(self) -> tuple[object, ...]:
        return self.own_counter, self.budget.name, self.budget.per, self.budget.window, self.key

    def limits_any(self, *dimensions: str) -> bool:
        return any(limit.dimension in dimensions for limit in limits_for(self.budget))

    def counter(self, store: Store) -> BudgetCounter:
        return self.own_counter or store.counter(self.budget, self.key)

    def use(self, limit: Limit, used: int) -> BudgetUse:
        refusal = self.owner.refusals.get(self.identity)
        return BudgetUse(
            name=str(self.budget.name),
            per=self.budget.per,
            key=self.key,
            action=self.budget.action,
            dimension=limit.dimension,
            used=shown(limit.dimension, used),
            max=shown(limit.dimension, limit.max),
            left=shown(limit.dimension, max(0, limit.max - used)),
            exhausted=used > limit.max or (refusal is not None and refusal.denial == (limit, "spent")),
        )

    def uses(self, store: Store) -> list[BudgetUse]:
        with USING_STORE:
            used = self.counter(store).used
            return [self.use(limit, used.of(limit.dimension)) for limit in limits_for(self.budget)]
        return []


def inherit(above: Sequence[AppliedBudget], keys: Keys, owner: Owner, *, guessed: bool) -> list[AppliedBudget]:
    """The nearest key says who pays. But a sub-agent with a thread of its own still works for the one above it.

    Work whose place in a turn is `guessed` counts towards that turn, but is never refused for it.
    """
    if guessed:
        return [replace(each, enforced=False) for each in above if each.budget.per in ("turn", "trace")]
    applied: list[AppliedBudget] = []
    for outer in above:
        budget = outer.budget
        key = None if budget.per in ("turn", "trace") else _key(budget, keys)
        if key is None or any(each.budget is budget and each.key == key for each in (*above, *applied)):
            applied.append(outer)
            continue
        applied.append(AppliedBudget(budget, key, owner))
        if budget.per == "conversation" and outer.key is not None:
            applied.append(outer)
    return applied


def add(applied: list[AppliedBudget], budgets: Sequence[Budget], keys: Keys, owner: Owner) -> None:
    for budget in budgets:
        if budget.per == "turn":
            applied.append(AppliedBudget(budget, None, owner, BudgetCounter()))
        elif all(each.budget != budget for each in applied):
            # Other limits under a name that is already in force get a counter of their own, so that both hold.
            alike = [a.budget.name for a in applied if (a.budget.per, a.budget.window) == (budget.per, budget.window)]
            name = free_name(str(budget.name), alike)
            named = budget if name == budget.name else replace(budget, name=name)
            applied.append(AppliedBudget(named, _key(budget, keys), owner))


def _key(budget: Budget, keys: Keys) -> str | None:
    match budget.per.partition(":"):
        case ("all", "", _):
            return None
        case ("trace", "", _):
            return f"{keys.trace_id or uuid.uuid4().int:032x}"
        case ("conversation", "", _):
            value = keys.attributes.get(CONVERSATION)
        case ("baggage", ":", name):
            value = keys.baggage.get(name)
        case _:
            value = keys.attributes.get(budget.per.removeprefix("attribute:"))
    if value is None or not (data := str(value).encode(errors="backslashreplace")):
        return None
    key = data.decode()
    return key if len(key) <= MAX_KEY_LENGTH else f"{key[:100]}...{hashlib.sha256(data).hexdigest()}"
