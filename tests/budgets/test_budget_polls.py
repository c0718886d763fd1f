"""A background response is charged once, whichever worker polls it."""

import pytest
from cli_apps import SPANLEDGER, app, finish, started
from report_spans import run_json
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._operations import background_calls, state

pytest.importorskip("openai", "1.82")

FLEET = Budget(per="all", cost_usd=0.2, action="stop")
QUEUED = Reply(id="job", extra={"status": "queued", "background": True, "usage": None, "output": []})
FINISHED = Reply(id="job", input=20_000, output=10_000, extra={"background": True})  # $0.15
SEND = "client.responses.create(model='gpt-4o', input='Look into this. ' * 100, background=True)"
POLL = "client.responses.retrieve('job')"


@pytest.fixture
def elsewhere(tmp_path, provider):
    """Runs a line in another process, and returns its trace file."""

    def run(line, store=None):
        settings, out = tmp_path / "own.toml", tmp_path / f"{len(provider.requests)}.jsonl"
        settings.write_text('[[budget]]\nper = "all"\ncost_usd = 0.2\naction = "stop"')
        command = app(tmp_path, "import openai; client = openai.OpenAI()", line)
        with started(
            SPANLEDGER, "run", "--config", settings, "--out", out, *command, env={"SPANLEDGER_STORE_URL": store or ""}
        ) as process:
            assert finish(process).code == 0
        return out

    return run


def test_the_poller_charges_the_fleet_and_the_sender_lets_go(redis_server, elsewhere, client, provider, traces):
    traces.instrument(budgets=[FLEET], store_url=redis_server.url)
    provider.play(QUEUED, FINISHED, FINISHED)
    client.responses.create(model="gpt-4o", input="Hello", background=True, max_output_tokens=10_000)
    elsewhere(POLL, redis_server.url)
    background_calls.end_unpolled()
    client.responses.retrieve("job")
    state.current().store.flush()
    assert (redis_server.used("cost_usd"), redis_server.used("model_calls"), redis_server.reservations()) == (
        150_000_000,
        1,
        [],
    )
    assert (traces.one("model_call")["usage.source"], traces.one("model_call")["outcome"]) == ("none", "completed")
    with pytest.raises(BudgetExhausted):
        client.responses.create(model="gpt-4o", input="Hello " * 20_000)


async def test_the_estimate_of_a_sender_that_has_gone_is_replaced(redis_server, elsewhere, client, provider, traces):
    traces.instrument(budgets=[FLEET], store_url=redis_server.url)
    provider.play(QUEUED, FINISHED)
    elsewhere(SEND, redis_server.url)
    assert 0 < redis_server.used("cost_usd") < 10_000_000
    with spanledger.turn() as turn:
        client.responses.retrieve("job")
    state.current().store.flush()
    assert (turn.report.usage.cost_usd, redis_server.used("cost_usd")) == (0.15, 150_000_000)


def test_while_redis_is_out_it_is_charged_once_in_the_process(fragile_redis, client, provider, traces):
    traces.instrument(store_url=fragile_redis.url)
    fragile_redis.stop()
    provider.play(FINISHED, FINISHED)
    for _ in range(2):
        client.responses.retrieve("job")
    assert traces.one("model_call")["cost_usd"] == 0.15


@pytest.mark.slow
def test_a_report_counts_it_once_though_the_workers_share_no_store(elsewhere, provider, capsys):
    provider.play(QUEUED, FINISHED, FINISHED)
    files = [elsewhere(f"import spanledger\nwith spanledger.turn(): {line}") for line in (SEND, POLL, POLL)]
    total = run_json(capsys, *files)["total"]
    assert (total["cost_usd"], total["model_calls"], total["exact"]) == (0.15, 1, True)
