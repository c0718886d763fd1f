"""What a model call is expected to cost before it is sent, and what it did cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._core import estimate
from .._core.budget import COST, NANO, Amounts
from .._core.estimate import Estimator
from .._core.facts import EMBEDDINGS, PICO, Reply, Request, Usage
from .._core.faults import contained, warn_once
from .._core.ledger import Charge, Entry
from .._core.prices import Prices
from .scopes import Scope

_PRICING, _ESTIMATING = contained("price a call"), contained("estimate usage")


class Meter:
    def __init__(self, request: Request, prices: Prices, estimator: Estimator | None) -> None:
        self._request, self._prices, self._estimator = request, prices, estimator
        self._size: float | None = None  # Measuring walks the history, so it waits until an estimate is needed.

    def expected(self) -> Amounts:
        """The metered part of a reservation. Nothing that will be billed is expected to be 0."""
        output = 0 if self._request.operation == EMBEDDINGS else max(1, self._memory.output_tokens(self._request))
        usage = Usage(self._input_tokens(), output)
        cost = self._charge(usage, Reply(tier=self._request.tier)).cost
        return (1 if cost is None else -(-cost * NANO // PICO), usage.input + output, usage.input, output)

    def reported(self, reply: Reply) -> list[Charge]:
        if self._size is not None and self._estimator is not None:
            self._estimator.learn(self._request, self._size, reply.usage[-1].input, reply.usage[-1].output)
        return [self._charge(usage, reply) for usage in reply.usage]

    def estimated(self, reply: Reply) -> list[Charge]:
        """Keeps whatever a stream reported before it stopped."""
        known, seen = reply.usage[-1] if reply.usage else Usage(), 0
        with _ESTIMATING:
            seen = estimate.output_tokens(reply)
        if self._request.max_output is not None:
            seen = min(seen, self._request.max_output * self._request.choices)
        usage = replace(known, input=known.input or self._input_tokens(), output=max(known.output, seen))
        return [self._charge(replace(usage, stated_cost=None), reply)]

    @property
    def _memory(self) -> Estimator:
        return self._estimator or Estimator()

    def _input_tokens(self) -> int:
        with _ESTIMATING:
            if self._size is None:
                self._size = estimate.prompt_size(self._request.prompt)
            return self._memory.input_tokens(self._request, self._size)
        return 1

    def _charge(self, usage: Usage, reply: Reply) -> Charge:
        request, model, cost = self._request, usage.model or reply.model, None
        with _PRICING:
            requested = request.model if model == reply.model else None
            cost = self._prices.cost(usage, request.endpoint, model, requested, reply.tier, reply.speed)
        return Charge(model or request.model or "unknown", usage, cost)


def spent(entry: Entry, scopes: Sequence[Scope]) -> Amounts:
    cost = input_tokens = output_tokens = 0
    for model, usage, price in entry.charges:
        input_tokens, output_tokens, cost = (
            input_tokens + usage.input,
            output_tokens + usage.output,
            cost + (price or 0),
        )
        if price is None and any(scope.budget._limits[0].dimension == COST for scope in scopes):
            warn_once(
                ("unpriced", model),
                "model %r has no price, so cost_usd limits do not count it. "
                "Give input_mtok and output_mtok under [prices.%r] in the file that SPANLEDGER_CONFIG names.",
                model,
                model,
            )
    nano = (cost * NANO + PICO // 2) // PICO
    return (nano, input_tokens + output_tokens, input_tokens, output_tokens, int(entry.counted), 0, 0)
