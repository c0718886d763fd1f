"""What a loop does after a bad reply stays in its turn, where that cannot be a chat's next question."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from calling import Chat, Messages, Responses
from loop_scripts import SUMMARISE, TOOLS, Loop, endings
from opentelemetry import baggage, context
from scripted_provider import Reply
from seeds import each_seed

import spanledger
from spanledger import Budget, BudgetExhausted

EMPTY = Reply(text="", output=2)
CUT_OFF = Reply(truncated=True)


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", [EMPTY, CUT_OFF], ids=["empty", "cut off"])
def test_a_request_that_is_sent_again_after_a_bad_reply_keeps_its_budget(kind, stream, bad, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    loop = Loop(kind(), provider, stream=stream).rounds(1)
    loop.call(bad)
    loop.call(bad)
    with pytest.raises(BudgetExhausted):
        loop.call()
    assert endings(traces) == ["budget_exhausted"]


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (["assistant"], ["completed"]),
        (["assistant", "system"], ["completed"]),
        (["assistant", "user"], ["output_truncated", "completed"]),
        (["assistant", "user", "system"], ["output_truncated", "completed"]),
    ],
)
def test_a_cut_off_reply_is_continued_in_its_turn_unless_a_user_has_spoken(added, expected, api, provider, traces):
    loop = Loop(api, provider).rounds(1)
    loop.call(CUT_OFF)
    for role in added:
        loop.say(role, "Some words.")
    loop.call()
    assert endings(traces) == expected


def test_a_tool_call_that_was_cut_off_and_asked_for_again_ran_once(api, provider, traces):
    loop = Loop(api, provider).rounds(1)
    loop.call(Reply(tools=["search"], truncated=True))
    loop.rounds(1).call()
    assert endings(traces) == ["completed"]
    assert traces.one("turn")["total.tool_calls"] == 2


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
def test_a_streamed_answer_ends_its_turn_at_once(kind, provider, traces):
    Loop(kind(), provider, stream=True).rounds(2).call(Reply(text="A long answer. " * 20))
    assert traces.one("turn")["outcome"] == "completed"


def try_to_ask(api, tenant=None):
    if tenant:
        context.attach(baggage.set_baggage("tenant.id", tenant))
    with suppress(api.module.BadRequestError):
        api.create(tools=TOOLS)


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_tries_of_a_first_request_that_each_have_a_new_thread_are_one_turn(api, provider, traces):
    provider.play(Reply(status=400), Reply(status=400))
    for _ in range(3):
        in_a_new_thread(try_to_ask, api)
    assert endings(traces) == ["completed"]


def test_an_equal_request_beside_a_failed_one_is_another_turn(api, provider, traces):
    provider.play(Reply(status=400))
    try_to_ask(api)
    in_a_new_thread(try_to_ask, api)
    assert endings(traces) == ["failed", "completed"]


@pytest.mark.parametrize("tenants", [("acme", None), (None, "acme")])
def test_an_equal_request_that_may_be_another_tenants_is_another_turn(tenants, api, provider, traces):
    provider.play(Reply(status=400))
    for tenant in tenants:
        in_a_new_thread(try_to_ask, api, tenant)
    assert endings(traces) == ["failed", "completed"]


def steps_of(loop, chance, expected):
    """Run a loop of random shape, yielding between its calls, and append how it ended and how many calls it made."""
    rounds = chance.randint(1, 4)
    for done in range(rounds):
        detour = chance.choice([None, None, EMPTY, CUT_OFF, "reflects", "submits"]) if done else None
        if detour == "submits":
            loop.rounds(1, "submit")
        elif detour == "reflects" and done >= 2:
            loop.call(tools=())
        elif isinstance(detour, Reply):
            loop.call(detour)
        yield
        loop.rounds(1)
        yield

    last = chance.choice(["answers", "submits", "stops", "pleads", "forbids", "is cut off"])
    if last == "answers":
        loop.call()
    elif last == "pleads":
        loop.say("user", SUMMARISE).call(tools=())
    elif last == "forbids":
        loop.call(**loop.choice("none"))
    elif last == "is cut off":
        loop.call(CUT_OFF)
    else:
        loop.ask_for("submit" if last == "submits" else "search")

    unfinished = {"stops": "tool_calls_unanswered", "is cut off": "output_truncated"}
    if rounds >= 2:
        unfinished |= {"pleads": "iteration_limit", "forbids": "iteration_limit"}
    expected.append((unfinished.get(last, "completed"), loop.calls))


@each_seed(30, quick=3)
def test_loops_of_any_shape_are_one_turn_each_with_a_true_ending(seed, provider, traces):
    chance = random.Random(seed)
    apis = [Chat(), Responses(), Messages()]
    expected = []
    loops = []
    for number in range(6):
        loop = Loop(chance.choice(apis), provider, f"Question {number}", stream=chance.random() < 0.5)
        loops.append(steps_of(loop, chance, expected))

    with spanledger.turn():
        list(loops.pop())
    with traces.tracer.start_as_current_span("job"):
        list(loops.pop())
    while loops:  # The others take turns, and each step has a new thread.
        steps = chance.choice(loops)
        if in_a_new_thread(next, steps, "ended"):
            loops.remove(steps)

    found = zip(endings(traces), [turn["total.model_calls"] for turn in traces.of("turn")], strict=True)
    assert sorted(found) == sorted(expected)
    traces.check_bill(provider)
