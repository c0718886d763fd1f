"""OpenAI's and Anthropic's batches."""

import canned
import pytest
from calling import CLAUDE, MESSAGES, Chat, Messages, done, drained, each_api
from scripted_other_formats import json_line
from scripted_provider import Reply
from sending import each_sender

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._process import exits

MILLION = {"input_tokens": 1_000_000, "output_tokens": 100_000, "total_tokens": 1_100_000}


def batch(status, model="gpt-4o-2024-08-06", **more):
    return Reply(body={"id": "batch_1", "object": "batch", "model": model, "status": status, **more})


def submit(api):
    return api.client.batches.create(input_file_id="file-1", endpoint="/v1/chat/completions", completion_window="24h")


@each_api(Chat)
async def test_a_batch_that_is_polled_in_its_turn_is_one_exact_call_at_half_price(api, provider, traces):
    provider.play(batch("validating"), batch("in_progress"), *[batch("completed", usage=MILLION)] * 2)
    with spanledger.turn() as turn:
        await done(submit(api))
        for _ in range(3):
            await done(api.client.batches.retrieve("batch_1"))
    assert (turn.report.usage.cost_usd, turn.report.usage.exact, turn.report.usage.model_calls) == (1.75, True, 1)
    assert traces.outline() == ["invoke_agent turn", "  batch"]


@each_sender
async def test_a_batch_is_charged_to_the_turn_that_first_sees_its_usage(sender, provider, traces):
    provider.play(batch("validating"), *[batch("completed", usage=MILLION)] * 2)
    with spanledger.turn() as sent:
        await sender.send(f"{provider.url}/v1/batches", json={"input_file_id": "f", "endpoint": "/v1/responses"})
    for _ in range(2):
        with spanledger.turn():
            await sender.send(f"{provider.url}/v1/batches/batch_1", method="GET")
    assert (sent.report.completed, sent.report.usage.exact) == (True, False)
    assert [turn.get("total.cost_usd") for turn in traces.of("turn")] == [None, 1.75, None]
    assert sorted(span["cost_usd"] for span in traces.of("model_call")) == [0, 1.75]


def test_a_batch_that_is_never_collected_is_unmetered_and_raises_no_alarm(provider, traces):
    provider.play(batch("validating"))
    submit(Chat())
    exits.end_everything()
    assert (traces.one("model_call")["usage.source"], traces.one("model_call")["outcome"]) == ("unmetered", "completed")


def test_a_stop_budget_refuses_a_batch(provider, traces):
    with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(cost_usd=0, action="stop")):
        submit(Chat())
    assert provider.requests == []


@pytest.mark.parametrize(
    ("reply", "spans"),
    [
        (batch("expired", usage=MILLION), [("incomplete", "provider", None)]),
        (batch("completed"), [("completed", "unmetered", True)]),
        (batch("failed"), []),
        (batch("completed", "text-embedding-3-small", usage=MILLION), [("completed", "provider", True)]),
        (batch("completed", "gpt-5.4", usage=MILLION), [("completed", "provider", True)]),
    ],
    ids=["expired", "no usage", "never ran", "no batch price", "may hold long requests"],
)
def test_what_a_batch_does_not_show_is_flagged_once(reply, spans, provider, traces):
    provider.play(reply, reply)
    for _ in range(2):
        Chat().client.batches.retrieve("batch_1")
    assert [(span["outcome"], span["usage.source"], span.get("unpriced")) for span in traces.spans] == spans


def results(provider, *lines):
    url = f"{provider.url}/v1/messages/batches/msgbatch_1/results"
    about = Reply(body={"id": "msgbatch_1", "type": "message_batch", "processing_status": "ended", "results_url": url})
    return about, Reply(body=b"".join(json_line({"custom_id": "a", "result": line}) for line in lines))


def succeeded(model, given):
    return {"type": "succeeded", "message": canned.message(model, {"input_tokens": given, "service_tier": "batch"})}


@each_api(Messages)
async def test_anthropics_results_are_charged_once_and_each_request_at_its_own_rate(api, provider, traces):
    """Half of: twice $0.3015 for Sonnet, once $1.50225 at its rates for a long context, and $0.0015 for Haiku."""
    lines = [*(succeeded("claude-sonnet-4-5", given) for given in (100_000, 100_000, 250_000)), succeeded(CLAUDE, 1000)]
    about, body = results(provider, *lines, {"type": "errored"})
    provider.play(about, *[about, body] * 2)
    batches = api.client.messages.batches
    with spanledger.turn() as turn:
        await done(batches.create(requests=[{"custom_id": "a", "params": {"model": CLAUDE, "messages": MESSAGES}}]))
        for _ in range(2):
            assert len(await drained(await done(batches.results("msgbatch_1")))) == 5
    assert (turn.report.usage.cost_usd, turn.report.usage.exact) == (pytest.approx(1.053375), True)
    assert traces.one("model_call").tokens == (451_000, 400)


def test_results_that_are_read_only_in_part_are_flagged_and_charged_when_read_whole(provider, traces):
    provider.play(*results(provider, *[succeeded(CLAUDE, 1000)] * 2000) * 2)
    batches = Messages().client.messages.batches
    lines = batches.results("msgbatch_1")
    next(iter(lines))
    lines.close()
    assert traces.one("model_call")["usage.source"] == "unmetered"
    list(batches.results("msgbatch_1"))
    assert traces.spans[1]["cost_usd"] == pytest.approx(1.5)
