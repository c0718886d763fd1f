"""Writes the report as JSON, for scripts."""

import json
from collections.abc import Sequence
from operator import attrgetter
from typing import TextIO

from .grouping import Group
from .linking import walk
from .reader import TraceReader
from .span import Span
from .spend import EXPORTED_FIGURES, Spend
from .summary import BudgetSpan, Summary, TurnFigures

VERSION = 1
"""The version of the format. Adding a key keeps it; changing or removing a key raises it."""


def write(out: TextIO, reader: TraceReader, summary: Summary, roots: Sequence[Span] | None) -> None:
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
        "input": {
            "spans": reader.span_count,
            "duplicate_spans": reader.duplicate_count,
            "missing_spans": summary.missing_spans,
            "unseen_hosts": sorted(summary.unseen_hosts),
            "skipped_lines": summary.skipped.lines,
            "skipped_files": summary.skipped.files,
            "undated_calls": summary.skipped.undated_calls,
            "warnings": reader.files.warnings,
        },
    }
    if roots is not None:
        document["spans"] = [_span_json(span) for span in walk(roots)]

    # With `default`, each turn becomes a dictionary only while it is being written.
    print(json.dumps(document, default=_turn_json), file=out)


def _spend_json(spend: Spend, *, whole: bool) -> dict[str, object]:
    """Return a sum's figures. Unless its input was `whole`, it is not exact, as the lost spend could belong to it."""
    figures = {name: getattr(spend, name) for name in EXPORTED_FIGURES}
    if not whole:
        figures["exact"] = False
    return figures


def _group_json(names: Sequence[str], group: Group, *, whole: bool) -> dict[str, object]:
    return {
        "key": group.key[0] if len(names) == 1 else group.key,
        "keys": dict(zip(names, group.key, strict=True)),
        **_spend_json(group.spend, whole=whole),
    }


def _turn_json(turn: TurnFigures) -> dict[str, object]:
    return {
        "trace_id": turn.trace_id,
        "span_id": turn.span_id,
        "name": turn.name,
        "outcome": turn.outcome,
        "reason": turn.reason,
        "unseen_hosts": turn.unseen_hosts,
        **_spend_json(turn.total, whole=turn.whole),
    }


def _span_json(span: Span) -> dict[str, object]:
    """Return the keys that a turn has, for a span of any kind, and also the span's kind and parent."""
    return {
        **_turn_json(TurnFigures.of(span)),
        "name": span.name,
        "kind": span.kind,
        "parent_span_id": span.parent.span_id if span.parent else None,
    }


def _budget_json(span: BudgetSpan) -> dict[str, object]:
    return {"trace_id": span.trace_id, "span_id": span.span_id, **span.event._asdict()}
