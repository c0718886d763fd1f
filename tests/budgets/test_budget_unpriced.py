"""What a limit on cost cannot count, it does not let through."""

import shlex

import openai
import pytest
from budget_apps import ask, goes_through, in_flight, in_threads, model
from budget_redis import until
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets import waiting
from spanledger._budgets.markers import MAX_UNCLEAR_TRIALS

CAP = Budget(name="cap", per="all", window="day", cost_usd=1, action="stop")
STATES_ITS_COST = Reply(extra={"usage": {"prompt_tokens": 100, "completion_tokens": 900, "cost": 0.3}})


def served(client, **options):
    return sum(goes_through(client, **options) for _ in range(6))


def used():
    return spanledger.account("cap").status()[0].used


def paste_the_setting(refusal, traces, monkeypatch):
    """Do as the refusal says."""
    name, _, value = shlex.split(str(refusal))[-1].partition("=")
    monkeypatch.setenv(name, value)
    traces.instrument()


@pytest.mark.parametrize(
    ("reply", "settings", "count"),
    [
        (Reply(), {}, 1),
        (Reply(reports_usage=False), {}, 1),
        (Reply(), {"on_unpriced": "warn"}, 6),
        (Reply(model="gpt-4o"), {}, 6),  # It is a deployment's name.
        (Reply(extra={"usage": {"prompt_tokens": 1, "completion_tokens": 1, "cost": 0.01}}), {}, 6),
        (Reply(), {"prices": {"brand-*": {"input_mtok": 0, "output_mtok": 0}}}, 6),
    ],
)
def test_a_model_with_no_price_is_refused_after_one_call(provider, client, limit, reply, settings, count):
    provider.script = lambda asked: reply
    limit(CAP, **settings)
    assert (served(client, model="brand-new"), served(client)) == (count, 6)


def test_only_a_stop_limit_on_cost_refuses_an_unpriced_model(client, traces):
    traces.instrument(budgets=[Budget(per="all", tokens=10**6, action="stop"), Budget(per="all", cost_usd=1)])
    assert served(client, model="brand-new") == 6


@pytest.mark.parametrize("name", ["brand-new", "org/Model:7b"])
def test_the_refusal_gives_the_setting_to_paste(client, traces, monkeypatch, name):
    traces.instrument(budgets=[CAP])
    ask(client, model=name)
    with pytest.raises(BudgetExhausted, match="has no price") as refused:
        ask(client, model=name)
    paste_the_setting(refused.value, traces, monkeypatch)
    assert (refused.value.cause, served(client, model=name)) == ("unpriced", 6)


@pytest.mark.parametrize(("answers_as", "billed"), [("gpt-4o", 8), ("ours", 1)])
def test_a_burst_waits_for_the_one_call_that_shows_its_model(provider, client, limit, answers_as, billed):
    def when_the_others_wait():
        until(lambda: sum(len(queue.waiters) for queue in list(waiting.queues.values())) == 7)

    limit(CAP)
    provider.play(Reply(model=answers_as, wait=when_the_others_wait))
    provider.script = lambda asked: Reply(model=answers_as)
    results = in_threads(8, lambda: ask(client, model="ours"))
    assert len(provider.bill) == billed
    assert [result.cause for result in results if isinstance(result, BudgetExhausted)] == ["unpriced"] * (8 - billed)


def test_a_failed_trial_shows_nothing_and_a_call_that_cannot_wait_for_one_is_refused(provider, client, traces):
    traces.instrument(budgets=[CAP], max_wait=0)
    provider.play(*[Reply(status=429)] * 5)
    for _ in range(5):
        with pytest.raises(openai.RateLimitError):
            ask(client, model="ours")
    with (
        in_flight(provider, lambda: ask(client, model="ours"), model="gpt-4o"),
        pytest.raises(BudgetExhausted, match="Another call is in flight to show") as refused,
    ):
        ask(client, model="ours")
    assert (refused.value.cause, goes_through(client, model="ours")) == ("unpriced", True)


def test_streams_that_are_always_cut_short_do_not_get_trials_for_ever(provider, client, limit):
    limit(CAP)
    for _ in range(MAX_UNCLEAR_TRIALS):
        with ask(client, model="ours", stream=True) as stream:
            next(stream)
    assert not goes_through(client, model="ours")


def test_the_store_keeps_what_a_trial_has_shown(provider, client, traces, shared_url):
    for _ in range(3):
        spanledger.uninstrument()  # From here on this is another worker.
        traces.instrument(budgets=[CAP], store_url=shared_url)
        goes_through(client, model="ours")
    assert len(provider.bill) == 1


@pytest.mark.parametrize("through", ["client", "langchain"])
def test_a_model_whose_cost_only_its_replies_state_is_reserved_for(provider, client, traces, shared_url, through):
    provider.script = lambda asked: STATES_ITS_COST
    traces.instrument(budgets=[CAP], store_url=shared_url)

    def call():
        return ask(client, model="ours", max_tokens=999) if through == "client" else llm.invoke("Hello")

    llm = model("ours", max_tokens=999)
    call()
    spanledger.uninstrument()
    traces.instrument(budgets=[CAP], store_url=shared_url)
    in_threads(10, call)
    assert (len(provider.bill), used()) == (3, pytest.approx(0.9))


@pytest.mark.parametrize(("voice", "each"), [("tts-1", 0.06), ("tts-1-hd", 0.12), ("gpt-4o-mini-tts", 0.0677)])
def test_speech_is_priced_from_its_text(provider, client, traces, voice, each):
    provider.script = lambda asked: Reply(body=b"ID3")
    traces.instrument(budgets=[Budget(name="cap", per="all", cost_usd=0.25, action="stop")])
    with pytest.raises(BudgetExhausted, match="by its request") as refused:
        [client.audio.speech.create(model=voice, voice="alloy", input="word " * 800) for _ in range(9)]
    assert (refused.value.cause, len(provider.requests)) == ("spent", int(0.25 / each))
    assert used() == pytest.approx(each * len(provider.requests), rel=0.01)
    first = traces.of("model_call")[0]
    assert (first["usage.source"], first["cost_usd"]) == ("unmetered", pytest.approx(each, rel=0.01))


def test_a_search_of_a_vector_store_costs_its_fee(provider, client, traces):
    provider.script = lambda asked: Reply(body={"data": []})
    traces.instrument(budgets=[CAP])
    client.vector_stores.search("vs_1", query="depot hours")
    assert used() == 0.0025


def test_any_other_unmetered_call_is_refused_until_its_route_has_a_price(provider, client, traces, monkeypatch):
    def tune():
        client.fine_tuning.jobs.create(model="gpt-4o", training_file="file-1")

    provider.script = lambda asked: Reply(body={"id": "job"})
    traces.instrument(budgets=[CAP])
    with pytest.raises(BudgetExhausted, match="request to /fine_tuning/jobs cannot be read") as refused:
        tune()
    assert (refused.value.cause, provider.requests) == ("unpriced", [])
    paste_the_setting(refused.value, traces, monkeypatch)
    tune()
    assert used() == 0.05
    traces.instrument(prices={"/jobs": {"cost_usd": 0}, "/fine_tuning/*": {"cost_usd": 0.9}})
    tune()
    assert used() == 0.1  # The longest name wins.


def test_a_priced_model_whose_replies_have_no_usage_is_refused_after_the_first(provider, client, traces, monkeypatch):
    def transcribe():
        client.audio.transcriptions.create(model="whisper-1", file=("a.mp3", b"ID3"), response_format="text")

    provider.script = lambda asked: Reply(body=b"Hello")
    traces.instrument(budgets=[CAP])
    transcribe()
    with pytest.raises(BudgetExhausted, match="/audio/transcriptions") as refused:
        transcribe()
    paste_the_setting(refused.value, traces, monkeypatch)
    for _ in range(2):
        transcribe()
    assert used() == 0.1
