"""A read of a shared store sees what its own process has spent."""

import threading

from budget_redis import DEADLINE_S
from budget_stores import ONE_CALL, line, worker

from spanledger import Budget
from spanledger._budgets import rules
from spanledger._budgets.records import CounterId
from spanledger._core.budget import Amounts, Need
from spanledger._support import LOCK


def test_a_read_does_not_overtake_a_call_that_was_settled_before_it(shared_url):
    store = worker(shared_url)
    budget = Budget(name="all", per="all", tokens=100, action="stop")
    lines = [line(store, budget)]
    reserved = threading.Event()
    resume = threading.Event()

    def hold_up_the_stores_thread():
        reserved.set()
        resume.wait(DEADLINE_S)

    store.reserve(lines, Need(ONE_CALL, ONE_CALL), hold_up_the_stores_thread)
    assert reserved.wait(DEADLINE_S)
    with LOCK:
        rules.settle(lines, Amounts(tokens=5, model_calls=1))
    store.publish(lines, lambda: None)
    answer = store.read(CounterId.at(budget, None, store.clock()))
    resume.set()

    assert answer.wait(DEADLINE_S)
    store.flush()
    assert answer.result.used.tokens == 5
