"""A turn that hands work to a pool of processes that is not the standard library's."""

import importlib.util
import json
import os
from collections import Counter

import pytest
import queue_jobs
from cli_apps import CALLS, WAYS, app, of_kind, run, spans_in, start_in
from scripted_provider import agent_script

pytestmark = [pytest.mark.integration, pytest.mark.skipif(os.name != "posix", reason="needs fork")]

TURNS = """
import asyncio, contextvars, functools, json, threading

def in_turn(name, work, tenant="acme"):
    with spanledger.turn(name, attributes={"tenant.id": tenant}) as turn:
        work()
    os.write(1, turn.report.to_json().encode() + b"\\n")
"""

# Each function maps `calls` over its counts, in a pool that the first of its callers starts and that later ones reuse.
POOLS = """
import concurrent.futures, multiprocessing

@functools.cache
def shared(make):
    return make(1)

def joblib_(counts):
    from joblib import Parallel, delayed
    Parallel(2, batch_size=1, pre_dispatch=2)(delayed(calls)(count) for count in counts)

def loky_(counts):
    import loky
    list(loky.get_reusable_executor(1).map(calls, counts))

def pathos_(counts):
    import pathos.pools
    pathos.pools.ProcessPool(1).map(lambda count: calls(count), counts)

def billiard_(counts):
    import billiard.pool
    for result in [shared(billiard.pool.Pool).apply_async(calls, [count]) for count in counts]:
        result.get()

def pebble_(counts):
    import pebble
    list(shared(pebble.ProcessPool).map(calls, counts).result())

def anyio_(counts):
    import anyio.to_process
    async def each():
        for count in counts:
            await anyio.to_process.run_sync(calls, count)
    asyncio.run_coroutine_threadsafe(each(), loop()).result()

@functools.cache
def loop():
    "Return a loop whose first task never ends, as anyio keeps its workers for that long."
    new = asyncio.new_event_loop()
    thread = threading.Thread(target=new.run_until_complete, args=[asyncio.sleep(3600)], daemon=True)
    contextvars.Context().run(thread.start)
    return new

def run_in_executor(counts):
    async def each():
        for count in counts:
            await loop().run_in_executor(shared(concurrent.futures.ProcessPoolExecutor), calls, count)
    asyncio.run_coroutine_threadsafe(each(), loop()).result()

def tqdm_(counts):
    from tqdm.contrib.concurrent import process_map
    process_map(calls, counts, max_workers=1, disable=True)

def dask_(counts):
    import dask
    dask.compute(*map(dask.delayed(calls), counts), scheduler="processes", num_workers=1)

def multiprocess_(counts):
    import multiprocess
    process = multiprocess.Process(target=calls, args=[sum(counts)])
    process.start()
    process.join()

def serve(connection):
    while True:
        function, args = connection.recv()
        connection.send(function(*args))

class HomeMade(concurrent.futures.Executor):
    "A pool that is in no table. It starts its worker with its first job."

    def __init__(self, _size):
        self.pipe = None

    def submit(self, function, *args):
        if self.pipe is None:
            self.pipe, workers_end = multiprocessing.Pipe()
            multiprocessing.Process(target=serve, args=[workers_end], daemon=True).start()
        self.pipe.send((function, args))
        future = concurrent.futures.Future()
        future.set_result(self.pipe.recv())
        return future

def home_made(counts):
    list(shared(HomeMade).map(calls, counts))

def stop_pools():
    import pebble
    for task in asyncio.all_tasks(loop()):
        loop().call_soon_threadsafe(task.cancel)
    shared(pebble.ProcessPool).stop()
    shared(pebble.ProcessPool).join()
"""
NAMES = [
    "joblib_", "loky_", "pathos_", "billiard_", "pebble_", "anyio_", "run_in_executor", "tqdm_", "dask_",
    "multiprocess_", "home_made",
]  # fmt: skip


@pytest.fixture(autouse=True)
def _packages():
    for package in ("joblib", "loky", "pathos", "billiard", "pebble", "anyio", "tqdm", "dask"):
        if importlib.util.find_spec(package) is None:  # Only the apps need to import them.
            pytest.importorskip(package)


def figures(ended):
    """Return each turn's calls, and whether it is exact."""
    assert ended.code in (0, 3), ended.err
    reports = map(json.loads, ended.out.splitlines())
    return {report["name"]: (report["usage"]["model_calls"], report["usage"]["exact"]) for report in reports}


def test_a_reused_worker_bills_each_caller_for_its_own_jobs(tmp_path, provider):
    source = f"""
        def first(pool):
            "Start the pool, and stay open while another tenant and a caller in no turn use it."
            pool([1])
            contextvars.Context().run(in_turn, pool.__name__ + " second", lambda: pool([1, 1]), "globex")
            contextvars.Context().run(pool, [1])

        if __name__ == "__main__":
            for name in {NAMES}:
                in_turn(name + " first", lambda: first(globals()[name]))
            stop_pools()
    """
    command = app(tmp_path, CALLS, TURNS, POOLS, source)
    ended = run(
        "--quiet", "--out", "spans.jsonl", *command, cwd=tmp_path, env={"SPANLEDGER_SPAN_ATTRIBUTES": "tenant.id"}
    )

    expected = {f"{name} first": (1, True) for name in NAMES} | {f"{name} second": (2, True) for name in NAMES}
    assert figures(ended) == expected
    tenants = Counter(span.get("tenant.id") for span in of_kind(spans_in(tmp_path / "spans.jsonl"), "model_call"))
    assert tenants == {"acme": len(NAMES), "globex": 2 * len(NAMES), None: len(NAMES)}
    assert len(provider.bill) == 4 * len(NAMES)


@pytest.mark.parametrize("way", [way for way in WAYS if way != "run"])
def test_a_pools_jobs_share_their_turns_cap(tmp_path, provider, way):
    names = ["joblib_", "pathos_", "billiard_", "pebble_", "anyio_", "home_made"]
    source = f"""
        if __name__ == "__main__":
            for name in {names}:
                in_turn(name, lambda: globals()[name]([1] * 6))
            stop_pools()
    """
    ended = start_in(way, tmp_path, {"model_calls": 4}, TURNS, POOLS, source)

    assert figures(ended) == dict.fromkeys(names, (4, True))
    assert len(provider.bill) == 4 * len(names)


def test_joblibs_later_batches_are_in_a_hand_written_loops_turn(tmp_path, provider):
    provider.script = agent_script()
    source = """
        if __name__ == "__main__":
            import queue_jobs
            queue_jobs.tool_loop(lambda: joblib_([1] * 6))
    """
    env = {"PYTHONPATH": queue_jobs.FOLDER}
    run("--quiet", "--out", "spans.jsonl", *app(tmp_path, CALLS, TURNS, POOLS, source), cwd=tmp_path, env=env)

    (turn,) = of_kind(spans_in(tmp_path / "spans.jsonl"), "turn")
    assert turn["total.model_calls"] == len(provider.bill) == 8


def test_a_pool_that_sends_only_source_code_leaves_its_turns_not_exact(tmp_path, provider):
    source = """
        import pathos.pools

        def double(number):
            return 2 * number

        def work():
            assert pathos.pools.ParallelPool(1).map(double, [1, 2]) == [2, 4]

        in_turn("first", work)
        in_turn("second", work)
    """
    ended = run("--quiet", *app(tmp_path, CALLS, TURNS, source), cwd=tmp_path)

    assert figures(ended) == {"first": (0, False), "second": (0, False)}
