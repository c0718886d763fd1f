"""Defines `Report` and its parts: a turn's ledger as frozen values that pickle and convert to JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from .facts import PICO
from .failure import Failure
from .ledger import Entry, Gap, Ledger, Source, Totals
from .outcome import Ending, Outcome, Reason, explain

VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageTotals:
    """The tokens, cost and counts of a turn, of one model in a turn, or of one call.

    The first five counts hold only tokens that providers reported. Estimates are in `estimated_tokens`.

    Attributes:
        input_tokens: The input tokens, which include cached tokens.
        output_tokens: The output tokens, which include reasoning tokens.
        cache_read_tokens: The part of `input_tokens` that was read from the provider's cache.
        cache_write_tokens: The part of `input_tokens` that was written to the provider's cache.
        reasoning_tokens: The part of `output_tokens` that the model spent on reasoning.
        estimated_tokens: The input and output tokens of the calls whose usage was estimated.
        cost_usd: The cost in US dollars, with estimates and the app's own charges. It is None if nothing was priced.
        model_calls: The number of model calls. Cache hits, refusals, HTTP retries and embeddings do not count.
        tool_calls: The number of tools that ran.
        tool_rounds: The number of replies whose tools ran.
        estimated_calls: The number of calls whose usage was estimated.
        unpriced_calls: The number of calls whose cost is unknown, in whole or in part.
        exact: Whether these figures are known to be complete. It is false after an estimate, an unpriced call, an
            attempt that may have been billed or a fault in spanledger, and while a call is in flight. It is also
            false for a turn that has `Report.unseen_hosts` or `Report.handoff_gaps`, or that has no calls while no
            client is traced.
    """

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    estimated_tokens: int
    cost_usd: float | None
    model_calls: int
    tool_calls: int
    tool_rounds: int
    estimated_calls: int
    unpriced_calls: int
    exact: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetUse:
    """How much of one limit of one budget is used.

    Attributes:
        name: The budget's name. A framework's own limit, or one given to `Turn.mark_incomplete()`, is named
            `iteration_limit`.
        per: The budget's scope, such as `turn` or `tenant.id`.
        key: The value that the total is kept for, such as the tenant's id, or None if there is none.
        action: `alert` or `stop`.
        dimension: What the limit counts, such as `cost_usd` or `model_calls`. It is the unit of the next three fields.
        used: The amount that is spent. It is None for a shared budget whose store has not been read.
        max: The limit.
        left: The amount that is left, which is never negative. It is None if `used` is None.
        exhausted: Whether spending has passed the limit, or the limit has refused something.
    """

    name: str
    per: str
    key: str | None
    action: str
    dimension: str
    used: float | None
    max: float
    left: float | None
    exhausted: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """One model call or one of the app's own charges, in a turn's report.

    Attributes:
        path: The place of the event's span in the outermost turn, such as `1.2.1`.
        parent: The path of the span above the event's, or None if there is none.
        depth: How many of spanledger's spans are above the event's.
        operation: What was done, such as `chat`, `embeddings` or `charge`.
        provider: The provider's name in OpenTelemetry's conventions, such as `openai`. It is None for a charge.
        model: The model's name, if it is known.
        response_id: The id that the provider gave the response, if any.
        request_id: The id that the provider gave the last HTTP request, if any.
        http_status: The status code of the last HTTP response, if any.
        finish_reason: The provider's word for why the reply ended, if it gave one.
        outcome: How the call ended. It takes the same values as `Report.outcome`.
        source: Where `usage` comes from. `provider` means that it was reported, and `estimated` that the call was sent
            but gave no final usage. `unmetered` means that the call can be billed but can be neither read nor
            estimated. `cache` means that LangChain's or a gateway's cache answered. `none` means that no tokens were
            billed, or that another event has them.
        usage: The tokens and cost of this event alone.
    """

    path: str
    parent: str | None
    depth: int
    operation: str
    provider: str | None
    model: str | None
    response_id: str | None
    request_id: str | None
    http_status: int | None
    finish_reason: str | None
    outcome: str
    source: Source
    usage: UsageTotals


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What a turn spent and how it ended.

    Get a report from `Turn.report`, from `report_of(error)`, or from the `report` of one of spanledger's exceptions.
    It is a frozen snapshot, and it pickles. It prints as a receipt, and shows as one in Jupyter.

    Attributes:
        name: The turn's name.
        outcome: `completed`, `failed`, `incomplete`, `cancelled` or `suspended`. It is None while the turn runs and
            nothing has stopped it.
        completed: Whether `outcome` is `completed`.
        reason: Why the turn is `incomplete`, such as `budget_exhausted` or `output_truncated`. Otherwise it is None.
        error_type: For a failed, cancelled or incomplete turn, the exception's class or a word such as
            `stream_abandoned`. Otherwise it is None.
        failure: The facts of a failed, cancelled or incomplete turn. Otherwise it is None.
        usage: The totals of the turn and of everything below it.
        by_model: The totals for each responding model, and for each of the app's own charges as `charge NAME`. Names
            after the first 64 are summed as `(other)`.
        budgets: One item for each limit of each budget that applies to the turn.
        dropped_events: How many calls and charges `events` leaves out, because it keeps only the first 4,096. The
            totals include them.
        notice: A sentence that says why the turn is not verified complete, or None if it completed. It is for an app
            that has already streamed the text, and so cannot use `present()`.
        unseen_hosts: The model hosts that the turn reached by a way that spanledger does not read, such as gRPC or a
            raw socket. Any calls made that way are missing from the totals.
        handoff_gaps: Why the calls of other processes that worked for the turn may be missing from the totals.
            `no_shared_store` means that budgets are kept in memory, and `outage` that the store could not be reached.
            `unacknowledged` means that a callee is not traced, or did not find the turn in its own store.
            `still_running` means that a callee had not finished, or was killed. `unmatched_usage` means that a
            gateway's calls differ from the usage in its reply, and were reported too late to take its place.

    Example:
        >>> import spanledger
        >>> with spanledger.turn("research") as turn:
        ...     spanledger.charge(0.005, name="search")
        >>> report = turn.report
        >>> report.outcome, report.usage.cost_usd
        ('completed', 0.005)
        >>> report.present("Here is the answer.")
        'Here is the answer.'
    """

    name: str
    outcome: Outcome | None
    completed: bool
    reason: Reason | None
    error_type: str | None
    failure: Failure | None
    usage: UsageTotals
    by_model: Mapping[str, UsageTotals]
    budgets: Sequence[BudgetUse]
    dropped_events: int
    notice: str | None
    _entries: Sequence[Entry] = field(repr=False)
    unseen_hosts: Sequence[str] = ()
    handoff_gaps: Sequence[Gap] = ()

    if not TYPE_CHECKING:  # A type checker would let any attribute pass.

        def __getattr__(self, name: str) -> Any:
            """Return the default of a field that is not in the pickle of an earlier release."""
            if name in ("unseen_hosts", "handoff_gaps"):
                return ()
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    @property
    def events(self) -> tuple[Event, ...]:
        """One `Event` for each model call and charge, in the order of the call tree."""
        return tuple(map(_to_event, self._entries_in_tree_order()))

    def present(self, text: str) -> str:
        """Return the model's answer in a form that cannot pass for a finished one if the turn did not complete.

        Call this after the turn has ended, because a running turn is not complete yet.

        Args:
            text: The model's last answer.

        Returns:
            `text` itself if the turn completed. Otherwise `notice`, and then any `text` under a heading that calls it
            a progress summary.
        """
        if self.notice is None:
            return text
        if not text:
            return self.notice
        return f"{self.notice}\n\nProgress summary (the model's words, not a final answer):\n{text}"

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain values that JSON can hold.

        Returns:
            A dict with each of the report's attributes, its `events`, and the format's version as `v`, which is 1.
        """
        failure = self.failure.to_dict() if self.failure else None
        return {
            "v": VERSION,
            "name": self.name,
            "outcome": self.outcome,
            "completed": self.completed,
            "reason": self.reason,
            "error_type": self.error_type,
            "notice": self.notice,
            "dropped_events": self.dropped_events,
            "unseen_hosts": list(self.unseen_hosts),
            "handoff_gaps": list(self.handoff_gaps),
            "failure": failure,
            "usage": asdict(self.usage),
            "by_model": {model: asdict(usage) for model, usage in self.by_model.items()},
            "budgets": [asdict(budget) for budget in self.budgets],
            "events": [asdict(event) for event in self.events],
        }

    def to_json(self) -> str:
        """Convert the report to JSON.

        Returns:
            The result of `to_dict()` as JSON text.
        """
        return json.dumps(self.to_dict())

    def __str__(self) -> str:
        """Return the turn's receipt as text."""
        from .._report import turn_receipt  # An app loads this only if it prints a report.

        return turn_receipt.as_text(self, self._entries_in_tree_order())

    def _repr_html_(self) -> str:
        """Return the turn's receipt as HTML, for Jupyter."""
        from .._report import turn_receipt

        return turn_receipt.as_html(self, self._entries_in_tree_order())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print the turn's receipt as text, for IPython."""
        printer.text(str(self))

    def _entries_in_tree_order(self) -> list[Entry]:
        return sorted(self._entries, key=_path_numbers)


def build_report(name: str, ending: Ending | None, ledger: Ledger, budgets: Sequence[BudgetUse]) -> Report:
    """Build a turn's report from its ledger. `ending` is None while the turn runs and nothing has stopped it."""
    if ending is None:
        notice = "This task is not verified complete: it is still running."
    elif ending.outcome == "completed":
        notice = None
    else:
        notice = f"This task is not verified complete: {explain(ending)}."

    return Report(
        name=name,
        outcome=ending.outcome if ending else None,
        completed=notice is None,
        reason=ending.reason if ending else None,
        error_type=ending.error_type if ending else None,
        failure=ending.failure if ending else None,
        usage=_to_usage_totals(ledger),
        by_model={model: _to_usage_totals(totals) for model, totals in sorted(ledger.by_model.items())},
        budgets=tuple(budgets),
        dropped_events=ledger.dropped_events,
        notice=notice,
        _entries=tuple(ledger.entries),
        unseen_hosts=ledger.unseen_hosts,
        handoff_gaps=ledger.handoff_gaps,
    )


def _path_numbers(entry: Entry) -> list[int]:
    return list(map(int, entry.path.split(".")))


def _to_usage_totals(totals: Totals) -> UsageTotals:
    cost_usd = None if totals.cost is None else totals.cost / PICO
    return UsageTotals(
        input_tokens=totals.input,
        output_tokens=totals.output,
        cache_read_tokens=totals.cache_read,
        cache_write_tokens=totals.cache_write,
        reasoning_tokens=totals.reasoning,
        estimated_tokens=totals.estimated_tokens,
        cost_usd=cost_usd,
        model_calls=totals.model_calls,
        tool_calls=totals.tool_calls,
        tool_rounds=totals.tool_rounds,
        estimated_calls=totals.estimated_calls,
        unpriced_calls=totals.unpriced_calls,
        exact=totals.exact,
    )


def _to_event(entry: Entry) -> Event:
    totals = Totals()
    totals.add(entry)
    parent_path, _, _ = entry.path.rpartition(".")
    return Event(
        path=entry.path,
        parent=parent_path or None,
        depth=entry.depth,
        operation=entry.operation,
        provider=entry.provider,
        model=entry.model,
        response_id=entry.response_id,
        request_id=entry.request_id,
        http_status=entry.http_status,
        finish_reason=entry.finish_reason,
        outcome=entry.outcome,
        source=entry.source,
        usage=_to_usage_totals(totals),
    )
