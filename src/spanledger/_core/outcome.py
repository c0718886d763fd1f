"""Defines the ways in which an operation can end, and explains them in words."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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


class _ReasonDetails(NamedTuple):
    """The category of failure that a reason for being incomplete belongs to, and the words that explain the reason."""

    category: Category
    explanation: str


REASONS: dict[Reason, _ReasonDetails] = {
    "budget_exhausted": _ReasonDetails("budget", "a budget ran out"),
    "iteration_limit": _ReasonDetails("budget", "it reached its iteration limit"),
    "output_truncated": _ReasonDetails("output", "the answer was cut off at the output limit"),
    "content_filtered": _ReasonDetails("output", "the answer was filtered or refused"),
    "tool_calls_unanswered": _ReasonDetails("app", "the model asked for tools and got no answer"),
    "stopped_early": _ReasonDetails("output", "the model stopped before it had finished"),
    "unverified": _ReasonDetails("app", "a fault in spanledger hid how it ended"),
}


@dataclass(frozen=True, slots=True)
class Ending:
    """How an operation ended: its outcome, with the reason and the facts of any failure."""

    outcome: Outcome
    reason: Reason | None = None
    error_type: str | None = None
    failure: Failure | None = None

    # If a limit ended the operation, these say how much of the limit was used, and in what unit.
    used: float | None = None
    max: float | None = None
    dimension: str | None = None

    budget: str | None = None  # the name of the budget that refused
    origin: str | None = None  # the name of the lower span in which the exception was first seen


def incomplete(
    reason: Reason, used: float | None = None, most: float | None = None, dimension: str | None = None
) -> Ending:
    """Return the ending of unfinished work. If a limit stopped the work, `most` is that limit."""
    failure = Failure(category=REASONS[reason].category)
    return Ending(
        "incomplete", reason=reason, error_type=reason, failure=failure, used=used, max=most, dimension=dimension
    )


def failed(error_type: str, category: Category, *, retryable: bool = False) -> Ending:
    failure = Failure(category=category, retry=Retry(retryable=retryable))
    return Ending("failed", error_type=error_type, failure=failure)


def cancelled(error_type: str) -> Ending:
    return Ending("cancelled", error_type=error_type, failure=Failure(category="cancelled"))


COMPLETED = Ending("completed")
ASKED_TO_FINISH = Ending("completed")  # The reply asked for a finishing tool, which needs no answer.
SUSPENDED = Ending("suspended")
UNANSWERED = incomplete("tool_calls_unanswered")
UNVERIFIED = incomplete("unverified")
ABANDONED = cancelled("stream_abandoned")
SHUTDOWN = cancelled("shutdown")
ENDED_EARLY = failed("stream_ended_early", "connection", retryable=True)
TOOL_ERROR = failed("tool_error", "tool")


def format_amount(value: float, dimension: str | None) -> str:
    """Format an amount for a message: a cost as in `$0.25`, and any other amount as in `1,200`."""
    if dimension == "cost_usd":
        return f"${value:,.6f}".rstrip("0").rstrip(".")
    return f"{value:,.0f}"


def format_use(used: float, most: float, dimension: str | None) -> str:
    """Format the use of a limit for a message, as in `8 of 8 model calls` or `$0.5 of $1`."""
    text = f"{format_amount(used, dimension)} of {format_amount(most, dimension)}"
    if not dimension or dimension == "cost_usd":
        return text
    unit = dimension.replace("_", " ")
    return f"{text} {unit}"


def explain(ending: Ending) -> str:
    """Return a clause that says why an operation did not complete. It quotes neither a model nor an exception."""
    if ending.outcome == "suspended":
        return "it is waiting for approval"

    if ending.reason is None:
        if ending.outcome == "failed":
            return f"it failed with {ending.error_type}"
        return f"it was cancelled by {ending.error_type}"

    explanation = REASONS[ending.reason].explanation
    if ending.used is None or ending.max is None:
        return explanation
    return f"{explanation} (used {format_use(ending.used, ending.max, ending.dimension)})"
