"""Writes the report as JSON, for scripts."""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import TextIO

from .._core.facts import PICO
from . import period
from .compare.comparison import Breakdown, Change
from .compare.result import ComparisonResult
from .compare.split import Tally
from .details import SpanDetails
from .grouping import GroupKey
from .groups import Group
from .linking import walk
from .reader import TraceReader
from .span import Span
from .spend import EXPORTED_FIGURES, Spend
from .summary import BudgetSpan, Summary, TurnFigures
from .turn_list import CONVERSATION, TurnList

VERSION = 1
"""The version of the formats. Adding a key keeps it; changing or removing a key raises it."""


def write(
    out: TextIO, reader: TraceReader, summary: Summary, roots: Sequence[Span] | None, *, with_content: bool = False
) -> None:
    """Write the report as one JSON object. If `roots` is given, the object also lists every span of those trees."""
    grouping = summary.groups.grouping
    budget_spans = sorted(summary.budget_spans, key=attrgetter("start", "trace_id", "span_id"))
    document: dict[str, object] = {
        "version": VERSION,
        "total": _spend_json(summary.total, whole=summary.whole),
        "by": str(grouping),
        "groups": [_group_json(grouping.names, group, whole=summary.whole) for group in summary.groups.in_order()],
        "turns": dict(sorted(summary.outcomes.items())),
        "most_costly_turns": summary.turns.items,
        "unfinished_turns": summary.unfinished.items,
        "budget_events": [_budget_json(span) for span in budget_spans],
        "input": input_json(reader, summary),
    }
    if roots is not None:
        document["spans"] = [_span_json(span, with_content=with_content) for span in walk(roots)]

    # With `default`, each turn becomes a dictionary only while it is being written.
    print(json.dumps(document, default=_turn_json), file=out)


def write_turns(out: TextIO, reader: TraceReader, summary: Summary, turn_list: TurnList) -> None:
    """Write the list of `--turns` as one JSON object. The turns go out one by one, as there may be millions."""
    head = {
        "version": VERSION,
        "report": "turns",
        "total": _spend_json(summary.total, whole=summary.whole),
        "outside_turns": _spend_json(turn_list.outside_turns, whole=summary.whole),
        "input": input_json(reader, summary),
    }
    out.write(json.dumps(head).removesuffix("}") + ', "turns": [')

    separator = ""
    for turn in turn_list.turns():
        turn.whole = turn.whole and not summary.skipped
        out.write(separator + json.dumps(_turn_json(turn)))
        separator = ", "
    out.write("]}\n")


def write_comparison(out: TextIO, reader: TraceReader, summary: Summary, result: ComparisonResult) -> None:
    """Write the result of `--compare` as one JSON object."""
    best, *others = [_breakdown_json(result, breakdown) for breakdown in result.breakdowns]
    document = {
        "version": VERSION,
        "report": "compare",
        "periods": {"before": _period_json(result.before), "after": _period_json(result.after)},
        "total": _change_json(result, None, result.total),
        **best,
        "other_keys": others,
        "notes": result.notes,
        "input": input_json(reader, summary),
    }
    print(json.dumps(document), file=out)


def input_json(reader: TraceReader, summary: Summary) -> dict[str, object]:
    """Return what the files held, and all that they lack."""
    return {
        "spans": reader.span_count,
        "duplicate_spans": reader.duplicate_count,
        "missing_spans": summary.missing_spans,
        "missing_calls": summary.missing.calls,
        "missing_cost_usd": summary.missing.cost / PICO,
        "possibly_missing_calls": summary.missing.possible_calls,
        "running_turns": summary.running_turns,
        "unseen_hosts": sorted(summary.unseen_hosts),
        "handoff_gaps": dict(sorted(summary.handoff_gaps.items())),
        "skipped_lines": summary.skipped.lines,
        "skipped_files": summary.skipped.files,
        "undated_calls": summary.skipped.undated_calls,
        "warnings": reader.files.warnings,
    }


def _spend_json(spend: Spend, *, whole: bool) -> dict[str, object]:
    """Return a sum's figures. Unless its input was `whole`, it is not exact, as the lost spend could belong to it."""
    figures = {name: getattr(spend, name) for name in EXPORTED_FIGURES}
    if not whole:
        figures["exact"] = False
    return figures


def _key_json(names: Sequence[str], key: GroupKey) -> dict[str, object]:
    return {"key": key[0] if len(names) == 1 else key, "keys": dict(zip(names, key, strict=True))}


def _group_json(names: Sequence[str], group: Group, *, whole: bool) -> dict[str, object]:
    return {
        **_key_json(names, group.key),
        **_spend_json(group.spend, whole=whole),
        "turns": group.turns,
        "cost_per_turn_usd": group.cost_per_turn_usd,
    }


def _turn_json(turn: TurnFigures) -> dict[str, object]:
    return {
        "trace_id": turn.trace_id,
        "span_id": turn.span_id,
        "name": turn.name,
        "outcome": turn.outcome,
        "reason": turn.reason,
        "unseen_hosts": turn.unseen_hosts,
        "handoff_gaps": turn.handoff_gaps,
        **_spend_json(turn.total, whole=turn.whole),
        "time": period.timestamp_of(turn.start) if turn.start else None,
        "duration_s": None if turn.duration is None else turn.duration / period.SECOND,
        "conversation": turn.keys.get(CONVERSATION),
        "keys": {name: value for name, value in turn.keys.items() if name != CONVERSATION},
    }


def _span_json(span: Span, *, with_content: bool) -> dict[str, object]:
    """Return the keys that a turn has, for a span of any kind, and also the span's kind, parent and details."""
    details = span.details or SpanDetails()
    failure = details.failure
    fields = {
        **_turn_json(TurnFigures.of(span)),
        "name": span.name,
        "kind": span.kind,
        "parent_span_id": span.parent.span_id if span.parent else None,
        "attempts": details.attempts,
        "http_status": details.http_status,
        "budget_wait_s": details.wait_s,
        "failure": failure.to_dict() if failure else None,
    }
    if with_content:
        fields["content"] = details.content
    return fields


def _period_json(within: period.Period) -> dict[str, str]:
    return {"since": period.timestamp_of(within.start), "until": period.timestamp_of(within.end)}


def _breakdown_json(result: ComparisonResult, breakdown: Breakdown) -> dict[str, object]:
    changes = []
    for change in breakdown.changes:
        changes.append(_key_json(breakdown.names, change.key) | _change_json(result, breakdown, change))
    return {"by": ",".join(breakdown.names), "changes": changes}


def _change_json(result: ComparisonResult, breakdown: Breakdown | None, change: Change) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, amount in change.amounts().items():
        fields[name] = None if amount is None else amount / PICO

    whole = result.is_reliable(breakdown)
    return {
        **fields,
        "status": change.status,
        "exact": result.is_exact(change, breakdown),
        "before": _tally_json(change.before, whole=whole),
        "after": _tally_json(change.after, whole=whole),
    }


def _tally_json(tally: Tally, *, whole: bool) -> dict[str, object]:
    return {**_spend_json(tally.spend, whole=whole), "turns": tally.turns}


def _budget_json(span: BudgetSpan) -> dict[str, object]:
    return {"trace_id": span.trace_id, "span_id": span.span_id, **span.event._asdict()}
