"""What users stored with release 0.2.0 still opens whole. `record.py` made `v2` with that release."""

import json
import pickle
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

from json_values import cut_to

from spanledger import Failure
from spanledger._budgets.shared import sqlite_sweep
from spanledger._cli.main import main

V2 = Path(__file__).parent / "v2"


def sample(name):
    return json.loads((V2 / name).read_text())


def test_a_trace_file_gives_the_same_report(capsys):
    assert main(["report", "--json", "--by", "tenant.id", str(V2 / "trace.jsonl")]) == 0
    released = sample("trace_report.json")
    assert cut_to(released, json.loads(capsys.readouterr().out)) == released


def test_a_trace_files_running_totals_show_a_lost_turn(tmp_path, capsys):
    lines = (V2 / "trace.jsonl").read_text().splitlines(keepends=True)
    first_trace = json.loads(lines[0])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["traceId"]
    (tmp_path / "later.jsonl").write_text("".join(line for line in lines if first_trace not in line))

    assert main(["report", "--json", str(tmp_path / "later.jsonl")]) == 0
    found = json.loads(capsys.readouterr().out)["input"]
    lost = sample("turn_reports.json")[0]["usage"]
    assert (found["missing_calls"], found["missing_cost_usd"]) == (lost["model_calls"], lost["cost_usd"])


def test_pickled_reports_and_failure_facts_give_the_same_json():
    reports, _, _ = pickle.loads((V2 / "reports.pickle").read_bytes())
    released = sample("turn_reports.json")
    assert cut_to(released, [json.loads(report.to_json()) for report in reports]) == released

    lines = (V2 / "failure_facts.jsonl").read_text().splitlines()
    assert [Failure.parse(line).to_json() for line in lines] == lines


def test_a_sqlite_file_gives_the_same_listing(tmp_path, monkeypatch, capsys):
    for name in ("budgets.db", "budgets.db-wal"):
        shutil.copy(V2 / name, tmp_path)
    monkeypatch.setattr(time, "time", datetime(2027, 1, 2, 12, tzinfo=UTC).timestamp)
    monkeypatch.setattr(sqlite_sweep, "_READ", sqlite_sweep._READ.replace("'now'", "'2027-01-02 12:00'"))

    assert main(["budgets", "list", "--json", "--store", f"sqlite:///{tmp_path}/budgets.db"]) == 0
    released = sample("budgets.json")
    assert cut_to(released, json.loads(capsys.readouterr().out)) == released
