"""Sets the traced calls beside a statement, for each day and model."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from .._core import price_list
from .._core.facts import BATCH, EMBEDDINGS, OTHER, PICO, TEXT_OPERATIONS, Endpoint
from .._core.providers import is_model_host, provider_at
from .._report.period import Period
from .._report.span import Span
from .._report.spend import Spend, Sum
from .bill import PROVIDERS, Line, model_key
from .statement import Statement

ALL_MODELS, NO_MODEL = "(all models)", "(fees and other items)"

_HOSTS = {"openai": "api.openai.com", "anthropic": "api.anthropic.com"}
_LEAST_COST = PICO // 10**6  # Costs that went through floating point are no finer.


class Figure(NamedTuple):
    """One figure of a row, on both sides. A cost is in picodollars."""

    billed: int
    traced: int  # estimates included
    explained: int  # the part of the gap that our estimates and flags can account for
    agrees: bool

    @property
    def gap(self) -> int:
        return self.billed - self.traced


class Row(NamedTuple):
    """One day and model."""

    day: Period
    model: str
    figures: dict[str, Figure]  # by the names in a report's JSON
    traced: Spend

    @property
    def agrees(self) -> bool:
        return all(figure.agrees for figure in self.figures.values())


@dataclass
class _Sides:
    """What is known of one day and model."""

    lines: list[Line] = field(default_factory=list)
    traced: Sum = field(default_factory=Sum)
    estimated: Sum = field(default_factory=Sum)
    uncertain: Sum = field(default_factory=Sum)  # whose earlier attempt may have been billed as much again
    has_fees: bool = False
    moved: int = 0  # traced cost that the export shows in another row

    def cost(self, tolerance: float, least_rounding: int) -> Figure:
        traced, estimated = self.traced.value, self.estimated.value.cost
        billed, rounding = sum(line.cost for line in self.lines), sum(line.rounding for line in self.lines)
        doubt = _Doubt(estimated, estimated + self.uncertain.value.cost, _unread(traced) or traced.unpriced_calls > 0)
        return doubt.figure(billed, traced.cost - self.moved, tolerance * abs(billed) + max(rounding, least_rounding))

    def tokens(self, tolerance: float) -> dict[str, Figure]:
        traced, estimated, uncertain = self.traced.value, self.estimated.value, self.uncertain.value

        def figure(billed: int, ours: int, less: int, more: int) -> Figure:
            return _Doubt(less, more, _unread(traced)).figure(billed, ours, tolerance * billed)

        given, written = sum(line.input for line in self.lines), sum(line.output for line in self.lines)
        more_input, more_output = estimated.all_input + uncertain.all_input, estimated.all_output + uncertain.all_output
        figures = {
            "input_tokens": figure(given, traced.all_input, estimated.all_input, more_input),
            "output_tokens": figure(written, traced.all_output, estimated.all_output, more_output),
        }
        if not self.lines or any(line.cached is not None for line in self.lines):
            # An estimate does not say how much of its input was cached.
            cached = sum(line.cached or 0 for line in self.lines)
            figures["cache_read_tokens"] = figure(cached, traced.cache_read_tokens, 0, more_input)
        return figures


class _Doubt(NamedTuple):
    """How far our flags let the bill be from the traces.

    An estimate can be off by its own size, and an uncertain call billed twice. What is unknown has no bound, so it
    explains a gap and does not excuse it.
    """

    less: int
    more: int
    unknown: bool

    def figure(self, billed: int, traced: int, allowance: float) -> Figure:
        gap = billed - traced
        excused = max(min(gap, self.more), -self.less)
        return Figure(billed, traced, gap if self.unknown and gap > 0 else excused, abs(gap - excused) <= allowance)


def _unread(spend: Spend) -> bool:
    return bool(spend.unmetered_calls or spend.unknown_usage_calls)


class Comparison:
    """Collects the calls that belong in one statement."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.uncovered = 0  # calls of this provider, at a time that the export does not have
        self._sides: defaultdict[tuple[Period, str], _Sides] = defaultdict(_Sides)
        self._by_model = bool(statement.models) or not statement.lines

    def add(self, call: Span) -> bool:
        """Whether any of it is for this statement."""
        found = False
        for model, spend in call.charges:
            if (spend.tokens or spend.cost or not spend.exact) and not spend.app_charges and self._bills(call, model):
                found = True
                if self.statement.covers(call.start):
                    self._add(call, model or "(unknown model)", spend)
                else:
                    self.uncovered += 1
        return found

    def _bills(self, call: Span, model: str | None) -> bool:
        provider, measure = self.statement.provider, self.statement.measure
        exported = model_key(model or "") in self.statement.models
        if call.host and is_model_host(call.host):
            if provider_at(call.host) != provider:
                return False
        elif (call.provider or "").lower() not in PROVIDERS or not (exported or _sells(provider, model or "")):
            return False  # A gateway may lead to the provider, and a server of the user's own speaks its protocol too.
        embedding = call.operation == EMBEDDINGS or "embedding" in (model or "")
        if measure == "tokens":
            return exported or (not embedding and call.operation in (*TEXT_OPERATIONS, BATCH, OTHER, None))
        return embedding or measure == "cost"

    def _add(self, call: Span, model: str, spend: Spend) -> None:
        sides = self._at(call.start, model)
        sides.traced.add(spend)
        sides.has_fees |= call.has_units
        if spend.estimated_calls:
            sides.estimated.add(spend)
        if spend.uncertain_calls:
            sides.uncertain.add(spend)

    def _at(self, at: int, model: str | None) -> _Sides:
        key = ALL_MODELS if not self._by_model else model_key(model) if model else NO_MODEL
        return self._sides[self.statement.day_of(at), key]

    def common_period(self, traced: Period) -> Period | None:
        """Whole periods of the export. `traced` is the time for which the traces should have every call."""
        start, end = traced
        shared = [period for period in self.statement.periods if start < end and period.overlaps(Period(start, end))]
        if not shared:
            return None
        first = self.statement.bucket_at(max(start, shared[0].start))
        last = self.statement.bucket_at(min(end, shared[-1].end) - 1)
        return Period(max(first.start, shared[0].start), min(last.end, shared[-1].end))

    def rows(self, common: Period, tolerance: float) -> list[Row]:
        """Call it once, after the last call."""
        for line in self.statement.lines:
            if line.period.overlaps(common):
                self._at(line.period.start, line.model).lines.append(line)
        self._move_fees()
        return [
            Row(day, _name(key, sides), self._figures(sides, tolerance), sides.traced.value)
            for (day, key), sides in sorted(self._sides.items(), key=lambda item: item[0])
        ]

    def _move_fees(self) -> None:
        """A trace has a tool's fee in the cost of the model's call. An export can have it in a row with no model."""
        for (day, _), sides in self._sides.items():
            if sides.has_fees and (fees := self._sides.get((day, NO_MODEL))):
                excess = sides.traced.value.cost - sum(line.cost for line in sides.lines)
                sides.moved = max(min(excess, sum(line.cost for line in fees.lines) + fees.moved), 0)
                fees.moved -= sides.moved

    def _figures(self, sides: _Sides, tolerance: float) -> dict[str, Figure]:
        if self.statement.measure == "cost":
            return {"cost_usd": sides.cost(tolerance, max(self.statement.rounding, _LEAST_COST))}
        return sides.tokens(tolerance)


def _name(key: str, sides: _Sides) -> str:
    """The export's own name for the model, if it has only one."""
    exported = {line.model for line in sides.lines}
    return (exported.pop() or key) if len(exported) == 1 else key


@lru_cache(maxsize=1024)
def _sells(provider: str, model: str) -> bool:
    at = Endpoint(provider, f"https://{_HOSTS[provider]}/", _HOSTS[provider])
    listing = price_list.find(at, [model.lower(), model_key(model)], None, price_list.Served(), time.time())
    return listing is not None and listing.provider == provider
