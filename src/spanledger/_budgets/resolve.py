"""Which budgets apply to some work, and under which keys."""

import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._core import variants as naming
from .._core.budget import NOTHING, Amounts, Budget, Limit, shown
from .._core.facts import CONVERSATION
from .._core.report import BudgetUse
from .._core.variants import Variants
from .._support import warn_once
from .rules import BudgetCounter, ReservationLine, limits_for, not_negative
from .store import USING_STORE, Store
from .verdict import Refusal

MAX_KEY_LENGTH = 200


class Keys(NamedTuple):
    """What budgets can be counted per, and what `when` can match."""

    attribute: Callable[[str], object]  # gives the nearest value, or `None`
    baggage: Mapping[str, object]
    trace_id: int

    def value_of(self, name: str) -> object:
        if name == "conversation":
            return self.attribute(CONVERSATION)
        if name.startswith("baggage:"):
            return self.baggage.get(name.removeprefix("baggage:"))
        return self.attribute(name.removeprefix("attribute:"))


@dataclass(slots=True)
class Owner:
    """The outermost turn that a budget applies to, or what stands in for one. A refusal lasts as long as this does."""

    depth: int
    inferred: bool  # The app does not control its end, so here a refusal also ends with its window or its limit.
    refusals: dict[object, Refusal] = field(default_factory=dict)  # by `AppliedBudget.identity`


@dataclass(slots=True)
class AppliedBudget:
    """A budget, with the key that it is counted under."""

    budget: Budget  # the first of its variants, until `select` has chosen one
    variants: Variants
    candidates: Variants  # those that the keys allow
    key: str | None
    owner: Owner
    own_counter: BudgetCounter | None = None  # for a budget per turn; the store has the others
    enforced: bool = True
    prepaid: Amounts = NOTHING  # an estimate of this work that the budget has already been charged
    refunds: bool = False  # whether that was in this window, so that what it was too high is given back

    @property
    def identity(self) -> tuple[object, ...]:
        budget = self.budget
        return self.own_counter, type(budget), budget.name, budget.per, budget.window, self.key, str(budget.when)

    @property
    def lacks_key(self) -> bool:
        return self.key is None and self.budget.per not in ("turn", "all")

    @property
    def is_skipped(self) -> bool:
        return self.budget.on_missing_key == "skip" and self.lacks_key

    def limits_any(self, *dimensions: str) -> bool:
        """Of any variant, as an operator may give this key the limits of another."""
        return any(limit.dimension in dimensions for budget in self.variants for limit in limits_for(budget))

    def still_due(self, spent: Amounts) -> Amounts:
        """Return what is to be added to the counter for work that has spent this much."""
        due = spent.minus(self.prepaid)
        return due if self.refunds else not_negative(due)

    def counter(self, store: Store) -> BudgetCounter:
        return self.own_counter or store.counter(self.budget, self.key)

    def use(self, limit: Limit, used: int | None) -> BudgetUse:
        refusal = self.owner.refusals.get(self.identity) if self.owner.refusals else None
        refused = refusal is not None and (refusal.limit, refusal.cause) == (limit, "spent")
        return BudgetUse(
            name=str(self.budget.name),
            per=self.budget.per,
            key=self.key,
            action=self.budget.action,
            dimension=limit.dimension,
            used=None if used is None else shown(limit.dimension, used),
            max=shown(limit.dimension, limit.max),
            left=None if used is None else shown(limit.dimension, max(0, limit.max - used)),
            exhausted=refused or (used or 0) > limit.max,
        )

    def each_candidate(self) -> list["AppliedBudget"]:
        each = [self if budget is self.budget else replace(self, budget=budget) for budget in self.candidates]
        return [applied for applied in each if not applied.is_skipped]

    def uses(self, store: Store) -> list[BudgetUse]:
        uses = []
        for applied in self.each_candidate():
            with USING_STORE:
                counter = applied.counter(store)
                for limit in limits_for(applied.budget, counter.overrides):
                    uses.append(applied.use(limit, counter.used.of(limit.dimension) if counter.known else None))
        return uses


def inherit(above: Sequence[AppliedBudget], keys: Keys, owner: Owner, *, guessed: bool) -> list[AppliedBudget]:
    """The nearest key says who pays. But a sub-agent with a thread of its own still works for the one above it.

    Work whose place in a turn is `guessed` counts towards that turn, but is never refused for it.
    """
    if guessed:
        return [replace(each, enforced=False) for each in above if each.budget.per in ("turn", "trace")]
    applied: list[AppliedBudget] = []
    for outer in above:
        budget, variants = outer.budget, outer.variants
        if budget.when and (candidates := naming.candidates(variants, keys.value_of)) != outer.candidates:
            outer = replace(outer, candidates=candidates)
        key = None if budget.per in ("turn", "trace") else _key(budget, keys)
        if key is None or any(each.variants is variants and each.key == key for each in (*above, *applied)):
            applied.append(outer)
            continue
        applied.append(AppliedBudget(budget, variants, outer.candidates, key, owner))
        if budget.per == "conversation" and outer.key is not None:
            applied.append(outer)
    return applied


def add(applied: list[AppliedBudget], budgets: Sequence[Variants], keys: Keys, owner: Owner) -> None:
    for variants in budgets:
        if (first := variants[0]).per != "turn":
            if any(each.variants == variants for each in applied):
                continue
            # Other limits under a name that is already in force get a counter of their own, so that both hold.
            alike = [each.budget.name for each in applied if _scope_of(each.budget) == _scope_of(first)]
            if first.name in alike:
                variants = naming.renamed(variants, name := naming.free_name(str(first.name), alike))
                warn_once(("numbered", name), "%s", naming.numbered(str(first.name), name))
        candidates = naming.candidates(variants, keys.value_of) if first.when else variants[:1]
        own_counter = BudgetCounter() if first.per == "turn" else None
        applied.append(AppliedBudget(variants[0], variants, candidates, _key(first, keys), owner, own_counter))


def select(budgets: Sequence[AppliedBudget], model: str | None, tool: str | None) -> list[AppliedBudget]:
    """Those that apply to work with this model in this tool, each as its variant that does."""
    selected = []
    for applied in budgets:
        if applied.budget.when:
            if (variant := naming.choose(applied.candidates, model, tool)) is None:
                continue
            applied = replace(applied, budget=variant)
        if not applied.is_skipped:
            selected.append(applied)
    return selected


def unread(budgets: Sequence[AppliedBudget], store: Store) -> list[ReservationLine]:
    """A line for each counter of which the store has said nothing yet."""
    counters = ((applied.budget, applied.counter(store)) for applied in budgets if applied.each_candidate())
    return [ReservationLine(budget, counter, enforced=False) for budget, counter in counters if not counter.known]


def key_from(value: object) -> str | None:
    if value is None or not (data := str(value).encode(errors="backslashreplace")):
        return None
    key = data.decode()
    return key if len(key) <= MAX_KEY_LENGTH else f"{key[:100]}...{hashlib.sha256(data).hexdigest()}"


def _scope_of(budget: Budget) -> tuple[object, ...]:
    """Return what budgets of one name have in common if they share a counter. A run's total is a type of its own."""
    return type(budget), budget.per, budget.window


def _key(budget: Budget, keys: Keys) -> str | None:
    if budget.per in ("turn", "all"):
        return None
    return f"{keys.trace_id or uuid.uuid4().int:032x}" if budget.per == "trace" else key_from(keys.value_of(budget.per))
