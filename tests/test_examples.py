import subprocess
import sys
from pathlib import Path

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
