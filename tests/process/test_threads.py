"""Work that is handed to another thread keeps its turn, under each way of starting."""

import asyncio
import json
import multiprocessing
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import anyio
import pytest
from cli_apps import CLIENT, SCRIPTS, SPANLEDGER, app, finish, started
from tenants import DAILY, WAIT_S, turn_of, where

import spanledger

NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
THREADED = """
    import asyncio, contextlib, json, queue, threading
    from concurrent.futures import ThreadPoolExecutor
    import spanledger

    def try_asking():
        with contextlib.suppress(spanledger.BudgetExhausted):
            ask()

    def serve():
        while True:
            jobs.get()
            try_asking()
            jobs.task_done()

    jobs, pool, worker, bill = queue.Queue(), ThreadPoolExecutor(1), None, {}
    for tenant, limit in ("a", 2), ("b", 9):
        ended = threading.Event()
        budget = spanledger.Budget(model_calls=limit, action="stop")
        with spanledger.turn(attributes={"tenant.id": tenant}, budget=budget) as turn:
            if worker is None:
                worker = threading.Thread(target=serve, daemon=True)
                worker.start()
            pool.submit(try_asking).result()
            jobs.put(tenant)
            jobs.join()
            timer = threading.Timer(0, try_asking)
            timer.start()
            timer.join()
            title = threading.Thread(target=lambda: (ended.wait(), try_asking()))
            title.start()
        ended.set()
        title.join()
        bill[tenant] = turn.report.usage.model_calls, spanledger.account("daily", tenant).status()[0].used
    print(json.dumps(bill))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [(SPANLEDGER, "run", "--quiet"), (SCRIPTS / "opentelemetry-instrument",), ()],
    ids=["run", "distro", "instrument"],
)
def test_a_threaded_app_gets_the_same_bill_however_it_is_started(launcher, tmp_path, provider):
    (tmp_path / "c.toml").write_text('[[budget]]\nname = "daily"\nper = "tenant.id"\nmodel_calls = 99\naction = "stop"')
    start = "" if launcher else "import spanledger; spanledger.instrument()"
    environment = NO_EXPORT | {"SPANLEDGER_CONFIG": str(tmp_path / "c.toml")}
    with started(*launcher, *app(tmp_path, start, CLIENT, THREADED), env=environment) as process:
        ended = finish(process)
    assert json.loads(ended.out) == {"a": [2, 2], "b": [3, 4]}, ended.err
    assert len(provider.bill) == 6


@pytest.mark.parametrize(("attributes", "is_carried"), [({}, False), ({"tenant.id": "a"}, True)])
def test_outside_a_turn_the_apps_spans_gain_a_parent_only_for_a_budgets_key(attributes, is_carried, traces):
    traces.instrument(budgets=[DAILY])

    def work():
        traces.tracer.start_span("work").end()

    with traces.tracer.start_as_current_span("request", attributes=attributes), ThreadPoolExecutor() as pool:
        pool.submit(work).result()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert [span.parent is not None for span in traces.spans if span.name == "work"] == [is_carried] * 2


def test_a_callback_belongs_to_whoever_added_it(traces):
    seen = []
    future = Future()
    future.add_done_callback(lambda _: seen.append(where()))
    with turn_of("waiter"), ThreadPool(1) as pool:
        future.add_done_callback(lambda _: seen.append(where()))
        pool.apply_async(int, callback=lambda _: seen.append(where())).wait()
    with turn_of("finisher"):
        future.set_result(None)
    assert seen == ["waiter", None, "waiter"]


def test_an_event_loop_that_a_turn_started_runs_each_coroutine_for_its_sender(traces):
    async def work():
        return await asyncio.get_running_loop().run_in_executor(None, where)

    def run():
        return asyncio.run_coroutine_threadsafe(work(), loop).result(WAIT_S)

    loop = asyncio.new_event_loop()
    with turn_of("a"):
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        seen = [run()]
    with turn_of("b"):
        seen.append(run())
    seen.append(run())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert seen == ["a", "b", None]


@pytest.mark.parametrize("backend", ["asyncio", pytest.param("trio", marks=pytest.mark.integration)])
def test_anyios_threads_and_portals_serve_each_caller_in_its_turn(backend, traces):
    pytest.importorskip(backend)
    first = turn_of("a")
    first.__enter__()
    with anyio.from_thread.start_blocking_portal(backend) as portal:
        seen = [portal.call(anyio.to_thread.run_sync, where)]
        first.__exit__(None, None, None)
        with turn_of("b"):
            seen.append(portal.call(anyio.to_thread.run_sync, where))
        seen.append(portal.call(anyio.to_thread.run_sync, where))
    assert seen == ["a", "b", None]


@pytest.mark.parametrize("way", ["executor", "pool", "process"])
def test_a_turn_that_hands_work_to_another_process_is_not_exact(way, traces):
    spawn = multiprocessing.get_context("spawn")
    with spanledger.turn() as turn:
        if way == "executor":
            with ProcessPoolExecutor(1, spawn) as pool:
                pool.submit(int).result()
        elif way == "pool":
            with spawn.Pool(1) as pool:
                pool.apply(int)
        else:
            process = spawn.Process(target=int)
            process.start()
            process.join()
    assert (turn.report.completed, turn.report.usage.exact) == (True, False)


@pytest.mark.integration
@pytest.mark.parametrize("library", ["gevent", "eventlet"])
@pytest.mark.parametrize("order", [1, -1], ids=["patched first", "patched last"])
def test_a_greenlet_is_its_starters_unless_it_serves_a_queue(library, order, tmp_path):
    pytest.importorskip(library)
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    if library == "eventlet":
        patch = "import eventlet; eventlet.monkey_patch()"
    source = f"""
        import queue

        def where():
            turn = spanledger.current_turn()
            return turn and turn.report.name

        def serve():
            while True:
                jobs.get()
                results.put(where())

        jobs, results = queue.Queue(), queue.Queue()
        for name in "ab":
            with spanledger.turn(name):
                if name == "a":
                    {library}.spawn(serve)
                jobs.put(name)
                print({library}.spawn(where).{"get" if library == "gevent" else "wait"}(), results.get())
    """
    start = [patch, "import spanledger; spanledger.instrument()"][::order]
    with started(*app(tmp_path, *start, source)) as process:
        ended = finish(process)
    assert ended.out.splitlines() == ["a a", "b None"], ended.err
