"""Adds up what one test spends, in any thread or task."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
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
    """A listener that counts one test's model calls, charges and tools, from its creation until it is closed."""

    def __init__(self) -> None:
        self.unseen_hosts: set[str] = set()  # The test has reached these by a way that we do not read.
        self._entries: list[Entry] = []
        self._tool_names: list[str] = []  # There is an item for each run of a tool.
        # Earlier tests' work is known by identity and not by its start time, as a test may have frozen the clock.
        self._earlier_operations = set(state.open_operations.copy())
        self._pause_depth = 0
        LISTENERS.append(self)

    def close(self) -> None:
        """Stop counting."""
        LISTENERS.remove(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing inside a `with` block."""
        self._pause_depth += 1
        try:
            yield
        finally:
            self._pause_depth -= 1

    def on_entry(self, operation: Operation, entry: Entry) -> None:
        if self._should_count(operation):
            self._entries.append(entry)

    def on_tool(self, operation: Operation, name: str) -> None:
        if self._should_count(operation):
            self._tool_names.append(name)

    def on_unseen(self, host: str) -> None:
        if not self._pause_depth:
            self.unseen_hosts.add(host)

    def _should_count(self, operation: Operation) -> bool:
        """Return whether an operation is this test's own work."""
        if self._pause_depth:
            return False

        if operation in self._earlier_operations:  # An earlier test has left it open, as can happen with a stream.
            return False

        # An earlier test can also leave an inferred loop open, whose tools are counted only when the loop is given up.
        turn = operation.turn
        if operation.inferred and turn is not None and turn.inferred:
            return turn not in self._earlier_operations
        return True

    def spent(self) -> Spent:
        """Return what the test has spent so far."""
        deferred.drain()
        calls_in_flight = _calls_in_flight()
        # The copy is made first, so that a call that ends while its usage is being estimated does not count twice.
        entries = list(self._entries)

        # Without these, an abandoned stream would count only if the garbage collector had already ended it.
        for call in calls_in_flight:
            if self._should_count(call):
                entries.append(call.entry_so_far())

        total = Totals()
        by_model: defaultdict[str, Totals] = defaultdict(Totals)
        by_tool: defaultdict[str, Totals] = defaultdict(Totals)
        for entry in entries:
            entry = entry._replace(counted=entry.operation != CHARGE)  # In a baseline, an embedding is a model call.
            total.add(entry)
            if entry.tool:
                by_tool[entry.tool].add(entry)
            for model in _models_of(entry):
                charges = [charge for charge in entry.charges if charge.model == model]
                by_model[model].add(entry, charges)

        for name in self._tool_names:
            total.tool_calls += 1
            by_tool[name].tool_calls += 1
        return Spent(total=_figures(total), models=_figures_by_name(by_model), tools=_figures_by_name(by_tool))


def _calls_in_flight() -> list[ModelCall]:
    calls = []
    with LOCK:
        for operation in list(state.open_operations):
            if isinstance(operation, ModelCall) and operation.in_flight:
                calls.append(operation)
    return calls


def _models_of(entry: Entry) -> set[str]:
    if entry.charges:
        return {charge.model for charge in entry.charges}
    return {entry.model or "unknown"}


def _figures_by_name(totals_by_name: Mapping[str, Totals]) -> dict[str, Figures]:
    return {name: _figures(totals_by_name[name]) for name in sorted(totals_by_name)}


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
