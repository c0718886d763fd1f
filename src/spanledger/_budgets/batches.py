"""Records which budgets were charged a batch's estimate when it was sent, and finds them again when its usage comes.

Such a charge is called a draw. The usage can come hours later, to any process, so each draw is recorded as a claim on
the batch's id, in the store that holds the budget's counter.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from .._core.budget import Amounts, Budget
from . import claims
from .records import CounterId
from .reservation import Reservation
from .resolve import AppliedBudget
from .store import USING_STORE, Store

_DRAWN = "drawn"  # the claimed part which says only that some budget holds the batch's estimate
_VERSION = 1


class _Draw(TypedDict):
    """One budget's draw, as it is stored in JSON."""

    version: int
    start: int  # of the window that was charged
    key: str | None
    amounts: Sequence[int]


def record_draws(batch_id: str, reservation: Reservation, estimate: Amounts, store: Store) -> None:
    """Record which counters hold a batch's estimate, without waiting for the store."""
    with USING_STORE:
        store.claim(batch_id, _DRAWN, "1", timeout_s=0)
        for applied in reservation.budgets:
            if applied.own_counter is not None:
                continue
            budget = applied.budget
            counter = CounterId.at(budget, applied.key, store.clock())
            draw = _Draw(version=_VERSION, start=counter.start, key=applied.key, amounts=estimate.metered())
            store.store_of(budget).claim(batch_id, _part_for(budget), json.dumps(draw), timeout_s=0)


def has_draws(batch_id: str, store: Store) -> bool:
    """Return whether some budget still holds the estimate of a batch."""
    with USING_STORE:
        parts = store.claim(batch_id, claims.FLAG, "", claims.patience_s())
        return _DRAWN in parts and claims.USAGE not in parts
    return False


def as_drawn(batch_id: str, budgets: Sequence[AppliedBudget], store: Store) -> list[AppliedBudget]:
    """Return the budgets to charge a batch's usage to. Each that has a draw gets the sender's key and its `prepaid`."""
    parts_by_store: dict[Store, Mapping[str, str]] = {}
    to_charge = []
    for applied in budgets:
        budget_store = store.store_of(applied.budget)
        if applied.own_counter is None and budget_store not in parts_by_store:
            parts_by_store[budget_store] = budget_store.claim(batch_id, _DRAWN, "1", claims.patience_s())

        parts = parts_by_store.get(budget_store, {})
        stored_draw = parts.get(_part_for(applied.budget))
        if stored_draw:
            applied = _with_draw(applied, json.loads(stored_draw), store)
        to_charge.append(applied)
    return to_charge


def _with_draw(applied: AppliedBudget, draw: _Draw, store: Store) -> AppliedBudget:
    key = draw["key"]
    amounts = draw["amounts"]
    assert key is None or isinstance(key, str)
    assert isinstance(amounts, list)

    counter = CounterId.at(applied.budget, key, store.clock())
    is_same_window = draw["start"] == counter.start
    return replace(applied, key=key, prepaid=Amounts(*amounts), refunds=is_same_window)


def _part_for(budget: Budget) -> str:
    """Return the name of the claimed part that holds a budget's draw."""
    return f"{_DRAWN} {json.dumps([budget.name, budget.per, budget.window])}"
