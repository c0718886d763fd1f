"""Defines the little that a report keeps of each span. Prompts and other attributes are dropped as they are read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from .._otel import names, third_party_spans
from .._otel.third_party_spans import ThirdPartyCall
from .app_keys import Keys
from .charges import app_charges, own_charges, third_party_charges
from .details import SpanDetails
from .spend import NO_SPEND, Charges, Spend, add_up, as_amount
from .writers import WriterState

MISSING = "missing"
"""The kind and the outcome of a placeholder for a parent span that is not in the files."""
RUNNING = "running"
"""The outcome of a placeholder for a parent span that has yet to end, and its kind unless it is a turn."""
RESUMED = "resumed"
"""The outcome, in place of `suspended`, of work whose run has gone on in a later turn."""

_MAX_TOOL_NUMBER_DIGITS = 9
_UNKNOWN_HOST = "(unknown host)"

GroupValues = tuple[str | None, ...] | None
"""The value of each attribute that the report groups by, or None if none of those attributes is set."""


class ParentLink(Struct, array_like=True, gc=False):
    """A span that the report will not show, kept only to find the ancestors of other spans."""

    span_id: str
    parent_id: str
    start: int
    end: int
    depth: int  # how many of our spans are above it, as the span says
    writer: WriterState


class BudgetEvent(NamedTuple):
    """The attributes of a budget span."""

    state: str | None
    name: str | None
    dimension: str | None
    action: str | None
    key: str | None
    used: int | float | None
    max: int | float | None
    cause: str | None = None  # why the budget refuses work


class RepriceResult(NamedTuple):
    """A record of what `--reprice` did with a call."""

    recorded_cost: int  # the cost that the call's span has
    kept: bool = False  # The call could not be priced, so its recorded cost stays.
    assumed_ordinary: bool = False  # Its span is too old to say whether anything special affected its price.


class Span(Struct, eq=False, array_like=True, omit_defaults=True):
    """A span from a trace file, as a record that the steps of the pipeline fill in.

    The reader sets the span's own facts, `linking.py` its place in a tree, and `traces.py` what it inherits and its
    totals. On disk, a span ends at its last field that is set, so the rare fields come last.
    """

    trace_id: str
    span_id: str
    parent_id: str  # empty if it has no parent
    name: str
    start: int
    end: int = 0
    depth: int = 0  # how many of our spans are above it, as the span says
    writer: WriterState = None
    group_values: GroupValues = None  # Assembly fills each gap from the nearest ancestor that has a value.
    keys: Keys | None = None  # Assembly adds those of the spans above.
    kind: str | None = None  # None on a span that is not ours
    outcome: str | None = None
    service: str | None = None
    resource_group_values: GroupValues = None
    reason: str | None = None  # why it did not complete

    # Tool calls have these.
    tool: str | None = None  # Assembly also gives the name to the spans below the tool call.
    tool_number: int = 0  # the call's position among its siblings, or 0 if that is unknown
    repeats: int = 0  # how many identical tool calls came before it in its turn

    # Model calls have these. The app's own charges have `charges` too.
    charges: Charges = ()
    response_id: str | None = None
    requested_model: str | None = None  # only on our own calls
    provider: str | None = None
    host: str | None = None
    operation: str | None = None
    has_units: bool = False  # The call was billed for more than text tokens.
    retrievable: bool = False  # Another process may have recorded the same response.
    relayed: bool = False  # A gateway made the call in place of its client's.
    repriced: RepriceResult | None = None
    third_party: ThirdPartyCall | None = None

    # Turns have these.
    turn_name: str | None = None
    stated_calls: int = 0  # the turn's own count of model calls, used only to notice that calls are missing
    stated_models: str | None = None  # the turn's own totals by model, as JSON, used only to price third-party calls
    over_budget: bool = False
    faulted: bool = False  # A fault of spanledger's own may have left something out of the turn.
    handoff_gaps: tuple[str, ...] = ()  # why the calls of other processes that worked for the turn may be missing

    # Budget spans have this.
    budget: BudgetEvent | None = None

    # Turns and unseen spans have this. Assembly adds the hosts of the spans below.
    unseen_hosts: tuple[str, ...] = ()  # the model hosts that were reached by a way that spanledger does not read

    # The spans of the trace that `--trace` names have this.
    details: SpanDetails | None = None

    # These are set when the trace is assembled.
    running: bool = False  # The span is a placeholder for work that has yet to end.
    parent: "Span | None" = None
    children: "Sequence[Span]" = ()
    turn: "Span | None" = None  # the outermost turn at or above this span
    total: Spend = NO_SPEND  # of this span and all below it
    size: int = 1  # the number of spans at or below this one
    severity: int = 0  # how much the worst span at or below this one needs to be seen; 0 if all is well

    @property
    def unfinished(self) -> bool:
        """Whether the span has an outcome other than `completed`, and is neither still running nor resumed."""
        return self.outcome not in (None, "completed", RESUMED) and not self.running

    @property
    def duration(self) -> int | None:
        """The time from the span's start to its end, or None if the files do not have both."""
        if 0 < self.start <= self.end:
            return self.end - self.start
        return None

    @property
    def absent_calls(self) -> int:
        """The number of model calls that a turn has counted, but that are not in the files."""
        return max(self.stated_calls - self.total.model_calls, 0)

    @property
    def own_spend(self) -> Spend:
        """The spend of this span alone, without the spans below it."""
        if len(self.charges) == 1:
            return self.charges[0][1]
        return add_up(spend for _, spend in self.charges)

    def exclude_from_report(self, keep: Charges = (), *, up_to: "Span | None" = None) -> None:
        """Drop a call's charges except `keep`. The turns above stop counting them, so that they do not seem lost.

        The turns above `up_to` have never counted the call.
        """
        model_calls = self.own_spend.model_calls
        self.charges = keep
        if keep:
            model_calls -= self.own_spend.model_calls

        ancestor = self.parent
        while ancestor and ancestor is not up_to:
            ancestor.stated_calls -= model_calls
            ancestor = ancestor.parent

    def mark_usage_unknown(self) -> None:
        """Mark a call as not exact, because one of its figures could not be read."""
        if self.charges and self.own_spend.exact:
            model, spend = self.charges[0]
            marked = (model, spend._replace(unknown_usage_calls=1))
            self.charges = (marked, *self.charges[1:])

    def read_attributes(self, attributes: Mapping[str, object], *, error: bool) -> None:
        """Take what reports need from the span's attributes. `error` says whether the span's status is an error."""
        get = attributes.get
        self.kind = _as_text(get(names.KIND))
        self.outcome = _as_text(get(names.OUTCOME))
        if error and not self.outcome and self.kind != "budget":
            self.outcome = "failed"
        if self.unfinished:
            self.reason = _failure_reason(attributes)

        match self.kind:
            case "model_call":
                self.charges = own_charges(attributes)
                self.requested_model = _as_text(get(names.REQUEST_MODEL))
                self.retrievable = get(names.USAGE_RETRIEVABLE) is True
                self.relayed = names.RELAYED in attributes
                self.provider = _as_text(get(names.PROVIDER))
                self.operation = _as_text(get(names.OPERATION))
                self.has_units = names.USAGE_UNITS in attributes

            case "charge":
                self.charges = app_charges(attributes)

            case None:
                call = third_party_spans.read(attributes, failed=error) or third_party_spans.read_unplaced(attributes)
                if call is not None:
                    self.third_party = call
                    self.charges = third_party_charges(call)
                    self.provider = call.provider

            case "tool_call":
                self.tool = _as_text(get(names.TOOL_NAME)) or self.name.removeprefix("execute_tool ")
                self.repeats = int(as_amount(get(names.TOOL_REPEATS)) or 0)
                last_in_path = str(get(names.PATH)).rpartition(".")[2]
                if last_in_path.isdecimal() and len(last_in_path) <= _MAX_TOOL_NUMBER_DIGITS:
                    self.tool_number = int(last_in_path)

            case "turn":
                self.turn_name = _as_text(get(names.AGENT_NAME)) or _as_text(get(names.WORKFLOW_NAME)) or self.name
                self.outcome = self.outcome or "unknown"
                self.stated_calls = int(as_amount(get(names.TOTAL_MODEL_CALLS)) or 0)
                self.over_budget = get(names.BUDGET_EXHAUSTED) is True
                self.faulted = get(names.TOTAL_FAULTED) is True
                self.handoff_gaps = _as_texts(get(names.TOTAL_HANDOFF_GAPS))
                self.unseen_hosts = _as_texts(get(names.TOTAL_UNSEEN_HOSTS))
                totals_by_model = get(names.TOTAL_BY_MODEL)
                if not self.depth and isinstance(totals_by_model, str):
                    self.stated_models = totals_by_model

            case "unseen":
                self.unseen_hosts = (_as_text(get(names.SERVER_ADDRESS)) or _UNKNOWN_HOST,)

            case "budget":
                self.budget = BudgetEvent(
                    state=_as_text(get(names.BUDGET_STATE)),
                    name=_as_text(get(names.BUDGET_NAME)),
                    dimension=_as_text(get(names.BUDGET_DIMENSION)),
                    action=_as_text(get(names.BUDGET_ACTION)),
                    key=_as_text(get(names.BUDGET_KEY)),
                    used=as_amount(get(names.BUDGET_USED)),
                    max=as_amount(get(names.BUDGET_MAX)),
                    cause=_as_text(get(names.BUDGET_CAUSE)),
                )

        if self.charges:
            self.response_id = _as_text(get(names.RESPONSE_ID))
            self.host = _as_text(get(names.SERVER_ADDRESS))


def _failure_reason(attributes: Mapping[str, object]) -> str | None:
    reason = _as_text(attributes.get(names.FAILURE_REASON)) or _as_text(attributes.get(names.ERROR_TYPE))
    if reason:
        return reason

    status = as_amount(attributes.get(names.HTTP_STATUS))
    return f"HTTP {status}" if status else None


def _as_text(value: object) -> str | None:
    """Return `value` if it is a string that is not empty, or else None."""
    if value and type(value) is str:
        return value
    return None


def _as_texts(value: object) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, list) else ()
