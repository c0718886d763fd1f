"""A Celery app for the tests, and a way to start its workers."""

import os
from contextlib import contextmanager
from subprocess import DEVNULL, STDOUT

import celery
import queue_jobs
from cli_apps import NO_EXPORT, SCRIPTS, started

import spanledger

app = celery.Celery("tasks", broker=os.environ.get("JOBS_BROKER"), backend=os.environ.get("JOBS_BROKER"))
app.conf.task_default_queue = os.environ.get("JOBS_QUEUE", "prefork")
app.conf.accept_content = ["json", "pickle"]
app.conf.result_serializer = os.environ.get("JOBS_RESULTS", "json")

calls = app.task(name="calls")(queue_jobs.calls)
ask_with_pid = app.task(name="ask_with_pid")(queue_jobs.ask_with_pid)


@app.task(name="headers", bind=True)
def headers(self):
    return self.request.headers


@app.task(name="extract")
def extract():
    """Leave an inferred turn open, as the tool that the model asks for is never answered."""
    queue_jobs.ask(tools=[{"type": "function", "function": {"name": "save", "parameters": {}}}])


@app.task(name="retries", bind=True)
def retries(self):
    with spanledger.turn("attempt"):
        queue_jobs.ask()
        if self.request.retries < 2:
            raise self.retry(countdown=0)


@app.task(name="queues_another")
def queues_another(waits, queue=None):
    queue_jobs.ask()
    result = calls.apply_async([1], queue=queue)
    if waits:
        result.get(60, disable_sync_subtasks=False)
    return result.id


@app.task(name="replaces_itself", bind=True)
def replaces_itself(self):
    queue_jobs.ask()
    return self.replace(calls.si(1) | calls.si(1))


@contextmanager
def worker(launcher, queue, *options, env, folder):
    command = [*launcher, SCRIPTS / "celery", "-A", "celery_tasks", "worker", "-n", queue, "-Q", queue, *options]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {"PYTHONPATH": queue_jobs.FOLDER, "JOBS_QUEUE": queue, "C_FORCE_ROOT": "1", **NO_EXPORT, **env}
    log = folder / f"{queue}.log"
    with log.open("w") as output, started(*command, env=env, cwd=folder, stdin=DEVNULL, stdout=output, stderr=STDOUT):
        yield
    assert "spanledger: could not" not in log.read_text()
