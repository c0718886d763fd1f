"""The little that a report keeps of each span. Prompts and other attributes are dropped as they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from sys import intern
from typing import NamedTuple

from .._otel import names, third_party_spans
from .._otel.third_party_spans import ThirdPartyCall
from .spend import NOTHING, Charges, Spend, amount, app_charges, own_charges, third_party_charges

MISSING = "missing"  # The kind and the outcome of a stand-in for a parent that is not in the files.
_MAX_DIGITS = 10


class BudgetEvent(NamedTuple):
    """What a budget span says."""

    state: str | None
    name: str | None
    dimension: str | None
    action: str | None
    key: str | None
    used: float | None
    max: float | None


@dataclass(slots=True, eq=False)
class Span:
    """A span from a trace file, and later its place and totals in the tree."""

    trace_id: str
    span_id: int
    parent_id: int  # 0 for none
    name: str
    start: int
    end: int = 0
    number: int = 0  # its place among its siblings, on a tool call
    kind: str | None = None  # None on a span that is not ours
    outcome: str | None = None
    reason: str | None = None
    turn_name: str | None = None
    nested: bool = False  # It says that one of our spans is above it.
    stated_calls: int = 0  # A turn's own count, used only to notice that calls are missing.
    stated_models: str | None = None  # A turn's own figures by model, used only to price other instrumentors' calls.
    over_budget: bool = False
    faulted: bool = False  # A fault of spanledger's own may have left something out of the turn.
    response_id: str | None = None
    retrievable: bool = False  # Another process may have recorded the same response.
    requested: str | None = None  # the model that one of our calls asked for
    third_party: ThirdPartyCall | None = None
    service: str | None = None
    charges: Charges = ()
    budget: BudgetEvent | None = None
    value: str | None = None  # Of the attribute to group by. Once assembled: the nearest at or above it.
    resource_value: str | None = None

    # Set when the trace is assembled.
    parent: "Span | None" = None
    children: "Sequence[Span]" = ()
    turn: "Span | None" = None  # the outermost at or above it
    total: Spend = NOTHING
    size: int = 1  # spans at or below it
    alarm: int = 0  # how much the worst span at or below it needs to be seen

    @property
    def unfinished(self) -> bool:
        return self.outcome not in (None, "completed")

    @property
    def absent_calls(self) -> int:
        return max(self.stated_calls - self.total.model_calls, 0)

    def describe(self, attributes: Mapping[str, object], *, error: bool) -> None:
        """Takes what reports need from the span's attributes and status."""

        def word(name: str) -> str | None:
            value = attributes.get(name)
            return intern(value) if isinstance(value, str) and value else None

        self.kind = word(names.KIND)
        self.outcome = word(names.OUTCOME) or ("failed" if error and self.kind != "budget" else None)
        self.nested = bool(attributes.get(names.DEPTH))
        if self.unfinished:
            status = amount(attributes.get(names.HTTP_STATUS))
            self.reason = word(names.FAILURE_REASON) or word(names.ERROR_TYPE) or (f"HTTP {status}" if status else None)
        match self.kind:
            case "model_call":
                self.charges, self.requested = own_charges(attributes), word(names.REQUEST_MODEL)
                self.retrievable = attributes.get(names.USAGE_RETRIEVABLE) is True
            case "charge":
                self.charges = app_charges(attributes)
            case None:
                self.third_party = third_party_spans.read(attributes, failed=error)
                self.charges = third_party_charges(self.third_party) if self.third_party else ()
            case "tool_call":
                number = (word(names.PATH) or "").rpartition(".")[2]
                self.number = int(number) if number.isdecimal() and len(number) < _MAX_DIGITS else 0
            case "turn":
                self.turn_name = word(names.AGENT_NAME) or word(names.WORKFLOW_NAME) or self.name
                self.outcome = self.outcome or "unknown"
                self.stated_calls = int(amount(attributes.get(names.TOTAL_MODEL_CALLS)) or 0)
                self.over_budget = attributes.get(names.BUDGET_EXHAUSTED) is True
                self.faulted = attributes.get(names.TOTAL_FAULTED) is True
                if not self.nested and isinstance(models := attributes.get(names.TOTAL_BY_MODEL), str):
                    self.stated_models = models
            case "budget":
                self.budget = BudgetEvent(
                    word(names.BUDGET_STATE),
                    word(names.BUDGET_NAME),
                    word(names.BUDGET_DIMENSION),
                    word(names.BUDGET_ACTION),
                    word(names.BUDGET_KEY),
                    amount(attributes.get(names.BUDGET_USED)),
                    amount(attributes.get(names.BUDGET_MAX)),
                )
        if self.charges:
            self.response_id = word(names.RESPONSE_ID)
