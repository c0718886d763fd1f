"""The dashboard's queries, on the real Prometheus. Grafana itself is not run."""

import json
import re
from urllib.parse import urlencode

import pytest
from stack_programs import SHIPPED, eventually, fetch, running
from stack_runs import CALL_COST, turns

DASHBOARD = json.loads((SHIPPED / "grafana-dashboard.json").read_text())
QUERIES = {panel["title"]: target for panel in DASHBOARD["panels"] for target in panel["targets"]}
DAILY = {"name": "daily", "per": "tenant.id", "window": "day", "model_calls": 8}
PLAN = [
    {"name": "cached", "tenant": "acme", "budget": DAILY},
    {"name": "breach", "budget": {"name": "small", "tokens": 500}},
    {"name": "broken", "end": "failed", "tenant": "acme", "budget": DAILY},
    {"name": "local", "model": "our-own", "tenant": "bolt", "budget": DAILY},
]
SPEND = 3 * CALL_COST - 600 * 1.25 / 1e6
EXPECTED = {  # for each series, by its legend
    "Spend": {"Spend": SPEND},
    "Cache share": {"Cache share": 600 / 4000},
    "Unfinished turns": {"Unfinished turns": 1},
    "Inexact calls": {"Inexact calls": 1},
    "Spend by model": {"gpt-4o-2024-08-06": SPEND},
    "Tokens": {"input": 4000, "output": 400},
    "Cache share over time": {"Cache share over time": 600 / 4000},
    "Turns by outcome": {"completed": 3, "failed": 1},
    "Budget events": {"small warning": 1, "small exhausted": 1},
    "Inexact calls by cause": {"unpriced our-own": 1},
    "How full each budget is": {"shop daily model_calls": 2 / 8},
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running(tmp_path_factory.mktemp("stack")) as stack:
        turns(stack, "shop", PLAN)
        turns(stack, "other", [{"name": "elsewhere"}])
        yield stack


def shown(stack, title, window="30m"):
    """With the variables filled in as Grafana would."""
    target = QUERIES[title]
    query = re.sub(r"\$__(range|interval)", window, target["expr"]).replace("$service", "shop")
    return {
        re.sub(r"{{(\w+)}}", lambda name, labels=labels: labels[name[1]], target["legendFormat"]): value
        for labels, value in stack.query(query)
    }


@pytest.mark.parametrize("title", QUERIES)
def test_each_query_gives_the_figures_of_a_short_job(stack, title):
    def right():
        assert shown(stack, title) == pytest.approx(EXPECTED[title])

    eventually(right)


def test_what_was_spent_before_an_interval_is_not_in_it(stack):
    def past():
        assert shown(stack, "Spend by model", "3s") == {"gpt-4o-2024-08-06": 0}

    eventually(past)


def test_the_list_of_services_has_each_one(stack):
    _, services = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", services["query"]).groups()

    def listed():
        answer = fetch(f"{stack.url(9090)}/api/v1/label/{label}/values?{urlencode({'match[]': metric})}")
        assert json.loads(answer)["data"] == ["other", "shop"]

    eventually(listed)
