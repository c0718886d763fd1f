"""The state machine behind inferred loops."""

from spanledger._grouping.matcher import Caller, LoopMatcher

HERE, THERE, CHILD = Caller(None, None, (1,)), Caller(None, None, (2,)), Caller(None, None, (3, 1))


def waiting(*places, clock=lambda: 0):
    """One loop in each place, all waiting for the same id."""
    loops = LoopMatcher(clock, idle_s=600)
    for n, caller in enumerate(places):
        loops.add(n, caller, ["id"], resend=False, side_calls=True)
    return loops


def test_an_id_is_answered_from_anywhere():
    assert waiting(HERE).answered_by(["id"], THERE) == 0


def test_a_reused_id_is_told_apart_by_its_place_and_there_belongs_to_the_latest_loop():
    assert waiting(HERE, THERE).answered_by(["id"], THERE) == 1
    assert waiting(HERE, HERE).answered_by(["id"], HERE) == 1
    assert waiting(HERE, HERE).answered_by(["id"], THERE) is None


def test_a_side_call_with_no_span_joins_by_thread_or_task():
    assert [waiting(HERE).beside(caller) for caller in (HERE, CHILD, THERE)] == [0, 0, None]


def test_a_side_call_with_a_span_joins_by_its_root():
    loops = waiting(HERE._replace(root="request"))
    assert [loops.beside(THERE._replace(root=root)) for root in ("request", "another", None)] == [0, None, None]


def test_activity_puts_off_idleness():
    now = 0
    loops = waiting(HERE, THERE, clock=lambda: now)
    now = 599
    loops.touch(0)
    assert loops.idle() == []
    now = 600
    assert loops.idle() == [1]


def test_only_one_caller_takes_a_loop_and_nothing_of_it_stays():
    loops = waiting(HERE)
    assert [loops.remove(0), loops.remove(0)] == [True, False]
    assert not any((loops._entries, loops._active, loops._index))
