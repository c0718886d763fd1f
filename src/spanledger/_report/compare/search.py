"""Finds the keys that explain most of a change, for a comparison with no `--by`.

The largest change is not the best explanation: if every call goes to one provider, that provider has all of any change.
A group explains as much as it changed beyond the growth of the whole.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from ..grouping import Grouping, KeyGrouping
from .comparison import TOOL_RESULT, Breakdown, Change

BUILT_IN_KEYS = ("model", "turn", "tool", "step", "service.name")
"""The keys that are searched beside the app's own."""

MAX_APP_KEYS = 8
MAX_KEYS_SHOWN = 3
_MIN_SHARE_OF_SPEND = 0.02  # A smaller change in a group, such as one conversation of many, explains nothing.
_MIN_SHARE_OF_BEST = 0.25  # Another key is shown only if it explains so much of what the best one does.
_SCORE_DIGITS = 6  # Rounding errors must not decide between keys that explain the same.

# An agent whose model or tool has changed shows that change too. This weight puts such a cause before its symptom.
_WEIGHT_OF_A_CAUSE = 1.5
_WEIGHT_AGAINST_THE_TREND = 0.5  # for a group that fell while the total rose, or the reverse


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
    by_key = {breakdown.names[0]: breakdown for breakdown in breakdowns}

    # Within each kind of turn, price and tokens do not change just because a costly kind has become more common.
    kinds_of_turn = by_key["turn"].changes if "turn" in by_key else []
    parts = [change.parts for change in kinds_of_turn]
    change_in_price = sum(each.price for each in parts)
    change_in_tokens = sum(each.tokens for each in parts)

    scores = {}
    for key, breakdown in by_key.items():
        changes = [change for change in breakdown.changes if change.key != (None,) and change.is_known]
        caused = 0.0
        if key == "model":
            caused = change_in_price
        elif key in ("tool", TOOL_RESULT):
            beyond_volume = sum(change.amount - change.parts.volume for change in changes)
            caused = _shared_part(beyond_volume, change_in_tokens)
        scores[key] = max((_score(change, total, caused) for change in changes), default=0)

    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    if not scores[best]:
        return [by_key.get("model", by_key[best])]

    runners_up = [key for key in others if scores[key] > _MIN_SHARE_OF_BEST * scores[best]]
    return [by_key[key] for key in (best, *runners_up)][:MAX_KEYS_SHOWN]


def _score(change: Change, total: Change, caused: float) -> float:
    """Return how much of the total's change one group explains, as a share of the larger period's cost.

    `caused` is the change in price or tokens that the group's key is the direct cause of.
    """
    larger_total = max(total.before.spend.cost, total.after.spend.cost)
    if abs(change.amount) <= _MIN_SHARE_OF_SPEND * larger_total:
        return 0

    explained = 0.0
    if change.before.spend.cost < total.before.spend.cost:  # What had all the spend cannot outgrow the whole.
        share = change.before.spend.cost / total.before.spend.cost
        beyond_growth = _shared_part(change.amount, change.amount - share * total.amount)
        # A large group pulls the whole along with it, which hides most of its own growth.
        explained = abs(beyond_growth) / math.sqrt(max(1 - share, _MIN_SHARE_OF_SPEND))
    if change.amount * caused > 0:
        explained = max(explained, _WEIGHT_OF_A_CAUSE * abs(caused))

    if change.amount * total.amount < 0:
        explained *= _WEIGHT_AGAINST_THE_TREND
    return round(explained / larger_total, _SCORE_DIGITS)


def _shared_part(first: float, second: float) -> float:
    """Return the smaller of two changes, or 0 if they go in opposite directions."""
    if first * second <= 0:
        return 0
    return min(first, second, key=abs)
