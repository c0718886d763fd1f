"""Finds the keys that explain most of a change, for a comparison with no `--by`.

The largest change is not the best explanation: if every call goes to one provider, that provider has all of any change.
A group explains as much as it changed beyond the growth of the whole.
"""

from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter

from ..grouping import Grouping, KeyGrouping
from .comparison import TOOL_RESULT, Breakdown, Change

BUILT_IN_KEYS = ("model", "turn", "tool", "step", "service.name")
"""The keys that are searched beside the app's own."""

MAX_APP_KEYS = 8
MAX_KEYS_SHOWN = 3
_MIN_SHARE_OF_BEST = 0.25  # Another key is shown only if it explains so much of what the best one does.

# An agent whose model or tool has changed shows that change too. This weight puts such a cause before its symptom.
_WEIGHT_OF_A_CAUSE = 1.5
_WEIGHT_AGAINST_THE_TREND = 0.5


def app_keys_to_search(attributes: Collection[str]) -> tuple[list[str], list[str]]:
    """Return those of the spans' keys that are searched, and those that there is no room for."""
    ranked = sorted(attributes, key=lambda name: ("tenant" not in name, name))
    return ranked[:MAX_APP_KEYS], ranked[MAX_APP_KEYS:]


def groupings_to_search(app_keys: Sequence[str], attributes: Sequence[str]) -> list[Grouping]:
    """Return a grouping for each key to search. `attributes` are those whose values the reader has kept."""
    groupings: list[Grouping] = [KeyGrouping(name) for name in app_keys]
    groupings += [Grouping([name], attributes) for name in BUILT_IN_KEYS if name not in app_keys]
    return groupings


def best_breakdowns(total: Change, breakdowns: Iterable[Breakdown]) -> list[Breakdown]:
    """Return the few breakdowns that explain most, best first. If none explains anything, return that by model."""
    candidates = list(breakdowns)

    # The price in each kind of turn rises with a costlier model, but not with more turns of a costly kind.
    change_in_price = 0
    for breakdown in candidates:
        if breakdown.names[0] == "turn":
            change_in_price = sum(change.parts.price for change in breakdown.changes)

    scored = []
    for breakdown in candidates:
        key = breakdown.names[0]
        scores = [_score(key, change, total, change_in_price) for change in breakdown.changes]
        scored.append((max(scores, default=0), breakdown))
    scored.sort(key=itemgetter(0), reverse=True)

    (best_score, best), *others = scored
    if not best_score:
        by_model = [breakdown for breakdown in candidates if breakdown.names[0] == "model"]
        return by_model or [best]

    runners_up = [breakdown for score, breakdown in others if score > _MIN_SHARE_OF_BEST * best_score]
    return [best, *runners_up][:MAX_KEYS_SHOWN]


def _score(key: str, change: Change, total: Change, change_in_price: int) -> float:
    """Return how much of the total's change one group explains, in picodollars."""
    if change.key == (None,) or not change.is_known:
        return 0

    expected = 0
    if total.before.spend.cost:
        expected = total.amount * change.before.spend.cost // total.before.spend.cost
    beyond_growth = _shared_part(change.amount, change.amount - expected)

    caused = 0
    if key == "model" and _shared_part(change.amount, change_in_price):
        caused = abs(change_in_price)
    elif key in ("tool", TOOL_RESULT):
        caused = _shared_part(change.amount, change.parts.tokens)

    score = max(beyond_growth, _WEIGHT_OF_A_CAUSE * caused)
    if change.amount * total.amount < 0:
        score *= _WEIGHT_AGAINST_THE_TREND
    return score


def _shared_part(first: int, second: int) -> int:
    """Return the size of the smaller of two changes, or 0 if they go in opposite directions."""
    if first * second <= 0:
        return 0
    return min(abs(first), abs(second))
