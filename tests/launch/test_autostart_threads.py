"""A thread does not start tracing, and any thread can start it later while the others run."""

import signal

import pytest
from cli_apps import SPANLEDGER, app, finish, named, of_kind, run, spans_in, started

pytestmark = pytest.mark.slow

ASK = """
import json, os, sys, threading, time

def ask():
    import urllib.request
    body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100})
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode()).read()

def is_loaded():
    return "spanledger" in sys.modules
"""


def traced(tmp_path, source, *options):
    ended = run("--quiet", "--out", "t", *options, *app(tmp_path, ASK, source), cwd=tmp_path)
    return ended.without_alerts(), spans_in(tmp_path / "t")


def test_threads_pools_queues_and_other_programs_load_none_of_it(tmp_path):
    source = """
        import asyncio, concurrent.futures, multiprocessing, queue, subprocess
        jobs = queue.Queue()
        threading.Thread(target=lambda: jobs.get()).start()
        jobs.put(1)
        threading.Timer(0, int).start()
        concurrent.futures.ThreadPoolExecutor().submit(int).result()
        asyncio.run(asyncio.to_thread(int))
        multiprocessing.get_context("fork").Queue().put(1)
        subprocess.run(["true"], env={})
        print(is_loaded())
    """
    assert run("--quiet", *app(tmp_path, ASK, source)) == (0, "False\n", "")


def test_threads_that_need_it_at_once_in_different_ways_are_all_capped_and_in_their_turns(tmp_path, provider):
    source = """
        together = threading.Barrier(8)

        def work(first, delay):
            together.wait()
            time.sleep(delay)
            exec(first)
            import spanledger
            with spanledger.turn("job"):
                ask()
                try:
                    ask()
                except spanledger.BudgetExhausted:
                    os.write(1, b"refused ")

        by_name = "import importlib; importlib.import_module('opentelemetry.sdk.trace')"
        firsts = ["import requests", "import opentelemetry.trace", by_name, "import spanledger", "ask()"]
        threads = [threading.Thread(target=work, args=(first, 0)) for first in firsts]
        threads += [threading.Thread(target=work, args=(first, 0.1)) for first in firsts[2:]]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """
    ended, spans = traced(tmp_path, source, "--budget", "model_calls=1", "--on-exhausted", "stop")
    assert (ended.out, ended.err) == ("refused " * 8, "")
    assert [turn["total.model_calls"] for turn in of_kind(spans, "turn")] == [1] * 8
    made = [call for call in of_kind(spans, "model_call") if call["outcome"] == "completed"]
    assert len(made) == len(provider.bill) == 10


def test_a_thread_can_start_it_after_the_main_thread_has_ended(tmp_path, provider):
    source = "threading.Thread(target=lambda: (threading.main_thread().join(), ask())).start()"
    ended, spans = traced(tmp_path, source)
    assert ended == (0, "", "")
    assert len(of_kind(spans, "model_call")) == len(provider.bill) == 1


WORKERS = {
    "queue": """
        import queue
        jobs = queue.Queue()
        put = lambda job: jobs.put(job)
        def work():
            jobs.get()
            ask()
    """,
    "asyncio": """
        import asyncio
        jobs, loop = asyncio.Queue(), asyncio.new_event_loop()
        put = lambda job: loop.call_soon_threadsafe(jobs.put_nowait, job)
        async def serve():
            for _ in range(1):
                await jobs.get()
                ask()
        def work():
            loop.run_until_complete(asyncio.wait([loop.create_task(serve())]))
    """,
}


@pytest.mark.parametrize("kind", WORKERS)
def test_a_worker_that_was_waiting_already_works_for_the_sender(tmp_path, provider, kind):
    rest = """
        def loop_once():
            for _ in range(1):
                work()
        worker = threading.Thread(target=loop_once)
        worker.start()
        time.sleep(0.2)
        assert not is_loaded()

        import spanledger
        with spanledger.turn("sender"):
            put("job")
            worker.join()
    """
    assert run("--quiet", "--out", "t", *app(tmp_path, ASK, WORKERS[kind], rest), cwd=tmp_path) == (0, "", "")
    assert named(spans_in(tmp_path / "t"), "invoke_agent sender")["total.model_calls"] == 1


def test_a_worker_of_an_opaque_queue_still_withdraws_exactness(tmp_path, provider):
    source = """
        import queue
        jobs = queue.SimpleQueue()
        def work():
            while jobs.get():
                ask()
        worker = threading.Thread(target=work)
        worker.start()

        import spanledger
        with spanledger.turn() as turn:
            jobs.put(True)
            jobs.put(False)
            worker.join()
        print(turn.report.usage.exact)
    """
    assert traced(tmp_path, source)[0] == (0, "False\n", "")


def test_a_servers_thread_starts_it_before_the_first_request(tmp_path):
    source = "import http.server; threading.Thread(target=int).start(); print(is_loaded())"
    assert run("--quiet", *app(tmp_path, ASK, source)) == (0, "True\n", "")


def test_other_threads_keep_their_path_and_variables_while_it_starts(tmp_path, provider):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "colorsys.py").write_text("IS_OWN = True")
    source = """
        sys.path.insert(0, "own")
        asking = threading.Thread(target=ask)
        asking.start()
        while not is_loaded():
            time.sleep(0.001)
        os.environ["OTEL_OWN"] = "kept"
        import colorsys
        asking.join()
        print(colorsys.IS_OWN, os.environ["OTEL_OWN"])
    """
    assert traced(tmp_path, source)[0] == (0, "True kept\n", "")


def test_sigterm_kills_a_process_that_has_only_started_a_thread(tmp_path):
    source = """
        import signal
        threading.Thread(target=time.sleep, args=(60,)).start()
        print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, is_loaded(), flush=True)
        while True:
            time.sleep(0.05)
    """
    with started(SPANLEDGER, "run", "--quiet", *app(tmp_path, ASK, source)) as process:
        assert process.stdout.readline() == "True False\n"
        process.terminate()
        assert finish(process).code == -signal.SIGTERM
