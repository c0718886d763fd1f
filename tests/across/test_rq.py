"""A turn that hands work to RQ's workers."""

import contextvars
import os

import pytest
import queue_jobs
import redis
from budget_redis import RedisServer
from cli_apps import NO_EXPORT, SCRIPTS, SPANLEDGER, plainly

import spanledger

pytestmark = [pytest.mark.integration, pytest.mark.skipif(os.name != "posix", reason="needs fork")]

WORKER = """
import rq

class Worker(rq.Worker):
    subscribe = unsubscribe = lambda self: None  # RQ 3.1 can wait a minute to leave its channel.
"""


@pytest.fixture
def queue(provider, monkeypatch):
    rq = pytest.importorskip("rq")
    with RedisServer() as server:
        monkeypatch.setenv("SPANLEDGER_STORE_URL", server.url)
        spanledger.instrument()
        yield rq.Queue(connection=redis.from_url(server.url))
        spanledger.uninstrument()


def run_worker(folder, *launcher):
    """Run the queued jobs in a worker that has only the store in common with this process."""
    (folder / "worker.py").write_text(WORKER)
    options = "--burst", "--worker-class", "worker.Worker", "--url", os.environ["SPANLEDGER_STORE_URL"]
    ours = [f"--unset={name}" for name in os.environ if name.startswith("_SPANLEDGER_")]
    env = {"PYTHONPATH": queue_jobs.FOLDER, **NO_EXPORT}
    command = "env", *ours, *launcher, SCRIPTS / "rq", "worker", *options
    ended = contextvars.Context().run(plainly, *command, cwd=folder, env=env)
    assert ended.code == 0, ended.err


def test_a_job_is_in_the_totals_and_under_the_cap_of_the_turn_that_queued_it(queue, provider, tmp_path):
    nobodys = queue.enqueue(queue_jobs.calls, 1)
    with spanledger.turn("caller", budget=spanledger.Budget(model_calls=3, action="stop")) as turn:
        jobs = [queue.enqueue(queue_jobs.calls, 2) for _ in range(2)]
        run_worker(tmp_path, SPANLEDGER, "run", "--quiet")
        assert [job.get_status() for job in jobs] == ["finished", "failed"]

    assert (turn.report.usage.model_calls, turn.report.usage.exact, turn.report.outcome) == (3, True, "incomplete")
    assert nobodys.return_value() == 1
    assert len(provider.bill) == 4
    assert jobs[0].get_meta() == {}


def test_only_a_turn_that_waits_for_an_untraced_worker_is_not_exact(queue, tmp_path):
    with spanledger.turn("queues") as queues:
        queue.enqueue(queue_jobs.calls, 0)
    with spanledger.turn("waits") as waits:
        job = queue.enqueue(queue_jobs.calls, 1)
        run_worker(tmp_path)
        assert queue.fetch_job(job.id).return_value() == 1

    assert queues.report.usage.exact
    assert waits.report.handoff_gaps == ("unacknowledged",)
