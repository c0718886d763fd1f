"""Works out from an exception how the work that raised it has ended."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from .errors import BudgetExhausted, SpanledgerError, UsageMissing
from .failure import MAX_WAIT_S, Category, Failure, Retry
from .outcome import ABANDONED, COMPLETED, SHUTDOWN, SUSPENDED, Ending, Reason, cancelled, failed, incomplete

# The next four tables know exceptions by the names of their classes, so that we import no library to recognise them.
# A name that an app might give to a class of its own has its package in front.
_CONTROL_FLOW: dict[str, Ending] = {
    "GraphInterrupt": SUSPENDED,
    "GraphDrained": SHUTDOWN,
    "GraphBubbleUp": COMPLETED,
    "GeneratorExit": ABANDONED,
    "haystack.BreakpointException": SUSPENDED,
    "pydantic_ai.ApprovalRequired": SUSPENDED,
    "pydantic_ai.CallDeferred": SUSPENDED,
    "workflows.WaitingForEvent": SUSPENDED,
    "strands.InterruptException": SUSPENDED,
    "agent_framework.UserInputRequiredException": SUSPENDED,
    "agent_framework.MiddlewareTermination": COMPLETED,
    "agno.StopAgentRun": COMPLETED,
}
_INCOMPLETE_REASONS: dict[str, Reason] = {
    "GraphRecursionError": "iteration_limit",
    "ModelCallLimitExceededError": "iteration_limit",
    "ToolCallLimitExceededError": "iteration_limit",
    "MaxTurnsExceeded": "iteration_limit",
    "pydantic_ai.UsageLimitExceeded": "iteration_limit",
    "LlmCallsLimitExceededError": "iteration_limit",
    "PipelineMaxComponentRuns": "iteration_limit",
    "inspect_ai.LimitExceededError": "iteration_limit",
    "WorkflowConvergenceException": "iteration_limit",
    "LengthFinishReasonError": "output_truncated",
    "pydantic_ai.OutputTokenLimitExceeded": "output_truncated",
    "MaxTokensReachedException": "output_truncated",
    "pydantic_ai.ContentFilterError": "content_filtered",
    "ContentFilterFinishReasonError": "content_filtered",
    "ModelRefusalError": "content_filtered",
    "ChatClientContentFilterException": "content_filtered",
    "AgentContentFilterException": "content_filtered",
}
_CANCELLATIONS = {
    "CancelledError",
    "pydantic_ai.RunCancelled",
    "WorkflowCancelledByUser",
    "TerminateSampleError",
    "agno.RunCancelledException",
}
_CATEGORIES: dict[str, Category] = {
    "TimeoutError": "timeout",
    "APITimeoutError": "timeout",
    "TimeoutException": "timeout",
    "NodeTimeoutError": "timeout",
    "ModelTimeoutError": "timeout",
    "WorkflowTimeoutError": "timeout",
    "ConnectionError": "connection",
    "APIConnectionError": "connection",
    "TransportError": "connection",
    "IncompleteStreamError": "connection",
    "ModelConnectionError": "connection",
    "RateLimitError": "rate_limit",
    "ModelRateLimitError": "rate_limit",
    "OutputParserException": "output",
    "UsageMissing": "output",
    "dspy.LMTimeoutError": "timeout",
    "dspy.LMTransportError": "connection",
    "dspy.LMRateLimitError": "rate_limit",
    "dspy.LMProviderError": "provider",
    "dspy.AdapterParseError": "output",
    # lm15's timeouts are kinds of its `TransportError`. DSPy bundles a copy of it.
    "dspy.ConnectTimeout": "timeout",
    "dspy.ReadTimeout": "timeout",
    "dspy.WriteTimeout": "timeout",
    "lm15.ConnectTimeout": "timeout",
    "lm15.ReadTimeout": "timeout",
    "lm15.WriteTimeout": "timeout",
    # The rest are raised by requests, aiohttp and botocore.
    "Timeout": "timeout",
    "ReadTimeoutError": "timeout",
    "ConnectTimeoutError": "timeout",
    "ServerTimeoutError": "timeout",
    "ClientConnectionError": "connection",
    "ClientPayloadError": "connection",
    "HTTPClientError": "connection",
    "ProtocolError": "connection",
    "ChunkedEncodingError": "connection",
    # These are raised by the standard library and urllib3.
    "socket.gaierror": "connection",
    "ssl.SSLError": "connection",
    "http.IncompleteRead": "connection",
    "urllib3.NewConnectionError": "connection",
    "urllib3.ProxyError": "connection",
    "urllib3.SSLError": "connection",
}
# Each of these stands for any error of its library, and has the real one as its `reason`.
_ERRORS_WITH_A_REASON = {"urllib.URLError", "urllib3.MaxRetryError"}

TRANSIENT: frozenset[Category] = frozenset(("timeout", "connection", "rate_limit"))
"""A failure in one of these categories is retryable, unless the error itself says otherwise."""

_RETRYABLE_BY_CODE = {
    # These codes are not retryable, although they come with the status 429.
    "insufficient_quota": False,
    "billing_not_active": False,
    "billing_error": False,
    # These are retryable even in the middle of a stream, where the status is 200.
    "overloaded_error": True,
    "rate_limit_error": True,
}
_MAX_CAUSES = 8


def error_type(error: BaseException) -> str:
    """Return the `error.type` of an exception: its class's name, with the module unless the class is built in."""
    error_class = type(error)
    if error_class.__module__ == "builtins":
        return error_class.__qualname__
    return f"{error_class.__module__}.{error_class.__qualname__}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then each exception that it was raised from. The cause of a group is its first member."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def refusal_behind(error: BaseException) -> SpanledgerError | None:
    """Return our exception that `error` is, or that a library raised `error` for. Return None if there is none."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None or isinstance(cause, SpanledgerError):
            return cause
        cause = cause.__cause__ or cause.__context__  # Some libraries raise their own error without `from`.
    return None


def of_refusal(refusal: BudgetExhausted | UsageMissing) -> Ending:
    """Return the ending of work that one of our own exceptions stopped."""
    if isinstance(refusal, UsageMissing):
        return failed(error_type(refusal), "output")

    ending = incomplete("budget_exhausted", used=refusal.used, most=refusal.max, dimension=refusal.dimension)
    wait = seconds_to_reset(refusal)
    if wait is not None:
        wait = min(wait, MAX_WAIT_S)
    failure = Failure(category="budget", retry=Retry(attempts=0, after_s=wait))
    return replace(ending, error_type=error_type(refusal), failure=failure, budget=refusal.budget)


def seconds_to_reset(refusal: BudgetExhausted) -> int | None:
    """Return the seconds until the refusing budget's window ends, and at least 1. Return None if that is unknown."""
    if not refusal.resets_at:
        return None
    seconds = refusal.resets_at.timestamp() - time.time()
    return max(1, math.ceil(seconds))


def of_error(error: BaseException, category: Category) -> Ending:
    """Return the ending of work that raised `error`. `category` applies if the exception's class suggests no other."""
    name = error_type(error)
    for cause in causes(error):
        if isinstance(cause, BudgetExhausted):
            return replace(of_refusal(cause), error_type=name)

    class_names = _class_names(type(error))
    for class_name in class_names:
        if class_name in _CONTROL_FLOW:
            return _CONTROL_FLOW[class_name]
        if class_name in _INCOMPLETE_REASONS:
            return replace(incomplete(_INCOMPLETE_REASONS[class_name]), error_type=name)

    is_cancellation = not _CANCELLATIONS.isdisjoint(class_names) and "TimeoutError" not in class_names
    if is_cancellation or not isinstance(error, Exception):
        return cancelled(name)

    reason = vars(error).get("reason")
    if isinstance(reason, Exception) and not _ERRORS_WITH_A_REASON.isdisjoint(class_names):
        class_names = _class_names(type(reason))
        category = "connection" if isinstance(reason, OSError) else category

    category = _category_of(class_names, default=category)
    retryable = stated_retryable(error)
    if retryable is None:
        retryable = category in TRANSIENT
    return failed(name, category, retryable=retryable)


def stated_retryable(error: BaseException) -> bool | None:
    """Return whether the provider's error code, or else LangChain's class of error, says that a retry could succeed.

    Return None if neither says.
    """
    for cause in causes(error):
        for code in _error_codes(cause):
            if isinstance(code, str) and code in _RETRYABLE_BY_CODE:
                return _RETRYABLE_BY_CODE[code]

    is_retryable = getattr(error, "is_retryable", None)
    return is_retryable if isinstance(is_retryable, bool) else None


def _class_names(error_class: type) -> list[str]:
    """Return the names of a class and of its bases, nearest first, each alone and with its package in front."""
    class_names = []
    for base in error_class.__mro__:
        package, _, _ = str(base.__module__).partition(".")
        class_names.append(base.__name__)
        class_names.append(f"{package}.{base.__name__}")
    return class_names


def _category_of(class_names: list[str], default: Category) -> Category:
    for class_name in class_names:
        if class_name in _CATEGORIES:
            return _CATEGORIES[class_name]
    if "ModelError" in class_names:
        return "provider"
    return default


def _error_codes(error: BaseException) -> list[object]:
    """Return the `code` and the `type` from the response body that a client has kept on its exception, if any."""
    body = getattr(error, "__dict__", {}).get("body")
    if not isinstance(body, dict):
        return []
    details = body.get("error", body)
    if not isinstance(details, dict):
        return []
    return [details.get("code"), details.get("type")]
