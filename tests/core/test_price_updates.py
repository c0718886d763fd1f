"""The `update_prices` setting."""

import json
import os

import canned
import httpx2
import pytest
from budget_redis import until
from genai_prices import data_snapshot
from scripted_provider import Reply

import spanledger

NEW = {"id": "gpt-99", "match": {"equals": "gpt-99"}, "prices": {"input_mtok": 1, "output_mtok": 10}}
LIST = [{"id": "openai", "name": "OpenAI", "api_pattern": r"https://api\.openai\.com", "models": [NEW]}]


@pytest.fixture(autouse=True)
def mirror(provider, monkeypatch):
    """The download goes to the scripted provider."""
    get = httpx2.get
    monkeypatch.setattr(httpx2, "get", lambda url, **options: get(f"{provider.url}/prices", **options))
    provider.script = lambda asked: Reply(body=json.dumps(LIST).encode())


def cost_of(model):
    with spanledger.turn() as turn:
        canned.send(canned.chat(model))
    return turn.report.usage.cost_usd


def test_a_new_model_gets_its_price_and_the_apps_own_list_is_untouched(provider, traces):
    before = data_snapshot.get_snapshot()
    assert (cost_of("gpt-99"), provider.requests) == (None, [])
    traces.instrument(update_prices=True)
    assert until(lambda: cost_of("gpt-99")) == 0.002
    assert data_snapshot.get_snapshot() is before


def test_a_download_that_fails_warns_and_leaves_the_installed_list(provider, traces, caplog):
    provider.play(Reply(status=503))
    traces.instrument(update_prices=True)
    until(lambda: "could not download the price list" in caplog.text)
    assert cost_of("gpt-4o") == 0.0035


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_goes_on_updating(provider, traces, caplog):
    provider.play(Reply(status=503))
    traces.instrument(update_prices=True)
    until(lambda: "could not download the price list" in caplog.text)
    cost_of("gpt-4o")
    if not (child := os.fork()):
        code = 1
        try:
            code = int(until(lambda: cost_of("gpt-99")) != 0.002)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
