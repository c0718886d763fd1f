"""Hands alerts to a receiver from a thread, so that no call waits for it, and says which alerts never got there."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar

from .._core.alert import BudgetAlert, is_of_one_turn
from .._support import count_dropped
from .._support.worker import BackgroundWorker

MAX_WAITING = 1000
"""How many alerts may wait in each of an outbox's two queues."""
RETRY_PAUSES_S = (0.5, 1.5, 10.0)
"""The pause before each retry, unless the receiver asks for a longer one."""
MAX_PAUSE_S = 30.0

_REPORT_EVERY_S = 60

log = logging.getLogger("spanledger.alerts")
_is_delivering = ContextVar("spanledger.is_delivering", default=False)

Receiver = Callable[[BudgetAlert], None]
"""Takes one alert to where it should go, or raises `Undelivered`."""


class Undelivered(Exception):
    """Raised by a receiver that did not take an alert.

    Args:
        reason: What went wrong, for the log. It never holds any part of a URL.
        retry_after_s: The least pause before another try, or None if the alert is not to be sent again.
    """

    def __init__(self, reason: str, *, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def is_delivering() -> bool:
    """Return whether the caller runs inside a receiver, as a model call in the app's own function does."""
    return _is_delivering.get()


class Outbox:
    """The alerts that wait for one kind of receiver, and the thread that delivers them.

    Frequent alerts have a queue of their own and go last, so that they never crowd out a tenant's only alert.
    """

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._rare: deque[tuple[Receiver, BudgetAlert]] = deque()
        self._frequent: deque[tuple[Receiver, BudgetAlert]] = deque()
        self._in_flight: BudgetAlert | None = None
        self._unreported_losses: Counter[str] = Counter()  # by reason
        self._known_reasons: set[str] = set()
        self._worker = BackgroundWorker(self._report_losses, _REPORT_EVERY_S)

    def put(self, receiver: Receiver, alert: BudgetAlert) -> None:
        """Queue an alert, or drop it if its queue is full. This never waits."""
        is_frequent = is_of_one_turn(alert) or alert.per == "conversation"
        queue = self._frequent if is_frequent else self._rare
        if len(queue) >= MAX_WAITING:
            self._count_loss(f"{MAX_WAITING} others were waiting")
            return

        queue.append((receiver, alert))
        with suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting. `close` then delivers.
            self._worker.submit(lambda: self._deliver_next(RETRY_PAUSES_S))

    def flush(self, deadline: float) -> bool:
        """Wait until the alerts so far are delivered or given up, and return whether that was by the `deadline`."""
        if not self._count_waiting():
            return True
        if not self._worker.started:
            return False
        return self._worker.submit(lambda: None).wait(deadline - time.monotonic())

    def close(self, deadline: float) -> None:
        """Deliver what can be delivered by the `deadline`, and report all that was lost, as the process is exiting."""
        while not self._worker.started and self._count_waiting() and time.monotonic() < deadline:
            self._deliver_next(pauses=())

        if not self.flush(deadline):
            self._unreported_losses["the process exited first"] += self._count_waiting()
            self._rare.clear()
            self._frequent.clear()
            self._in_flight = None
        self._report_losses()

    def _count_waiting(self) -> int:
        return len(self._rare) + len(self._frequent) + bool(self._in_flight)

    def _deliver_next(self, pauses: Sequence[float]) -> None:
        queue = self._rare or self._frequent
        if not queue:
            return

        receiver, alert = queue[0]
        self._in_flight = alert  # This is set first, so that `flush` never finds the outbox empty too early.
        with suppress(IndexError):  # An exit has just cleared the queue.
            queue.popleft()

        token = _is_delivering.set(True)
        try:
            _deliver(receiver, alert, pauses)
        except Undelivered as failure:
            self._count_loss(str(failure))
        finally:
            self._in_flight = None
            _is_delivering.reset(token)

    def _count_loss(self, reason: str) -> None:
        """Count a lost alert. The first loss for a reason is logged at once, and later ones are logged together."""
        count_dropped("alerts")
        self._unreported_losses[reason] += 1
        if reason not in self._known_reasons:
            self._known_reasons.add(reason)
            self._report_losses()

    def _report_losses(self) -> None:
        for reason in list(self._unreported_losses):
            count = self._unreported_losses.pop(reason, 0)
            if count:
                alerts = "1 alert" if count == 1 else f"{count} alerts"
                log.warning("spanledger: gave up on %s for %s: %s.", alerts, self._destination, reason)


def _deliver(receiver: Receiver, alert: BudgetAlert, pauses: Sequence[float]) -> None:
    """Hand an alert to a receiver, with a retry after each of the pauses. Raise `Undelivered` if no try succeeds."""
    for pause_s in pauses:
        try:
            receiver(alert)
        except Undelivered as failure:
            if failure.retry_after_s is None:
                raise
            time.sleep(min(max(pause_s, failure.retry_after_s), MAX_PAUSE_S))
        else:
            return
    receiver(alert)
