"""Counters of our own, kept beside a budget's, on which its processes agree that only one does something.

They are reserved and settled as any counter is. So they have leases, expire, and block no event loop, on every store.
"""

from functools import lru_cache

from .._core.budget import NOTHING, Amounts, Budget, Need
from .._core.errors import Cause
from .._core.history import PriceFinding
from .reservation import Reservation
from .resolve import AppliedBudget, Owner, key_from
from .store import Store

MAX_UNCLEAR_TRIALS = 3

_ONCE = Amounts(model_calls=1)
_ALONE = Amounts(input_tokens=1)
# A call on trial reserves the one input token. `model_calls` counts trials, and is passed when there will be no more.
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
    key = key_from(f"{cause} {budget.name} {applied.key or ''}")
    return _reservation(_first_refusals(budget.per, budget.window), key, store.keeper_of(budget), _ONCE)


def price_trial(name: str, beside: Budget, store: Store) -> Reservation:
    """Return the reservation for the one call that may show what a model costs. Once that is known, it is `spent`."""
    return _reservation(_PRICE_TRIALS, key_from(name), store.keeper_of(beside), _ALONE)


def end_trial(trial: Reservation, finding: PriceFinding | None, *, billed: bool) -> None:
    """Store what a trial has shown. With no `finding` the next call is on trial, unless too many have been billed."""
    if finding is None:
        trial.settle(_ONCE if billed else NOTHING)
    else:
        trial.settle(Amounts(cost_usd=finding.cost, tokens=finding.tokens, model_calls=MAX_UNCLEAR_TRIALS))


def finding_of(trial: Reservation) -> PriceFinding:
    """Return what earlier trials have shown, given a trial that was refused as `spent`."""
    used = trial.lines[0].counter.used
    return PriceFinding(used.cost_usd, used.tokens)


def _reservation(budget: Budget, key: str | None, store: Store, amounts: Amounts) -> Reservation:
    applied = AppliedBudget(budget, (budget,), (budget,), key, Owner(depth=0, inferred=False))
    return Reservation([applied], store, Need(amounts, amounts))


@lru_cache(maxsize=256)
def _first_refusals(per: str, window: str | None) -> Budget:
    return Budget(name="spanledger.refusals", per=per, window=window, model_calls=1, action="stop")  # type: ignore[arg-type]
