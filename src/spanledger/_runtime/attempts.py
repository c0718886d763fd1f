"""The HTTP tries of one model call."""

from __future__ import annotations

import time
from dataclasses import replace

from opentelemetry.trace import SpanKind

from .._core import outcome
from .._core.failure import MAX_ATTEMPTS, MAX_RECEIPTS, MAX_WAIT_S, Failure, Retry, adding, is_receipt
from .._core.outcome import TRANSIENT, Ending
from .._otel import attributes, names
from .operation import Operation

_NEVER_SENT = {
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "UnsupportedProtocol",
    "ProxyError",
    "LocalProtocolError",
}


class _Attempt(Operation):
    kind = "attempt"
    span_kind = SpanKind.CLIENT


class Attempts:
    """Knows the latest try, and turns each earlier one into a span."""

    count = 0
    sent = False  # whether the provider may be working on the latest try
    uncertain = False  # whether an earlier try may have been billed
    status: int | None = None
    request_id: str | None = None
    retry_after: float | None = None
    should_retry: bool | None = None  # the server's own word
    _request_ids: tuple[str, ...] = ()
    _started = 0

    def begin(self) -> None:
        self.count += 1
        self.sent, self._started = True, time.time_ns()
        self.status = self.request_id = self.retry_after = self.should_retry = None

    def responded(
        self, status: int, request_id: str | None, retry_after: float | None, should_retry: bool | None
    ) -> None:
        self.status, self.request_id, self.sent, self.should_retry = status, request_id, status < 300, should_retry
        self.retry_after = retry_after if retry_after is not None and 0 <= retry_after <= MAX_WAIT_S else None
        if request_id and request_id not in self._request_ids:
            self._request_ids += (request_id,)

    def broke(self, error: BaseException) -> None:
        if any(type(cause).__name__ in _NEVER_SENT for cause in outcome.causes(error)):
            self.sent = False

    def retry(self, call: Operation, error: BaseException | None) -> None:
        """The latest try has failed, and another will follow."""
        if error is not None and (self.status is None or self.status < 300):
            self.broke(error)
            ending = outcome.of_error(error, "connection")
        else:
            ending = outcome.failed(str(self.status), "provider")
        self.uncertain, self.sent = self.uncertain or self.sent, False
        facts = attributes.present({names.HTTP_STATUS: self.status, names.REQUEST_ID: self.request_id})
        own = (self.request_id,) if self.request_id else ()
        _Attempt("attempt", call.inside(), facts, at=self._started).end(ending=self.explain(ending, error, own))

    def explain(
        self, ending: Ending, error: BaseException | None, request_ids: tuple[str, ...] | None = None
    ) -> Ending:
        """Add what the tries showed to the facts of a failure."""
        if ending.failure is None or ending.failure.category == "budget":
            return ending
        category, status = ending.failure.category, self.status or 0
        if ending.outcome == "failed" and status in (408, 429):
            category = "timeout" if status == 408 else "rate_limit"
        retryable = self.should_retry
        if retryable is None and error is not None:
            retryable = outcome.stated_retryable(error)
        if retryable is None:
            retryable = category in TRANSIENT or (ending.outcome == "failed" and (status == 409 or status >= 500))
        retry = Retry(attempts=min(max(1, self.count), MAX_ATTEMPTS), retryable=retryable, after_s=self.retry_after)
        ids = tuple(filter(is_receipt, self._request_ids if request_ids is None else request_ids))[-MAX_RECEIPTS:]
        return replace(ending, failure=adding(Failure(category=category, retry=retry), ids, "none"))
