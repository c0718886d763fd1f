"""The gauge of how full each budget is, on every store."""

from budget_apps import alerts, goes_through

import spanledger
from spanledger import Budget


def shown(traces):
    alerts(traces)
    points = traces.points("spanledger.budget.utilization")
    return {tuple(sorted(labels.values())): share for labels, share in points}


def test_it_shows_the_fullest_key_against_that_keys_own_limit(limit, client, traces):
    limit(Budget(name="daily", per="tenant.id", window="day", model_calls=4), Budget(model_calls=1))
    for tenant in ("acme", "acme", "bolt"):
        goes_through(client, {"tenant.id": tenant})
    assert shown(traces) == {("daily", "model_calls"): 2 / 4}

    spanledger.account("daily", "acme").set_limits(model_calls=100)
    assert shown(traces) == {("daily", "model_calls"): 1 / 4}


def test_a_window_that_has_ended_and_our_own_markers_are_left_out(limit, clock, client, traces):
    limit(Budget(name="daily", per="tenant.id", window="day", model_calls=4, on_missing_key="refuse"))
    assert [goes_through(client, keys) for keys in ({"tenant.id": "acme"}, {})] == [True, False]
    assert shown(traces) == {("daily", "model_calls"): 1 / 4}

    clock.set("2031-02-01T10:00:00")
    assert shown(traces) == {}
