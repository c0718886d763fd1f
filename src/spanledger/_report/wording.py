"""Builds the phrases that go beside a report's figures."""

from collections.abc import Collection, Mapping

from .._core.failure import Failure
from .._support.text import counted
from . import period
from .span import BudgetEvent, Span
from .spend import Spend

# These labels stand in where a call has no such name.
UNKNOWN_MODEL = "(unknown model)"
OUTSIDE_ANY_TURN = "(outside any turn)"

_MAX_BUDGET_TEXT = 80  # characters of a budget's name, key or cause
_MAX_HOSTS_NAMED = 8
_MAX_KEY_LENGTH = 60  # characters of a key's value

_HANDOFF_GAPS = {
    "no_shared_store": "that shares no store with it",
    "outage": "while the store was out",
    "unacknowledged": "that is not traced, or does not use the same store",
    "still_running": "that had not finished, or was killed",
    "unmatched_usage": "whose calls differ from the usage in its reply",
}


def listed(*parts: str | None) -> str:
    """Join the parts with commas, leaving out those that are empty or None."""
    return ", ".join(part for part in parts if part)


def printable(text: str) -> str:
    """Spell out the control characters in a text, so that they cannot move a cursor or reorder a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> list[str]:
    """Split a text into its lines, and spell out any other control character but a tab, which becomes spaces."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return [printable(line.expandtabs(4)) for line in lines]


def shortened(text: str, max_length: int) -> str:
    """Cut a text after `max_length` characters, and mark the cut with an ellipsis."""
    if len(text) <= max_length:
        return text
    return text[:max_length] + "..."


def outcomes(counts: Mapping[str, int]) -> str:
    """Describe counts by outcome, as in "2 completed, 1 failed"."""
    parts = [f"{number:,} {outcome}" for outcome, number in sorted(counts.items())]
    return listed(*parts)


def cause(span: Span) -> str:
    """Say why a span ended as it did. A turn can complete over a budget that only alerts, so that is said too."""
    if span.over_budget and span.reason not in ("budget_exhausted", "iteration_limit"):
        return listed(span.reason, "over budget")
    return span.reason or ""


def calls(spend: Spend, noun: str = "call") -> str:
    """Describe the calls in a sum, as in "3 calls, 1 embedding, 1 refused". `noun` is the word for a model call."""
    counts = {
        noun: spend.model_calls,
        "embedding": spend.embedding_calls,
        "cache hit": spend.cache_hits,
        "charge": spend.app_charges,
    }
    parts = [counted(number, name) for name, number in counts.items() if number]
    if spend.refused_calls:
        parts.append(f"{spend.refused_calls:,} refused")
    return listed(*parts)


def cached_share(spend: Spend) -> str | None:
    """Describe the share of the input that was read from a cache, as in "40% cached". Return None if none was."""
    if 0 < spend.cache_read_tokens <= spend.input_tokens:
        return f"{spend.cache_read_tokens / spend.input_tokens:.0%} cached"
    return None


def inexact_calls(spend: Spend) -> str:
    """Say why a sum is not exact, as in "2 estimated, 1 unpriced". The text is empty for an exact sum."""
    counts = {
        "estimated": spend.estimated_calls,
        "unpriced": spend.unpriced_calls,
        "uncertain": spend.uncertain_calls,
        "without usage": spend.unknown_usage_calls,
        "unmetered": spend.unmetered_calls,
    }
    parts = [f"{number:,} {word}" for word, number in counts.items() if number]
    return listed(*parts)


def unseen(hosts: Collection[str]) -> str:
    """Return the sentence that names the model hosts which were reached by a way that spanledger does not read."""
    names = sorted(hosts)[:_MAX_HOSTS_NAMED]
    if len(hosts) > len(names):
        names.append(f"{len(hosts) - len(names):,} more")
    return f"The totals are not exact: calls to {listed(*names)} may have gone by a way that spanledger does not read."


def handoff_gap(gap: str, turns: int) -> str:
    """Return the warning for so many turns whose totals may lack the calls of another process, for one cause."""
    cause = _HANDOFF_GAPS.get(gap, "whose totals did not come back")
    return f"The totals may be too low: {counted(turns, 'turn')} handed work to a process {cause}."


def unseen_flag(hosts: Collection[str]) -> str:
    """Return the note for the row of a turn that has reached such hosts. It is empty if there are none."""
    return "not exact" if hosts else ""


def call_flags(call: Span) -> str:
    """Say what is unusual about one call, as in "estimated, uncertain"."""
    spend = call.total
    flags = {
        "cache hit": spend.cache_hits,
        "refused": spend.refused_calls,
        "estimated": spend.estimated_calls,
        "partly unpriced": spend.unpriced_calls and spend.priced_calls,
        "uncertain": spend.uncertain_calls,
        "without usage": spend.unknown_usage_calls,
        "unmetered": spend.unmetered_calls,
    }
    present = [flag for flag, applies in flags.items() if applies]
    return listed(*present)


def keys(values: Mapping[str, str]) -> str:
    """Describe a turn's keys in the form that `--where` takes, as in "conversation=c1, tenant.id=acme"."""
    parts = [f"{name}={shortened(value, _MAX_KEY_LENGTH)}" for name, value in values.items()]
    return listed(*parts)


def times(span: Span, origin: int) -> tuple[str, str]:
    """Format the time from `origin` to a span's start, and the span's duration. Either is empty if it is unknown."""
    start = period.format_duration(span.start - origin) if span.start else ""
    duration = "" if span.duration is None else period.format_duration(span.duration)
    return start, duration


def trace_facts(span: Span) -> list[str]:
    """Return the lines that a report on one trace adds to a span: its tries and its failure facts."""
    details = span.details
    if details is None:
        return []

    retries = (details.attempts or 1) - 1
    adds_status = details.http_status and span.unfinished and span.reason != f"HTTP {details.http_status}"
    tries = listed(
        f"retried {counted(retries, 'time')}" if retries else None,
        f"HTTP {details.http_status}" if adds_status else None,
        f"waited {details.wait_s:.2f}s for a budget" if details.wait_s else None,
    )
    failure = details.failure
    lines = [tries, _failure_facts(failure) if failure else None]
    return [line for line in lines if line]


def _failure_facts(failure: Failure) -> str:
    """Describe a failure, as in "failure: rate_limit, 3 attempts, retryable after 1.5s, effects none"."""
    retry = failure.retry
    retryable = "retryable" if retry.retryable else "not retryable"
    if retry.after_s is not None:
        retryable += f" after {retry.after_s:,g}s"
    receipts = f"receipts {' '.join(failure.receipts)}" if failure.receipts else None
    attempts = counted(retry.attempts, "attempt")
    return listed(f"failure: {failure.category}", attempts, retryable, f"effects {failure.effects}", receipts)


def budget(event: BudgetEvent) -> str:
    """Describe a budget's state, as in "$20.12 of $20.00 (daily [acme], stop)"."""
    name = (event.name or "budget")[:_MAX_BUDGET_TEXT]
    if event.key:
        name += f" [{event.key[:_MAX_BUDGET_TEXT]}]"
    name_and_action = listed(name, event.action)

    if event.state == "refused":
        why = (event.cause or "?")[:_MAX_BUDGET_TEXT]
        return f"{why} ({name_and_action})"

    used = _budget_figure(event.used, event.dimension)
    limit = _budget_figure(event.max, event.dimension)
    unit = ""
    if event.dimension is not None and event.dimension != "cost_usd":
        unit = " " + event.dimension.replace("_", " ")
    return f"{used} of {limit}{unit} ({name_and_action})"


def _budget_figure(value: float | None, dimension: str | None) -> str:
    """Format a budget's use or limit without trailing zeros, except that dollars keep at least two decimals."""
    if value is None:
        return "?"

    digits = f"{value:,.9f}".rstrip("0")
    if dimension != "cost_usd":
        return digits.rstrip(".")

    decimals = len(digits.partition(".")[2])
    return "$" + digits + "0" * (2 - decimals)
