"""Reports on work that crossed processes: callees, gateways, and runs that were resumed."""

import pytest
from report_output import at
from report_spans import call, ours, span, turn

from spanledger._report import trace_store

JOINED = {"spanledger.depth": 2, "spanledger.joined": True}


def part(time, *, paused_at=None, resumed_from=None, calls=1, parent=None):
    """One part of a graph's run, with its calls."""
    facts = {"spanledger.paused_at": paused_at, "spanledger.resumed_from": resumed_from}
    facts["spanledger.total.model_calls"] = calls
    graph = turn("refund", parent, facts, outcome="suspended" if paused_at else "completed", **at(time))
    return [graph, *(call(graph, **at(time)) for _ in range(calls))]


def test_a_callees_own_file_lacks_nothing(reports):
    said = reports.of([call(turn(), JOINED)]).json()

    assert (said["total"]["exact"], said["input"]["missing_spans"]) == (True, 0)


def test_a_callers_file_alone_lacks_its_callees_calls(reports):
    caller = turn(attributes={"spanledger.total.model_calls": 2})
    own, callees = call(caller), call(caller, JOINED)

    assert not reports.of([caller, own]).json()["total"]["exact"]
    assert reports.of([caller, own, callees]).json()["total"]["exact"]


def test_a_gap_in_a_hand_off_withdraws_exact_and_is_explained(reports):
    caller = turn(attributes={"spanledger.total.handoff_gaps": ["still_running"]})
    said = reports.of([caller, call(caller)]).json()

    assert (said["total"]["exact"], said["input"]["handoff_gaps"]) == (False, {"still_running": 1})
    assert said["most_costly_turns"][0]["handoff_gaps"] == ["still_running"]
    assert "1 turn handed work to a process that had not finished, or was killed" in " ".join(reports.rows())


@pytest.mark.parametrize("marks", [{"spanledger.relayed": True, **JOINED}, {"gen_ai.response.id": "r1"}])
def test_a_gateways_call_counts_unless_its_clients_is_there(reports, marks):
    caller = turn(attributes={"spanledger.total.model_calls": 2})
    clients = call(caller, {"gen_ai.response.id": "r1", "spanledger.depth": 1})
    server = span("POST /v1/chat", clients)
    gateways = [server, call(server, marks), call(server, {"gen_ai.response.id": "guard", **JOINED})]

    for spans in (gateways, [caller, clients, *gateways]):
        total = reports.of(spans).json()["total"]
        assert (total["model_calls"], total["cost_usd"], total["exact"]) == (2, 0.02, True)


@pytest.mark.parametrize("marks", [{"spanledger.relayed": True, **JOINED}, JOINED | {"spanledger.depth": 0}])
@pytest.mark.parametrize("gateways_seconds", [9, 11])
def test_a_background_response_that_a_client_and_its_gateway_both_recorded_counts_once(
    reports, marks, gateways_seconds
):
    polled = {"gen_ai.response.id": "job", "spanledger.usage.retrievable": True}
    clients = call(None, polled, **at("2026-11-02", seconds=10))
    gateways = call(clients, polled | marks, **at("2026-11-02", seconds=gateways_seconds))

    total = reports.of([clients, gateways]).json()["total"]
    assert (total["model_calls"], total["cost_usd"], total["exact"]) == (1, 0.01, True)


def test_a_gateways_call_counts_once_without_the_http_clients_span_above_it(reports):
    clients = call(None, {"gen_ai.response.id": "r1"})
    server = span("POST /v1/chat", span("POST", clients))
    gateways = call(server, {"gen_ai.response.id": "r1", "spanledger.relayed": True, **JOINED})

    total = reports.of([clients, server, gateways]).json()["total"]
    assert (total["model_calls"], total["cost_usd"], total["exact"]) == (1, 0.01, True)


@pytest.mark.parametrize("in_memory", [5000, 2])
def test_the_parts_of_a_resumed_run_are_one_turn(reports, monkeypatch, in_memory):
    monkeypatch.setattr(trace_store, "MAX_IN_MEMORY", in_memory)
    first = part("2026-11-02T09:00", paused_at="a", calls=2)
    waiting = ours("tool_call", "execute_tool refund", first[0], outcome="suspended")
    second = part("2026-11-02T10:00", resumed_from=["a"], paused_at="a")
    last = part("2026-11-02T11:00", resumed_from=["edited", "a"])
    still_waiting = part("2026-11-02T12:00", paused_at="b")
    reports.of([*last, *still_waiting, *first, waiting, *second, *first])

    said = reports.json("--by", "outcome")
    assert (said["turns"], said["total"]["exact"]) == ({"completed": 1, "suspended": 1}, True)
    assert {group["key"]: group["model_calls"] for group in said["groups"]} == {"completed": 4, "suspended": 1}
    assert [each["trace_id"] for each in said["unfinished_turns"]] == [still_waiting[0]["traceId"]]

    row = reports.csv("--turns")[0]
    assert (row["trace_id"], row["model_calls"], row["time"][11:16]) == (first[0]["traceId"], "4", "09:00")
    for each in (first, second, last):
        one = reports.json("--trace", each[0]["traceId"])
        assert one["total"]["model_calls"] == 4
        assert "suspended" not in {span["outcome"] for span in one["spans"]}


def test_the_apps_turns_around_the_parts_are_one_turn(reports):
    before = turn("request", outcome="suspended", **at("2026-11-02T09:00"))
    after = turn("request", **at("2026-11-02T10:00"))
    first = part("2026-11-02T09:00", paused_at="a", parent=before)
    last = part("2026-11-02T10:00", resumed_from=["a"], parent=after)

    said = reports.of([before, after, *first, *last]).json()
    assert (said["turns"], said["unfinished_turns"]) == ({"completed": 1}, [])


def test_a_run_that_is_resumed_inside_one_turn_leaves_nothing_waiting(reports):
    around = turn("session")
    first = part("2026-11-02T09:00", paused_at="a", parent=around)
    last = part("2026-11-02T10:00", resumed_from=["a"], parent=around)

    said = reports.of([around, *first, *last]).json()
    assert (said["turns"], said["unfinished_turns"]) == ({"completed": 1}, [])


def test_a_replay_of_a_pause_is_a_turn_of_its_own(reports):
    first = part("2026-11-02T09:00", paused_at="a")
    resumptions = [*part("2026-11-02T10:00", resumed_from=["a"]), *part("2026-11-02T11:00", resumed_from=["a"])]

    assert [row["model_calls"] for row in reports.of([*first, *resumptions]).csv("--turns")] == ["2", "1"]
