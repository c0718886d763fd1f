"""A turn that hands work to the standard library's pools, or to a child process."""

import json
import os
import sys
from tempfile import TemporaryDirectory

import pytest
from budget_redis import RedisServer
from cli_apps import CALLS, WAYS, app, of_kind, plainly, run, spans_in, start_in, started
from scripted_provider import Reply

import spanledger
from spanledger._config import defaults
from spanledger._operations import state, visits

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and a shell")

TURNS = """
import json, multiprocessing, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

def in_turn(name, work, tenant="acme", **options):
    "Print the report of a turn that does the work."
    with spanledger.turn(name, attributes={"tenant.id": tenant}, **options) as turn:
        work()
    os.write(1, turn.report.to_json().encode() + b"\\n")

def child(count):
    return [sys.executable, "-c", f"import app; app.calls({count})"]
"""


@pytest.fixture(autouse=True)
def short_temp(monkeypatch):
    """`tmp_path` is too long for the name of a fork server's socket."""
    with TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield


def reports(ended):
    assert ended.out, ended.err
    return {report["name"]: report for report in map(json.loads, ended.out.splitlines())}


def figures(ended):
    """Each turn's calls, and the gaps in its totals."""
    return {name: (each["usage"]["model_calls"], each["handoff_gaps"]) for name, each in reports(ended).items()}


def launched(tmp_path, source, *options, **more):
    return run("--quiet", *options, *app(tmp_path, CALLS, TURNS, source), cwd=tmp_path, **more)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pools_and_processes_share_their_turns_cap(tmp_path, provider, way, method):
    source = f"""
        def executor():
            with ProcessPoolExecutor(2, mp_context=context) as pool:
                list(pool.map(calls, [2, 2, 2]))

        def pool():
            with context.Pool(2) as pool:
                list(pool.imap_unordered(func=calls, iterable=[2, 2, 2]))

        def process():
            each = context.Process(target=calls, args=[6])
            each.start()
            each.join()

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            for work in (executor, pool, process):
                in_turn(work.__name__, work)
    """
    ended = start_in(way, tmp_path, {"model_calls": 4}, TURNS, source)

    assert figures(ended) == {"executor": (4, []), "pool": (4, []), "process": (4, [])}
    assert {report["reason"] for report in reports(ended).values()} == {"budget_exhausted"}
    assert len(provider.bill) == 12


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_python_child_shares_its_turns_cap_however_it_is_started(tmp_path, provider, way):
    source = """
        import asyncio, shlex

        async def from_a_loop():
            await (await asyncio.create_subprocess_exec(*child(6))).wait()

        if __name__ == "__main__":
            own_env = {"OPENAI_BASE_URL": os.environ["OPENAI_BASE_URL"]}
            in_turn("inherited", lambda: subprocess.run(child(6)))
            in_turn("own env", lambda: subprocess.run(child(6), env=own_env))
            in_turn("shell", lambda: subprocess.run("true && " + shlex.join(child(6)), shell=True))
            in_turn("asyncio", lambda: asyncio.run(from_a_loop()))
            in_turn("spawn", lambda: os.waitpid(os.posix_spawn(sys.executable, child(6), os.environ), 0))
    """
    ended = start_in(way, tmp_path, {"model_calls": 4}, TURNS, source)

    assert figures(ended) == dict.fromkeys(["inherited", "own env", "shell", "asyncio", "spawn"], (4, []))
    assert len(provider.bill) == 20


@pytest.mark.slow
def test_two_tenants_through_one_pool_are_each_billed_for_their_own_jobs(tmp_path, provider):
    source = """
        import threading
        if __name__ == "__main__":
            with ProcessPoolExecutor(1) as pool:
                in_turn("first", lambda: pool.submit(calls, 1).result())  # This turn starts the worker.
                threads = [
                    threading.Thread(target=in_turn, args=(name, lambda n=n: list(pool.map(calls, [1] * n)), name))
                    for name, n in (("acme", 5), ("bolt", 3))
                ]
                for thread in threads: thread.start()
                for thread in threads: thread.join()
                pool.submit(calls, 2).result()
    """
    ended = launched(tmp_path, source, "--out", "spans.jsonl")

    assert figures(ended) == {"first": (1, []), "acme": (5, []), "bolt": (3, [])}
    spans = spans_in(tmp_path / "spans.jsonl")
    turns = {turn["id"]: turn["gen_ai.agent.name"] for turn in of_kind(spans, "turn")}
    owners = [(turns.get(call["parent"]), call.get("tenant.id")) for call in of_kind(spans, "model_call")]
    expected = [("first", "acme")] + 5 * [("acme", "acme")] + 3 * [("bolt", "bolt")] + 2 * [(None, None)]
    assert sorted(owners, key=str) == sorted(expected, key=str)


@pytest.mark.slow
def test_a_refusal_crosses_from_a_pool_with_its_fields(tmp_path, provider):
    source = """
        def refused():
            body = {"model": "gpt-4o", "messages": []}
            requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)

        if __name__ == "__main__":
            try:
                with spanledger.turn("t", budget=spanledger.Budget(name="none", model_calls=0, action="stop")):
                    with ProcessPoolExecutor(1) as pool:
                        pool.submit(refused).result()
            except spanledger.BudgetExhausted as error:
                print(error.budget, error.dimension, error.report.name, error.report.outcome)
    """
    ended = launched(tmp_path, source)

    assert (ended.code, ended.out) == (0, "none model_calls t incomplete\n")


@pytest.mark.slow
def test_a_callee_that_is_killed_in_mid_call_leaves_its_turn_not_exact(tmp_path, provider):
    def kill():
        os.kill(int((tmp_path / "pid").read_text()), 9)

    provider.play(Reply(), Reply(), Reply(wait=kill), Reply(), Reply(), Reply(wait=kill))
    source = """
        import contextlib, pathlib

        def job():
            pathlib.Path("pid").write_text(str(os.getpid()))
            calls(3)

        def in_a_pool():
            with ProcessPoolExecutor(1) as pool, contextlib.suppress(RuntimeError):
                pool.submit(job).result()

        if __name__ == "__main__":
            in_turn("pool", in_a_pool)
            in_turn("child", lambda: subprocess.run([sys.executable, "-c", "import app; app.job()"]))
    """
    ended = launched(tmp_path, source)

    for report in reports(ended).values():
        assert (report["handoff_gaps"], report["usage"]["exact"]) == (["still_running"], False)
        assert report["usage"]["model_calls"] >= 1


@pytest.mark.slow
def test_what_cannot_join_withdraws_exact_only_if_it_may_have_called_a_model(tmp_path, provider):
    (tmp_path / "job.sh").write_text(f"'{sys.executable}' -c \"import app; app.calls($1)\"")
    source = """
        import shlex

        def fork(count):
            if os.fork() == 0:
                calls(count)
                os._exit(0)
            os.wait()

        if __name__ == "__main__":
            in_turn("other program", lambda: subprocess.run(["true"]))
            in_turn("idle child", lambda: subprocess.run([sys.executable, "-c", "pass"]))
            in_turn("idle pool", lambda: multiprocessing.Pool(1).map(abs, range(100)))
            in_turn("idle script", lambda: subprocess.run(["sh", "job.sh", "0"]))
            in_turn("idle fork", lambda: fork(0))
            in_turn("script", lambda: subprocess.run(["sh", "job.sh", "1"]))
            in_turn("fork", lambda: fork(1))
            in_turn("system", lambda: os.system(shlex.join(child(1))))
            in_turn("no site", lambda: subprocess.run([sys.executable, "-S", "-c", "pass"]))
    """
    gaps = {name: its_gaps for name, (_, its_gaps) in figures(launched(tmp_path, source)).items()}

    exact = {name: [] for name in ["other program", "idle child", "idle pool", "idle script", "idle fork"]}
    assert gaps == exact | {name: ["unacknowledged"] for name in ["script", "fork", "system", "no site"]}


@pytest.mark.slow
def test_a_child_that_outlives_its_turn_is_not_held_to_that_turns_cap(tmp_path, provider):
    source = """
        def ask(count):
            worker.stdin.write(f"{count}\\n")
            worker.stdin.flush()
            return int(worker.stdout.readline())

        def start():
            global worker
            serve = "import app, sys\\nfor line in sys.stdin: print(app.calls(int(line)), flush=True)"
            worker = subprocess.Popen([sys.executable, "-c", serve], stdin=-1, stdout=-1, text=True)
            ask(1)

        if __name__ == "__main__":
            in_turn("first", start, budget=spanledger.Budget(model_calls=2, action="stop"))
            spanledger.flush()
            assert ask(5) == 5
            worker.communicate()
    """
    ended = launched(tmp_path, source, "--out", "spans.jsonl")

    assert (ended.code, figures(ended)) == (0, {"first": (1, [])})
    tenants = [call.get("tenant.id") for call in of_kind(spans_in(tmp_path / "spans.jsonl"), "model_call")]
    assert tenants == ["acme"] + 5 * [None]


@pytest.mark.slow
def test_a_process_that_serves_a_shared_queue_is_not_its_starters(tmp_path, provider):
    source = """
        jobs = multiprocessing.Queue()
        jobs.put(2)

        def worker():
            while count := jobs.get():
                calls(count)

        def work():
            process = multiprocessing.get_context("fork").Process(target=worker)
            process.start()
            jobs.put(None)
            process.join()

        if __name__ == "__main__":
            in_turn("starter", work)
    """
    assert figures(launched(tmp_path, source)) == {"starter": (0, ["unacknowledged"])}


@pytest.mark.slow
def test_a_web_requests_tenant_reaches_a_pool_with_no_turn(tmp_path, provider):
    source = """
        import asyncio, spanledger.asgi

        def two_turns():
            for _ in range(2):
                with spanledger.turn("job"):
                    calls(3)

        async def handler(scope, receive, send):
            with ProcessPoolExecutor(1) as pool:
                await asyncio.get_running_loop().run_in_executor(pool, two_turns)

        if __name__ == "__main__":
            served = spanledger.asgi.BudgetMiddleware(handler, attributes=lambda scope: {"tenant.id": "acme"})
            asyncio.run(served({"type": "http", "method": "GET", "path": "/", "headers": []}, None, None))
    """
    launched(tmp_path, source, "--out", "spans.jsonl", "--budget", "model_calls=2", "--on-exhausted", "stop")

    turns = of_kind(spans_in(tmp_path / "spans.jsonl"), "turn")
    assert [(turn["tenant.id"], turn["depth"], turn["total.model_calls"]) for turn in turns] == 2 * [("acme", 0, 2)]


@pytest.mark.integration
def test_a_child_that_is_not_given_the_stores_password_withdraws_exact(tmp_path, provider):
    source = """
        if __name__ == "__main__":
            own_env = {"OPENAI_BASE_URL": os.environ["OPENAI_BASE_URL"]}
            in_turn("inherited", lambda: subprocess.run(child(2)))
            in_turn("own env", lambda: subprocess.run(child(2), env=own_env))
    """
    with RedisServer() as server:
        server.client.config_set("requirepass", "secret")
        ended = launched(tmp_path, source, env={"SPANLEDGER_STORE_URL": server.url.replace("//", "//:secret@")})

    assert figures(ended) == {"inherited": (2, []), "own env": (0, ["unacknowledged"])}


def test_running_another_program_touches_no_store(monkeypatch):
    monkeypatch.setattr(defaults, "is_isolated", False)
    spanledger.instrument()

    with spanledger.turn("t", budget=spanledger.Budget(model_calls=2)) as turn:
        assert plainly("printenv", visits.VARIABLE).out

    assert turn.report.usage.exact
    assert not state.family().folder.exists()


@pytest.mark.slow
def test_a_runs_total_counts_a_service_outside_the_run_and_its_own_child_once_each(tmp_path, provider):
    service = """
        from http.server import BaseHTTPRequestHandler, HTTPServer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                calls(2)
                self.send_response_only(204)
                self.end_headers()

        spanledger.instrument()
        server = HTTPServer(("127.0.0.1", 0), Handler)
        print(server.server_port)
        server.serve_forever()
    """
    source = """
        def work():
            subprocess.run(child(1))
            requests.get("http://" + os.environ["SPANLEDGER_SERVICES"])

        if __name__ == "__main__":
            in_turn("first", work)
            in_turn("second", lambda: calls(9))
    """
    env = {"SPANLEDGER_STORE_URL": f"sqlite:///{tmp_path}/b.db"}
    with started(*app(tmp_path, CALLS, service, name="service.py"), env=env) as server:
        env["SPANLEDGER_SERVICES"] = f"127.0.0.1:{int(server.stdout.readline())}"
        ended = launched(tmp_path, source, "--total", "model_calls=5", env=env)

    assert figures(ended) == {"first": (3, []), "second": (2, [])}
    assert (ended.code, len(provider.bill)) == (3, 5)
