"""How far a model call has got with its provider, from which we tell whether it may have been billed."""

import math
import time
from dataclasses import replace
from enum import Enum
from http import HTTPStatus

from opentelemetry.trace import SpanKind

from .._core import classify, outcome
from .._core.facts import Reply, ReplySource
from .._core.failure import (
    MAX_ATTEMPTS,
    MAX_RECEIPTS,
    MAX_WAIT_S,
    Category,
    Failure,
    Retry,
    is_receipt,
    with_observations,
)
from .._core.outcome import Ending
from .._otel import attributes, names
from .._support.pool_jobs import PoolJob
from .._support.reading import ReadWatch
from .operation import Operation

# The errors of httpx, requests, aiohttp and botocore that are raised before any byte of the request has left.
_NEVER_SENT = {
    "ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError", "LocalProtocolError",
    "InvalidSchema", "ClientConnectorError", "ConnectionTimeoutError", "ClientHttpProxyError",
    "EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError",
}  # fmt: skip

_FIRST_UNBILLED_STATUS = 300  # Providers bill neither a redirect nor an error.
_CATEGORY_OF_STATUS: dict[int, Category] = {
    HTTPStatus.REQUEST_TIMEOUT: "timeout",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit",
}


class CallState(Enum):
    """The states of a model call, in order. A call may skip some, and a retry goes from `UNBILLED` back to `SENT`.

    For a call that ends with no usage, `Progress.may_be_billed` decides from its state whether to estimate it.
    """

    WAITING = "The call waits for its budgets or a cache. A refused call stays here."
    ADMITTED = "The call may go. With a client that we cannot see, it stays here until it has a reply."
    SENT = "The provider may be working on the call."
    UNBILLED = "The call never left, or its latest attempt has failed, or another call has its usage."
    STREAMING = "The reply is arriving."
    RESPONDED = "The call has its reply, or the provider's promise of one."
    CACHED = "A cache has answered the call."


WAITING, ADMITTED, SENT, UNBILLED, STREAMING, RESPONDED, CACHED = CallState  # Members are slow to look up on 3.11.


class _Attempt(Operation):
    """An HTTP attempt that failed, and was followed by another."""

    kind = "attempt"
    span_kind = SpanKind.CLIENT


class Progress:
    """A model call's state, and what its latest HTTP attempt has shown."""

    state = WAITING
    read: ReplySource | None = None  # returns as much of the reply as has come
    attempts = 0
    uncertain = False  # whether an earlier attempt may have been billed
    status: int | None = None  # the HTTP status of the latest attempt
    request_id: str | None = None
    _retry_after: float | None = None
    _should_retry: bool | None = None  # what the server's headers said about retrying
    _request_ids: tuple[str, ...] = ()  # of all attempts
    _attempt_started_at = 0

    # These make it a `Holder`, which is how calls that wait for its reservation see it.
    ticket = 0
    runner: object = None
    is_stated_as_stalled = False
    reader: ReadWatch | None = None
    in_background = False
    pool_job: PoolJob | None = None  # the latest job that the call has given to asyncio's default executor

    @property
    def cached(self) -> bool:
        """Whether a cache has answered the call."""
        return self.state is CACHED

    def stalled_for(self, now: float) -> float:
        """Return for how many seconds the app has kept the call from coming nearer to its end."""
        if self.in_background:
            return math.inf
        if self.reader is None:
            return 0
        return self.reader.unread_for(now)

    def admitted(self) -> None:
        """Record that the budgets have let the call go."""
        if self.state is WAITING:
            self.state = ADMITTED

    def not_sent(self) -> None:
        """Record that the call stopped short of the provider, so that nothing is estimated for it."""
        if self.state in (ADMITTED, SENT):
            self.state = UNBILLED

    def cache_hit(self) -> None:
        """Record that a cache has answered, so that the call is not billed."""
        self.state = CACHED

    def attempt_started(self) -> None:
        self._attempt_started_at = time.time_ns()
        self.state = SENT
        self.attempts += 1
        self.status = None
        self.request_id = None
        self._retry_after = None
        self._should_retry = None

    def attempt_answered(self, status: int, request_id: str | None, wait_s: float | None, retry: bool | None) -> None:
        self.status = status
        self.request_id = request_id
        self._should_retry = retry
        is_plausible_wait = wait_s is not None and 0 <= wait_s <= MAX_WAIT_S
        self._retry_after = wait_s if is_plausible_wait else None
        if request_id and request_id not in self._request_ids:
            self._request_ids += (request_id,)
        if status >= _FIRST_UNBILLED_STATUS and self.state is SENT:
            self.state = UNBILLED

    def raised(self, error: BaseException) -> None:
        """Record the client's exception, which may show that the request never left."""
        if self.state is SENT and was_never_sent(error):
            self.state = UNBILLED

    def attempt_failed(
        self, call: Operation, error: BaseException | None, ending: Ending | None = None
    ) -> Ending | None:
        """Record a span for an attempt that another will follow. `ending` stands in for an error that is not at hand.

        Returns how the attempt ended if it may have been billed, and None otherwise.
        """
        has_error_status = self.status is not None and self.status >= _FIRST_UNBILLED_STATUS
        if error is not None and not has_error_status:
            self.raised(error)
            ending = classify.of_error(error, "connection")
        elif ending is None:
            ending = outcome.failed(str(self.status), "provider")

        may_be_billed = self.state is SENT
        if may_be_billed:
            self.state = UNBILLED
            self.uncertain = True

        attrs = attributes.without_none({names.HTTP_STATUS: self.status, names.REQUEST_ID: self.request_id})
        own_ids = (self.request_id,) if self.request_id else ()
        attempt = _Attempt("attempt", call.inside(), attrs, at=self._attempt_started_at)
        attempt.end(ending=self.explain(ending, error, own_ids))
        return ending if may_be_billed else None

    def responded(self, read: ReplySource, *, streaming: bool = False) -> None:
        """Record that the provider has taken the request. `read` returns as much of the reply as has come."""
        self.read = read
        if self.state is not CACHED:
            self.state = STREAMING if streaming else RESPONDED

    def is_read_by(self, reader: ReadWatch) -> None:
        """Record that the call ends only when the app has read it all. `reader` tells whether the app is reading."""
        self.reader = reader

    def forget_reply(self) -> None:
        """Let go of all that could keep the reply's content alive."""
        self.read = None
        self.reader = None
        self.pool_job = None

    def charged_elsewhere(self) -> None:
        """Record that another call, such as a poll, has been charged for this one's usage."""
        self.state = UNBILLED

    def may_be_billed(self, reply: Reply, ending: Ending) -> bool:
        """Return whether the provider may bill a call that has reported no usage."""
        if self.state is ADMITTED:  # We cannot see its client, so only the ending can tell.
            return ending.failure is not None and ending.failure.category in ("cancelled", "timeout")
        if self.state is RESPONDED:
            return not reply.error or reply.has_output
        return self.state in (SENT, STREAMING)

    def explain(self, ending: Ending, error: BaseException | None, ids: tuple[str, ...] | None = None) -> Ending:
        """Return `ending` with what the attempts have shown added to its failure facts.

        The receipts are the request ids of all the attempts, unless `ids` is given.
        """
        if ending.failure is None or ending.failure.category == "budget":
            return ending

        # The HTTP status explains only a failure, and not a call that was cancelled or is incomplete.
        status = (self.status or 0) if ending.outcome == "failed" else 0
        category = _CATEGORY_OF_STATUS.get(status, ending.failure.category)
        retry = Retry(
            attempts=min(max(1, self.attempts), MAX_ATTEMPTS),
            retryable=self._is_retryable(error, category, status),
            after_s=self._retry_after,
        )

        if ids is None:
            ids = self._request_ids
        receipts = tuple(filter(is_receipt, ids))[-MAX_RECEIPTS:]
        return replace(ending, failure=with_observations(Failure(category=category, retry=retry), receipts, "none"))

    def _is_retryable(self, error: BaseException | None, category: Category, status: int) -> bool:
        """Return whether a retry could succeed: by the server's word, or else the client's, or else the failure."""
        if self._should_retry is not None:
            return self._should_retry
        if error is not None:
            stated = classify.stated_retryable(error)
            if stated is not None:
                return stated
        is_transient_status = status == HTTPStatus.CONFLICT or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        return category in classify.TRANSIENT or is_transient_status


def was_never_sent(error: BaseException) -> bool:
    """Return whether an HTTP library raised this error before any byte of its request had left."""
    for cause in classify.causes(error):
        class_names = {kind.__name__ for kind in type(cause).__mro__}
        if class_names & _NEVER_SENT:
            return True
    return False
