"""Draws a batch's estimate on its budgets when it is sent, and finds that again when its usage comes.

The usage can come hours later, to any process. So each draw is recorded in the store that holds its counter.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from .._core.budget import Amounts, Budget
from . import claims
from .records import CounterId
from .reservation import Reservation
from .resolve import AppliedBudget
from .store import USING_STORE, Store

_DRAWN = "drawn"  # the part of a batch's record that says only that some budget holds its estimate
_VERSION = 1


def record_draws(batch_id: str, reservation: Reservation, estimate: Amounts, store: Store) -> None:
    """Record which counters hold a batch's estimate. It does not wait for the store."""
    with USING_STORE:
        store.claim(batch_id, _DRAWN, "1", 0)
        for applied in reservation.budgets:
            if applied.own_counter is None:
                start = CounterId.at(applied.budget, applied.key, store.clock()).start
                draw = {"version": _VERSION, "start": start, "key": applied.key, "amounts": estimate.metered()}
                store.keeper_of(applied.budget).claim(batch_id, _part_for(applied.budget), json.dumps(draw), 0)


def has_draws(batch_id: str, store: Store) -> bool:
    """Return whether some budget still holds the estimate of a batch."""
    with USING_STORE:
        known = store.claim(batch_id, claims.FLAG, "", claims.patience_s())
        return _DRAWN in known and claims.USAGE not in known
    return False


def as_drawn(batch_id: str, budgets: Sequence[AppliedBudget], store: Store) -> list[AppliedBudget]:
    """Return the budgets to charge a batch's usage to: under the sender's keys, and less what they already hold."""
    records: dict[Store, dict[str, str]] = {}
    charged = []
    for applied in budgets:
        keeper = store.keeper_of(applied.budget)
        if applied.own_counter is None and keeper not in records:
            records[keeper] = dict(keeper.claim(batch_id, _DRAWN, "1", claims.patience_s()))
        stored = records.get(keeper, {}).get(_part_for(applied.budget))
        charged.append(_with_draw(applied, json.loads(stored), store) if stored else applied)
    return charged


def _with_draw(applied: AppliedBudget, draw: dict[str, object], store: Store) -> AppliedBudget:
    key, amounts = draw["key"], draw["amounts"]
    assert key is None or isinstance(key, str)
    assert isinstance(amounts, list)
    same_window = draw["start"] == CounterId.at(applied.budget, key, store.clock()).start
    return replace(applied, key=key, prepaid=Amounts(*amounts), refunds=same_window)


def _part_for(budget: Budget) -> str:
    return f"{_DRAWN} {json.dumps([budget.name, budget.per, budget.window])}"
