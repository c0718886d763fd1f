"""Works out how full each budget is, for the gauge that a dashboard shows."""

from .rules import limits_for
from .store import INTERNAL_PREFIX, Store


def of_fullest_keys(store: Store) -> dict[tuple[str, str], float]:
    """Return the share of each limit that its fullest key has used, by the budget's name and the dimension.

    These are the figures that this process last saw. The database is not asked.
    """
    shares: dict[tuple[str, str], float] = {}
    for counter in store.known_counters():
        budget = counter.budget
        if budget is None or str(budget.name).startswith(INTERNAL_PREFIX):
            continue
        for limit in limits_for(budget, counter.overrides):
            used = counter.used.of(limit.dimension)
            share = used / limit.max if limit.max else 1.0
            series = (str(budget.name), limit.dimension)
            shares[series] = max(share, shares.get(series, 0.0))
    return shares
