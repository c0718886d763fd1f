import asyncio
import contextlib
import contextvars
import inspect
import json
import pickle
import threading

import pytest
from calling import Chat
from scripted_provider import Reply

import spanledger


@pytest.mark.parametrize("way", ["with", "async with", "function", "coroutine", "generator", "async generator"])
async def test_each_way_of_marking_a_turn_gives_one(way, api, provider, traces):
    def work():
        api.create()
        return spanledger.current_turn()

    async def coroutine():
        return work()

    def generator():
        yield work()

    async def async_generator():
        yield work()

    marked = spanledger.turn("support", attributes={"tenant.id": "acme"}, conversation_id="c-1")
    match way:
        case "with":
            with marked as turn:
                assert work() is turn
        case "async with":
            async with marked as turn:
                assert work() is turn
        case "function":
            turn = marked(work)()
        case "coroutine":
            turn = await marked(coroutine)()
        case "generator":
            (turn,) = marked(generator)()
        case _:
            (turn,) = [item async for item in marked(async_generator)()]

    assert traces.outline() == ["invoke_agent support", "  chat gpt-4o"]
    assert (turn.report.completed, spanledger.current_turn()) == (True, None)
    assert traces.one("turn")["tenant.id"] == "acme"
    assert {span["gen_ai.conversation.id"] for span in traces.spans} == {"c-1"}


def test_a_decorated_function_keeps_its_signature_and_its_sort():
    async def search(query: str, limit: int = 3):
        """Search."""

    for decorated in (spanledger.tool(search), spanledger.turn("x")(search)):
        assert inspect.iscoroutinefunction(decorated)
        assert (inspect.signature(decorated), decorated.__doc__) == (inspect.signature(search), "Search.")


def test_the_report_works_with_no_tracer_provider(api, provider):
    spanledger.instrument()
    provider.play(Reply(input=1000, output=100), Reply(input=2000, output=200))
    with spanledger.turn("support", budget=spanledger.Budget(model_calls=5)) as turn:
        api.create()
        assert (turn.report.outcome, turn.report.usage.input_tokens) == (None, 1000)
        spanledger.tool(name="prune")(lambda: api.create(model="gpt-4o-mini"))()

    report = turn.report
    assert (report.outcome, report.usage.output_tokens, report.usage.cost_usd) == ("completed", 300, 0.00392)
    assert {model: usage.cost_usd for model, usage in report.by_model.items()} == {
        "gpt-4o-2024-08-06": 0.0035,
        "gpt-4o-mini-2024-07-18": 0.00042,
    }
    assert [(use.used, use.left) for use in report.budgets] == [(2, 3)]
    assert [(e.provider, e.http_status, e.finish_reason, e.depth, e.parent) for e in report.events] == [
        ("openai", 200, "stop", 1, "1"),
        ("openai", 200, "stop", 2, "1.2"),
    ]
    assert json.loads(report.to_json())["events"][1]["usage"]["input_tokens"] == 2000
    assert pickle.loads(pickle.dumps(report)) == report


async def test_events_are_in_the_order_of_the_tree_and_not_of_arrival(provider, traces):
    release = threading.Event()
    provider.script = lambda asked: Reply(wait=release.wait if asked.body["model"] == "slow" else None)
    api = Chat(is_async=True)
    async with spanledger.turn() as turn:
        slow = asyncio.create_task(api.create(model="slow"))
        await asyncio.create_task(api.create(model="quick"))
        release.set()
        await slow
    assert [event.model for event in turn.report.events] == ["slow", "quick"]


def test_a_failed_turn_keeps_its_spend_and_the_app_its_exception(api, provider, traces):
    error = KeyError("a private key")

    @spanledger.turn("support")
    def work():
        api.create()
        raise error

    with pytest.raises(KeyError) as raised:
        work()

    assert raised.value is error
    assert (vars(error), error.args) == ({}, ("a private key",))
    report = spanledger.report_of(error)
    assert (report.outcome, report.failure.category, report.usage.model_calls) == ("failed", "app", 1)
    assert (traces.one("turn")["error.type"], traces.one("turn").is_error) == ("KeyError", True)
    assert "private" not in traces.one("turn").raw.to_json()
    assert spanledger.report_of(KeyError()) is None
    traces.check_bill(provider)


def test_the_status_says_why_it_stopped_and_what_it_spent(api, provider, traces):
    provider.script = lambda asked: Reply(input=1000, output=100)
    for ending in (spanledger.tool(name="refund")({}.popitem), api.create):
        with contextlib.suppress(Exception), spanledger.turn(budget=spanledger.Budget(model_calls=1, action="stop")):
            api.create()
            ending()
    spent = "; spent $0.0035 and 1,100 tokens in 1 model call"
    assert [turn.raw.status.description for turn in traces.of("turn")] == [
        f"failed with KeyError in execute_tool refund{spent}",
        f"stopped by budget 'turn' (used 1 of 1 model calls){spent}",
    ]


def test_a_turn_that_gave_up_is_presented_as_progress(api, traces):
    with spanledger.turn() as turn:
        turn.mark_incomplete("iteration_limit", used=8, max=8)
        summary = api.create().choices[0].message.content

    shown = turn.report.present(summary)
    assert shown.startswith(turn.report.notice)
    assert all(words in turn.report.notice for words in ("not verified complete", "iteration limit", "8 of 8"))
    assert shown.index("Progress summary") < shown.index(summary)
    span = traces.one("turn")
    assert (span["completed"], span["budget.exhausted"], span["budget.used"]) == (False, True, 8)
    assert traces.one("budget").is_error


def test_a_completed_turn_is_presented_as_it_is(traces):
    with spanledger.turn() as turn:
        pass
    assert (turn.report.present("Done."), turn.report.notice) == ("Done.", None)


def test_a_side_call_does_not_decide_the_outcome(api, provider, traces):
    provider.play(Reply(truncated=True), Reply())
    with spanledger.turn() as turn:
        api.create()
        spanledger.tool(name="title")(api.create)()
    assert (turn.report.outcome, turn.report.reason) == ("incomplete", "output_truncated")


def test_an_unpriced_model_is_flagged_and_not_free(api, traces):
    with spanledger.turn() as turn:
        api.create(model="our-own-model")
    assert (turn.report.usage.cost_usd, turn.report.usage.unpriced_calls, turn.report.usage.exact) == (None, 1, False)
    assert traces.one("model_call")["unpriced"]
    assert traces.one("turn").get("total.cost_usd") is traces.one("model_call").get("cost_usd") is None


def test_background_work_keeps_the_turn_that_began_it(api, provider, traces):
    with spanledger.turn("first", conversation_id="c-1", budget=spanledger.Budget(model_calls=0)) as turn:
        later = contextvars.copy_context()
    with spanledger.turn("second", conversation_id="c-2"):
        later.run(api.create)

    call = traces.one("model_call")
    assert (call.parent.name, call["gen_ai.conversation.id"]) == ("invoke_agent first", "c-1")
    assert turn.report.usage.model_calls == traces.named("invoke_agent second")["total.model_calls"] == 0
    assert traces.named("budget exhausted").parent.name == "invoke_agent first"


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: spanledger.turn(print), "takes a name"),
        (lambda: spanledger.turn(budget={"tokens": 5}), "spanledger.Budget"),
        (lambda: spanledger.tool("search"), 'name="search"'),
        (lambda: spanledger.set_effects("confirmd"), "Did you mean 'confirmed'"),
        (lambda: spanledger.turn()(lambda: spanledger.current_turn().mark_incomplete("limit"))(), "iteration_limit"),
    ],
)
def test_misuse_names_the_fix(misuse, words):
    with pytest.raises((TypeError, ValueError), match=words):
        misuse()
