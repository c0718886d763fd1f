"""The report for scripts. Adding a key keeps the version; changing or removing one raises it."""

from collections import Counter

from .reader import Reader
from .span import Span
from .spend import Spend
from .summary import Summary
from .traces import walk

VERSION = 1


def document(reader: Reader, summary: Summary, by: str, *, turns: int, with_spans: bool) -> dict[str, object]:
    result: dict[str, object] = {
        "version": VERSION,
        "total": _spend(summary.total) | {"exact": summary.total.exact and summary.whole},
        "by": by,
        "groups": [{"key": key, **_spend(spend)} for key, spend in summary.groups(by)],
        "turns": dict(sorted(Counter(turn.outcome for turn in summary.turns).items())),
        "most_costly_turns": [_turn(turn) for turn in summary.turns[:turns]],
        "unfinished_turns": [_turn(turn) for turn in summary.unfinished],
        "budget_events": [_ids(span) | span.budget._asdict() for span in summary.budgets if span.budget],
        "input": {
            "spans": reader.spans,
            "duplicate_spans": reader.duplicates,
            "missing_spans": summary.missing_spans,
            "skipped_lines": reader.skipped_lines,
            "warnings": reader.warnings,
        },
    }
    if with_spans:
        result["spans"] = [_span(span) for span in walk(summary.roots)]
    return result


def _spend(spend: Spend) -> dict[str, object]:
    counts = {key: value for key, value in spend._asdict().items() if key not in ("cost", "priced_calls")}
    return {"cost_usd": spend.cost_usd, **counts, "exact": spend.exact}


def _ids(span: Span) -> dict[str, object]:
    return {"trace_id": span.trace_id, "span_id": f"{span.span_id:016x}"}


def _turn(span: Span) -> dict[str, object]:
    facts = {"name": span.turn_name or span.name, "outcome": span.outcome, "reason": span.reason}
    return {**_ids(span), **facts, **_spend(span.total), "exact": span.total.exact and not span.absent_calls}


def _span(span: Span) -> dict[str, object]:
    parent = span.parent and f"{span.parent.span_id:016x}"
    return {**_turn(span), "name": span.name, "kind": span.kind, "parent_span_id": parent}
