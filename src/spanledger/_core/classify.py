"""Reads from an exception how the work that raised it has ended."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from .errors import BudgetExhausted, SpanledgerError, UsageMissing
from .failure import MAX_WAIT_S, Category, Failure, Retry
from .outcome import ABANDONED, COMPLETED, SHUTDOWN, SUSPENDED, Ending, Reason, cancelled, failed, incomplete

# Frameworks' exceptions are known by name, so that no framework is imported to recognise them. A name that an app
# might give to a class of its own has its package in front.
_CONTROL_FLOW: dict[str, Ending] = {
    "GraphInterrupt": SUSPENDED,
    "GraphDrained": SHUTDOWN,
    "GraphBubbleUp": COMPLETED,
    "GeneratorExit": ABANDONED,
    **dict.fromkeys(("pydantic_ai.ApprovalRequired", "pydantic_ai.CallDeferred"), SUSPENDED),
    **dict.fromkeys(("workflows.WaitingForEvent", "strands.InterruptException"), SUSPENDED),
}
_LIMITS: dict[str, Reason] = {
    "GraphRecursionError": "iteration_limit",
    "ModelCallLimitExceededError": "iteration_limit",
    "ToolCallLimitExceededError": "iteration_limit",
    "MaxTurnsExceeded": "iteration_limit",
    **dict.fromkeys(("pydantic_ai.UsageLimitExceeded", "LlmCallsLimitExceededError"), "iteration_limit"),
    "LengthFinishReasonError": "output_truncated",
    **dict.fromkeys(("pydantic_ai.OutputTokenLimitExceeded", "MaxTokensReachedException"), "output_truncated"),
    "pydantic_ai.ContentFilterError": "content_filtered",
    "ContentFilterFinishReasonError": "content_filtered",
    "ModelRefusalError": "content_filtered",
}
_CANCELLATIONS = {"CancelledError", "pydantic_ai.RunCancelled", "WorkflowCancelledByUser"}
_CATEGORIES: dict[str, Category] = {
    **dict.fromkeys(("TimeoutError", "APITimeoutError", "TimeoutException", "NodeTimeoutError"), "timeout"),
    **dict.fromkeys(("ConnectionError", "APIConnectionError", "TransportError", "IncompleteStreamError"), "connection"),
    # These are requests', aiohttp's and botocore's.
    **dict.fromkeys(("Timeout", "ReadTimeoutError", "ConnectTimeoutError", "ServerTimeoutError"), "timeout"),
    **dict.fromkeys(("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "ProtocolError"), "connection"),
    "ChunkedEncodingError": "connection",
    **dict.fromkeys(("RateLimitError", "ModelRateLimitError"), "rate_limit"),
    **dict.fromkeys(("ModelTimeoutError", "WorkflowTimeoutError"), "timeout"),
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


def refusal_behind(error: BaseException) -> SpanledgerError | None:
    """The refusal for which a library has raised `error`. Some do so without `from`."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None or isinstance(cause, SpanledgerError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


def of_refusal(refusal: BudgetExhausted | UsageMissing) -> Ending:
    if isinstance(refusal, UsageMissing):
        return failed(error_type(refusal), "output")
    ending = incomplete("budget_exhausted", refusal.used, refusal.max, refusal.dimension)
    wait = seconds_to_reset(refusal)
    failure = Failure(category="budget", retry=Retry(attempts=0, after_s=wait and min(wait, MAX_WAIT_S)))
    return replace(ending, error_type=error_type(refusal), failure=failure, budget=refusal.budget)


def seconds_to_reset(refusal: BudgetExhausted) -> int | None:
    return max(1, math.ceil(refusal.resets_at.timestamp() - time.time())) if refusal.resets_at else None


def of_error(error: BaseException, category: Category) -> Ending:
    """`category` is the one for an exception that says nothing more particular."""
    name, kinds = error_type(error), [*_names_of(type(error))]
    for cause in causes(error):
        if isinstance(cause, BudgetExhausted):
            return replace(of_refusal(cause), error_type=name)
    for kind in kinds:
        if kind in _CONTROL_FLOW:
            return _CONTROL_FLOW[kind]
        if kind in _LIMITS:
            return replace(incomplete(_LIMITS[kind]), error_type=name)
    if not isinstance(error, Exception) or (_CANCELLATIONS.intersection(kinds) and "TimeoutError" not in kinds):
        return cancelled(name)
    category = "provider" if "ModelError" in kinds else category
    category = next((_CATEGORIES[kind] for kind in kinds if kind in _CATEGORIES), category)
    retryable = stated_retryable(error)
    return failed(name, category, retryable=category in TRANSIENT if retryable is None else retryable)


def _names_of(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        yield base.__name__
        yield f"{str(base.__module__).partition('.')[0]}.{base.__name__}"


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
