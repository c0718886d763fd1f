"""What the process has learnt from earlier calls: how long replies are, and which names have a price."""

import time
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol

from .._support import LOCK, drop

MAX_AVERAGES, MAX_MODELS = 10_000, 1024
LATELY_S = 3600
_WEIGHT = 0.25  # of the newest reply in an average


class ReplyLengths:
    """Moving averages of the output of calls that have no cap, for each model and for each payer of it."""

    def __init__(self) -> None:
        self._averages: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()  # each with when it last moved

    def usual(self, model: str | None, payer: Hashable) -> int:
        """For a payer that is new, everyone's. 0 if there has been no such call lately."""
        return round(self._lately((model, payer)) or self._lately(model))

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


class _Call(Protocol):
    open: bool


class PriceTrials:
    """Names that the price list lacks. Each gets one call, as its reply may name a known model or state its cost."""

    def __init__(self) -> None:
        self._priced: dict[Hashable, bool] = {}
        self._on_trial: weakref.WeakValueDictionary[Hashable, _Call] = weakref.WeakValueDictionary()

    def allows(self, name: Hashable, call: _Call) -> bool:
        with LOCK:
            if name in self._priced:
                return self._priced[name]
            if len(self._priced) >= MAX_MODELS:
                drop("price_trials")
                return False
            if (running := self._on_trial.get(name)) and running.open and running is not call:
                return False
            self._on_trial[name] = call
            return True

    def learn(self, name: Hashable, *, priced: bool) -> None:
        self._priced[name] = priced
