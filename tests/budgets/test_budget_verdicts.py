"""The budgets alone, with no span, operation or client."""

import pytest
from budget_stores import worker

from spanledger import Budget
from spanledger._budgets import resolve
from spanledger._budgets.reservation import Reservation
from spanledger._core.budget import Amounts, Need

DAILY = Budget(name="daily", tokens=100, per="tenant.id", window="day", action="stop")


@pytest.fixture
def store(store_url, clock):
    yield (made := worker(store_url, clock))
    made.flush()


def reservation(store, tenant, tokens):
    applied = []
    keys = resolve.KeySource(attribute={"tenant.id": tenant}.get, baggage={}, trace_id=1)
    resolve.add(applied, [(DAILY,)], keys, resolve.BudgetOwner(depth=2, inferred=False))
    amounts = Amounts(tokens=tokens, model_calls=1)
    return Reservation(applied, store, Need(amounts, amounts))


def of_the_store(verdict):
    assert verdict.pending.wait(60)
    return verdict.pending.result


def reserve(room):
    return of_the_store(room.reserve(enforce=True, wrapping_up=False))


def test_room_that_is_reserved_refuses_others_until_it_is_settled(store):
    first = reservation(store, "acme", 60)
    assert not reserve(first).refusals

    verdict = reserve(reservation(store, "acme", 60))
    assert [(refusal.cause, refusal.depth) for refusal in verdict.refusals] == [("reserved", 2)]
    assert (verdict.exhausted, verdict.alerts) == (False, [])
    assert not reserve(reservation(store, "initech", 60)).refusals

    of_the_store(first.settle(Amounts(tokens=30, model_calls=1)))
    assert not reserve(reservation(store, "acme", 60)).refusals


def test_each_alert_is_in_one_verdict(store):
    first = reservation(store, "acme", 10)
    reserve(first)
    settled = of_the_store(first.settle(Amounts(tokens=90, model_calls=1)))
    verdicts = [settled, *(reserve(reservation(store, "acme", 20)) for _ in range(2))]
    assert [[(state, use.key, use.used) for state, use in verdict.alerts] for verdict in verdicts] == [
        [("warning", "acme", 90)],
        [("exhausted", "acme", 90)],
        [],
    ]
    assert [verdict.exhausted for verdict in verdicts] == [False, True, True]
