"""Finds the budgets that apply to some work, and the key that each is counted under.

Budgets that have one name and differ in `when` are variants, and share their totals. They are narrowed in two stages:

1. When an operation begins, `inherit` takes over the budgets of the operation above it, and `add` adds its own. Both
   bind each budget to its key, such as the tenant, and keep as candidates the variants that the keys allow.
2. When a call or a tool asks for room, its model and tool are known, and `select` picks one candidate of each budget.
"""

import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._core import variants as variant_rules
from .._core.budget import NOTHING, Amounts, Budget, Limit, to_user_unit
from .._core.facts import CONVERSATION
from .._core.report import BudgetUse
from .._core.variants import Variants
from .._support import warn_once
from .rules import BudgetCounter, ReservationLine, limits_for, not_negative, repeat_limit
from .store import USING_STORE, Store
from .turn_counters import TurnCounter
from .verdict import Refusal

MAX_KEY_LENGTH = 200
_KEPT_OF_LONG_KEY = 100  # how many characters of a longer key stand before its digest


class KeySource(NamedTuple):
    """The values around some work that a budget can be counted per, and that its `when` can match."""

    attribute: Callable[[str], object]  # returns the nearest value of the attribute with this name, or None
    baggage: Mapping[str, object]
    trace_id: int

    def value_of(self, name: str) -> object:
        """Return the value of a key, named as in a budget's `per` or `when`, or None if the work has no such key."""
        if name == "conversation":
            return self.attribute(CONVERSATION)
        if name.startswith("baggage:"):
            return self.baggage.get(name.removeprefix("baggage:"))
        return self.attribute(name.removeprefix("attribute:"))


@dataclass(slots=True)
class RepeatMark:
    """How near the work under one owner has come to a budget's `tool_repeats`."""

    highest: int = 0  # the most repeats of any one tool call that has run
    is_exhausted: bool = False  # whether that alert has been raised


@dataclass(slots=True)
class BudgetOwner:
    """The outermost turn that a budget applies to, or the operation that stands in for a turn.

    A refusal is kept here, so that the rest of the turn is refused without asking the store. The owner of an
    operation's budgets is the subclass `Refusals`, which adds what the refusals mean for the turn's outcome.

    Attributes:
        depth: The turn's depth in the tree of operations.
        inferred: Whether we inferred the turn. The app does not control the end of such a turn, so a refusal in it
            also ends when the budget's window ends or its limit is changed.
        standing: The refusals that stand, by `AppliedBudget.identity`.
        repeats: The marks of the budgets under which a tool call has been repeated, by the same identity.
    """

    depth: int
    inferred: bool
    standing: dict[object, Refusal] = field(default_factory=dict)
    repeats: dict[object, RepeatMark] = field(default_factory=dict)

    def keep(self, budget: object, refusal: Refusal) -> Refusal:
        """Keep a refusal by the budget with this identity, unless one stands already, and return the standing one."""
        return self.standing.setdefault(budget, refusal)

    def withdraw(self, budget: object) -> list[int]:
        """Drop the refusal by the budget with this identity.

        Returns what to add to `Verdict.lifted`: the owner's depth if nothing stops it any more, and otherwise nothing.
        """
        self.standing.pop(budget, None)
        remaining = list(self.standing.values())
        if all(refusal.selective for refusal in remaining):
            return [self.depth]
        return []


@dataclass(slots=True)
class AppliedBudget:
    """A budget as it applies to some work, with the key that the work is counted under.

    Attributes:
        budget: The variant that `select` has chosen, or the first variant until then.
        variants: All the budgets of this name.
        candidates: The variants that the work's keys allow.
        key: The key that the work is counted under. It is None if the budget takes no key, or the work lacks it.
        owner: The turn that keeps this budget's refusal.
        own_counter: The counter of a budget per turn. The counter of any other budget is in the store.
        enforced: Whether a stop budget may refuse the work. If not, it only counts the work.
        prepaid: An estimate of this work that the budget has already been charged.
        refunds: Whether `prepaid` was charged in the current window, so that any excess is given back.
    """

    budget: Budget
    variants: Variants
    candidates: Variants
    key: str | None
    owner: BudgetOwner
    own_counter: TurnCounter | None = None
    enforced: bool = True
    prepaid: Amounts = NOTHING
    refunds: bool = False

    @property
    def identity(self) -> tuple[object, ...]:
        """A hashable value that tells this budget, variant and key from all others. Refusals are kept under it."""
        budget = self.budget
        return self.own_counter, type(budget), budget.name, budget.per, budget.window, self.key, str(budget.when)

    @property
    def lacks_key(self) -> bool:
        """Whether the budget is counted per a key that the work does not have."""
        return self.key is None and self.budget.per not in ("turn", "all")

    @property
    def is_skipped(self) -> bool:
        """Whether the budget ignores the work, because the work lacks its key."""
        return self.budget.on_missing_key == "skip" and self.lacks_key

    def limits_any(self, *dimensions: str) -> bool:
        """Return whether any variant limits one of these dimensions.

        All variants count, because an operator may give this key a limit that only another variant has.
        """
        for budget in self.variants:
            for limit in limits_for(budget):
                if limit.dimension in dimensions:
                    return True
        return False

    def still_due(self, spent: Amounts) -> Amounts:
        """Return what to add to the counter for work that has spent this much, given what was prepaid."""
        due = spent.minus(self.prepaid)
        return due if self.refunds else not_negative(due)

    def counter(self, store: Store) -> BudgetCounter:
        """Return the counter that the work draws on."""
        return self.own_counter or store.counter(self.budget, self.key)

    def use(self, limit: Limit, used: int | None) -> BudgetUse:
        """Return one limit's figures as the app sees them. `used` is None if the store has not been read."""
        exhausted = False
        if self.owner.standing:
            refusal = self.owner.standing.get(self.identity)
            exhausted = refusal is not None and refusal.limit == limit and refusal.cause == "spent"

        shown_used = None
        shown_left = None
        if used is not None:
            shown_used = to_user_unit(limit.dimension, used)
            shown_left = to_user_unit(limit.dimension, max(0, limit.max - used))
            if used > limit.max:
                exhausted = True

        return BudgetUse(
            name=str(self.budget.name),
            per=self.budget.per,
            key=self.key,
            action=self.budget.action,
            dimension=limit.dimension,
            used=shown_used,
            max=to_user_unit(limit.dimension, limit.max),
            left=shown_left,
            exhausted=exhausted,
        )

    def each_candidate(self) -> list["AppliedBudget"]:
        """Return this applied budget once for each candidate variant that does not skip the work."""
        found = []
        for budget in self.candidates:
            applied = self if budget is self.budget else replace(self, budget=budget)
            if not applied.is_skipped:
                found.append(applied)
        return found

    def uses(self, store: Store) -> list[BudgetUse]:
        """Return the last known figures of every limit of every candidate variant."""
        uses = []
        for applied in self.each_candidate():
            with USING_STORE:
                counter = applied.counter(store)
                for limit in limits_for(applied.budget, counter.overrides):
                    used = counter.used.of(limit.dimension) if counter.known else None
                    uses.append(applied.use(limit, used))

            on_repeats = repeat_limit(applied.budget)
            if on_repeats is not None:
                mark = applied.owner.repeats.get(applied.identity, RepeatMark())
                uses.append(applied.use(on_repeats, mark.highest))
        return uses


def inherit(
    above: Sequence[AppliedBudget], keys: KeySource, owner: BudgetOwner, *, guessed: bool
) -> list[AppliedBudget]:
    """Return the budgets that an operation takes over from the operation above it.

    The nearest key says who pays, so an operation with a key of its own is counted under that key instead. A
    conversation is the exception: a sub-agent that has its own still works for the one above, so both are charged.

    Args:
        above: The budgets of the operation above.
        keys: The keys of the new operation.
        owner: The owner for each budget that is bound to a new key here.
        guessed: Whether the operation's place in a turn is only a guess. It then counts towards the budgets of that
            turn and its trace, but they never refuse it.
    """
    if guessed:
        return only_counting(above)

    inherited: list[AppliedBudget] = []
    for outer in above:
        budget = outer.budget
        variants = outer.variants
        if budget.when:
            candidates = variant_rules.candidates(variants, keys.value_of)
            if candidates != outer.candidates:
                outer = replace(outer, candidates=candidates)

        key = None if budget.per in ("turn", "trace") else _key_for(budget, keys)
        if key is None or _is_bound_to(key, variants, (*above, *inherited)):
            inherited.append(outer)
            continue

        inherited.append(AppliedBudget(budget, variants, outer.candidates, key, owner))
        if budget.per == "conversation" and outer.key is not None:
            inherited.append(outer)
    return inherited


def only_counting(above: Sequence[AppliedBudget]) -> list[AppliedBudget]:
    """Return the budgets that count work whose place below them is only a guess. They never refuse it."""
    return [replace(outer, enforced=False) for outer in above if outer.budget.per in ("turn", "trace")]


def add(applied: list[AppliedBudget], budgets: Sequence[Variants], keys: KeySource, owner: BudgetOwner) -> None:
    """Bind budgets that begin at an operation to their keys, and append them to `applied`.

    A budget per turn always gets a new counter. Any other budget is left out if it is in `applied` already.

    Args:
        applied: The budgets that the operation has so far.
        budgets: The budgets to add, each as its variants.
        keys: The keys of the operation.
        owner: The owner for the added budgets.
    """
    for variants in budgets:
        first = variants[0]
        own_counter = None
        if first.per == "turn":
            own_counter = TurnCounter()
        elif any(other.variants == variants for other in applied):
            continue
        else:
            # Other limits under a name that is already in force get a counter of their own, so that both hold.
            taken_names = [other.budget.name for other in applied if _scope_of(other.budget) == _scope_of(first)]
            if first.name in taken_names:
                variants = _with_free_name(variants, taken_names)

        candidates = variant_rules.candidates(variants, keys.value_of) if first.when else variants[:1]
        key = _key_for(first, keys)
        applied.append(AppliedBudget(variants[0], variants, candidates, key, owner, own_counter))


def select(budgets: Sequence[AppliedBudget], model: str | None, tool: str | None) -> list[AppliedBudget]:
    """Return the budgets that apply to work with this model in this tool, each with its matching variant chosen."""
    selected = []
    for applied in budgets:
        if applied.budget.when:
            variant = variant_rules.choose(applied.candidates, model, tool)
            if variant is None:
                continue
            applied = replace(applied, budget=variant)
        if not applied.is_skipped:
            selected.append(applied)
    return selected


def unread(budgets: Sequence[AppliedBudget], store: Store) -> list[ReservationLine]:
    """Return a line, for `Store.refresh`, for each counter whose figures have not come from the store yet."""
    lines = []
    for applied in budgets:
        if not applied.each_candidate():
            continue
        counter = applied.counter(store)
        if not counter.known:
            lines.append(ReservationLine(applied.budget, counter, enforced=False))
    return lines


def key_from(value: object) -> str | None:
    """Return a value as a key that any store can hold, or None if the value is None or its text is empty.

    Characters that UTF-8 cannot encode are escaped. A long key is cut short, and kept distinct by its digest.
    """
    if value is None:
        return None
    encoded = str(value).encode(errors="backslashreplace")
    if not encoded:
        return None

    key = encoded.decode()
    if len(key) <= MAX_KEY_LENGTH:
        return key
    return f"{key[:_KEPT_OF_LONG_KEY]}...{hashlib.sha256(encoded).hexdigest()}"


def _key_for(budget: Budget, keys: KeySource) -> str | None:
    """Return the key that a budget counts some work under, or None if it takes no key or the work lacks it."""
    if budget.per in ("turn", "all"):
        return None
    if budget.per == "trace":
        trace_id = keys.trace_id or uuid.uuid4().int
        return f"{trace_id:032x}"
    return key_from(keys.value_of(budget.per))


def _is_bound_to(key: str, variants: Variants, budgets: Sequence[AppliedBudget]) -> bool:
    """Return whether one of the budgets already counts these variants under this key."""
    for applied in budgets:
        if applied.variants is variants and applied.key == key:
            return True
    return False


def _scope_of(budget: Budget) -> tuple[object, ...]:
    """Return what budgets of one name have in common if they share a counter. A run's total is a type of its own."""
    return type(budget), budget.per, budget.window


def _with_free_name(variants: Variants, taken_names: Sequence[str | None]) -> Variants:
    """Return the variants with a number after their name, and warn that they were renamed."""
    old_name = str(variants[0].name)
    new_name = variant_rules.free_name(old_name, taken_names)
    renamed = variant_rules.renamed(variants, new_name)
    warn_once(("numbered", new_name), "%s", variant_rules.renaming_warning(old_name, new_name))
    return renamed
