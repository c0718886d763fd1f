"""What `spanledger run` keeps in the temporary directory is bounded, and does not outlast the next run."""

import os
import signal
import sys

import pytest
from cli_apps import CLIENT, SPANLEDGER, app, finish, of_kind, run, spans_in, started

from spanledger._launch.channel import MAX_SPOOL_BYTES

pytestmark = pytest.mark.slow

WAITS = sys.executable, "-c", "print('ready'); input()"


def test_the_spool_stops_at_its_limit_and_the_receipt_says_so(tmp_path, provider):
    source = """
        import glob, os, tempfile
        from opentelemetry import trace
        ask()
        for _ in range(140):
            trace.get_tracer("app").start_span("large", attributes={"large.id": "x" * 2**20}).end()
        ask()
        print(*map(os.path.getsize, glob.glob(tempfile.gettempdir() + "/spanledger-*/*/spans.jsonl")))
    """
    ended = run("--out", "t", *app(tmp_path, CLIENT, source), cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert MAX_SPOOL_BYTES <= int(ended.out) < MAX_SPOOL_BYTES + 2**21
    assert "for 1 model call" in ended.rows[0]
    assert "this receipt is too low: it covers only the first 128 MiB of spans" in " ".join(ended.rows)
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == 2
    (tmp_path / "t").unlink()


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_the_next_run_removes_a_killed_runs_directory_and_no_other(tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    (tmp_path / "spanledger-notes").mkdir()
    (tmp_path / "spanledger-notes" / "lock").write_text("the user's own")
    with started(SPANLEDGER, "run", *WAITS, env=env) as living:
        assert living.stdout.readline() == "ready\n"
        kept = set(tmp_path.iterdir())
        with started(SPANLEDGER, "run", *WAITS, env=env) as killed:
            assert killed.stdout.readline() == "ready\n"
            os.killpg(killed.pid, signal.SIGKILL)
        assert len(set(tmp_path.iterdir()) - kept) == 1
        assert run(sys.executable, "-c", "", env=env).code == 0
        assert set(tmp_path.iterdir()) == kept
        assert finish(living, "\n").rows == ["spanledger: no model calls were traced."]
    assert [path.name for path in tmp_path.iterdir()] == ["spanledger-notes"]
