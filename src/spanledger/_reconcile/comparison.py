"""Compares the traced calls with a provider's statement, for each day and model."""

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
from .._report.spend import Spend, SpendSum
from .._report.wording import UNKNOWN_MODEL
from .bill import PROVIDER_NAMES, BilledLine, model_key
from .statement import BillingStatement

ALL_MODELS = "(all models)"
NO_MODEL = "(fees and other items)"

_API_HOSTS = {"openai": "api.openai.com", "anthropic": "api.anthropic.com"}
_OPERATIONS_IN_USAGE_EXPORTS = (*TEXT_OPERATIONS, BATCH, OTHER, None)
_MIN_ROUNDING = PICO // 10**6  # Costs that went through floating point are no finer than this.


class ComparedFigure(NamedTuple):
    """One figure of a row, which is a count of tokens or a cost, as it was billed and as it was traced."""

    billed: int
    traced: int  # including estimates
    explained: int  # the part of the gap that our estimates and flags can account for
    agrees: bool

    @property
    def gap(self) -> int:
        return self.billed - self.traced


class ComparedRow(NamedTuple):
    """The result of the comparison for one day and model."""

    day: Period
    model: str
    figures: dict[str, ComparedFigure]  # by the names that the figures have in a report's JSON
    traced: Spend

    @property
    def agrees(self) -> bool:
        return all(figure.agrees for figure in self.figures.values())


class _Uncertainty(NamedTuple):
    """The range by which a billed figure may differ from the traced one, given the calls that are not exact.

    An estimate can be off by its own size in either direction, and an uncertain call can have been billed twice.
    """

    less: int  # The bill may be lower by up to so much.
    more: int  # The bill may be higher by up to so much.
    unbounded: bool  # Some usage or price is unknown. That explains any higher bill, but does not make it agree.

    def compare(self, *, billed: int, traced: int, allowance: float) -> ComparedFigure:
        """Compare two figures. They agree if the part of their gap outside this range is within `allowance`."""
        gap = billed - traced
        gap_within_range = max(min(gap, self.more), -self.less)
        agrees = abs(gap - gap_within_range) <= allowance

        explained = gap_within_range
        if self.unbounded and gap > 0:
            explained = gap
        return ComparedFigure(billed, traced, explained, agrees)


@dataclass
class _RowTotals:
    """The billed lines and the traced spend of one day and model, from which a `ComparedRow` is made."""

    lines: list[BilledLine] = field(default_factory=list)
    traced: SpendSum = field(default_factory=SpendSum)
    estimated: SpendSum = field(default_factory=SpendSum)  # the part of `traced` that is an estimate
    uncertain: SpendSum = field(default_factory=SpendSum)  # the part whose earlier attempt may have been billed too
    has_fees: bool = False
    moved_cost: int = 0  # traced cost that the export shows in another row; negative in the row that receives it

    @property
    def billed_cost(self) -> int:
        return sum(line.cost for line in self.lines)

    def add_traced(self, spend: Spend, has_fees: bool) -> None:
        self.traced.add(spend)
        self.has_fees |= has_fees
        if spend.estimated_calls:
            self.estimated.add(spend)
        if spend.uncertain_calls:
            self.uncertain.add(spend)

    def compare_cost(self, tolerance: float, min_rounding: int) -> ComparedFigure:
        traced = self.traced.value
        estimated_cost = self.estimated.value.cost
        uncertainty = _Uncertainty(
            less=estimated_cost,
            more=estimated_cost + self.uncertain.value.cost,
            unbounded=_has_unknown_usage(traced) or traced.unpriced_calls > 0,
        )

        billed = self.billed_cost
        rounding = sum(line.rounding for line in self.lines)
        allowance = tolerance * abs(billed) + max(rounding, min_rounding)
        return uncertainty.compare(billed=billed, traced=traced.cost - self.moved_cost, allowance=allowance)

    def compare_tokens(self, tolerance: float) -> dict[str, ComparedFigure]:
        traced = self.traced.value
        estimated = self.estimated.value
        uncertain = self.uncertain.value
        unbounded = _has_unknown_usage(traced)

        def compare(*, billed_tokens: int, traced_tokens: int, less: int, more: int) -> ComparedFigure:
            uncertainty = _Uncertainty(less, more, unbounded)
            return uncertainty.compare(billed=billed_tokens, traced=traced_tokens, allowance=tolerance * billed_tokens)

        figures = {
            "input_tokens": compare(
                billed_tokens=sum(line.input_tokens for line in self.lines),
                traced_tokens=traced.all_input,
                less=estimated.all_input,
                more=estimated.all_input + uncertain.all_input,
            ),
            "output_tokens": compare(
                billed_tokens=sum(line.output_tokens for line in self.lines),
                traced_tokens=traced.all_output,
                less=estimated.all_output,
                more=estimated.all_output + uncertain.all_output,
            ),
        }
        if not self.lines or any(line.cached_tokens is not None for line in self.lines):
            # An estimate does not say how much of its input was cached, so all of it may have been.
            figures["cache_read_tokens"] = compare(
                billed_tokens=sum(line.cached_tokens or 0 for line in self.lines),
                traced_tokens=traced.cache_read_tokens,
                less=0,
                more=estimated.all_input + uncertain.all_input,
            )
        return figures

    def model_name(self, key: str) -> str:
        """Return the export's own name for the model if it uses only one, or else the model's `key`."""
        exported_names = {line.model for line in self.lines}
        if len(exported_names) == 1:
            return exported_names.pop() or key
        return key


def _has_unknown_usage(spend: Spend) -> bool:
    return bool(spend.unmetered_calls or spend.unknown_usage_calls)


class Comparison:
    """The comparison of one statement with the traces. Add every traced call, and then ask for the rows."""

    def __init__(self, statement: BillingStatement) -> None:
        self.statement = statement
        self.uncovered = 0  # the number of this provider's calls at times that the statement does not cover
        self._totals: defaultdict[tuple[Period, str], _RowTotals] = defaultdict(_RowTotals)  # by day and model key
        self._by_model = bool(statement.model_keys) or not statement.lines

    def add(self, call: Span) -> bool:
        """Add the charges of a call that the statement should count, and return whether the call has any."""
        belongs = False
        for model, spend in call.charges:
            may_have_been_billed = spend.tokens or spend.cost or not spend.exact
            if not may_have_been_billed or spend.app_charges or not self._should_count(call, model or ""):
                continue

            belongs = True
            if self.statement.covers(call.start):
                self._totals_for(call.start, model or UNKNOWN_MODEL).add_traced(spend, call.has_units)
            else:
                self.uncovered += 1
        return belongs

    def common_period(self, traced: Period) -> Period | None:
        """Return the time that both sides cover, widened to whole buckets of the statement, or None if there is none.

        `traced` is the time for which the traces should have every call.
        """
        if traced.start >= traced.end:
            return None
        shared = [period for period in self.statement.periods if period.overlaps(traced)]
        if not shared:
            return None

        covered = Period(shared[0].start, shared[-1].end)
        first_bucket = self.statement.bucket_at(max(traced.start, covered.start))
        last_bucket = self.statement.bucket_at(min(traced.end, covered.end) - 1)
        return Period(max(first_bucket.start, covered.start), min(last_bucket.end, covered.end))

    def rows(self, common: Period, tolerance: float) -> list[ComparedRow]:
        """Return a row for each day and model, in that order. Call this once, after the last call has been added."""
        for line in self.statement.lines:
            if line.period.overlaps(common):
                self._totals_for(line.period.start, line.model).lines.append(line)
        self._move_fees()

        rows = []
        for day, key in sorted(self._totals):
            totals = self._totals[day, key]
            figures = self._compare(totals, tolerance)
            rows.append(ComparedRow(day, totals.model_name(key), figures, totals.traced.value))
        return rows

    def _should_count(self, call: Span, model: str) -> bool:
        """Return whether the statement's provider bills a call's use of `model`, under the statement's measure."""
        provider = self.statement.provider
        is_in_statement = model_key(model) in self.statement.model_keys

        if call.host and is_model_host(call.host):
            if provider_at(call.host) != provider:
                return False
        else:
            # An unknown host may be a gateway to the provider, or a server of the user's own that speaks the same
            # protocol. Only the model tells them apart.
            if (call.provider or "").lower() not in PROVIDER_NAMES:
                return False
            if not is_in_statement and not _provider_sells(provider, model):
                return False

        is_embedding = call.operation == EMBEDDINGS or "embedding" in model
        if self.statement.measure == "cost":
            return True
        if self.statement.measure == "embeddings":
            return is_embedding
        return is_in_statement or (not is_embedding and call.operation in _OPERATIONS_IN_USAGE_EXPORTS)

    def _totals_for(self, at: int, model: str | None) -> _RowTotals:
        if not self._by_model:
            key = ALL_MODELS
        elif model:
            key = model_key(model)
        else:
            key = NO_MODEL
        return self._totals[self.statement.day_of(at), key]

    def _move_fees(self) -> None:
        """Move traced cost from each model's row to the day's row without a model, as far as that row has billed it.

        A trace has a tool's fee in the cost of the model's call, but an export can have it in a row with no model.
        """
        for (day, _), totals in self._totals.items():
            fees = self._totals.get((day, NO_MODEL))
            if not totals.has_fees or fees is None:
                continue

            excess = totals.traced.value.cost - totals.billed_cost
            unmatched_fees = fees.billed_cost + fees.moved_cost
            totals.moved_cost = max(min(excess, unmatched_fees), 0)
            fees.moved_cost -= totals.moved_cost

    def _compare(self, totals: _RowTotals, tolerance: float) -> dict[str, ComparedFigure]:
        if self.statement.measure == "cost":
            min_rounding = max(self.statement.max_rounding, _MIN_ROUNDING)
            return {"cost_usd": totals.compare_cost(tolerance, min_rounding)}
        return totals.compare_tokens(tolerance)


@lru_cache(maxsize=1024)
def _provider_sells(provider: str, model: str) -> bool:
    """Return whether the price list has a model under this provider."""
    host = _API_HOSTS[provider]
    endpoint = Endpoint(provider, f"https://{host}/", host)
    listing = price_list.find(endpoint, [model.lower(), model_key(model)], None, price_list.Served(), time.time())
    return listing is not None and listing.provider == provider
