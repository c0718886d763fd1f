"""`--turns`, whose a listed turn was, and turns that are still running."""

import contextlib
import re
import signal
import time

import pytest
from cli_apps import CALLS, SPANLEDGER, app, finish, started
from report_output import ask, at
from report_spans import call, line, ours, turn
from scripted_provider import Reply

import spanledger
from spanledger._otel import names
from spanledger._report import writers

HOSTILE = "=1+1\x1b[2J\n<b>é"


def play_turns(provider):
    for tenant, calls, fails in (("acme", 3, False), ("acme", 2, True), ("bolt", 1, True)):
        provider.play(*[Reply(input=100, output=10)] * calls)
        keys = {"tenant.id": tenant, "plan": "free"}
        with contextlib.suppress(KeyError), spanledger.turn("help", conversation_id=f"c{calls}", attributes=keys):
            for _ in range(calls):
                ask()
            if fails:
                raise KeyError


def test_real_turns_are_listed_in_order_with_their_keys_in_every_format(traced, provider):
    play_turns(provider)
    columns = ("turn", "outcome", "reason", "conversation", "tenant.id", "plan", "model_calls", "cost_usd", "exact")
    assert [tuple(row[name] for name in columns) for row in traced.csv("--turns")] == [
        ("help", "completed", "", "c3", "acme", "free", "3", "0.00105", "true"),
        ("help", "failed", "KeyError", "c2", "acme", "free", "2", "0.0007", "true"),
        ("help", "failed", "KeyError", "c1", "bolt", "free", "1", "0.00035", "true"),
    ]

    narrowed = ("--turns", "--where", "tenant.id=acme,outcome=failed")
    found = traced.json(*narrowed)
    (listed,) = found["turns"]
    assert (found["version"], found["report"], listed["conversation"]) == (1, "turns", "c2")
    assert listed["keys"] == {"plan": "free", "tenant.id": "acme"}
    row = r"[\d-]{10} [\d:]{8} \w{8} help failed: KeyError c2 free acme \d+\.\d\ds 2 200 20 \$0\.0007"
    assert re.fullmatch(row, traced.rows(*narrowed)[5])


def test_a_failed_turns_row_in_the_ordinary_report_says_whose_it_was(traced, provider, tmp_path):
    play_turns(provider)
    whose = "conversation=c1, plan=free, tenant.id=bolt"
    assert whose in traced.text("--by", "model").partition("Unfinished turns")[2]
    assert whose in traced.text("--where", "tenant.id=bolt")
    assert traced.json()["unfinished_turns"][1]["keys"]["tenant.id"] == "bolt"
    traced.text("--html", tmp_path / "spend.html")
    assert whose in (tmp_path / "spend.html").read_text("utf-8")


def test_a_row_is_an_outermost_turn_with_its_time_and_duration(reports):
    request = {"traceId": "a" * 32, "spanId": "b" * 16, "name": "GET /", "attributes": []}
    outer = turn("outer", request, **at("2026-11-02T09:30:15", seconds=125))
    inner = turn("inner", outer, {"tenant.id": "acme"})
    idle = turn("idle", outcome="failed", **at("2026-11-02T08:00"))
    reports.of([request, outer, inner, call(inner), idle, call(None, cost=0.5)])

    rows = reports.csv("--turns", "--by", "model")
    assert [(row["time"], row["duration_s"], row["turn"], row["tenant.id"], row["model"]) for row in rows] == [
        ("2026-11-02T08:00:00.000Z", "1.000", "idle", "", ""),
        ("2026-11-02T09:30:15.000Z", "125.000", "outer", "acme", "gpt-4o"),
    ]
    assert "Outside any turn, and so not listed: 1 call, $0.5000." in reports.err

    text = reports.text("--turns", "--rows", 1)
    assert ("The latest 1 of 2 turns" in text, "2m05s" in text, "idle" in text) == (True, True, False)


def test_keys_stay_text_and_other_attributes_are_not_keys(reports):
    attributes = {"tenant.id": HOSTILE, "time": "t", "spanledger.app_keys": ["time"], "input.value": "a secret"}
    root = turn(attributes=attributes)
    reports.of([root, call(root)])
    assert reports.json("--turns")["turns"][0]["keys"] == {"tenant.id": HOSTILE, "time": "t"}
    (row,) = reports.csv("--turns")
    assert (row["tenant.id"], row["attribute:time"]) == (r"'=1+1\x1b[2J\n<b>é", "t")
    assert r"=1+1\x1b[2J\n<b>é" in reports.text("--turns")


def test_a_real_turn_is_running_until_it_ends(traced):
    @spanledger.tool
    def search():
        ask()
        return traced.json(), traced.json("--turns", "--where", "tenant.id=acme"), traced.text()

    with spanledger.turn("help", conversation_id="c1", attributes={"tenant.id": "acme"}):
        ask()
        found, listed, text = search()

    assert (found["turns"], found["unfinished_turns"], found["total"]["exact"]) == ({"running": 1}, [], False)
    assert (found["input"]["running_turns"], found["input"]["missing_spans"]) == (1, 0)
    (row,) = listed["turns"]
    assert (row["outcome"], row["conversation"], row["model_calls"], row["duration_s"]) == ("running", "c1", 2, None)
    assert "The totals are not final: 1 turn still running." in text
    assert not re.search("missing|never arrived|not in the file", text)

    found = traced.json()
    assert (found["turns"], found["total"]["exact"]) == ({"completed": 1}, True)


@pytest.mark.parametrize(
    ("writer", "minutes_ago", "outcome"),
    [
        (writers.this_process(), 120, "running"),
        (writers.this_process(), 25 * 60, "missing"),
        (None, 2, "running"),
        (None, 11, "missing"),
        ("1.2.3", 2, "running"),
        ("1.2.3", 11, "missing"),
        ("-1.x", 11, "missing"),
    ],
    ids=["alive", "silent for a day", "collector", "silent collector", "container", "silent container", "malformed"],
)
def test_a_turn_is_not_running_for_ever(reports, writer, minutes_ago, outcome):
    then = str(time.time_ns() - minutes_ago * 60 * 10**9)
    round_ = ours(
        "tool_round", "tool_round", turn(), {"spanledger.depth": 1}, startTimeUnixNano=then, endTimeUnixNano=then
    )
    reports.path.write_text(line(round_, resource={names.PROCESS: writer}))
    assert [row["outcome"] for row in reports.csv("--turns")] == [outcome]


@pytest.mark.slow
def test_a_turn_is_running_while_its_process_lives_and_missing_once_that_is_killed(reports, provider, tmp_path):
    source = """
        with spanledger.turn("help", attributes={"tenant.id": "acme"}):
            calls(1)
            print("ready")
            input()
            os.kill(os.getpid(), 9)
    """
    with started(SPANLEDGER, "run", "--out", reports.path, *app(tmp_path, CALLS, source)) as process:
        assert process.stdout.readline() == "ready\n"
        assert [(row["outcome"], row["tenant.id"]) for row in reports.csv("--turns")] == [("running", "acme")]
        ended = finish(process, "\n")

    assert ended.code in (-signal.SIGKILL, 128 + signal.SIGKILL)
    assert "never arrived" in ended.err
    assert [(row["outcome"], row["tenant.id"]) for row in reports.csv("--turns")] == [("missing", "acme")]
