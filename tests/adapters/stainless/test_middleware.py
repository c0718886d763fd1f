"""Requests that Anthropic's middleware makes within one call of the app's."""

import asyncio
import contextlib
import gc

import pytest
import scripted_formats as formats
from calling import CLAUDE, BetaMessages, done, drained, first
from scripted_other_formats import FORMATS, sse
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted

middleware = pytest.importorskip("anthropic.lib.middleware")
PAUSE = {
    "stop_reason": "pause_turn",
    "stop_details": {"type": "pause_turn", "resumption": {"type": "available", "token": "t"}},
}
REFUSAL = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "fallback_credit_token": "t"}}

pytestmark = [pytest.mark.parametrize("is_async", [False, True]), pytest.mark.parametrize("stream", [False, True])]


@pytest.fixture(autouse=True)
def details_in_streams(monkeypatch):
    def events(reply, request):
        for event in formats.message_events(reply, request):
            if event and event["type"] == "message_delta":
                event["delta"]["stop_details"] = reply.extra.get("stop_details")
            yield event

    monkeypatch.setitem(FORMATS, "/messages", (formats.message, events, sse))


async def ask(is_async, stream, added, **options):
    reply = await done(BetaMessages(is_async, middleware=[added]).create(stream=stream, **options))
    if stream:
        await drained(reply)


def resuming():
    return middleware.BetaAutoResumeMiddleware(max_resumes=30)


def falling_back():
    return middleware.BetaRefusalFallbackMiddleware([{"model": "claude-opus-4-1"}, {"model": "claude-sonnet-4-5"}])


@pytest.mark.parametrize("tools", [[], ["search"]], ids=["lone call", "inferred turn"])
async def test_resuming_stops_at_the_limit(tools, is_async, stream, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    provider.script = lambda asked: Reply(extra=PAUSE)
    with pytest.raises(BudgetExhausted) as refused:
        await ask(is_async, stream, resuming(), tools=tools)
    assert (len(provider.requests), spanledger.report_of(refused.value).usage.model_calls) == (3, 3)
    traces.check_bill(provider)


async def test_the_last_response_decides_the_outcome_and_each_is_billed(is_async, stream, provider, traces):
    provider.play(Reply(input=11, extra=PAUSE), Reply(status=529), Reply(input=22, extra=PAUSE), Reply(input=33))
    with spanledger.turn(budget=Budget(tokens=10_000, action="stop")) as turn:
        await ask(is_async, stream, resuming())
    report = turn.report
    assert (report.outcome, report.usage.model_calls, report.usage.exact) == ("completed", 3, True)
    assert report.budgets[0].used == 66 + report.usage.output_tokens
    earlier = f"    chat {CLAUDE} [stopped_early]"
    assert traces.outline() == ["invoke_agent turn", f"  chat {CLAUDE}", earlier, "    attempt [failed]", earlier]
    traces.check_bill(provider)


async def test_a_fallback_that_answers_completes_the_turn(is_async, stream, provider, traces):
    provider.play(Reply(extra=REFUSAL))
    with spanledger.turn() as turn:
        await ask(is_async, stream, falling_back())
    assert (turn.report.outcome, [*turn.report.by_model]) == ("completed", [CLAUDE, "claude-opus-4-1"])
    assert traces.outline()[1:] == ["  chat claude-opus-4-1", f"    chat {CLAUDE} [content_filtered]"]
    traces.check_bill(provider)


async def test_a_refusal_that_the_middleware_swallows_spends_nothing_more(is_async, stream, provider, traces):
    provider.script = lambda asked: Reply(extra=REFUSAL)
    with contextlib.suppress(BudgetExhausted), spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        await ask(is_async, stream, falling_back())
    assert (len(provider.requests), turn.report.reason) == (1, "budget_exhausted")
    assert [call["failure.reason"] for call in traces.of("model_call")].count("budget_exhausted") == 1


async def test_middleware_that_only_looks_on_leaves_one_call(is_async, stream, provider, traces):
    async def look_async(request, call_next):
        return await call_next(request)

    await ask(is_async, stream, look_async if is_async else lambda request, call_next: call_next(request))
    assert traces.outline() == [f"chat {CLAUDE}"]
    traces.check_bill(provider)


async def test_a_reply_that_is_dropped_ends_its_call(is_async, stream, provider, traces):
    reply = await done(BetaMessages(is_async, middleware=[resuming()]).create(stream=stream))
    if stream:
        await first(reply)
    del reply
    for _ in range(500):
        gc.collect()
        await asyncio.sleep(0.01)
        if traces.spans:
            break
    assert traces.one("model_call")["outcome"] == ("cancelled" if stream else "completed")
