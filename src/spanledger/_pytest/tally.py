"""Adds up what one test spends, in any thread or task."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.facts import PICO
from .._core.ledger import CHARGE, Entry, Totals
from .._operations import state
from .._operations.listeners import LISTENERS, Listener
from .._operations.model_call import ModelCall
from .._operations.operation import Operation
from .._support import LOCK, deferred
from .baseline import Figures, Spent


class Tally(Listener):
    """Counts the work that begins while it is open, and not paused."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._tools: list[str] = []
        self._earlier = set(state.open_operations.copy())  # By identity, as a test may have frozen the clock.
        self._pauses = 0
        LISTENERS.append(self)

    def close(self) -> None:
        LISTENERS.remove(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def on_entry(self, operation: Operation, entry: Entry) -> None:
        if self._counts(operation):
            self._entries.append(entry)

    def on_tool(self, operation: Operation, name: str) -> None:
        if self._counts(operation):
            self._tools.append(name)

    def _counts(self, operation: Operation) -> bool:
        """An earlier test can leave a stream open, or a loop whose tools are counted only when it is given up."""
        turn = operation.turn
        left_over = operation.inferred and turn is not None and turn.inferred and turn in self._earlier
        return not (self._pauses or operation in self._earlier or left_over)

    def spent(self) -> Spent:
        """A stream that is still open counts as far as it has come, so that the garbage collector has no say."""
        deferred.drain()
        with LOCK:
            running = [work for work in [*state.open_operations] if isinstance(work, ModelCall) and work.in_flight]
        total, models, tools = Totals(), defaultdict[str, Totals](Totals), defaultdict[str, Totals](Totals)
        for entry in [*self._entries, *(call.entry_so_far() for call in running if self._counts(call))]:
            entry = entry._replace(counted=entry.operation != CHARGE)  # Here an embedding is a call too.
            total.add(entry)
            if entry.tool:
                tools[entry.tool].add(entry)
            for model in {charge.model for charge in entry.charges} or {entry.model or "unknown"}:
                models[model].add(entry, [charge for charge in entry.charges if charge.model == model])
        for name in self._tools:
            total.tool_calls += 1
            tools[name].tool_calls += 1
        return Spent(total=_figures(total), models=_each(models), tools=_each(tools))


def _each(parts: dict[str, Totals]) -> dict[str, Figures]:
    return {name: _figures(parts[name]) for name in sorted(parts)}


def _figures(totals: Totals) -> Figures:
    figures = {
        "model_calls": totals.model_calls,
        "tool_calls": totals.tool_calls,
        "input_tokens": totals.input,
        "output_tokens": totals.output,
        "estimated_tokens": totals.estimated_tokens,
        "cost_usd": (totals.cost or 0) / PICO,
        "unpriced_calls": totals.unpriced_calls,
    }
    return {name: amount for name, amount in figures.items() if amount}
