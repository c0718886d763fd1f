"""Sums the spend of two periods by one or more groupings, and gives the change of each group."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import sub
from typing import NamedTuple

from ..._core.prices import Prices
from ..grouping import Grouping, GroupKey
from ..linking import walk
from ..period import Period
from ..span import Span
from ..spend import Spend
from .split import CallMeter, Parts, Quantities, Tally, add_tallies, split_change
from .tool_results import TokensByTool, results_in_prompts

TOOL_RESULT = "tool_result"
"""The name of the breakdown that gives each tool the part of the prompts that its results take up."""

AMOUNT_NAMES = ("change_usd", "from_volume_usd", "from_tokens_usd", "from_price_usd")
MAX_SEARCHED_GROUPS = 10_000  # in all breakdowns together
_TALLIES_BETWEEN_SUMS = 8
_ALL_SPEND = "All spend"
_OTHER_TOKENS = "(all other tokens)"
_NO_TALLY = Tally()
_BEFORE = 0
_AFTER = 1


class Change(NamedTuple):
    """One group's spend in both periods, and the parts of the difference."""

    key: GroupKey
    label: str
    before: Tally
    after: Tally

    @property
    def parts(self) -> Parts:
        return split_change(self.before, self.after)

    @property
    def amount(self) -> int:
        """The change in the cost of the priced calls."""
        return self.after.spend.cost - self.before.spend.cost

    @property
    def is_known(self) -> bool:
        """Whether both periods have a cost, which they lack if all their calls are unpriced."""
        return self.before.spend.cost_usd is not None and self.after.spend.cost_usd is not None

    @property
    def exact(self) -> bool:
        return self.before.spend.exact and self.after.spend.exact

    @property
    def status(self) -> str | None:
        """The word `new` or `gone` for a group that is in only one period, or else None."""
        if self.before == _NO_TALLY and self.after != _NO_TALLY:
            return "new"
        if self.after == _NO_TALLY and self.before != _NO_TALLY:
            return "gone"
        return None

    def amounts(self) -> dict[str, int | None]:
        """Return the change and its parts in picodollars, under their names in JSON and CSV. Unknown ones are None."""
        if not self.is_known:
            return dict.fromkeys(AMOUNT_NAMES)
        return dict(zip(AMOUNT_NAMES, (self.amount, *self.parts), strict=True))


class Breakdown(NamedTuple):
    """The changes of all groups of one grouping, largest first. Together they make up the whole change."""

    names: Sequence[str]
    changes: list[Change]

    @property
    def title(self) -> str:
        return f"By {' / '.join(self.names)}"


class _PricedCall(NamedTuple):
    """A call's spend on one model."""

    call: Span
    model: str | None
    tally: Tally


class _GroupTallies:
    """The tallies of each group of one grouping, in both periods. It adds in batches, which is faster."""

    def __init__(self) -> None:
        self._sides_by_key: dict[GroupKey, tuple[list[Tally], list[Tally]]] = {}

    def __len__(self) -> int:
        return len(self._sides_by_key)

    def add(self, side: int, key: GroupKey, tally: Tally) -> None:
        sides = self._sides_by_key.get(key)
        if sides is None:
            sides = ([], [])
            self._sides_by_key[key] = sides

        tallies = sides[side]
        tallies.append(tally)
        if len(tallies) > _TALLIES_BETWEEN_SUMS:
            tallies[:] = [_sum_of_turns(tallies)]

    def changes(self, label: Callable[[GroupKey], str]) -> list[Change]:
        """Return the change of each group, largest first. `label` gives the text for a group's key."""
        changes = []
        for key, (before, after) in self._sides_by_key.items():
            changes.append(Change(key, label(key), _sum_of_turns(before), _sum_of_turns(after)))
        return sorted(changes, key=_largest_first)


class Comparison:
    """A collector of the spend in two periods. Add each tree, and then ask for the total and the breakdowns.

    With `searches`, it also sums the tools' results, and gives up a grouping that has too many groups to hold.
    """

    def __init__(
        self, periods: Sequence[Period], groupings: Sequence[Grouping], prices: Prices, *, searches: bool
    ) -> None:
        self.given_up: list[Grouping] = []
        self._periods = periods
        self._searches = searches
        self._meter = CallMeter(prices)
        self._total = _GroupTallies()
        self._tallies = {grouping: _GroupTallies() for grouping in groupings}
        self._tool_results = _GroupTallies()

    def add(self, root: Span) -> None:
        calls_by_turn: defaultdict[tuple[int, Span | None], list[_PricedCall]] = defaultdict(list)  # and by period
        results_by_call: dict[Span, TokensByTool] = {}
        for span in walk([root]):
            if span.charges:
                side = _BEFORE if self._periods[_BEFORE].contains(span.start) else _AFTER
                for model, spend in span.charges:
                    tally = self._meter.tally(span, model, spend)
                    calls_by_turn[side, span.turn].append(_PricedCall(span, model, tally))
            elif self._searches and span.kind == "turn":
                results_by_call.update(results_in_prompts(span))

        for (side, turn), calls in calls_by_turn.items():
            turns = 0 if turn is None else 1
            whole = add_tallies([each.tally for each in calls], turns=turns)
            self._total.add(side, (), whole)
            self._add_to_groups(side, calls, whole)
            if self._searches:
                self._add_tool_results(side, calls, whole, results_by_call)

        if self._searches:
            self._limit_groups()

    def total(self) -> Change:
        changes = self._total.changes(lambda key: _ALL_SPEND)
        return changes[0] if changes else Change((), _ALL_SPEND, _NO_TALLY, _NO_TALLY)

    def breakdowns(self) -> Iterator[Breakdown]:
        """Yield a breakdown for each grouping in order, and then that of the tools' results if they were summed."""
        for grouping, tallies in self._tallies.items():
            yield Breakdown(grouping.names, tallies.changes(grouping.label))
        if self._searches:
            yield Breakdown([TOOL_RESULT], self._tool_results.changes(lambda key: key[0] or _OTHER_TOKENS))

    def _add_to_groups(self, side: int, calls: Sequence[_PricedCall], whole: Tally) -> None:
        """Add the calls of one turn, or those outside any turn. `whole` is their sum."""
        for grouping, tallies in self._tallies.items():
            keys = [grouping.key(call, model) for call, model, _ in calls]
            if keys.count(keys[0]) == len(keys):  # Most keys have one value throughout a turn.
                tallies.add(side, keys[0], whole)
                continue

            tallies_by_key: defaultdict[GroupKey, list[Tally]] = defaultdict(list)
            for key, each in zip(keys, calls, strict=True):
                tallies_by_key[key].append(each.tally)
            for key, of_key in tallies_by_key.items():
                tallies.add(side, key, add_tallies(of_key, turns=whole.turns))

    def _add_tool_results(
        self, side: int, calls: Sequence[_PricedCall], whole: Tally, results_by_call: dict[Span, TokensByTool]
    ) -> None:
        """Give each tool its results' share of the prompts' cost, and a group with no key all the rest."""
        shares_by_tool: defaultdict[str, list[Tally]] = defaultdict(list)
        for call, _, tally in calls:
            if len(call.charges) == 1 and tally.quantities.input_tokens:
                for tool, tokens in results_by_call.get(call, {}).items():
                    shares_by_tool[tool].append(_share_of_prompt(tally, tokens))

        rest = whole
        for tool, shares in shares_by_tool.items():
            share = add_tallies(shares, turns=1)
            self._tool_results.add(side, (tool,), share)
            rest = _without(rest, share)
        self._tool_results.add(side, (None,), rest)

    def _limit_groups(self) -> None:
        sizes = {grouping: len(tallies) for grouping, tallies in self._tallies.items()}
        if len(sizes) > 1 and sum(sizes.values()) > MAX_SEARCHED_GROUPS:
            largest = max(sizes, key=sizes.__getitem__)
            del self._tallies[largest]
            self.given_up.append(largest)


def _sum_of_turns(tallies: Sequence[Tally]) -> Tally:
    """Add up tallies that have no turn in common."""
    if not tallies:
        return _NO_TALLY
    return add_tallies(tallies, turns=sum([tally.turns for tally in tallies]))


def _share_of_prompt(call: Tally, tokens: int) -> Tally:
    """Return the tally of so many tokens of a call's prompt, at the prompt's mean price."""
    cost = call.quantities.input_cost * tokens // call.quantities.input_tokens
    if call.spend.estimated_calls:
        spend = Spend(cost, estimated_input_tokens=tokens)
    else:
        spend = Spend(cost, tokens)
    return Tally(spend, Quantities(tokens, cost))


def _without(whole: Tally, share: Tally) -> Tally:
    """Return what is left of a tally without a share of its prompts."""
    spend = Spend._make(map(sub, whole.spend, share.spend))
    return Tally(spend, Quantities._make(map(sub, whole.quantities, share.quantities)), whole.turns)


def _largest_first(change: Change) -> tuple[int, int, str]:
    """Return a sort key for a change. One that is unknown ranks by the cost that is known, and then by its tokens."""
    tokens = change.after.spend.tokens - change.before.spend.tokens
    return -abs(change.amount), -abs(tokens), change.label
