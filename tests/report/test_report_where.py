"""`--where`, the keys that it shares with `--by`, and the turns of each group."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from report_fleet import fleet
from report_output import ask, at
from report_spans import call, mixed_spans, ours, turn

import spanledger
from spanledger._report import groups


def costs(found):
    return {group["key"]: group["cost_usd"] for group in found["groups"]}


@pytest.mark.parametrize(
    ("where", "cost", "turns"),
    [
        (["tenant.id=acme"], 0.5245, {"completed": 1, "incomplete": 1}),
        (["tenant.id=acme,outcome=completed"], 0.0045, {"completed": 1}),
        ([" tenant.id == 'acme' ", "Outcome!=completed,"], 0.52, {"incomplete": 1}),
        (["outcome=failed,incomplete"], 0.5213, {"failed": 1, "incomplete": 1}),
        (["outcome=failed", "outcome=incomplete"], 0.5213, {"failed": 1, "incomplete": 1}),
        (["model=*-mini"], 0.0011, {"completed": 1}),
        (["tool=search"], 0.0011, {"completed": 1}),
        (["model!=gpt*,local"], 0.002, {}),
        (["tenant.id="], 0.002, {}),
        (["day=2023-11-14,tenant.id=globex"], 0.0013, {"failed": 1}),
    ],
)
def test_only_the_spend_that_meets_every_condition_is_reported(reports, where, cost, turns):
    options = [word for each in where for word in ("--where", each)]
    found = reports.of(mixed_spans()).json(*options)
    assert (found["total"]["cost_usd"], found["turns"], reports.err) == (cost, turns, "")


@pytest.mark.parametrize(
    "key", ["model", "provider", "turn", "outcome", "tool", "hour", "day", "month", "trace", "call"]
)
def test_a_condition_selects_what_the_group_of_that_value_has(reports, key):
    reports.of(fleet(12))
    for group in reports.json("--by", key)["groups"][:3]:
        total = reports.json("--where", f"{key}={group['key'] or ''}")["total"]
        assert total == {name: group[name] for name in total}


def test_the_receipt_and_the_page_are_narrowed_too(reports, tmp_path):
    reports.of(mixed_spans())
    assert "support" not in reports.text("--where", "tenant.id=globex")
    reports.text("--where", "tenant.id=globex", "--html", tmp_path / "spend.html")
    page = (tmp_path / "spend.html").read_text("utf-8")
    assert ("refund" in page, "support" in page) == (True, False)


def test_a_value_may_have_a_comma_and_a_call_is_narrowed_to_one_of_its_models(reports):
    shares = {
        "main": {"input_tokens": 9, "output_tokens": 1, "model_calls": 1, "cost_usd": 0.25},
        "advisor": {"input_tokens": 5, "output_tokens": 1, "cost_usd": 0.5},
    }
    root = turn(attributes={"team": "Acme, Inc.", "spanledger.total.model_calls": 1})
    reports.of([root, call(root, {"spanledger.usage.by_model": json.dumps(shares)}, model="main", cost=0.75)])
    total = reports.json("--where", "team=Acme, Inc.,model=advisor")["total"]
    assert (total["cost_usd"], total["exact"]) == (0.5, True)


def test_a_lost_call_could_be_of_any_model_but_not_of_another_tenant(reports):
    lossy = turn(attributes={"tenant.id": "acme", "spanledger.total.model_calls": 1})
    whole = turn(attributes={"tenant.id": "bolt"})
    reports.of([lossy, whole, call(whole)])
    assert reports.json("--where", "model=gpt-4o")["total"]["exact"] is False
    assert reports.json("--where", "model=gpt-4o,tenant.id=bolt")["total"]["exact"] is True


@pytest.mark.parametrize(
    ("where", "warning"),
    [
        ("tenant.id=Acme", "nothing has tenant.id=Acme. Its values include acme, globex."),
        ("tenant=acme", "The nearest keys are: tenant.id"),
        ("tenant.id=globex,outcome=completed", "no call meets --where tenant.id=globex,outcome=completed."),
    ],
)
def test_a_condition_that_nothing_meets_gets_a_warning_that_helps(reports, where, warning):
    reports.of(mixed_spans()).text("--where", where)
    assert warning in reports.err


@pytest.mark.parametrize("where", ["acme", "", "=acme", "cost>5", "cost>=5", "day=soon"])
def test_a_malformed_condition_is_an_error(reports, where):
    assert reports.of(mixed_spans()).error("--where", where).startswith("spanledger: --where")


def test_a_group_gives_its_turns_and_the_cost_of_each_without_the_calls_outside_them(reports):
    first, second = turn(), turn()
    inner = turn("inner", first)
    reports.of([first, second, inner, call(first), call(inner), call(second, cost=0.04), call(None, cost=1.0)])
    (group,) = reports.json()["groups"]
    assert (group["cost_usd"], group["turns"], group["cost_per_turn_usd"]) == (1.06, 2, 0.03)
    assert [(row["turns"], row["cost_per_turn_usd"]) for row in reports.csv("--by", "turn")] == [
        ("0", ""),
        ("2", "0.03"),
    ]
    assert "4 calls, 2 turns at $0.0300 each" in reports.text("--by", "model")


def test_the_cost_of_an_unpriced_turn_is_unknown(reports):
    root = turn()
    (group,) = reports.of([root, call(root, cost=None)]).json()["groups"]
    assert (group["turns"], group["cost_per_turn_usd"]) == (1, None)


def test_hours_come_in_the_order_of_time(reports):
    reports.of(
        [call(cost=cost, **at(f"2026-11-02T{time}")) for cost, time in [(3, "10:00"), (1, "09:59"), (1, "09:00")]]
    )
    assert [*costs(reports.json("--by", "hour")).items()] == [("2026-11-02T09:00", 2), ("2026-11-02T10:00", 3)]


def test_real_turns_are_grouped_by_conversation_and_by_trace(traced):
    for conversation in ("c1", "c2", "c1"):
        with spanledger.turn("help", conversation_id=conversation):
            ask()
    assert {group["key"]: group["turns"] for group in traced.json("--by", "conversation")["groups"]} == {
        "c1": 2,
        "c2": 1,
    }

    trace_ids = [*costs(traced.json("--by", "trace"))]
    assert len(trace_ids) == 3
    assert traced.json("--where", f"trace={trace_ids[0][:12].upper()}")["turns"] == {"completed": 1}


def test_traces_that_get_no_row_are_merged_without_changing_the_table(reports, monkeypatch):
    expected = reports.of(fleet(40)).text("--by", "trace", "--rows", 3)
    monkeypatch.setattr(groups, "_SPARE_GROUPS", 0)
    assert reports.text("--by", "trace", "--rows", 3) == expected


def test_a_calls_step_is_its_own_or_else_the_nearest_above(reports):
    root = turn()
    node = ours("step", "step research", root)
    tool = ours("tool_call", "execute_tool search", node, {"spanledger.step": "tools"})
    summariser = call(node, {"spanledger.step": "Summarize"}, cost=4)
    reports.of([root, node, tool, summariser, call(node, cost=3), call(tool, cost=2), call(root, cost=1)])
    assert costs(reports.json("--by", "step")) == {"Summarize": 4, "research": 3, "tools": 2, None: 1}
    assert reports.json("--where", "step=Summarize")["total"]["cost_usd"] == 4


def test_today_and_yesterday_begin_at_midnight_in_utc(reports):
    today = datetime.now(UTC).date()
    reports.of([call(cost=10**ago, **at(f"{today - timedelta(ago)}T00:00")) for ago in range(3)])
    periods = (["--since", "today"], ["--since", "Yesterday"], ["--since", "yesterday", "--until", "today"])
    found = [reports.json(*options)["total"]["cost_usd"] for options in periods]
    assert found == [1, 11, 10] or datetime.now(UTC).date() != today
