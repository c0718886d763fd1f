"""Logs each alert and sends it on to the receivers that the settings name."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

from .._budgets.shared import WITHHELD
from .._budgets.shared.folders import SharedFolder
from .._config.family import Family
from .._config.settings import ALERT_WEBHOOK, Settings
from .._core.alert import BudgetAlert, describe, is_of_one_turn
from .._support import LOCK, contained
from .._support.worker import BackgroundWorker
from .callback import Callback
from .outbox import Outbox, Receiver, is_delivering, log
from .relay import Inbox, Relay

EXIT_WAIT_S = 3
"""How long an exit waits for the alerts that have yet to be delivered."""

_CHECK_INBOXES_EVERY_S = 0.25
_WEBHOOK = "alert_webhook"
_CALLBACK = "on_budget"


class Receivers:
    """Where alerts go under one runtime's settings."""

    def __init__(self, settings: Settings, find_family: Callable[[], Family]) -> None:
        self._find_family = find_family
        self._by_setting: dict[str, Receiver] = {}
        self._withheld_from_children: dict[str, Receiver] = {}

        if settings.alert_webhook == WITHHELD:
            self._by_setting[_WEBHOOK] = Relay(find_family().folder, _WEBHOOK)
        elif settings.alert_webhook:
            from .webhook import Webhook  # Importing spanledger loads no HTTP module.

            self._by_setting[_WEBHOOK] = Webhook(settings.alert_webhook)
            is_from_the_file = _WEBHOOK not in settings.arguments and ALERT_WEBHOOK not in settings.variables
            if not is_from_the_file:  # Every child reads the file for itself.
                self._withheld_from_children[_WEBHOOK] = self._by_setting[_WEBHOOK]

        if callable(settings.on_budget):
            self._by_setting[_CALLBACK] = Callback(settings.on_budget)
            self._withheld_from_children[_CALLBACK] = self._by_setting[_CALLBACK]
        elif settings.on_budget == WITHHELD:
            self._by_setting[_CALLBACK] = Relay(find_family().folder, _CALLBACK)

    def announce(self, alert: BudgetAlert) -> None:
        """Log an alert, and queue it for each receiver. This never waits for a receiver."""
        with contained("send an alert"):
            for setting, receiver in self._by_setting.items():
                # A function that calls a model under a budget per turn would otherwise be called without end.
                would_loop = setting == _CALLBACK and is_delivering() and is_of_one_turn(alert)
                if not would_loop:
                    _deliveries().outboxes[setting].put(receiver, alert)
            _log(alert)

    def serve_children(self) -> None:
        """Begin to take the alerts of child processes for the receivers that they are not given."""
        if self._withheld_from_children:
            _deliveries().open_inboxes(self._find_family().folder, self._withheld_from_children)


class _Deliveries:
    """One process's outboxes and inboxes. They outlast a change of settings, so that no waiting alert is lost."""

    def __init__(self) -> None:
        self.outboxes = {_WEBHOOK: Outbox("the webhook"), _CALLBACK: Outbox("on_budget")}
        self._inboxes: dict[str, tuple[Inbox, Receiver]] = {}
        self._inbox_worker = BackgroundWorker(self._check_inboxes, _CHECK_INBOXES_EVERY_S)

    def open_inboxes(self, folder: SharedFolder, receivers: Mapping[str, Receiver]) -> None:
        for setting, receiver in receivers.items():
            inbox = Inbox(folder, setting)
            # A child that finds no inbox says so, if it has an alert.
            with suppress(OSError, RuntimeError):
                self._inbox_worker.start()
                inbox.open()
                self._inboxes[setting] = (inbox, receiver)

    def flush(self, deadline: float) -> bool:
        if self._inboxes:
            self._inbox_worker.submit(self._check_inboxes).wait(deadline - time.monotonic())
        finished = [outbox.flush(deadline) for outbox in self.outboxes.values()]
        return all(finished)

    def close(self, deadline: float) -> None:
        if self._inboxes:
            self._inbox_worker.submit(self._close_inboxes).wait(deadline - time.monotonic())
        for outbox in self.outboxes.values():
            outbox.close(deadline)

    # The remaining methods run on the inboxes' thread.

    def _check_inboxes(self) -> None:
        for setting, (inbox, receiver) in list(self._inboxes.items()):
            for alert in inbox.take():
                self.outboxes[setting].put(receiver, alert)

    def _close_inboxes(self) -> None:
        while self._inboxes:
            setting, (inbox, receiver) = self._inboxes.popitem()
            for alert in inbox.close():
                self.outboxes[setting].put(receiver, alert)


_deliveries_by_pid: dict[int, _Deliveries] = {}


def flush(deadline: float) -> bool:
    """Wait until the alerts so far are delivered or given up, and return whether that was by the `deadline`."""
    deliveries = _deliveries_by_pid.get(os.getpid())
    return deliveries is None or deliveries.flush(deadline)


def close() -> None:
    """Wait up to `EXIT_WAIT_S` for the last alerts, and say which were lost, as the process is exiting."""
    deliveries = _deliveries_by_pid.get(os.getpid())
    if deliveries is not None:
        with contained("send an alert"):
            deliveries.close(time.monotonic() + EXIT_WAIT_S)


def _deliveries() -> _Deliveries:
    """Return this process's deliveries. A forked child gets new ones, as the parent's alerts are the parent's."""
    pid = os.getpid()
    with LOCK:
        if pid not in _deliveries_by_pid:
            _deliveries_by_pid.clear()
            _deliveries_by_pid[pid] = _Deliveries()
        return _deliveries_by_pid[pid]


def _log(alert: BudgetAlert) -> None:
    logger = _turn_log() if is_of_one_turn(alert) else log
    # An app that has set no budget can still hit its framework's own limit, and has asked for no warning.
    level = logging.INFO if alert.budget == "iteration_limit" else logging.WARNING
    logger.log(level, "spanledger: %s", describe(alert))


@cache
def _turn_log() -> logging.Logger:
    """Return the logger for budgets per turn, which writes nothing to stderr in an app that has set up no logging.

    Such a budget can raise an alert on every turn, and the turn's report and the receipt show it already.
    """
    logger = log.getChild("turn")
    logger.addHandler(logging.NullHandler())
    return logger
