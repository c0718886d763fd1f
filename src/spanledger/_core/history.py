"""Remembers what the process has learnt from earlier calls: the sizes of prompts and replies, and prices."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from .._support import LOCK, count_dropped
from .budget import Amounts
from .facts import Request, Usage
from .prompts import PromptSize

MAX_AVERAGES = 10_000
MAX_MODELS = 1024
MAX_PROMPTS = 1024
MAX_AGE_S = 3600  # An average is forgotten after this many seconds with no reply.
_NEWEST_WEIGHT = 0.25  # the weight of the newest reply in an average


class ReplyLengths:
    """Moving averages of the output tokens of calls that have no small cap.

    There is an average for each model, and one for each payer of that model, such as a tenant.
    """

    def __init__(self) -> None:
        # Each value is an average and the time of its last update. The least recently updated comes first.
        self._averages: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def usual(self, model: str | None, payer: Hashable) -> int | None:
        """Return the payer's average for a model, or everyone's for a new payer, or None if neither is recent."""
        average = self._recent_average((model, payer))
        if not average:
            average = self._recent_average(model)
        return round(average) or None

    def learn(self, model: str | None, payer: Hashable, output: int) -> None:
        """Move the payer's and the model's averages towards a reply of `output` tokens."""
        with LOCK:
            for key in ((model, payer), model):
                previous = self._recent_average(key) or output
                average = previous + (output - previous) * _NEWEST_WEIGHT
                self._averages[key] = (average, time.monotonic())
                self._averages.move_to_end(key)

            while len(self._averages) > MAX_AVERAGES:
                self._averages.popitem(last=False)

    def _recent_average(self, key: Hashable) -> float:
        """Return the average under `key`, or 0 if there is none or it is too old."""
        average, updated_at = self._averages.get(key, (0, 0))
        if time.monotonic() - updated_at < MAX_AGE_S:
            return average
        return 0


class PromptCounts:
    """The provider's own count of input tokens for each of the latest prompts, for when one is sent again.

    A turn's first call has no earlier one to go by, and a batch job or an evaluation begins many turns alike.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[Hashable, int] = OrderedDict()

    def find(self, request: Request, prompt: PromptSize) -> int | None:
        return self._counts.get(_prompt_key(request, prompt))

    def learn(self, request: Request, prompt: PromptSize, usage: Usage) -> None:
        """Remember a prompt's count, unless it includes input that the prompt alone does not decide."""
        if request.continues or prompt.media or usage.has_other_units:
            return
        with LOCK:
            self._counts[_prompt_key(request, prompt)] = usage.input
            if len(self._counts) > MAX_PROMPTS:
                self._counts.popitem(last=False)


def _prompt_key(request: Request, prompt: PromptSize) -> Hashable:
    return request.model, request.continues, prompt.size, prompt.digest


class PriceFinding(NamedTuple):
    """What one call cost, for a model that the price list lacks.

    Such a call has a cost if its reply named a known model or stated a cost.
    """

    cost: int  # in nanodollars
    tokens: int  # 0 if the cost is unknown

    @property
    def is_priced(self) -> bool:
        return self.tokens > 0

    def priced(self, amounts: Amounts) -> Amounts:
        """Return `amounts` with a cost, which is worked out from this call's average cost per token."""
        cost = amounts.tokens * self.cost // self.tokens
        return amounts._replace(cost_usd=max(1, cost))


UNCOUNTABLE = PriceFinding(cost=0, tokens=0)


class PriceTrials:
    """The latest `PriceFinding` for each model name that the price list lacks.

    The store keeps each name's first finding, so it is safe to forget one here.
    """

    def __init__(self) -> None:
        self._findings: OrderedDict[str, PriceFinding] = OrderedDict()

    def find(self, name: str) -> PriceFinding | None:
        return self._findings.get(name)

    def learn(self, name: str, finding: PriceFinding) -> None:
        with LOCK:
            self._findings[name] = finding if finding.is_priced else UNCOUNTABLE
            if len(self._findings) > MAX_MODELS:
                count_dropped("price_trials")
                self._findings.popitem(last=False)
