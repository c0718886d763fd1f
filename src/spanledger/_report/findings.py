"""What to fix: spend that a change to the app could save. The findings can overlap, so their sum means nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from .._core.facts import TEXT_OPERATIONS, Usage
from .._core.prices import Prices
from . import wording
from .linking import in_time, walk
from .period import MINUTE
from .reprice import endpoint_of, usage_of
from .span import Span

MIN_CACHED_PROMPT = 1024  # No provider caches a shorter one.
CACHE_LIFETIME = 5 * MINUTE
LOW_HIT_RATE = 0.5
MIN_GROWTH = 500  # tokens for each call
MAX_CASES = 3
_LOST = ("failed", "incomplete", "cancelled")


class Case(NamedTuple):
    """One place where it happens."""

    subject: str
    detail: str
    cost: int  # 0 where it is not known


class Finding(NamedTuple):
    """One kind of waste, with its worst cases."""

    title: str
    advice: str
    cost: int
    at_most: bool  # whether `cost` is a bound on the saving
    cases: Sequence[Case]


@dataclass(slots=True)
class _Tally:
    """The sums behind one case."""

    count: int = 0
    cost: int = 0
    tokens: int = 0
    cached: int = 0
    causes: Counter[str] = field(default_factory=Counter)


class Findings:
    """Looks at one tree after another."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._unfinished: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)  # by turn and cause
        self._caching: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)  # by turn and model
        self._growth: defaultdict[str, _Tally] = defaultdict(_Tally)  # by turn
        self._repeats: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)  # by turn and tool

    def add(self, root: Span) -> None:
        for span in walk([root]):
            if span.kind == "turn":
                self._add_turn(span)
            elif _is_text_call(span) and span.own_spend.input_tokens >= MIN_CACHED_PROMPT:
                self._add_prompt(span)

    def _add_turn(self, turn: Span) -> None:
        name = turn.turn_name or ""
        if turn.turn is turn and turn.outcome in _LOST and (turn.total.cost or turn.total.tokens):
            tally = self._unfinished[name, wording.listed(turn.outcome, turn.reason)]
            tally.count, tally.cost = tally.count + 1, tally.cost + turn.total.cost
        calls: list[tuple[Span, list[Span]]] = []  # each with the tools that it asked for
        for span in _own_work(turn):
            if span.kind == "model_call":
                calls.append((span, []))
            elif calls:
                calls[-1][1].append(span)
        self._add_growth(name, calls)
        for call, tools in calls:
            for tool in (tool for tool in tools if tool.repeats):
                tally = self._repeats[name, tool.tool or ""]
                tally.count += 1
                tally.cost += tool.total.cost + call.own_spend.cost // len(tools)

    def _add_prompt(self, call: Span) -> None:
        spend, usage = call.own_spend, usage_of(call.own_spend)
        if self._saving(call, replace(usage, cache_read=0), replace(usage, cache_read=usage.input, cache_write=0)) == 0:
            return  # Its provider charges as much for a cached token.
        tally = self._caching[_cache_key(call)]
        tally.count += 1
        tally.tokens, tally.cached = tally.tokens + spend.input_tokens, tally.cached + spend.cache_read_tokens

    def _add_growth(self, name: str, calls: Sequence[tuple[Span, Sequence[Span]]]) -> None:
        """A call is taken to continue the one before it if it has the same model and no shorter a prompt.

        Its prompt then begins with that call's, which a cache could have held.
        """
        opening = calls[0][0].own_spend.input_tokens if calls else 0
        for (before, tools), (call, _) in pairwise(calls):
            earlier, usage = before.own_spend.input_tokens, usage_of(call.own_spend)
            if _model(call) != _model(before) or not 0 < earlier <= usage.input:
                opening = usage.input
                continue
            tally = self._growth[name]
            tally.count, tally.tokens = tally.count + 1, tally.tokens + usage.input - earlier
            saving = self._saving(call, usage, replace(usage, input=opening))
            if saving is None:  # Without rates, every token weighs the same.
                saving = call.own_spend.cost * (usage.input - opening) // call.own_spend.tokens
            tally.cost += saving
            for tool in tools:
                tally.causes[tool.tool or ""] += (usage.input - earlier) // len(tools)
            cacheable = earlier >= MIN_CACHED_PROMPT and call.start - before.start <= CACHE_LIFETIME
            if cacheable and (missed := self._saving(call, usage, replace(usage, cache_read=earlier))):
                self._caching[_cache_key(call)].cost += missed

    def _saving(self, call: Span, usage: Usage, better: Usage) -> int | None:
        """The share that the list's rates give, of the cost that the call has. `None` if it has no such rates."""
        was, would_be = (self._prices.price(each, endpoint_of(call), _model(call)).cost for each in (usage, better))
        return call.own_spend.cost * max(was - would_be, 0) // was if was and would_be is not None else None

    def found(self) -> list[Finding]:
        """Most costly first."""
        unfinished = [
            Case(turn, f"{wording.count(tally.count, 'turn')}: {cause}", tally.cost)
            for (turn, cause), tally in self._unfinished.items()
        ]
        caching = [
            Case(f"{turn}, {model}", f"{t.cached / t.tokens:.0%} cached, of {t.tokens:,} input tokens", t.cost)
            for (turn, model), t in self._caching.items()
            if t.count > 1 and t.cached < LOW_HIT_RATE * t.tokens
        ]
        fastest_first = sorted(self._growth.items(), key=lambda item: -item[1].tokens / item[1].count)
        growth = [Case(turn, _growth(t), t.cost) for turn, t in fastest_first if t.tokens >= MIN_GROWTH * t.count]
        repeats = [
            Case(f"{turn}, {tool}", wording.count(tally.count, "repeat"), tally.cost)
            for (turn, tool), tally in self._repeats.items()
        ]
        findings = [
            _finding(
                "Turns that did not finish",
                "Paid for, with no verified result. Start with the costliest cause.",
                _worst(unfinished),
            ),
            _finding(
                "Low cache hit rates",
                "Keep the start of the prompt the same, and turn caching on where the provider needs that.",
                _worst(caching),
                at_most=True,
            ),
            _finding(
                "Context that grows fast",
                "Each call pays again for all that came before. Shorten tool results, or trim the history.",
                growth,
                at_most=True,
            ),
            _finding(
                "Identical tool calls",
                "The model asked again with the same arguments. Tell it what it has, or limit the tool.",
                _worst(repeats),
            ),
        ]
        return sorted((finding for finding in findings if finding.cases), key=lambda finding: -finding.cost)


def _finding(title: str, advice: str, cases: Sequence[Case], *, at_most: bool = False) -> Finding:
    return Finding(title, advice, sum(case.cost for case in cases), at_most, cases[:MAX_CASES])


def _worst(cases: Sequence[Case]) -> list[Case]:
    return sorted(cases, key=lambda case: (-case.cost, case))


def _growth(tally: _Tally) -> str:
    tools = [f"most after {tool}" for tool, _ in tally.causes.most_common(1)]
    return wording.listed(f"+{tally.tokens // tally.count:,} tokens a call", *tools)


def _own_work(turn: Span) -> Iterator[Span]:
    """Its model calls and tools in the order of time, without those inside a tool or another turn."""
    found, stack = [], list(turn.children)
    while stack:
        span = stack.pop()
        if span.kind == "tool_call" or (_is_text_call(span) and not (span.parent and span.parent.kind == "tool_round")):
            found.append(span)
        elif span.kind != "turn":
            stack += span.children
    yield from sorted(found, key=in_time)


def _is_text_call(span: Span) -> bool:
    return span.operation in TEXT_OPERATIONS and bool(span.charges) and span.own_spend.tokens > 0


def _model(call: Span) -> str | None:
    return call.charges[0][0]


def _cache_key(call: Span) -> tuple[str, str]:
    above = call.parent
    while above and above.kind not in ("turn", "tool_call"):
        above = above.parent
    return (above and (above.turn_name or above.tool)) or "(outside any turn)", _model(call) or "(unknown model)"
