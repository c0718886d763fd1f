"""Celery's tasks beside OpenTelemetry's instrumentor, which replaces the whole context as a task begins."""

import celery_tasks
import pytest
import queue_jobs
from budget_redis import RedisServer, until
from cli_apps import SPANLEDGER, app, of_kind, run, spans_in

WORKER = """
from celery.signals import worker_process_init
from opentelemetry.instrumentation.celery import CeleryInstrumentor

worker_process_init.connect(lambda **_: CeleryInstrumentor().instrument(), weak=False)
"""
CALLER = """
import celery_tasks, spanledger, sys
from opentelemetry.instrumentation.celery import CeleryInstrumentor

if sys.argv[1] == "both":
    CeleryInstrumentor().instrument()
with spanledger.turn("caller", budget=spanledger.Budget(model_calls=3, action="stop")) as turn:
    (celery_tasks.calls.si(2) | celery_tasks.calls.si(2))().get(60, propagate=False)
print(turn.report.usage.model_calls, turn.report.usage.exact, turn.report.outcome)
"""


@pytest.mark.parametrize("instrumented", ["both", "worker"])
def test_a_chain_is_in_its_turn_and_its_calls_are_under_the_instrumentors_spans(tmp_path, provider, instrumented):
    (tmp_path / "instrumenting.py").write_text(WORKER)
    launcher = SPANLEDGER, "run", "--quiet", "--out", "worker.jsonl"

    with RedisServer() as redis:
        env = {"JOBS_BROKER": redis.url, "SPANLEDGER_STORE_URL": redis.url, "PYTHONPATH": queue_jobs.FOLDER}
        with celery_tasks.worker(launcher, "prefork", "-c", "1", "-I", "instrumenting", env=env, folder=tmp_path):
            ended = run("--quiet", "--out", "caller.jsonl", *app(tmp_path, CALLER), instrumented, cwd=tmp_path, env=env)
            assert ended.out == "3 True incomplete\n", ended.err
            until(lambda: len(parents_of_calls(tmp_path / "worker.jsonl")) == 2)

    # `spanledger run` names a library's spans after the library.
    assert parents_of_calls(tmp_path / "worker.jsonl") == ["opentelemetry.instrumentation.celery"] * 2
    assert len(provider.bill) == 3


def parents_of_calls(path):
    """Return the name of each span in a file that has a model call directly under it."""
    spans = spans_in(path)
    parents = {call["parent"] for call in of_kind(spans, "model_call")}
    return [span["name"] for span in spans if span["id"] in parents]
