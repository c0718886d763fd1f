"""The views on spans made by hand: the edges of a period, other instrumentors, and what withdraws `exact`."""

import re

import pytest
from chdb import ChdbError
from report_output import at
from report_spans import call, ours, span, third_party, turn
from stack_programs import ROOT

NOVEMBER = ("2026-11-01", "2026-12-01")
DAY = "2026-11-10"
_MS_PER_DAY = 86_400_000


def test_a_polled_response_is_charged_in_the_month_of_its_best_record(history):
    def record(response, day, source="provider"):
        facts = {"gen_ai.response.id": response, "spanledger.usage.retrievable": True}
        return call(None, facts, model=response, source=source, **at(day))

    history.add(record("earlier", "2026-10-05"), record("earlier", DAY))
    history.add(record("later", DAY, "estimated"), record("later", "2026-12-20"))
    history.add(record("now", "2026-10-05", "estimated"), record("now", DAY))
    assert history.costs("model", NOVEMBER) == {"now": (0.01, True)}


def test_a_background_response_that_a_client_and_its_gateway_both_recorded_counts_once(history):
    polled = {"gen_ai.response.id": "job", "spanledger.usage.retrievable": True}
    clients = call(None, polled, **at(DAY, seconds=10))
    history.add(clients, call(clients, polled | {"spanledger.relayed": True}, **at(DAY, seconds=9)), call(**at(DAY)))

    assert history.costs("model") == {"gpt-4o": (0.02, True)}


def test_calls_whose_seeded_ids_repeat_all_count(history):
    first = call(**at(DAY))
    history.add(first, first, first | at("2026-11-11"))
    assert history.costs("model") == {"gpt-4o": (0.02, True)}


def test_a_tenant_is_found_at_any_depth_and_a_cycle_ends(history):
    chain = [span("request", None, {"tenant.id": "acme"})]
    for _ in range(3000):
        chain.append(span("step", chain[-1]))
    ring = [span("one")]
    ring.append(span("other", ring[0]))
    ring[0]["parentSpanId"] = ring[1]["spanId"]

    history.add(*chain, call(chain[-1]), *ring, call(ring[1]))
    assert history.costs("tenant.id") == {"acme": (0.01, True), None: (0.01, True)}


def test_another_instrumentors_copies_of_our_calls_do_not_count(history):
    same = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
    outer = third_party()
    wrapper = third_party(outer)
    around = call()
    with_id = {"gen_ai.response.id": "r1"}
    history.add(
        *(outer, wrapper, call(wrapper)),
        *(around, third_party(around)),
        *(call(None, with_id), third_party(None, with_id)),
        *(call(**at(DAY, 2)), span("llm", None, same, **at(DAY, 3))),
    )
    assert history.costs("model") == {"gpt-4o": (0.04, True)}


def test_a_call_that_only_another_instrumentor_traced_makes_its_row_inexact(history):
    acme = turn(attributes={"tenant.id": "acme", "spanledger.total.model_calls": 2})
    priced_by_them = third_party(acme, {"gen_ai.usage.cost": 0.5})
    history.add(acme, call(acme), priced_by_them, call(None, {"tenant.id": "globex"}))

    rows = history.view("spend")
    found = {(row["tenant"], row["model"]): (row["cost_usd"], row["uncounted_calls"], row["exact"]) for row in rows}
    assert found == {
        ("acme", "gpt-4o"): (0.01, 0, True),
        ("acme", "nova"): (None, 1, False),
        ("globex", "gpt-4o"): (0.01, 0, True),
    }


def test_each_sign_of_lost_work_is_named_and_withdraws_exact_in_its_period_alone(history):
    signs = {
        "unseen_host": ours("unseen", "unseen", None, {"server.address": "example.com"}),
        "handoff_gap": turn(attributes={"spanledger.total.handoff_gaps": ["still_running"]}),
        "fault": turn(attributes={"spanledger.total.faulted": True}),
        "turn_lacks_calls": turn(attributes={"spanledger.total.model_calls": 1}),
        "missing_parent": call(turn(), {"spanledger.depth": 1, "tenant.id": "acme"}),
        "unreadable_attribute": call(None, {"spanledger.usage.by_model": '{"a":{"inp'}),
    }
    days = {reason: f"2026-10-{10 + number}" for number, reason in enumerate(signs)}
    history.add(*(signs[reason] | at(day) for reason, day in days.items()), call(**at("2026-10-01")), call(**at(DAY)))

    assert {row["reason"]: row["time"][:10] for row in history.view("doubts")} == days
    assert history.costs("day")[DAY] == (0.01, False)
    assert history.in_sql(["day"], NOVEMBER)[DAY,]["exact"]


def test_a_tenant_that_the_view_cannot_reach_withdraws_exact(history):
    long_ago = span("enqueue", None, {"tenant.id": "acme"}, **at("2026-10-01"))
    job = span("job", long_ago, **at(DAY))
    paused = turn(attributes={"spanledger.paused_at": "a"}, outcome="suspended", **at(DAY))
    from_a_browser = span("GET /", span("click"), kind=2, **at(DAY))
    history.add(long_ago, *(each for top in (job, paused, from_a_browser) for each in (top, call(top, **at(DAY)))))

    doubts = {(row["reason"], row["trace_or_process"]) for row in history.view("doubts", NOVEMBER)}
    assert doubts == {("tenant_out_of_reach", job["traceId"]), ("tenant_out_of_reach", paused["traceId"])}
    assert not history.in_sql(["tenant.id"], NOVEMBER)[None,]["exact"]
    assert history.costs("model", NOVEMBER) == {"gpt-4o": (0.03, True)}


def test_a_process_lacks_calls_only_in_the_periods_that_its_gap_can_reach(history):
    def numbered(number, day, days_since_previous):
        totals = f"{'a' * 16} {number} {number * 10**10} {-300 * _MS_PER_DAY} {-days_since_previous * _MS_PER_DAY}"
        return call(None, {"spanledger.running_totals": totals}, **at(day))

    def lacking(period):
        rows = history.view("missing_calls", period)
        return [(row["missing_calls"], row["missing_cost_usd"], row["possible_calls"]) for row in rows]

    # The calls 5 to 7 are lost. The last of them ended on 10 November.
    september = [numbered(number, "2026-09-10", 0) for number in (1, 2, 3)]
    history.add(*september, numbered(4, "2026-10-10", 30), numbered(8, "2026-12-10", 30), call(**at("2026-10-20")))

    assert lacking(("2026-10-01", "2026-12-01")) == [(3, 0.03, 0)]
    assert lacking(NOVEMBER) == [(1, 0, 2)]
    assert lacking(("2026-10-20", "2026-10-21")) == [(0, 0, 2)]
    assert lacking(("2026-09-01", "2026-10-01")) == lacking(("2026-12-01", "2027-01-01")) == []
    assert history.costs("model", ("2026-10-20", "2026-10-21")) == {"gpt-4o": (0.01, False)}
    assert history.costs("model", ("2026-12-01", "2027-01-01")) == {"gpt-4o": (0.01, True)}


def test_days_are_cut_in_the_time_zone_that_is_asked_for(history):
    history.add(*(call(**at(time)) for time in ("2026-10-31T22:59", "2026-10-31T23:00", "2026-11-30T23:00")))
    rows = history.view("spend_by", NOVEMBER, ", keys = ['day'], timezone = 'Europe/Berlin'")
    assert [(row["day"], row["model_calls"]) for row in rows] == [("2026-11-01", 1)]


def test_two_attributes_are_refused(history):
    history.add(call())
    with pytest.raises(ChdbError, match="one attribute at most"):
        history.in_sql(["tenant.id", "user.id"])


def test_a_query_for_a_month_does_not_read_the_year(pipeline):
    months = 12
    calls_a_month = 20_000
    pipeline.database.run(f"""
        INSERT INTO spanledger.otel_traces (Timestamp, TraceId, SpanId, SpanAttributes)
        SELECT
            addMonths(toDateTime64('2026-01-15', 9, 'UTC'), intDiv(number, {calls_a_month})),
            toString(number),
            'span',
            map('spanledger.kind', 'model_call', 'spanledger.running_totals', '{"a" * 16} ' || (number + 1) || ' 0 0 0')
        FROM numbers({months * calls_a_month})
    """)

    query = "SELECT model_calls, whole FROM spanledger.spend_by_model(since = '2026-06-01', until = '2026-07-01')"
    result = pipeline.database.run(query)
    assert result.bytes().decode() == f"{calls_a_month},true\n"
    # The month is read three times: for its traces' ids, for their spans, and for its running totals.
    assert calls_a_month <= result.storage_rows_read() < 4 * calls_a_month


def test_the_guides_queries_run_also_after_the_files_are_run_again(history, pipeline):
    history.add(call(None, {"tenant.id": "acme", "user.id": "u7"}, **at(DAY)))
    history.add(call(None, {"spanledger.running_totals": f"{'a' * 16} 2 30000000000 0 0"}, **at(DAY)))
    pipeline.database.run_sql_files()

    queries = re.findall(r"^SELECT .*?;", (ROOT / "docs/clickhouse.md").read_text(), re.M | re.S)
    assert len(queries) >= 4
    for query in queries:
        assert pipeline.database.rows(query), query
