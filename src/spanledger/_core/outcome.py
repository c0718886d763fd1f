"""How an operation ended, and how to say so."""

from dataclasses import dataclass
from typing import Literal

from .failure import Category, Failure, Retry

Outcome = Literal["completed", "failed", "incomplete", "cancelled", "suspended"]
Reason = Literal[
    "budget_exhausted",
    "iteration_limit",
    "output_truncated",
    "content_filtered",
    "tool_calls_unanswered",
    "stopped_early",
    "unverified",
]

REASONS: dict[Reason, tuple[Category, str]] = {
    "budget_exhausted": ("budget", "a budget ran out"),
    "iteration_limit": ("budget", "it reached its iteration limit"),
    "output_truncated": ("output", "the answer was cut off at the output limit"),
    "content_filtered": ("output", "the answer was filtered or refused"),
    "tool_calls_unanswered": ("app", "the model asked for tools and got no answer"),
    "stopped_early": ("output", "the model stopped before it had finished"),
    "unverified": ("app", "a fault in spanledger hid how it ended"),
}


@dataclass(frozen=True, slots=True)
class Ending:
    """An outcome with its details."""

    outcome: Outcome
    reason: Reason | None = None
    error_type: str | None = None
    failure: Failure | None = None
    used: float | None = None  # of `max`, when a limit ended it
    max: float | None = None
    dimension: str | None = None
    budget: str | None = None  # the one that refused
    origin: str | None = None  # the span below in which the exception was first seen


def incomplete(
    reason: Reason, used: float | None = None, most: float | None = None, dimension: str | None = None
) -> Ending:
    return Ending("incomplete", reason, reason, Failure(category=REASONS[reason][0]), used, most, dimension)


def failed(error_type: str, category: Category, *, retryable: bool = False) -> Ending:
    return Ending("failed", None, error_type, Failure(category=category, retry=Retry(retryable=retryable)))


def cancelled(error_type: str) -> Ending:
    return Ending("cancelled", None, error_type, Failure(category="cancelled"))


COMPLETED = Ending("completed")
SUSPENDED = Ending("suspended")
UNANSWERED = incomplete("tool_calls_unanswered")
UNVERIFIED = incomplete("unverified")
ABANDONED = cancelled("stream_abandoned")
SHUTDOWN = cancelled("shutdown")
ENDED_EARLY = failed("stream_ended_early", "connection", retryable=True)
TOOL_ERROR = failed("tool_error", "tool")


def amount(value: float, dimension: str | None) -> str:
    return f"${value:,.6f}".rstrip("0").rstrip(".") if dimension == "cost_usd" else f"{value:,.0f}"


def used_of(used: float, most: float, dimension: str | None) -> str:
    unit = f" {dimension.replace('_', ' ')}" if dimension and dimension != "cost_usd" else ""
    return f"{amount(used, dimension)} of {amount(most, dimension)}{unit}"


def explain(ending: Ending) -> str:
    """Why it is unfinished, in our own words alone."""
    if ending.outcome == "suspended":
        return "it is waiting for approval"
    if ending.reason is None:
        return f"it {'failed with' if ending.outcome == 'failed' else 'was cancelled by'} {ending.error_type}"
    why = REASONS[ending.reason][1]
    if ending.used is None or ending.max is None:
        return why
    return f"{why} (used {used_of(ending.used, ending.max, ending.dimension)})"
