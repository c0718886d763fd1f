"""How far a model call has got with its provider. Whether it may have been billed follows from this alone."""

import math
import time
from dataclasses import replace
from enum import Enum

from opentelemetry.trace import SpanKind

from .._core import classify, outcome
from .._core.facts import Reply, ReplySource
from .._core.failure import MAX_ATTEMPTS, MAX_RECEIPTS, MAX_WAIT_S, Failure, Retry, adding, is_receipt
from .._core.outcome import Ending
from .._otel import attributes, names
from .._support.pool_jobs import PoolJob
from .._support.reading import ReadWatch
from .operation import Operation

# Errors of httpx, requests, aiohttp and botocore that come before anything has left.
_NEVER_SENT = {
    "ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError", "LocalProtocolError",
    "InvalidSchema", "ClientConnectorError", "ConnectionTimeoutError", "ClientHttpProxyError",
    "EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError",
}  # fmt: skip


class CallState(Enum):
    """A call goes down this list, and may skip steps. A retry goes from `UNBILLED` back to `SENT`."""

    WAITING = "for its budgets or a cache; a refused call stays here"
    ADMITTED = "it may go; a client that we cannot see stays here until it replies"
    SENT = "the provider may be working on it"
    UNBILLED = "it never left, its latest attempt has failed, or another call has its usage"
    STREAMING = "its reply is arriving"
    RESPONDED = "it has its reply, or the promise of one"
    CACHED = "a cache has answered"


WAITING, ADMITTED, SENT, UNBILLED, STREAMING, RESPONDED, CACHED = CallState  # Members are slow to look up on 3.11.


class _Attempt(Operation):
    """An HTTP try that failed, and was followed by another."""

    kind, span_kind = "attempt", SpanKind.CLIENT


class Progress:
    """A call's state, and what its latest HTTP try has shown. `CallHandle` says what each verb means."""

    state = WAITING
    read: ReplySource | None = None
    attempts = 0
    uncertain = False  # whether an earlier try may have been billed
    status: int | None = None
    request_id: str | None = None
    _retry_after: float | None = None
    _should_retry: bool | None = None  # the server's own word
    _request_ids: tuple[str, ...] = ()
    _started = 0

    # As the calls that wait for its reservation see it.
    ticket = 0
    runner: object = None
    is_stated_as_stalled = False
    reader: ReadWatch | None = None
    in_background = False
    pool_job: PoolJob | None = None  # the latest that it has given to asyncio's default executor

    def stalled_for(self, now: float) -> float:
        if self.in_background:
            return math.inf
        return self.reader.unread_for(now) if self.reader else 0

    def admitted(self) -> None:
        if self.state is WAITING:
            self.state = ADMITTED

    def not_sent(self) -> None:
        if self.state in (ADMITTED, SENT):
            self.state = UNBILLED

    def cache_hit(self) -> None:
        self.state = CACHED

    def attempt_started(self) -> None:
        self.state, self.attempts, self._started = SENT, self.attempts + 1, time.time_ns()
        self.status = self.request_id = self._retry_after = self._should_retry = None

    def attempt_answered(self, status: int, request_id: str | None, wait_s: float | None, retry: bool | None) -> None:
        self.status, self.request_id, self._should_retry = status, request_id, retry
        self._retry_after = wait_s if wait_s is not None and 0 <= wait_s <= MAX_WAIT_S else None
        if request_id and request_id not in self._request_ids:
            self._request_ids += (request_id,)
        if status >= 300 and self.state is SENT:
            self.state = UNBILLED

    def raised(self, error: BaseException) -> None:
        kinds = (kind.__name__ for cause in classify.causes(error) for kind in type(cause).__mro__)
        if self.state is SENT and not _NEVER_SENT.isdisjoint(kinds):
            self.state = UNBILLED

    def attempt_failed(
        self, call: Operation, error: BaseException | None, ending: Ending | None = None
    ) -> Ending | None:
        """Return how the try ended if it may have been billed. `ending` stands in for an error that is not at hand."""
        if error is not None and (self.status is None or self.status < 300):
            self.raised(error)
            ending = classify.of_error(error, "connection")
        elif ending is None:
            ending = outcome.failed(str(self.status), "provider")
        may_be_billed = self.state is SENT
        if may_be_billed:
            self.state, self.uncertain = UNBILLED, True
        attrs = attributes.present({names.HTTP_STATUS: self.status, names.REQUEST_ID: self.request_id})
        own = (self.request_id,) if self.request_id else ()
        _Attempt("attempt", call.inside(), attrs, at=self._started).end(ending=self.explain(ending, error, own))
        return ending if may_be_billed else None

    def responded(self, read: ReplySource, streaming: bool) -> None:
        self.read = read
        if self.state is not CACHED:
            self.state = STREAMING if streaming else RESPONDED

    def forget_reply(self) -> None:
        self.read = self.reader = self.pool_job = None

    def charged_elsewhere(self) -> None:
        self.state = UNBILLED

    def may_be_billed(self, reply: Reply, ending: Ending) -> bool:
        """For a call that reported no usage."""
        if self.state is ADMITTED:  # Its client is out of our sight, so only the ending can tell.
            return ending.failure is not None and ending.failure.category in ("cancelled", "timeout")
        if self.state is RESPONDED:
            return not reply.error or reply.has_output
        return self.state in (SENT, STREAMING)

    def explain(self, ending: Ending, error: BaseException | None, ids: tuple[str, ...] | None = None) -> Ending:
        """Add what the tries showed to the facts of a failure. `ids` replaces the request ids of them all."""
        if ending.failure is None or ending.failure.category == "budget":
            return ending
        category, status, failed = ending.failure.category, self.status or 0, ending.outcome == "failed"
        if failed and status in (408, 429):
            category = "timeout" if status == 408 else "rate_limit"
        retryable = self._should_retry
        if retryable is None and error is not None:
            retryable = classify.stated_retryable(error)
        if retryable is None:
            retryable = category in classify.TRANSIENT or (failed and (status == 409 or status >= 500))
        retry = Retry(attempts=min(max(1, self.attempts), MAX_ATTEMPTS), retryable=retryable, after_s=self._retry_after)
        ids = tuple(filter(is_receipt, self._request_ids if ids is None else ids))[-MAX_RECEIPTS:]
        return replace(ending, failure=adding(Failure(category=category, retry=retry), ids, "none"))
