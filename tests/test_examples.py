import subprocess
import sys
from pathlib import Path

from cli_apps import of_kind, spans_in

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *options):
    command = [Path(sys.executable).with_name("spanledger"), "run", *options, sys.executable, EXAMPLES / example]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_pruning_loop_is_one_turn_on_two_models():
    ran = run("pruning_loop.py", "--fail-incomplete")
    assert (ran.returncode, ran.stdout) == (0, "Both services lost their database at 03:00.\n")
    assert "1 turn: 1 completed" in ran.stderr
    assert ran.stderr.count("└─ chat gpt-4o-mini") == 2


def test_the_nightly_job_looks_unfinished_to_people_and_to_cron():
    ran = run("nightly_job.py", "--fail-incomplete")
    assert ran.returncode == 3
    assert ran.stdout.startswith("This task is not verified complete")
    assert "used 3 of 3" in ran.stdout


def test_two_services_are_under_the_cap_and_in_the_totals_of_one_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_STORE_URL", f"sqlite:///{tmp_path}/budgets.db")
    ran = run("two_services.py", "--out", tmp_path / "spans.jsonl")
    assert ran.stdout == "The agent's turn: incomplete, 5 calls, $0.0109\nThe tenant today: $0.0109\n"
    assert ran.stderr.startswith("spanledger: $0.0109 for 5 model calls, 2 refused\n1 turn: 1 incomplete")
    turns = of_kind(spans_in(tmp_path / "spans.jsonl"), "turn")
    assert [turn["total.model_calls"] for turn in turns] == [5]
    assert f"```text\n{ran.stdout}```" in (EXAMPLES.parent / "docs/services.md").read_text("utf-8")
