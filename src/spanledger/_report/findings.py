"""Finds spend that a change to the app could save, for the section "What to fix" of the HTML page.

The findings can overlap, so their sum means nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from .._core.facts import Usage
from .._core.prices import Prices
from .._support.text import counted
from . import wording
from .linking import walk
from .main_calls import CallAndTools, is_text_call, main_calls, main_model
from .period import MINUTE
from .reprice import endpoint_of, usage_of
from .span import Span

MIN_CACHED_PROMPT = 1024  # tokens. No provider caches a shorter prompt.
CACHE_LIFETIME = 5 * MINUTE
LOW_HIT_RATE = 0.5
MIN_GROWTH = 500  # tokens that a prompt gains with each call, on average
MAX_EXAMPLES = 3
_WASTED_OUTCOMES = ("failed", "incomplete", "cancelled")


class WasteExample(NamedTuple):
    """One place where a kind of waste happens, such as one tool in the turns of one name."""

    subject: str
    detail: str
    cost: int  # 0 if it is not known


class WasteFinding(NamedTuple):
    """One kind of waste, with its worst examples."""

    title: str
    advice: str
    cost: int  # of all examples, including those that are not kept
    is_upper_bound: bool  # The saving may be less than `cost`.
    examples: Sequence[WasteExample]


@dataclass(slots=True)
class _WasteTotals:
    """The sums behind one example. Each kind of waste uses only some of them."""

    count: int = 0
    cost: int = 0
    tokens: int = 0
    cached_tokens: int = 0
    tokens_by_tool: Counter[str] = field(default_factory=Counter)


class WasteFinder:
    """A collector of the four kinds of waste. Add each tree, and then ask for the findings."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._unfinished: defaultdict[tuple[str, str], _WasteTotals] = defaultdict(_WasteTotals)  # by turn and cause
        self._caching: defaultdict[tuple[str, str], _WasteTotals] = defaultdict(_WasteTotals)  # by caller and model
        self._growth: defaultdict[str, _WasteTotals] = defaultdict(_WasteTotals)  # by turn
        self._repeats: defaultdict[tuple[str, str], _WasteTotals] = defaultdict(_WasteTotals)  # by turn and tool

    def add(self, root: Span) -> None:
        for span in walk([root]):
            if span.kind == "turn":
                self._add_turn(span)
            elif is_text_call(span) and span.own_spend.input_tokens >= MIN_CACHED_PROMPT:
                self._add_long_prompt(span)

    def findings(self) -> list[WasteFinding]:
        """Return each kind of waste that has an example, most costly first."""
        findings = [
            _finding(
                title="Turns that did not finish",
                advice="Paid for, with no verified result. Start with the costliest cause.",
                examples=self._unfinished_examples(),
            ),
            _finding(
                title="Low cache hit rates",
                advice="Keep the start of the prompt the same, and turn caching on where the provider needs that.",
                examples=self._caching_examples(),
                is_upper_bound=True,
            ),
            _finding(
                title="Context that grows fast",
                advice="Each call pays again for all that came before. Shorten tool results, or trim the history.",
                examples=self._growth_examples(),
                is_upper_bound=True,
            ),
            _finding(
                title="Identical tool calls",
                advice="The model asked again with the same arguments. Tell it what it has, or limit the tool.",
                examples=self._repeat_examples(),
            ),
        ]
        with_examples = [finding for finding in findings if finding.examples]
        return sorted(with_examples, key=lambda finding: -finding.cost)

    def _add_turn(self, turn: Span) -> None:
        turn_name = turn.turn_name or ""
        is_outermost = turn.turn is turn
        if is_outermost and turn.outcome in _WASTED_OUTCOMES and (turn.total.cost or turn.total.tokens):
            totals = self._unfinished[turn_name, wording.listed(turn.outcome, turn.reason)]
            totals.count += 1
            totals.cost += turn.total.cost

        calls = main_calls(turn)
        if calls:
            self._add_growth(turn_name, calls)
            self._add_repeats(turn_name, calls)

    def _add_long_prompt(self, call: Span) -> None:
        """Count a prompt that is long enough to be cached towards its caller's hit rate."""
        spend = call.own_spend
        usage = usage_of(spend)
        uncached = replace(usage, cache_read=0)
        fully_cached = replace(usage, cache_read=usage.input, cache_write=0)
        if self._saving(call, uncached, fully_cached) == 0:
            return  # The provider charges as much for a cached token.

        totals = self._caching[_caller_and_model(call)]
        totals.count += 1
        totals.tokens += spend.input_tokens
        totals.cached_tokens += spend.cache_read_tokens

    def _add_growth(self, turn_name: str, calls: Sequence[CallAndTools]) -> None:
        """Add up what a turn paid for the growth of its prompt, and for not caching the previous prompt.

        A call is taken to continue the previous call if it has the same model and a prompt that is no shorter. Its
        prompt then begins with the previous prompt, which a cache could have held.
        """
        first_call, _ = calls[0]
        initial_input = first_call.own_spend.input_tokens  # of the call that began the present conversation
        for (previous, tools), (call, _) in pairwise(calls):
            previous_input = previous.own_spend.input_tokens
            usage = usage_of(call.own_spend)
            if main_model(call) != main_model(previous) or not 0 < previous_input <= usage.input:
                initial_input = usage.input
                continue

            saving = self._saving(call, usage, replace(usage, input=initial_input))
            if saving is None:  # Without rates, every token weighs the same.
                saving = call.own_spend.cost * (usage.input - initial_input) // call.own_spend.tokens

            added_tokens = usage.input - previous_input
            totals = self._growth[turn_name]
            totals.count += 1
            totals.tokens += added_tokens
            totals.cost += saving
            for tool in tools:
                totals.tokens_by_tool[tool.tool or ""] += added_tokens // len(tools)

            if previous_input >= MIN_CACHED_PROMPT and call.start - previous.start <= CACHE_LIFETIME:
                cache_saving = self._saving(call, usage, replace(usage, cache_read=previous_input))
                if cache_saving:
                    self._caching[_caller_and_model(call)].cost += cache_saving

    def _add_repeats(self, turn_name: str, calls: Sequence[CallAndTools]) -> None:
        """Charge each repeated tool call with its own cost, and its share of the model call that asked for it."""
        for call, tools in calls:
            for tool in tools:
                if tool.repeats:
                    totals = self._repeats[turn_name, tool.tool or ""]
                    totals.count += 1
                    totals.cost += tool.total.cost + call.own_spend.cost // len(tools)

    def _saving(self, call: Span, usage: Usage, better_usage: Usage) -> int | None:
        """Return what a call would save with `better_usage` in place of `usage`, or None if its model has no rates.

        The rates give only the share that would be saved. That share is taken of the cost that the call really has.
        """
        endpoint = endpoint_of(call)
        model = main_model(call)
        list_cost = self._prices.price(usage, endpoint, model).cost
        better_list_cost = self._prices.price(better_usage, endpoint, model).cost
        if not list_cost or better_list_cost is None:
            return None
        return call.own_spend.cost * max(list_cost - better_list_cost, 0) // list_cost

    def _unfinished_examples(self) -> list[WasteExample]:
        examples = []
        for (turn_name, cause), totals in self._unfinished.items():
            detail = f"{counted(totals.count, 'turn')}: {cause}"
            examples.append(WasteExample(turn_name, detail, totals.cost))
        return _most_costly_first(examples)

    def _caching_examples(self) -> list[WasteExample]:
        examples = []
        for (caller, model), totals in self._caching.items():
            if totals.count > 1 and totals.cached_tokens < LOW_HIT_RATE * totals.tokens:
                detail = f"{totals.cached_tokens / totals.tokens:.0%} cached, of {totals.tokens:,} input tokens"
                examples.append(WasteExample(f"{caller}, {model}", detail, totals.cost))
        return _most_costly_first(examples)

    def _growth_examples(self) -> list[WasteExample]:
        """Return the turns whose prompts grow fast, fastest first."""

        def growth_per_call(turn_name: str) -> float:
            totals = self._growth[turn_name]
            return totals.tokens / totals.count

        examples = []
        for turn_name in sorted(self._growth, key=growth_per_call, reverse=True):
            totals = self._growth[turn_name]
            if totals.tokens < MIN_GROWTH * totals.count:
                continue

            detail = f"+{totals.tokens // totals.count:,} tokens a call"
            if totals.tokens_by_tool:
                tool, _ = totals.tokens_by_tool.most_common(1)[0]
                detail += f", most after {tool}"
            examples.append(WasteExample(turn_name, detail, totals.cost))
        return examples

    def _repeat_examples(self) -> list[WasteExample]:
        examples = []
        for (turn_name, tool), totals in self._repeats.items():
            examples.append(WasteExample(f"{turn_name}, {tool}", counted(totals.count, "repeat"), totals.cost))
        return _most_costly_first(examples)


def _finding(
    *, title: str, advice: str, examples: Sequence[WasteExample], is_upper_bound: bool = False
) -> WasteFinding:
    cost = sum(example.cost for example in examples)
    return WasteFinding(title, advice, cost, is_upper_bound, examples[:MAX_EXAMPLES])


def _most_costly_first(examples: Sequence[WasteExample]) -> list[WasteExample]:
    return sorted(examples, key=lambda example: (-example.cost, example.subject, example.detail))


def _caller_and_model(call: Span) -> tuple[str, str]:
    """Return the name of the nearest turn or tool above a call, and the name of the call's model."""
    ancestor = call.parent
    while ancestor and ancestor.kind not in ("turn", "tool_call"):
        ancestor = ancestor.parent

    caller = None
    if ancestor is not None:
        caller = ancestor.turn_name or ancestor.tool
    return caller or wording.OUTSIDE_ANY_TURN, main_model(call) or wording.UNKNOWN_MODEL
