"""Joins the parts of a run that pauses for approval, and is resumed later in this process or another.

Nothing travels with the run. The framework gives the pause an id, such as that of its checkpoint. Both parts have that
id on their spans, and the store keeps what the first has used of its budgets per turn under it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .._budgets.documents import DocumentRequest, is_found
from .._budgets.turn_counters import TurnCounter
from .._core import handoffs as documents
from .._core.budget import Amounts
from .._support import LOCK
from .handoff_owners import patience_s
from .turn import Turn

TTL_S = 30 * 86400
"""How long a paused run keeps its budgets. An approval can take days."""

_VERSION = 1
_FIELD = "budgets"


@dataclass(frozen=True)
class _SavedCounter:
    """What one budget per turn had used at the pause."""

    key: str  # the counter's own, which tells whether the run is resumed inside the same outer turn
    used: Amounts
    alerted: list[str]


def save_budgets(turn: Turn, pause_id: str) -> None:
    """Keep what a turn that has paused has used of its budgets per turn, and wait until the store has it."""
    counters = _counters_of(turn)
    if not counters:
        return

    saved = {}
    with LOCK:
        for name, counter in counters.items():
            saved[name] = _SavedCounter(counter.store_key, counter.used, sorted(counter.alerted))
    fields = {_FIELD: documents.encode(saved)}
    request = DocumentRequest(_document_id(pause_id), fields, ttl_s=TTL_S, creates=True, lasts=True)
    turn.runtime.store.use_document(request).wait(patience_s())


def restore_budgets(turn: Turn, pause_ids: Sequence[str]) -> None:
    """Have a turn's budgets go on from the first of these pauses that the store knows. This waits for the store."""
    counters = _counters_of(turn)
    if not counters:
        return

    for pause_id in pause_ids:
        answer = turn.runtime.store.use_document(DocumentRequest(_document_id(pause_id), wanted=[_FIELD], lasts=True))
        answer.wait(patience_s())
        if is_found(answer.result):
            for name, saved in documents.decode(answer.result[_FIELD], dict[str, _SavedCounter]).items():
                if name in counters:
                    counters[name].go_on_from(saved.key, saved.used, saved.alerted)
            return


def _counters_of(turn: Turn) -> dict[str, TurnCounter]:
    """Return the counter of each budget per turn, by its name and its place among those of that name."""
    counters = {}
    seen: Counter[str | None] = Counter()
    for applied in turn.budgets:
        if applied.own_counter is not None:
            name = applied.budget.name
            seen[name] += 1
            counters[f"{seen[name]} {name}"] = applied.own_counter
    return counters


def _document_id(pause_id: str) -> str:
    return f"pause:{_VERSION}:{pause_id}"
