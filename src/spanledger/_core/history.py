"""What the process has learnt from earlier calls: how long replies are, and which names have a price."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from .._support import LOCK, drop
from .budget import Amounts

MAX_AVERAGES, MAX_MODELS = 10_000, 1024
LATELY_S = 3600
_WEIGHT = 0.25  # of the newest reply in an average


class ReplyLengths:
    """Moving averages of the output of calls that have no small cap, for each model and for each payer of it."""

    def __init__(self) -> None:
        self._averages: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()  # each with when it last moved

    def usual(self, model: str | None, payer: Hashable) -> int | None:
        """Return this payer's average, or everyone's if it is new. `None` if there has been no such call lately."""
        return round(self._lately((model, payer)) or self._lately(model)) or None

    def learn(self, model: str | None, payer: Hashable, output: int) -> None:
        with LOCK:
            for name in ((model, payer), model):
                before = self._lately(name) or output
                self._averages[name] = before + (output - before) * _WEIGHT, time.monotonic()
                self._averages.move_to_end(name)
            while len(self._averages) > MAX_AVERAGES:
                self._averages.popitem(last=False)

    def _lately(self, name: Hashable) -> float:
        average, at = self._averages.get(name, (0, 0))
        return average if time.monotonic() - at < LATELY_S else 0


class PriceFinding(NamedTuple):
    """What a call to a model that the price list lacks was billed. Its reply named a known model, or stated a cost."""

    cost: int  # in nanodollars
    tokens: int  # 0 if the cost could not be told

    @property
    def is_priced(self) -> bool:
        return self.tokens > 0

    def priced(self, amounts: Amounts) -> Amounts:
        """Return the amounts with a cost, at this call's average for a token."""
        return amounts._replace(cost_usd=max(1, amounts.tokens * self.cost // self.tokens))


UNCOUNTABLE = PriceFinding(0, 0)


class PriceTrials:
    """The latest finding for each name that the price list lacks. The store has the first, so forgetting is safe."""

    def __init__(self) -> None:
        self._findings: OrderedDict[str, PriceFinding] = OrderedDict()

    def find(self, name: str) -> PriceFinding | None:
        return self._findings.get(name)

    def learn(self, name: str, finding: PriceFinding) -> None:
        with LOCK:
            self._findings[name] = finding if finding.is_priced else UNCOUNTABLE
            if len(self._findings) > MAX_MODELS:
                drop("price_trials")
                self._findings.popitem(last=False)
