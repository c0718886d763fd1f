"""Defines what a caller and its callees tell each other through the store, when work is handed to another process.

Each hand-off is one document. The caller writes its `Terms`. Each piece of a callee's work then adds a `CalleeState`,
and the entries of its calls.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from .ledger import Entry, Gap, Sums
from .outcome import Ending

VERSION = 1
"""The version of the document. It is part of the document's id, so a release never reads one of another version."""
TTL_S = 86400
"""How long a document is kept after its last write. A job that is queued for longer runs on its own account."""

TERMS = "terms"
"""The name of the field that holds the `Terms`."""
_STATE_PREFIX = "state "

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class BudgetTerms:
    """One budget that applies to the work, as `AppliedBudget` describes it."""

    variants: list[dict[str, Any]]  # the arguments of each `Budget`
    candidates: list[int]  # indexes into `variants`
    key: str | None
    counter: str | None  # for a budget per turn, the key of its counter in the store
    owner_depth: int
    enforced: bool


@dataclass(frozen=True, kw_only=True)
class CallTerms:
    """A model call that the caller counts itself, and sends to a gateway."""

    operation: str
    offers_tools: bool
    held: dict[str, dict[str, int]]  # for each counter that the call draws on, the limits at which it would be refused
    reserved: list[int]  # the `Amounts` that it has reserved on each of those counters


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Whose work is handed off, and under which budgets."""

    keys: dict[str, Any]
    labels: dict[str, Any]
    budgets: list[BudgetTerms] = field(default_factory=list)
    # These three describe the operation that hands the work off. The depth is -1 if there is none.
    depth: int = -1
    path: str = "1"
    tool: str | None = None
    call: CallTerms | None = None  # set while the operation is a model call that has not ended


@dataclass(frozen=True, kw_only=True)
class CalleeState:
    """All that a callee has done so far for one ticket. Each write replaces the last, so none can count twice."""

    serial: int  # that of the ticket
    sequence: int = 0  # grows with each write
    is_running: bool = True
    sums: Sums = field(default_factory=dict)
    by_model: dict[str, Sums] = field(default_factory=dict)
    entries: int = 0  # how many entries it has had, of which only the first ones are written
    refusals: list[tuple[int, Ending]] = field(default_factory=list)  # each with the depth of its budget's owner
    exhausted: bool = False
    faulted: bool = False
    unseen_hosts: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    runs: tuple[str, ...] = ()  # the runs whose `--total` the callee draws on by itself
    awaited: tuple[int, ...] = ()  # the serials of the jobs that it has queued for the same caller, and waited for
    relayed: Entry | None = None  # the call that stands for the caller's own, and so is in none of the figures above


def document_id(token: str) -> str:
    return f"handoff:{VERSION}:{token}"


def state_field(visit: str) -> str:
    """Return the name of the field that holds the `CalleeState` of a visit."""
    return _STATE_PREFIX + visit


def entry_field(visit: str, number: int) -> str:
    """Return the name of the field that holds one of a visit's entries, which are numbered from 0."""
    return f"entry {visit} {number}"


def visits_in(fields: Mapping[str, str]) -> list[str]:
    """Return the id of each visit that has written its state."""
    return [name.removeprefix(_STATE_PREFIX) for name in fields if name.startswith(_STATE_PREFIX)]


def encode(value: object) -> str:
    """Return a value as JSON. It is ASCII, so that a store can hold even text that is not valid UTF-8."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=str), separators=(",", ":"))


def decode(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
