import json
import re

import pytest
from report_spans import call, line, mixed_spans, ours, receipt, run, run_json, span, third_party, turn, write


@pytest.fixture
def report(tmp_path, capsys):
    return lambda spans, *options: run_json(capsys, write(tmp_path / "t", spans), *options)


def costs(found):
    return [(group["key"], group["cost_usd"]) for group in found["groups"]]


def test_totals_keep_each_kind_of_call_apart(report):
    found = report(mixed_spans())
    assert found["version"] == 1
    assert found["total"] == {
        "cost_usd": 0.5278,
        "input_tokens": 1200 + 300 + 50 + 200_000 + 9000,
        "output_tokens": 40 + 20 + 5 + 2000,
        "cache_read_tokens": 0,
        "cache_write_tokens": 0,
        "estimated_input_tokens": 400,
        "estimated_output_tokens": 30,
        "model_calls": 5,
        "embedding_calls": 1,
        "cache_hits": 1,
        "refused_calls": 1,
        "unpriced_calls": 1,
        "estimated_calls": 1,
        "uncertain_calls": 0,
        "unknown_usage_calls": 0,
        "unmetered_calls": 0,
        "app_charges": 0,
        "exact": False,
    }
    assert found["turns"] == {"completed": 1, "failed": 1, "incomplete": 1}
    assert [t["cost_usd"] for t in found["most_costly_turns"]] == [0.52, 0.0045, 0.0013]
    assert [t["reason"] for t in found["unfinished_turns"]] == ["budget_exhausted", "KeyError"]
    assert [(event["state"], event["used"]) for event in found["budget_events"]] == [("exhausted", 0.52)]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("model", [("gpt-4o", 0.5247), ("embed", 0.002), ("gpt-4o-mini", 0.0011), ("local", None)]),
        ("turn", [("support", 0.5245), (None, 0.002), ("refund", 0.0013)]),
        ("outcome", [("incomplete", 0.52), ("completed", 0.0045), (None, 0.002), ("failed", 0.0013)]),
        ("tenant.id", [("acme", 0.5245), (None, 0.002), ("globex", 0.0013)]),
    ],
)
def test_groups_come_most_costly_first(report, by, expected):
    assert costs(report(mixed_spans(), "--by", by)) == expected


def test_an_attribute_is_sought_on_the_call_then_above_then_on_the_resource(tmp_path, capsys):
    request = span("GET /", attributes={"team": 7})
    inner = turn(parent=request)
    spans = [request, inner, call(inner, {"team": "own"}, cost=4.0), call(inner, cost=2.0), call(cost=1.0)]
    (tmp_path / "t").write_text(line(*spans, resource={"team": "resource"}))
    assert costs(run_json(capsys, tmp_path / "t", "--by", "team")) == [("own", 4), ("7", 2), ("resource", 1)]
    assert run(tmp_path / "t", "--by", "taem") == 0
    assert "has the attribute 'taem'. The nearest keys are: team" in capsys.readouterr().err


def test_nested_turns_and_their_totals_count_once(report):
    totals = {"spanledger.total.cost_usd": 0.01, "spanledger.total.model_calls": 1}
    outer = turn("outer", attributes=totals)
    inner = turn("inner", outer, totals, outcome="failed")
    found = report([outer, inner, call(inner)], "--by", "turn")
    assert (costs(found), found["total"]["exact"]) == ([("outer", 0.01)], True)
    assert [t["name"] for t in found["unfinished_turns"]] == ["inner"]


def test_a_call_that_billed_several_models_is_split_and_counted_once(report):
    parts = {
        "advisor": {"input_tokens": 60, "output_tokens": 4, "estimated_tokens": 0, "model_calls": 1},
        "main": {"input_tokens": 40, "output_tokens": 6, "estimated_tokens": 0, "model_calls": 1, "cost_usd": 0.25},
    }
    found = report([call(None, {"spanledger.usage.by_model": json.dumps(parts)}, model="main", cost=None)])
    assert [(g["key"], g["cost_usd"], g["input_tokens"], g["model_calls"]) for g in found["groups"]] == [
        ("main", 0.25, 40, 1),
        ("advisor", None, 60, 0),
    ]
    assert (found["total"]["model_calls"], found["total"]["exact"]) == (1, False)


def test_a_split_cut_by_an_attribute_limit_falls_back_on_the_call(report):
    assert costs(report([call(None, {"spanledger.usage.by_model": '{"a":{"inp'})])) == [("gpt-4o", 0.01)]


@pytest.mark.parametrize("cost", [None, float("nan"), -1.0, "free", True])
def test_an_unknown_cost_is_not_zero(report, cost):
    assert report([call(cost=cost), call(source="cache")])["total"]["cost_usd"] is None


def test_a_failure_that_billed_nothing_is_a_model_call_at_no_cost(report):
    total = report([call(source="none", outcome="failed")])["total"]
    assert (total["model_calls"], total["cost_usd"], total["exact"]) == (1, 0, True)


def test_another_instrumentors_call_is_charged_as_unpriced(report):
    root = turn()
    agent = third_party(root, {"gen_ai.operation.name": "invoke_agent"})
    wrapper = third_party(agent)
    inference = span("llm", root, {"llm.model_name": "gemini", "llm.token_count.prompt": 5})
    groups = report([root, agent, wrapper, third_party(wrapper), inference])["groups"]
    found = [(g["key"], g["model_calls"], g["input_tokens"], g["cost_usd"]) for g in groups]
    assert found == [("nova", 1, 7, None), ("gemini", 1, 5, None)]


def test_another_instrumentors_record_of_our_call_is_never_added(tmp_path, capsys):
    above = third_party()
    between = span("retry", above)
    mine = call(between, {"gen_ai.response.id": "resp_1"})
    http = span("POST", mine)
    elsewhere = third_party(None, {"gen_ai.response.id": "resp_1"})
    rival = "opentelemetry.instrumentation.langchain"
    same_call = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 100.0, "gen_ai.usage.output_tokens": 10}
    (tmp_path / "t").write_text(
        line(above, between, mine, http, third_party(http), elsewhere, resource={"service.name": "shop"})
        + line(third_party(None, same_call), resource={"service.name": "shop"}, scope=rival)
        + line(third_party(), resource={"service.name": "shop"}, scope=rival)
        + line(third_party(None, {"gen_ai.request.model": "theirs"}), resource={"service.name": "other"}, scope=rival)
    )
    assert costs(run_json(capsys, tmp_path / "t")) == [("gpt-4o", 0.01), ("nova", None), ("theirs", None)]


def test_a_turn_that_never_arrived_is_shown_as_missing(report, tmp_path):
    lost = turn()
    found = report([call(lost, {"spanledger.depth": 1}), call(lost, {"spanledger.depth": 1})])
    assert (found["total"]["cost_usd"], found["total"]["exact"], found["input"]["missing_spans"]) == (0.02, False, 1)
    assert "(span not in the file)" in receipt(tmp_path / "t")


def test_a_remote_parent_is_not_a_loss(report):
    assert report([call(span("caller"), {"spanledger.depth": 0})])["total"]["exact"] is True


def test_a_turn_that_counts_more_calls_than_arrived_says_so(report, tmp_path):
    root = turn(attributes={"spanledger.total.model_calls": 3})
    assert report([root, call(root)])["total"]["exact"] is False
    assert "2 calls not in the file" in receipt(tmp_path / "t")


def test_parent_cycles_count_each_call_once(report):
    first = turn()
    second = ours("tool_call", "tool", first)
    first["parentSpanId"] = second["spanId"]
    own_parent = call(cost=2.0)
    own_parent["parentSpanId"] = own_parent["spanId"]
    assert report([call(second, cost=1.0), first, second, own_parent])["total"]["cost_usd"] == 3


def test_a_trace_is_chosen_by_a_unique_prefix(report, tmp_path, capsys):
    root = turn(trace="abc" + "0" * 29)
    found = report([root, call(root, cost=1.0), call(trace="abd" + "0" * 29)], "--trace", "ABC")
    assert found["total"]["cost_usd"] == 1
    assert [(s["kind"], s["parent_span_id"]) for s in found["spans"]] == [
        ("turn", None),
        ("model_call", root["spanId"]),
    ]
    for prefix, message in [("ab", "2 trace ids start with 'ab'"), ("f", "no trace id starts with 'f'")]:
        assert run(tmp_path / "t", "--trace", prefix) == 2
        assert message in capsys.readouterr().err


def test_a_cost_that_leaves_out_a_unit_counts_and_is_not_exact(report):
    total = report([call(attributes={"spanledger.unpriced": True})])["total"]
    assert (total["cost_usd"], total["unpriced_calls"], total["exact"]) == (0.01, 1, False)


def test_a_turn_in_which_we_had_a_fault_is_not_exact(report, tmp_path):
    root = turn(attributes={"spanledger.total.faulted": True})
    assert report([root, call(root)])["total"]["exact"] is False
    assert "some work in 1 turn could not be" in receipt(tmp_path / "t")


def test_another_instrumentors_call_with_a_count_missing_is_not_read_as_zero(report):
    total = report([third_party(None, {"gen_ai.usage.output_tokens": None, "gen_ai.usage.cost": 0.5})])["total"]
    assert (total["cost_usd"], total["unknown_usage_calls"], total["exact"]) == (0.5, 1, False)


def test_the_receipt_lists_parallel_tools_in_the_order_that_the_model_asked_for_them(tmp_path):
    round_ = ours("tool_round", "tool_round", root := turn())
    tools = [ours("tool_call", f"execute_tool t{n}", round_, {"spanledger.path": f"1.2.{n}"}) for n in (10, 2, 1)]
    write(tmp_path / "t", [root, call(root), round_, *tools])
    assert re.findall(r"execute_tool (\w+)", receipt(tmp_path / "t")) == ["t1", "t2", "t10"]
