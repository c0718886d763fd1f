"""A shared store tells each worker which of the others' reservations will not end soon."""

import pytest
from budget_stores import answered, line, reserve, settle, worker

from spanledger import Budget
from spanledger._core.budget import NOTHING, Amounts

TOKENS = Budget(name="all", per="all", tokens=100, action="stop")


@pytest.fixture
def workers(shared_url):
    made = [worker(shared_url) for _ in range(3)]
    yield made
    for store in made:
        store.flush()


def hold(store, tokens, *, stalled=0):
    held = line(store, TOKENS)
    assert reserve(store, [held], Amounts(tokens=tokens))
    held.counter.stalled = Amounts(tokens=stalled)
    answered(store.publish, [held])
    return held


def seen_by(store):
    """Return the tokens that the other workers have reserved, and how many of those are stalled."""
    looking = line(store, TOKENS)
    answered(store.refresh, [looking])
    return looking.counter.reserved_elsewhere.tokens, looking.counter.stalled_elsewhere.tokens


def test_each_worker_sees_the_stalled_part_of_the_others_reservations(workers):
    hold(workers[0], 50, stalled=20)
    hold(workers[1], 30, stalled=30)
    assert [seen_by(store) for store in workers] == [(30, 30), (50, 20), (80, 50)]


def test_a_refusal_brings_the_stalled_part_with_it(workers):
    hold(workers[0], 90, stalled=90)
    refused = line(workers[1], TOKENS)
    assert not reserve(workers[1], [refused], Amounts(tokens=11))
    assert (refused.denial.cause, refused.counter.stalled_elsewhere.tokens) == ("reserved", 90)
    assert reserve(workers[1], [line(workers[1], TOKENS)], Amounts(tokens=10))


def test_a_reservation_that_moves_again_is_no_longer_stalled(workers):
    held = hold(workers[0], 50, stalled=50)
    held.counter.stalled = NOTHING
    answered(workers[0].publish, [held])
    assert seen_by(workers[1]) == (50, 0)


def test_no_more_is_stalled_than_is_reserved(workers):
    held = hold(workers[0], 50, stalled=70)
    assert seen_by(workers[1]) == (50, 50)
    settle(workers[0], [held], Amounts(tokens=5))
    assert seen_by(workers[1]) == (0, 0)
