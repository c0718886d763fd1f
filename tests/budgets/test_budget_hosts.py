"""Under gevent, eventlet, trio, Celery and RQ, with a shared budget in Redis."""

import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
from budget_apps import ask
from budget_redis import DEADLINE_S
from calling import client_of
from cli_apps import CLIENT, SCRIPTS, SPANLEDGER, app, finish, run, started
from cli_collector import collector
from scripted_provider import Reply, agent_script

from spanledger import Budget

pytestmark = pytest.mark.integration

each_launcher = pytest.mark.parametrize(
    "launcher", [(SPANLEDGER, "run", "--quiet"), (SCRIPTS / "opentelemetry-instrument",)], ids=["run", "distro"]
)
EXPORT = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_LOGS_EXPORTER": "none"}
WORK = """
def work():
    list(ask(stream=True))
    ask(tools=TOOLS)
"""


@pytest.fixture
def shared(tmp_path, redis_server):
    (tmp_path / "c.toml").write_text('[[budget]]\nper = "all"\nmodel_calls = 8\naction = "stop"')
    return EXPORT | {"SPANLEDGER_CONFIG": str(tmp_path / "c.toml"), "SPANLEDGER_STORE_URL": redis_server.url}


@each_launcher
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_green_threads_stream_call_tools_and_keep_to_the_budget(library, launcher, shared, tmp_path, provider):
    pytest.importorskip(library)
    provider.script = agent_script()
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    if library == "eventlet":
        patch = "import eventlet; eventlet.monkey_patch()"
    else:  # The distro's own threads begin before the app does, and hang it with or without us.
        shared["OTEL_PYTHON_AUTO_INSTRUMENTATION_EXPERIMENTAL_GEVENT_PATCH"] = "patch_all"
    source = f"""
        import contextlib, spanledger

        def job():
            with contextlib.suppress(spanledger.BudgetExhausted):
                work()

        for thread in [{library}.spawn(job) for _ in range(6)]:
            thread.{"get" if library == "gevent" else "wait"}()
    """
    command = *launcher, *app(tmp_path, patch, CLIENT, WORK, source)
    with collector() as received, started(*command, env=shared | received.environment) as process:
        ended = finish(process)
    assert (ended.code, len(provider.bill)) == (0, 8), ended.err
    assert ended.err.count("spanledger") == ended.err.count("spanledger: Budget 'all'") == 2
    assert sum(received.input_tokens().values()) == sum(reply.input for reply in provider.bill)


def test_a_gevent_apps_greenlets_do_not_run_on_in_its_subprocesses(shared, tmp_path, provider):
    pytest.importorskip("gevent")
    source = """
        import os, subprocess
        parent = os.getpid()

        def job():
            ask()
            for _ in range(3):
                subprocess.run("true")

        def watch():
            while os.getpid() == parent:
                gevent.sleep(0)
            open("ran in a child", "w")

        gevent.spawn(watch)
        gevent.joinall([gevent.spawn(job) for _ in range(4)])
    """
    command = app(tmp_path, "import gevent.monkey; gevent.monkey.patch_all()", CLIENT, source)
    with collector() as received:
        run(*command, env=shared | received.environment, cwd=tmp_path)
    assert (len(provider.bill), received.span_names) == (4, ["chat gpt-4o"] * 4)
    assert not (tmp_path / "ran in a child").exists()


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["", "preload"])
def test_gunicorns_gevent_worker_goes_on_serving(preload, shared, tmp_path, provider, redis_server):
    pytest.importorskip("gevent")
    provider.script = agent_script()
    served = """
        def web(environ, start):
            work()
            start("200 OK", [])
            return [b"ok"]
    """
    app(tmp_path, CLIENT, WORK, served)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = SCRIPTS / "gunicorn", "-k", "gevent", "-b", f"fd://{listener.fileno()}", *preload, "app:web"
        options = {"env": shared | {"HOME": str(tmp_path)}, "cwd": tmp_path, "pass_fds": [listener.fileno()]}
        with started(SPANLEDGER, "run", *server, **options) as process:
            for _ in range(3):
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert urllib.request.urlopen(url, timeout=DEADLINE_S).read() == b"ok"
            process.send_signal(signal.SIGTERM)
            ended = finish(process)
    assert any(row.endswith("for 6 model calls") for row in ended.rows), ended.err
    assert redis_server.used("model_calls") == 6


def test_trios_other_tasks_run_while_a_call_waits_for_redis(fragile_redis, provider, traces, monkeypatch):
    trio = pytest.importorskip("trio")
    monkeypatch.setattr("spanledger._budgets.shared.redis_servers.TIMEOUT_S", DEADLINE_S)
    traces.instrument(budgets=[Budget(per="all", tokens=1000, action="stop")], store_url=fragile_redis.url)

    async def main():
        client = client_of("openai", is_async=True)
        await ask(client)
        provider.play(Reply(wait=fragile_redis.freeze))  # so that its settlement has to wait too
        await ask(client)
        async with trio.open_nursery() as tasks:
            tasks.start_soon(ask, client)
            await trio.testing.wait_all_tasks_blocked(0.05)
            assert len(provider.bill) == 2
            fragile_redis.thaw()

    pytest.importorskip("trio.testing")
    trio.run(main)
    assert len(provider.bill) == 3
    assert "reach the budget store" not in str(traces.points("spanledger.faults"))


@each_launcher
def test_celerys_prefork_workers_send_their_spend(launcher, shared, tmp_path, provider, redis_server):
    pytest.importorskip("celery")
    provider.script = lambda asked: Reply(input=10)
    broker = redis_server.url.removesuffix("0") + "1"
    tasks = f"""
        import celery
        queue = celery.Celery("app", broker="{broker}", backend="{broker}")

        @queue.task
        def job():
            openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])
    """
    app(tmp_path, CLIENT, tasks)
    worker = SCRIPTS / "celery", "-A", "app", "worker", "-c", "1", "--max-tasks-per-child", "2", "--without-mingle"
    with collector() as received:
        env = shared | received.environment | {"C_FORCE_ROOT": "1"}
        with started(*launcher, *worker, env=env, cwd=tmp_path) as process:
            send = f"from app import job; [job.delay().get({DEADLINE_S}) for _ in range(3)]"
            subprocess.run([sys.executable, "-c", send], cwd=tmp_path, check=True)
            process.send_signal(signal.SIGTERM)
            finish(process)
    assert received.span_names == ["chat gpt-4o"] * 3
    assert sorted(received.input_tokens().values()) == [10, 20]


@each_launcher
def test_rqs_work_horses_send_their_spend(launcher, shared, tmp_path, provider, redis_server):
    rq, redis = pytest.importorskip("rq"), pytest.importorskip("redis")
    provider.script = lambda asked: Reply(input=10)
    broker = redis_server.url.removesuffix("0") + "1"
    jobs = """
        import rq

        def job():
            ask()

        class Worker(rq.Worker):
            subscribe = unsubscribe = lambda self: None  # RQ 3.1 can wait a minute to leave its channel.
    """
    app(tmp_path, CLIENT, jobs)
    for _ in range(2):
        rq.Queue(connection=redis.from_url(broker)).enqueue("app.job")
    worker = *launcher, SCRIPTS / "rq", "worker", "--burst", "--worker-class", "app.Worker", "--url", broker
    with collector() as received, started(*worker, env=shared | received.environment, cwd=tmp_path) as process:
        finish(process)
    assert (received.span_names, [*received.input_tokens().values()]) == (["chat gpt-4o"] * 2, [10, 10])
    assert redis_server.used("input_tokens") == 20
