"""The words that go beside the figures."""

from collections.abc import Mapping

from .span import BudgetEvent, Span
from .spend import Spend


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(*parts: str | None) -> str:
    return ", ".join(part for part in parts if part)


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot move a cursor or reorder a line."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def outcomes(counts: Mapping[str, int]) -> str:
    """Such as "2 completed, 1 failed"."""
    return listed(*(f"{number:,} {outcome}" for outcome, number in sorted(counts.items())))


def cause(span: Span) -> str:
    """Why it ended as it did. A budget that only alerts lets a turn complete, which must not hide it."""
    said = span.reason in ("budget_exhausted", "iteration_limit")
    return listed(span.reason, "over budget" if span.over_budget and not said else None)


def calls(spend: Spend, noun: str = "call") -> str:
    counts = {noun: spend.model_calls, "embedding": spend.embedding_calls, "cache hit": spend.cache_hits}
    counts["charge"] = spend.app_charges
    refused = f"{spend.refused_calls:,} refused" if spend.refused_calls else None
    return listed(*(count(number, name) for name, number in counts.items() if number), refused)


def cached(spend: Spend) -> str | None:
    return (
        f"{spend.cache_read_tokens / spend.input_tokens:.0%} cached"
        if 0 < spend.cache_read_tokens <= spend.input_tokens
        else None
    )


def doubts(spend: Spend) -> str:
    """Why a sum is not exact."""
    counts = {
        "estimated": spend.estimated_calls,
        "unpriced": spend.unpriced_calls,
        "uncertain": spend.uncertain_calls,
        "without usage": spend.unknown_usage_calls,
        "unmetered": spend.unmetered_calls,
    }
    return listed(*(f"{number:,} {word}" for word, number in counts.items() if number))


def call_marks(call: Span) -> str:
    spend = call.total
    marks = {
        "cache hit": spend.cache_hits,
        "refused": spend.refused_calls,
        "estimated": spend.estimated_calls,
        "partly unpriced": spend.unpriced_calls and spend.priced_calls,
        "uncertain": spend.uncertain_calls,
        "without usage": spend.unknown_usage_calls,
        "unmetered": spend.unmetered_calls,
    }
    return listed(*(mark for mark, present in marks.items() if present))


def budget(event: BudgetEvent) -> str:
    """Such as "$20.12 of $20.00 (daily [acme], stop)"."""

    def figure(value: float | None) -> str:
        if value is None:
            return "?"
        digits = f"{value:,.9f}".rstrip("0")
        if event.dimension != "cost_usd":
            return digits.rstrip(".")
        return "$" + digits + "0" * (2 - len(digits.partition(".")[2]))

    name = (event.name or "budget")[:80] + (f" [{event.key[:80]}]" if event.key else "")
    if event.state == "refused":
        return f"{(event.cause or '?')[:80]} ({listed(name, event.action)})"
    unit = "" if event.dimension in ("cost_usd", None) else f" {event.dimension}".replace("_", " ")
    return f"{figure(event.used)} of {figure(event.max)}{unit} ({listed(name, event.action)})"
