"""Drives a store directly, as one worker of a fleet."""

import threading

from budget_redis import DEADLINE_S

from spanledger._budgets import rules
from spanledger._budgets.rules import ReservationLine
from spanledger._core.budget import Amounts, Need
from spanledger._operations.stores import open_store
from spanledger._support import LOCK

ONE_CALL = Amounts(model_calls=1)


def worker(url, clock=None):
    store = open_store(url, "local")
    store.clock = clock or store.clock
    return store


def line(store, budget, key=None, *, enforced=True, **manner):
    return ReservationLine(budget, store.counter(budget, key), enforced=enforced, **manner)


def answered(request, *arguments):
    done = threading.Event()
    request(*arguments, done.set)
    assert done.wait(DEADLINE_S)


def reserve(store, lines, expected=ONE_CALL, least=None):
    """Whether it was granted."""
    answered(store.reserve, lines, Need(expected, least or expected))
    return not any(line.denial for line in lines)


def settle(store, lines, spent):
    with LOCK:
        rules.settle(lines, spent)
    answered(store.publish, lines)
