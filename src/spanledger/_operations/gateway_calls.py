"""The client's side of a model call that goes through one of the app's own gateways. `relayed_call.py` has the other.

The client's call counts in place of the first call that the gateway makes for it, which is the relayed call. The
gateway's further calls, such as a guardrail's or an agent's, count as those of any callee do. The reply's usage may be
that of any of these calls, or their sum. So the client's call takes the relayed call's usage, and each counts once.
"""

from collections.abc import Iterable, Sequence

from .._core.facts import TEXT_OPERATIONS, Usage
from .._core.handoffs import CalleeState
from .._core.ledger import Charge, Entry

_Tokens = tuple[int, int]  # input and output


class GatewayCalls:
    """What gateways have reported of the calls that they made for one call. The caller holds the process lock."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self._states: dict[str, CalleeState] = {}  # by visit, of which each attempt has one
        self._further: list[_Tokens] = []  # of each further call whose usage the reply could repeat
        self._final: Entry | None = None

    def note(self, visit: str, state: CalleeState, new_entries: Iterable[Entry]) -> None:
        """Take in a gateway's latest state, and the entries of its further calls since the last one."""
        self._states[visit] = state
        for entry in new_entries:
            if entry.charges and are_alike(entry.operation, self._operation):
                self._further.append(_tokens_of([entry]))

    def reconcile(self, own: Entry) -> Entry:
        """Return the entry that the client's call ends with. `own` is the one that the reply alone would give it."""
        relayed = self._relayed()
        entry = own
        if relayed and (self._further or not _is_as_good(own, relayed)):
            entry = own._replace(
                source="estimated" if any(each.source == "estimated" for each in relayed) else relayed[0].source,
                charges=[charge for each in relayed for charge in each.charges],
                model=relayed[0].model,
            )

        is_doubtful = any(each.uncertain for each in relayed) or not self._explains(own, relayed)
        self._final = entry._replace(uncertain=own.uncertain or is_doubtful)
        return self._final

    @property
    def is_unmatched(self) -> bool:
        """Whether what has been reported since the client's call ended shows that it has the wrong usage."""
        final = self._final
        if final is None or final.uncertain or final.source == "estimated":
            return False
        relayed = self._relayed()
        if relayed:
            return _tokens_of(relayed) != _tokens_of([final]) or any(each.source != final.source for each in relayed)
        return not self._explains(final, relayed)

    def _relayed(self) -> list[Entry]:
        return [state.relayed for state in self._states.values() if state.relayed is not None]

    def _explains(self, own: Entry, relayed: Sequence[Entry]) -> bool:
        """Return whether the reply's usage is known to be counted once, as far as the gateways have reported."""
        is_running = any(state.is_running for state in self._states.values())
        if own.source != "provider" or (is_running and not relayed):
            return True
        if not relayed:  # The gateway's cache has answered, or else the reply may repeat a further call.
            return not self._further

        each_call = [*(_tokens_of([entry]) for entry in relayed), *self._further]
        all_calls = sum(given for given, _ in each_call), sum(written for _, written in each_call)
        # A stream can end before the gateway has reported its call, which then counts as a further one.
        return is_running or _tokens_of([own]) in (*each_call, all_calls)


def are_alike(operation: str, other: str) -> bool:
    """Return whether a gateway could answer a call of one operation with a call of the other."""
    return operation == other or (operation in TEXT_OPERATIONS and other in TEXT_OPERATIONS)


def _is_as_good(own: Entry, relayed: Sequence[Entry]) -> bool:
    """Return whether the client's entry says all that the relayed calls' do. It then keeps the client's own prices."""
    if _tokens_of([own]) != _tokens_of(relayed) or any(entry.source != own.source for entry in relayed):
        return False

    theirs = [charge for entry in relayed for charge in entry.charges]
    if any(charge.cost is None for charge in theirs):
        return True
    has_prices = all(charge.cost is not None for charge in own.charges)
    return has_prices and _usage_by_model(own.charges) == _usage_by_model(theirs)


def _tokens_of(entries: Sequence[Entry]) -> _Tokens:
    usages = [charge.usage for entry in entries for charge in entry.charges]
    return sum(usage.input for usage in usages), sum(usage.output for usage in usages)


def _usage_by_model(charges: Sequence[Charge]) -> list[tuple[str, Usage]]:
    return [(charge.model, charge.usage) for charge in charges]
