"""What a store keeps apart: the budgets of each namespace, and our own counters."""

import json

import pytest
from budget_apps import goes_through
from budget_stores import line, reserve

import spanledger
from spanledger import Budget
from spanledger._budgets import claims
from spanledger._cli.main import main
from spanledger._operations import state
from spanledger._operations.stores import open_store

ALL = Budget(name="all", per="all", model_calls=3, action="stop")
EACH = Budget(name="each", per="tenant.id", model_calls=9, action="stop")


def test_each_namespace_has_its_own_totals_limits_and_listing(shared_url, client, traces, monkeypatch, capsys):
    def served(namespace, tries):
        spanledger.uninstrument()
        traces.instrument(budgets=[ALL, EACH], store_url=shared_url, store_namespace=namespace)
        return sum(goes_through(client, {"tenant.id": "acme"}) for _ in range(tries))

    def listed(namespace):
        monkeypatch.setenv("SPANLEDGER_STORE_NAMESPACE", namespace)
        assert main(["budgets", "list", "--json", "--store", shared_url]) == 0
        return [(item["key"], item["used"], item["max"]) for item in json.loads(capsys.readouterr().out)["budgets"]]

    assert [served(None, 1), served("stag", 2), served("staging", 4)] == [1, 2, 3]
    spanledger.account("all").set_limits(model_calls=4)
    assert served("staging", 2) == 1
    assert listed("") == [(None, 1, 3), ("acme", 1, 9)]
    assert listed("stag") == [(None, 2, 3), ("acme", 2, 9)]
    assert listed("staging") == [(None, 4, 4), ("acme", 4, 9)]


def test_each_namespace_has_its_own_claims(shared_url):
    stores = [open_store(shared_url, "refuse", namespace) for namespace in ("a", "b", "a", None)]
    assert [claims.claim(store, "job", claims.USAGE).due for store in stores[:3]] == [True, True, False]
    assert [list(claims.charged(store, ["job"])) for store in stores[2:]] == [["job"], []]


@pytest.mark.slow
def test_the_file_names_the_namespace_and_check_shows_it(tmp_path, capsys):
    (tmp_path / "own.toml").write_text('[store]\nnamespace = "staging"')
    assert main(["check", "--config", str(tmp_path / "own.toml")]) == 0
    assert "namespace: staging" in capsys.readouterr().out


def test_our_own_counters_count_beside_a_budget_and_are_not_listed(limit, client):
    store = limit(ALL)
    assert goes_through(client)
    own = Budget(name="spanledger.own", per="all", window="day", model_calls=1, action="stop")
    keeper = state.current().store.store_of(ALL)
    assert [reserve(keeper, [line(keeper, own)]) for _ in range(2)] == [True, False]
    assert [record.id.name for record in store.scan(None)] == ["all"]
