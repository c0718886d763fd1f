"""How an operation ended, and the rules that read it from an exception."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from .errors import BudgetExhausted, UsageMissing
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

# Frameworks' exceptions are known by name, so that no framework is imported to recognise them.
_CONTROL_FLOW: dict[str, Ending] = {
    "GraphInterrupt": SUSPENDED,
    "GraphDrained": SHUTDOWN,
    "GraphBubbleUp": COMPLETED,
    "GeneratorExit": ABANDONED,
}
_LIMITS: dict[str, Reason] = {
    "GraphRecursionError": "iteration_limit",
    "ModelCallLimitExceededError": "iteration_limit",
    "ToolCallLimitExceededError": "iteration_limit",
    "MaxTurnsExceeded": "iteration_limit",
    "LengthFinishReasonError": "output_truncated",
    "ContentFilterFinishReasonError": "content_filtered",
    "ModelRefusalError": "content_filtered",
}
_CATEGORIES: dict[str, Category] = {
    **dict.fromkeys(("TimeoutError", "APITimeoutError", "TimeoutException", "NodeTimeoutError"), "timeout"),
    **dict.fromkeys(("ConnectionError", "APIConnectionError", "TransportError", "IncompleteStreamError"), "connection"),
    **dict.fromkeys(("RateLimitError", "ModelRateLimitError"), "rate_limit"),
    "ModelTimeoutError": "timeout",
    "ModelConnectionError": "connection",
    **dict.fromkeys(("OutputParserException", "UsageMissing"), "output"),
}
TRANSIENT: frozenset[Category] = frozenset(("timeout", "connection", "rate_limit"))
_RETRYABLE_CODES = {
    **dict.fromkeys(("insufficient_quota", "billing_not_active", "billing_error"), False),  # though they come as a 429
    **dict.fromkeys(("overloaded_error", "rate_limit_error"), True),  # also in the middle of a stream, under a 200
}
_MAX_CAUSES = 8


def error_type(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then what it was raised from. A group stands for its first member."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def of_refusal(refusal: BudgetExhausted | UsageMissing) -> Ending:
    if isinstance(refusal, UsageMissing):
        return failed(error_type(refusal), "output")
    ending = incomplete("budget_exhausted", refusal.used, refusal.max, refusal.dimension)
    failure = Failure(category="budget", retry=Retry(attempts=0))
    return replace(ending, error_type=error_type(refusal), failure=failure, budget=refusal.budget)


def of_error(error: BaseException, category: Category) -> Ending:
    """`category` is the one for an exception that says nothing more particular."""
    name, kinds = error_type(error), [kind.__name__ for kind in type(error).__mro__]
    for cause in causes(error):
        if isinstance(cause, BudgetExhausted):
            return replace(of_refusal(cause), error_type=name)
    for kind in kinds:
        if kind in _CONTROL_FLOW:
            return _CONTROL_FLOW[kind]
        if kind in _LIMITS:
            return replace(incomplete(_LIMITS[kind]), error_type=name)
    if not isinstance(error, Exception) or "CancelledError" in kinds:
        return cancelled(name)
    category = "provider" if "ModelError" in kinds else category
    category = next((_CATEGORIES[kind] for kind in kinds if kind in _CATEGORIES), category)
    retryable = stated_retryable(error)
    return failed(name, category, retryable=category in TRANSIENT if retryable is None else retryable)


def stated_retryable(error: BaseException) -> bool | None:
    """What the provider's error code, or else LangChain's class for the error, says of trying again."""
    for cause in causes(error):
        body = getattr(cause, "__dict__", {}).get("body")
        detail = body.get("error", body) if isinstance(body, dict) else None
        for code in (detail.get("code"), detail.get("type")) if isinstance(detail, dict) else ():
            if isinstance(code, str) and code in _RETRYABLE_CODES:
                return _RETRYABLE_CODES[code]
    said = getattr(error, "is_retryable", None)
    return said if isinstance(said, bool) else None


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
