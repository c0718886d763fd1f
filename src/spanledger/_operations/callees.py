"""Adds what other processes have reported for one hand-off to the caller's totals and outcome."""

from .._budgets.documents import Fields
from .._core import handoffs as documents
from .._core.handoffs import CalleeState
from .._core.ledger import CalleeSpend, Entry, Gap, change_in
from .gateway_calls import GatewayCalls
from .node import note_fault
from .operation import Operation

_NOT_HEARD_FROM = CalleeState(serial=0, sequence=-1)


class Callees:
    """What the callees of one hand-off have reported so far. The caller of each method holds the process lock."""

    def __init__(self, operation: Operation, gateway_calls: GatewayCalls | None) -> None:
        """`gateway_calls` is given if the operation is a model call."""
        self._operation = operation
        self._gateway_calls = gateway_calls
        self._texts: dict[str, str] = {}  # each visit's latest state as the store has it
        self._states: dict[str, CalleeState] = {}
        self._numbers: dict[tuple[str, str], int] = {}  # our own number for each child that a visit has begun

    def serials(self) -> set[int]:
        """Return the serials of the tickets that a callee has acknowledged."""
        return {state.serial for state in self._states.values()}

    def running(self) -> set[int]:
        """Return the serials of the tickets on which a callee is still at work, as far as we know."""
        return {state.serial for state in self._states.values() if state.is_running}

    def with_awaited(self, serials: set[int]) -> set[int]:
        """Return these serials, and those of the jobs that their callees have waited for, at any depth."""
        found = set(serials)
        while True:
            awaited = {serial for state in self._states.values() if state.serial in found for serial in state.awaited}
            if awaited <= found:
                return found
            found |= awaited

    def gaps(self, serials: set[int] | None = None) -> set[Gap]:
        """Return why the callees' own totals are incomplete.

        If `serials` is given, the callee of any other ticket matters only while it has a call in flight.
        """
        gaps: set[Gap] = set()
        for state in self._states.values():
            if serials is not None and state.serial not in serials:
                if state.sums.get("in_flight"):
                    gaps.add("still_running")
                continue
            gaps.update(state.gaps)
            if state.is_running:
                gaps.add("still_running")
        if self._gateway_calls and self._gateway_calls.is_unmatched:
            gaps.add("unmatched_usage")
        return gaps

    def update(self, fields: Fields) -> list[tuple[CalleeState, CalleeSpend]]:
        """Take in whatever is new in the hand-off's document. Return each new state, with the spend that it adds."""
        news = []
        for visit in documents.visits_in(fields):
            text = fields[documents.state_field(visit)]
            if text == self._texts.get(visit):
                continue

            before = self._states.get(visit, _NOT_HEARD_FROM)
            state = documents.decode(text, CalleeState)
            if state.sequence > before.sequence:  # Another thread may have collected a later answer first.
                self._texts[visit] = text
                self._states[visit] = state
                spend = self._spend_since(before, state, visit, fields)
                self._apply(state, spend)
                news.append((state, spend))
                if self._gateway_calls:
                    self._gateway_calls.note(visit, state, spend.entries)
        return news

    def _spend_since(self, before: CalleeState, state: CalleeState, visit: str, fields: Fields) -> CalleeSpend:
        entries = []
        for number in range(before.entries, state.entries):
            text = fields.get(documents.entry_field(visit, number))
            if text is not None:
                entries.append(self._renumbered(documents.decode(text, Entry), visit))

        by_model = {model: change_in(before.by_model.get(model, {}), sums) for model, sums in state.by_model.items()}
        dropped_events = state.entries - before.entries - len(entries)
        return CalleeSpend(change_in(before.sums, state.sums), by_model, entries, dropped_events)

    def _renumbered(self, entry: Entry, visit: str) -> Entry:
        """Give an entry a path of its own. Every callee numbers its children from 1, below the same operation."""
        operation = self._operation
        child, dot, rest = entry.path.removeprefix(f"{operation.path}.").partition(".")
        if (visit, child) not in self._numbers:
            self._numbers[visit, child] = operation.next_number()
        return entry._replace(path=f"{operation.path}.{self._numbers[visit, child]}{dot}{rest}")

    def _apply(self, state: CalleeState, spend: CalleeSpend) -> None:
        operation = self._operation
        nodes = [node for node in (operation, *operation.ancestors) if node.open]
        for node in nodes:
            node.totals.add_callee_spend(spend)
            if state.unseen_hosts:
                node.totals.add_unseen_hosts(state.unseen_hosts)
            node.changed()

        if state.faulted:
            note_fault(nodes, decides=False)
        if state.exhausted:
            operation.mark_exhausted()
        for node in nodes:
            if isinstance(node, Operation):
                for depth, ending in state.refusals:
                    node.note_refusal_elsewhere(depth, ending)
