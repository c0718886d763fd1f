"""The little that a report keeps of each span. Prompts and other attributes are dropped as they are read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from .._otel import names, third_party_spans
from .._otel.third_party_spans import ThirdPartyCall
from .spend import NOTHING, Charges, Spend, add_up, amount, app_charges, own_charges, third_party_charges

MISSING = "missing"  # The kind and the outcome of a stand-in for a parent that is not in the files.
_MAX_DIGITS = 10

Link = tuple[str, str, int, bool]
"""A span that is needed only to find the parents of others: its id, its parent's, its start, and `Span.nested`."""
Values = tuple[str | None, ...] | None
"""Those of the attributes to group by, or `None` for none of them."""


class BudgetEvent(NamedTuple):
    """What a budget span says."""

    state: str | None
    name: str | None
    dimension: str | None
    action: str | None
    key: str | None
    used: int | float | None
    max: int | float | None
    cause: str | None = None  # for which it refuses work


class Repriced(NamedTuple):
    """What `--reprice` did with a call."""

    recorded: int  # its cost before
    kept: bool = False  # for want of a price
    assumed: bool = False  # to be an ordinary call, as its span is too old to say


class Span(Struct, eq=False, array_like=True, omit_defaults=True):
    """A span from a trace file, and later its place and totals in the tree.

    On disk it ends at its last field that is set, so the rare fields come last.
    """

    trace_id: str
    span_id: str
    parent_id: str  # empty for none
    name: str
    start: int
    end: int = 0
    nested: bool = False  # It says that one of our spans is above it.
    values: Values = None  # Once assembled: the nearest at or above it.
    kind: str | None = None  # None on a span that is not ours
    outcome: str | None = None
    service: str | None = None
    resource_values: Values = None
    reason: str | None = None

    tool: str | None = None  # Once assembled: the nearest at or above it.
    number: int = 0  # a tool call's place among its siblings
    repeats: int = 0  # identical tool calls before it in its turn

    charges: Charges = ()
    response_id: str | None = None
    requested: str | None = None  # the model that one of our calls asked for
    provider: str | None = None
    host: str | None = None
    operation: str | None = None
    has_units: bool = False  # It was billed for more than text tokens.
    retrievable: bool = False  # Another process may have recorded the same response.
    repriced: Repriced | None = None
    third_party: ThirdPartyCall | None = None

    turn_name: str | None = None
    stated_calls: int = 0  # A turn's own count, used only to notice that calls are missing.
    stated_models: str | None = None  # A turn's own figures by model, used only to price other instrumentors' calls.
    over_budget: bool = False
    faulted: bool = False  # A fault of spanledger's own may have left something out of the turn.
    budget: BudgetEvent | None = None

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

    @property
    def own_spend(self) -> Spend:
        return self.charges[0][1] if len(self.charges) == 1 else add_up(spend for _, spend in self.charges)

    def leave_out(self) -> None:
        """Drops a call's spend. The turns above have counted it, and must not seem to have lost a span."""
        counted, self.charges, above = self.own_spend.model_calls, (), self.parent
        while above:
            above.stated_calls, above = above.stated_calls - counted, above.parent

    def doubt_usage(self) -> None:
        """Mark a call as not exact, because one of its figures could not be read."""
        if self.charges and self.own_spend.exact:
            (model, spend), *others = self.charges
            self.charges = ((model, spend._replace(unknown_usage_calls=1)), *others)

    def describe(self, attributes: Mapping[str, object], *, error: bool) -> None:
        """Takes what reports need from the span's attributes and status."""
        get = attributes.get
        self.kind = _word(get(names.KIND))
        self.outcome = _word(get(names.OUTCOME)) or ("failed" if error and self.kind != "budget" else None)
        if self.unfinished:
            status = amount(get(names.HTTP_STATUS))
            self.reason = (
                _word(get(names.FAILURE_REASON))
                or _word(get(names.ERROR_TYPE))
                or (f"HTTP {status}" if status else None)
            )
        match self.kind:
            case "model_call":
                self.charges, self.requested = own_charges(attributes), _word(get(names.REQUEST_MODEL))
                self.retrievable = get(names.USAGE_RETRIEVABLE) is True
                self.provider, self.operation = _word(get(names.PROVIDER)), _word(get(names.OPERATION))
                self.has_units = names.USAGE_UNITS in attributes
            case "charge":
                self.charges = app_charges(attributes)
            case None:
                if call := third_party_spans.read(attributes, failed=error):
                    self.third_party, self.charges, self.provider = call, third_party_charges(call), call.provider
            case "tool_call":
                self.tool = _word(get(names.TOOL_NAME)) or self.name.removeprefix("execute_tool ")
                self.repeats = int(amount(get(names.TOOL_REPEATS)) or 0)
                number = str(get(names.PATH)).rpartition(".")[2]
                self.number = int(number) if number.isdecimal() and len(number) < _MAX_DIGITS else 0
            case "turn":
                self.turn_name = _word(get(names.AGENT_NAME)) or _word(get(names.WORKFLOW_NAME)) or self.name
                self.outcome = self.outcome or "unknown"
                self.stated_calls = int(amount(get(names.TOTAL_MODEL_CALLS)) or 0)
                self.over_budget = get(names.BUDGET_EXHAUSTED) is True
                self.faulted = get(names.TOTAL_FAULTED) is True
                if not self.nested and isinstance(models := get(names.TOTAL_BY_MODEL), str):
                    self.stated_models = models
            case "budget":
                self.budget = BudgetEvent(
                    _word(get(names.BUDGET_STATE)),
                    _word(get(names.BUDGET_NAME)),
                    _word(get(names.BUDGET_DIMENSION)),
                    _word(get(names.BUDGET_ACTION)),
                    _word(get(names.BUDGET_KEY)),
                    amount(get(names.BUDGET_USED)),
                    amount(get(names.BUDGET_MAX)),
                    _word(get(names.BUDGET_CAUSE)),
                )
        if self.charges:
            self.response_id, self.host = _word(get(names.RESPONSE_ID)), _word(get(names.SERVER_ADDRESS))


def _word(value: object) -> str | None:
    return value if value and type(value) is str else None
