"""What draws on a budget before its usage is known: tries that timed out, batches, and prompts that are cached."""

import json
import threading
from contextlib import suppress

import anthropic
import canned
import openai
import pytest
from budget_apps import HELLO, ask, goes_through
from budget_redis import DEADLINE_S
from calling import CLAUDE, Chat, done, each_api
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted

pytestmark = pytest.mark.slow

ACME = {"tenant.id": "acme"}
DAILY = Budget(name="daily", per="tenant.id", window="day", cost_usd=1.5, action="stop")
MANUAL = "word " * 150_000


def used(key="acme"):
    return spanledger.account("daily", key).status()[0].used


@pytest.fixture
def never_answers(provider):
    release = threading.Event()
    provider.script = lambda asked: Reply(wait=lambda: release.wait(DEADLINE_S))
    yield
    release.set()


@each_api(Chat)
async def test_each_try_that_timed_out_draws_its_estimate_and_a_retry_needs_room(api, provider, limit, never_answers):
    limit(Budget(name="cap", per="all", output_tokens=350, model_calls=5, action="stop"))
    client = api.client.with_options(max_retries=9, timeout=0.2)
    client._calculate_retry_timeout = lambda *arguments: 0
    with pytest.raises(BudgetExhausted), spanledger.turn() as turn:
        await done(ask(client, max_tokens=100))
    assert [limit.used for limit in spanledger.account("cap").status()] == [300, 1]
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, False)


def test_the_guess_at_a_reply_that_timed_out_is_drawn_but_passes_no_limit(client, traces, never_answers):
    traces.instrument(budgets=[Budget(name="cap", per="all", output_tokens=5000, action="stop")])
    drawn = []
    for _ in range(2):
        with pytest.raises(openai.APITimeoutError):
            ask(client, timeout=0.1)
        drawn.append(spanledger.account("cap").status()[0].used)
    assert (drawn, goes_through(client)) == ([4096, 5000], False)


def test_a_try_that_the_provider_turned_down_draws_nothing(provider, client, traces):
    traces.instrument(budgets=[Budget(name="cap", per="all", output_tokens=150, action="stop")])
    provider.play(Reply(status=500), Reply(status=429), Reply(output=7))
    ask(client.with_options(max_retries=2), max_tokens=100)
    assert spanledger.account("cap").status()[0].used == 7


def batch(status, **more):
    return Reply(body={"id": "batch_1", "object": "batch", "model": "gpt-4o-2024-08-06", "status": status, **more})


COSTS_A_QUARTER = batch("completed", usage={"input_tokens": 160_000, "output_tokens": 10_000, "total_tokens": 170_000})


def batch_file(model="gpt-4o"):
    """About 870,000 tokens in and 1,000 out, or $1.09 at gpt-4o's batch price."""
    body = {"model": model, "max_tokens": 10, "messages": [{"role": "user", "content": "word " * 8000}]}
    lines = ({"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": body} for n in range(100))
    return "\n".join(map(json.dumps, lines)).encode()


def send_batch(provider, client, file=None, budget=None):
    provider.play(Reply(body={"id": "file-1"}))
    uploaded = client.files.create(file=file or ("night.jsonl", batch_file()), purpose="batch")
    provider.script = lambda asked: batch("validating")
    with spanledger.turn(attributes=ACME, budget=budget):
        client.batches.create(input_file_id=uploaded.id, endpoint="/v1/chat/completions", completion_window="24h")


@pytest.mark.parametrize("given_as", ["path", "open file"])
def test_a_batch_draws_its_estimate_when_it_is_sent(provider, client, traces, tmp_path, given_as):
    traces.instrument(budgets=[DAILY])
    path = tmp_path / "night.jsonl"
    path.write_bytes(batch_file())
    with path.open("rb") as file:
        send_batch(provider, client, path if given_as == "path" else file)
        assert file.tell() == (0 if given_as == "path" else path.stat().st_size)
    assert used() == pytest.approx(1.09, rel=0.01)
    with pytest.raises(BudgetExhausted) as refused:
        send_batch(provider, client)
    assert refused.value.cause == "spent"


@pytest.mark.parametrize(("ended", "cost"), [(COSTS_A_QUARTER, 0.25), (batch("failed"), 0)])
@pytest.mark.parametrize("poller", ["this process", "another"])
def test_its_usage_replaces_the_estimate_under_the_senders_key(
    provider, client, traces, shared_url, poller, ended, cost
):
    traces.instrument(budgets=[DAILY], store_url=shared_url)
    provider.play(Reply(input=40_000, output=0, text=""))
    assert goes_through(client, ACME)  # $0.10, which no refund may take away
    send_batch(provider, client)
    if poller == "another":
        spanledger.uninstrument()
        spanledger._process.exits.end_everything()
        traces.instrument(budgets=[DAILY], store_url=shared_url)
    provider.script = lambda asked: ended
    for _ in range(2):
        client.batches.retrieve("batch_1")
    assert (used(), used(None)) == (pytest.approx(0.1 + cost), 0)


@pytest.mark.parametrize(("ended", "cost"), [(COSTS_A_QUARTER, 0.25), (batch("failed"), 0)])
def test_a_turn_that_polls_its_own_batch_is_charged_its_usage(provider, client, limit, ended, cost):
    limit(DAILY)
    provider.play(Reply(body={"id": "file-1"}), batch("validating"), ended, ended)
    client.files.create(file=("night.jsonl", batch_file()), purpose="batch")
    with spanledger.turn(attributes=ACME, budget=Budget(cost_usd=2, model_calls=9, action="stop")) as turn:
        client.batches.create(input_file_id="file-1", endpoint="/v1/chat/completions", completion_window="24h")
        for _ in range(2):
            client.batches.retrieve("batch_1")
    assert [use.used for use in turn.report.budgets] == [cost, cost, 1]


def test_the_next_day_gets_no_refund_for_yesterdays_batch(provider, client, limit, clock):
    limit(DAILY)
    send_batch(provider, client)
    clock.set("2031-02-01T10:00:00")
    provider.play(Reply(input=40_000, output=0, text=""), COSTS_A_QUARTER)
    assert goes_through(client, ACME)
    client.batches.retrieve("batch_1")
    assert used() == pytest.approx(0.1)


def test_anthropics_batch_is_estimated_from_its_requests(provider, traces):
    traces.instrument(budgets=[DAILY])
    provider.play(Reply(body={"id": "msgbatch_1", "type": "message_batch", "processing_status": "in_progress"}))
    request = {"custom_id": "a", "params": {"model": CLAUDE, "max_tokens": 1000, "messages": HELLO}}
    with spanledger.turn(attributes=ACME):
        anthropic.Anthropic().messages.batches.create(requests=[request] * 100)
    assert used() == pytest.approx(0.25, rel=0.01)  # 100,000 tokens at half of $5 a million


@pytest.mark.parametrize(
    ("file", "advice"),
    [(batch_file("ours"), "--price ours=2.5/10"), (b"not JSON", "--price /batches=0.05")],
    ids=[1, 2],
)
def test_a_batch_that_cannot_be_priced_is_refused(provider, client, traces, file, advice):
    traces.instrument(budgets=[DAILY])
    provider.play(Reply(body={"id": f"file-{len(file)}"}))
    uploaded = client.files.create(file=("night.jsonl", file), purpose="batch")
    with pytest.raises(BudgetExhausted, match=advice):
        client.batches.create(input_file_id=uploaded.id, endpoint="/v1/chat/completions", completion_window="24h")


def ask_about(manual, question, verb):
    reply = canned.message("claude-sonnet-4-6", {"input_tokens": 20, f"cache_{verb}_input_tokens": 150_000})
    system = [{"type": "text", "text": manual, "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "user", "content": question}]
    canned.client("anthropic", reply).messages.create(
        model="claude-sonnet-4-6", max_tokens=200, system=system, messages=messages
    )


def test_a_cached_prompt_is_expected_at_the_caches_rate_and_another_prompt_is_not(traces):
    """Writing the cache costs $0.56 of the $1, and each read $0.05."""
    with spanledger.turn(budget=Budget(cost_usd=1, action="stop")):
        ask_about(MANUAL, "First?", "creation")
        for number in range(5):
            ask_about(MANUAL, f"And number {number}?", "read")
        with pytest.raises(BudgetExhausted):
            ask_about("other " + MANUAL, "First?", "creation")
    assert [call["usage.source"] for call in traces.of("model_call")] == ["provider"] * 6 + ["none"]


@pytest.mark.parametrize(
    ("questions", "replies", "served"),
    [
        ("aaaa", [100, 100, 100, 100], 2),
        ("aaaa", [150, 50, 50, 50], 3),
        ("aabb", [100, 100, 10, 10], 4),
        ("aa", [200, 10], 2),
    ],
    ids=["alike", "the shortest fits", "another prompt", "one reply"],
)
def test_a_prompt_that_is_sent_over_and_over_needs_room_for_its_shortest_reply(
    provider, client, traces, questions, replies, served
):
    provider.play(*(Reply(output=tokens) for tokens in replies))
    with suppress(BudgetExhausted), spanledger.turn(budget=Budget(output_tokens=250, action="stop")) as turn:
        for question in questions:
            ask(client, messages=[{"role": "user", "content": question}], max_tokens=None)
    assert len(provider.bill) == served
    assert turn.report.usage.output_tokens == sum(replies[:served]) <= 250
