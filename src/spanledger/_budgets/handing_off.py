"""Describes the budgets of some work to another process, and applies them there."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .._core.budget import Amounts, Budget, arguments_of
from .._core.handoffs import BudgetTerms
from .resolve import AppliedBudget, BudgetOwner
from .routing_store import RunBudget
from .rules import ReservationLine, limits_for
from .turn_counters import callers_counter

_EVERYTHING = Amounts(*[1 << 62] * len(Amounts._fields))


def describe(budgets: Sequence[AppliedBudget]) -> list[BudgetTerms]:
    """Return the terms of each budget. A run's total is left out, as each process of the run has it already."""
    return [_terms_of(applied) for applied in budgets if not isinstance(applied.budget, RunBudget)]


def lines_of_turns(budgets: Sequence[AppliedBudget]) -> list[ReservationLine]:
    """Return a line for each budget per turn whose counter is in the store, for `Store.refresh`."""
    lines = []
    for applied in budgets:
        if applied.own_counter is not None and applied.own_counter.is_stored:
            budget = applied.own_counter.budget or applied.budget
            lines.append(ReservationLine(budget, applied.own_counter, enforced=False))
    return lines


def join(callers: Sequence[BudgetTerms], own: Sequence[AppliedBudget]) -> list[AppliedBudget]:
    """Return the budgets of work that is done for a caller: the caller's, and then those of this process's settings.

    A budget that both have applies once, under the caller's key.
    """
    own_by_name = {_name_of(applied): applied for applied in own}
    owners: dict[int, BudgetOwner] = {}
    joined = []
    replaced = set()
    for terms in callers:
        owner = owners.setdefault(terms.owner_depth, BudgetOwner(terms.owner_depth, inferred=False))
        theirs = _applied(terms, owner)
        ours = own_by_name.get(_name_of(theirs))
        merged = _merge(theirs, ours) if ours else None
        if merged:
            replaced.add(_name_of(theirs))
        joined.append(merged or theirs)

    return joined + [applied for applied in own if _name_of(applied) not in replaced]


def describe_held(budgets: Sequence[AppliedBudget]) -> dict[str, dict[str, int]]:
    """Return the counters of the budgets that a model call draws on, each with the limits that can refuse the call."""
    return {counter_name(applied): _stop_limits(applied) for applied in budgets}


def without_held(budgets: Sequence[AppliedBudget], held: Mapping[str, Mapping[str, int]]) -> list[AppliedBudget]:
    """Return the budgets for a gateway's call, given the result of `describe_held` for the client's call.

    A counter that the client draws on is left out. If the gateway has a lower limit on it, the budget stays so that it
    can refuse the call, and is charged nothing.
    """
    remaining = []
    for applied in budgets:
        clients_limits = held.get(counter_name(applied))
        if clients_limits is None:
            remaining.append(applied)
        elif any(limit < clients_limits.get(name, math.inf) for name, limit in _stop_limits(applied).items()):
            remaining.append(replace(applied, prepaid=_EVERYTHING))
    return remaining


def counter_name(applied: AppliedBudget) -> str:
    """Return text that is the same in two processes if a budget of each draws on the same counter."""
    budget = applied.budget
    if isinstance(budget, RunBudget):
        return budget.run
    if applied.own_counter is not None:
        return applied.own_counter.store_key
    return json.dumps([budget.name, budget.per, budget.window, applied.key], default=str)


def _stop_limits(applied: AppliedBudget) -> dict[str, int]:
    if applied.budget.action != "stop" or not applied.enforced:
        return {}
    return {limit.dimension: limit.max for limit in limits_for(applied.budget)}


def _merge(theirs: AppliedBudget, ours: AppliedBudget) -> AppliedBudget | None:
    """Return the one budget that stands for two of the same name and scope, or None if each must apply."""
    if not theirs.enforced:
        return None
    if theirs.variants == ours.variants:
        return replace(theirs, budget=ours.budget, variants=ours.variants)
    if theirs.own_counter is not None:
        return None

    # The two share their totals, and each process keeps to its own limits, unless only the caller's would stop it.
    if theirs.budget.action == "stop" and ours.budget.action != "stop":
        return theirs
    return replace(ours, key=theirs.key or ours.key)


def _name_of(applied: AppliedBudget) -> tuple[object, ...]:
    budget = applied.budget
    return type(budget), budget.name, budget.per, budget.window


def _terms_of(applied: AppliedBudget) -> BudgetTerms:
    counter = applied.own_counter
    return BudgetTerms(
        variants=[arguments_of(budget) for budget in applied.variants],
        candidates=[applied.variants.index(budget) for budget in applied.candidates],
        key=applied.key,
        counter=counter.store_key if counter else None,
        owner_depth=applied.owner.depth,
        enforced=applied.enforced,
    )


def _applied(terms: BudgetTerms, owner: BudgetOwner) -> AppliedBudget:
    variants = tuple(Budget(**arguments) for arguments in terms.variants)
    return AppliedBudget(
        budget=variants[0],
        variants=variants,
        candidates=tuple(variants[index] for index in terms.candidates),
        key=terms.key,
        owner=owner,
        own_counter=callers_counter(terms.counter) if terms.counter else None,
        enforced=terms.enforced,
    )
