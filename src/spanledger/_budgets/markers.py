"""Markers: counters of our own, on which a budget's processes agree that only one of them does something.

A marker is kept in the same store as the budget, and is reserved and settled like any other counter. So on every store
it has a lease, expires, and blocks no event loop.
"""

from functools import lru_cache

from .._core.budget import NOTHING, Amounts, Budget, Need
from .._core.errors import Cause
from .._core.history import PriceFinding
from .reservation import Reservation
from .resolve import AppliedBudget, BudgetOwner, key_from
from .store import Store

MAX_UNCLEAR_TRIALS = 3
"""How many billed calls may fail to show a model's price before no more are let through to find it."""

_ONE_CALL = Amounts(model_calls=1)
_ONE_INPUT_TOKEN = Amounts(input_tokens=1)

# A price trial is a call that is let through to show what an unpriced model costs. It reserves this budget's one input
# token, so only one trial runs at a time. `model_calls` counts trials, and going over its limit ends them.
_PRICE_TRIALS = Budget(
    name="spanledger.price-trials",
    per="attribute:model",
    input_tokens=1,
    model_calls=MAX_UNCLEAR_TRIALS - 1,
    action="stop",
)


def first_refusal(applied: AppliedBudget, cause: Cause, store: Store) -> Reservation:
    """Return a reservation that only one process is granted for a budget, key, cause and window."""
    budget = applied.budget
    marker = _refusals_budget(budget.per, budget.window, budget.timezone, budget.starts_on)
    key = key_from(f"{cause} {budget.name} {applied.key or ''}")
    return _reservation(marker, key, store.store_of(budget), _ONE_CALL)


def price_trial(name: str, beside: Budget, store: Store) -> Reservation:
    """Return the reservation for the one call that may show what a model costs.

    The marker is kept in the store of the budget `beside`. Once the trials have ended, it refuses as `spent`.
    """
    return _reservation(_PRICE_TRIALS, key_from(name), store.store_of(beside), _ONE_INPUT_TOKEN)


def end_trial(trial: Reservation, finding: PriceFinding | None, *, billed: bool) -> None:
    """Store what a trial has shown. With no `finding` the next call is on trial, unless too many have been billed."""
    if finding is not None:
        trial.settle(Amounts(cost_usd=finding.cost, tokens=finding.tokens, model_calls=MAX_UNCLEAR_TRIALS))
    elif billed:
        trial.settle(_ONE_CALL)
    else:
        trial.settle(NOTHING)


def finding_of(trial: Reservation) -> PriceFinding:
    """Return what earlier trials have shown, given a trial that was refused as `spent`."""
    used = trial.lines[0].counter.used
    return PriceFinding(used.cost_usd, used.tokens)


def _reservation(budget: Budget, key: str | None, store: Store, amounts: Amounts) -> Reservation:
    """Return a reservation on one marker. It has an owner of its own, so its refusal stops no turn."""
    applied = AppliedBudget(
        budget=budget,
        variants=(budget,),
        candidates=(budget,),
        key=key,
        owner=BudgetOwner(depth=0, inferred=False),
    )
    return Reservation([applied], store, Need(expected=amounts, least=amounts))


@lru_cache(maxsize=256)
def _refusals_budget(per: str, window: str | None, timezone: str | None, starts_on: int | str | None) -> Budget:
    """Return the budget that has room for one refusal of each key, in each window."""
    return Budget(
        name="spanledger.refusals",
        per=per,
        window=window,  # type: ignore[arg-type]
        timezone=timezone,
        starts_on=starts_on,
        model_calls=1,
        action="stop",
    )
