"""A job that is taken from a queue is its sender's. Whatever else comes out of a queue changes nobody's turn."""

import asyncio
import copy
import gc
import math
import queue
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import anyio
import pytest
import requests
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from tenants import DAILY, WAIT_S, at_most, charged, turn_of, where

import spanledger

STOP = "stop"


def in_a_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def serve(jobs, work):
    while jobs.get() != STOP:
        with suppress(spanledger.BudgetExhausted):
            work()
        jobs.task_done()


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, queue.PriorityQueue])
@pytest.mark.parametrize("starter", ["a turn", "the program"])
def test_a_worker_thread_charges_each_job_to_its_sender(kind, starter, api, traces):
    jobs = kind()
    worker = in_a_thread(serve, jobs, api.create) if starter == "the program" else None
    for tenant in "abc":
        with turn_of(tenant, budget=at_most(1)) as turn:
            worker = worker or in_a_thread(serve, jobs, api.create)
            for _ in range(2):
                jobs.put("job")
                jobs.join()
        assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, True)
    jobs.put("job")
    jobs.join()
    jobs.put(STOP)
    assert charged(traces) == {"a": 1, "b": 1, "c": 1, None: 1}


def test_a_backlog_is_not_charged_to_the_turn_that_starts_the_worker(api, traces):
    jobs = queue.Queue()
    for tenant in "ab":
        with turn_of(tenant):
            jobs.put_nowait("job")
    with turn_of("c"):
        pool = ThreadPoolExecutor(1)
        pool.submit(serve, jobs, api.create)
        jobs.join()
    jobs.put(STOP)
    assert pool.submit(where).result() is None
    assert charged(traces) == {"a": 1, "b": 1}


def test_a_job_from_outside_any_turn_is_not_the_starters(api, traces):
    jobs = queue.Queue()
    with turn_of("a", budget=at_most(0)):
        in_a_thread(serve, jobs, api.create)
        jobs.put("job")
        jobs.join()
    jobs.put("job")
    jobs.join()
    jobs.put(STOP)
    assert charged(traces) == {None: 1}


@pytest.mark.parametrize("sampler", [ALWAYS_ON, ALWAYS_OFF], ids=["sampled", "dropped"])
def test_a_job_has_the_tenant_on_its_senders_span(sampler, api, traces):
    traces.instrument(sampler=sampler, budgets=[DAILY])
    jobs = queue.Queue()
    worker = None
    for tenant in "abb":
        with traces.tracer.start_as_current_span("request", attributes={"tenant.id": tenant}):
            worker = worker or in_a_thread(serve, jobs, api.create)
            jobs.put("job")
            jobs.join()
    jobs.put(STOP)
    assert [spanledger.account("daily", tenant).status()[0].used for tenant in "ab"] == [1, 2]


def test_a_job_that_is_put_back_stays_its_senders(traces):
    jobs = queue.Queue()
    seen = []

    def retry():
        while (job := jobs.get()) != STOP:
            seen.append(where())
            if job:
                job.clear()
                jobs.put(job)
            jobs.task_done()

    for tenant in "ab":
        with turn_of(tenant):
            jobs.put(["fails once"])
    with turn_of("c"):
        in_a_thread(retry)
    jobs.join()
    jobs.put(STOP)
    assert seen == ["a", "b", "a", "b"]


@pytest.mark.parametrize(("senders", "payer"), [("ab", None), ("aa", "a")])
def test_a_batch_of_several_turns_jobs_is_nobodys_and_leaves_them_not_exact(senders, payer, api, traces):
    jobs = queue.Queue()
    ready = threading.Event()

    def batch():
        jobs.get()
        ready.wait(WAIT_S)
        with suppress(queue.Empty):
            while True:
                jobs.get_nowait()
        api.create()

    with turn_of("a") as first:
        worker = in_a_thread(batch)
        jobs.put("job")
        with turn_of("b") if senders == "ab" else nullcontext():
            jobs.put("job")
            ready.set()
            worker.join()
    assert charged(traces) == {payer: 1}
    assert first.report.usage.exact is (payer == "a")


def test_what_a_worker_does_when_it_is_idle_is_not_its_last_jobs(api, traces):
    jobs = queue.Queue()

    def poll():
        for _ in range(2):
            with suppress(queue.Empty):
                jobs.get(timeout=0)
            api.create()

    with turn_of("a"):
        jobs.put("job")
    in_a_thread(poll).join()
    assert charged(traces) == {"a": 1, None: 1}


@pytest.mark.parametrize("filled", ["before the turn", "in the turn"])
def test_a_turns_own_workers_keep_to_its_budget(filled, api, provider, traces):
    jobs = queue.Queue()
    for tenant in "ab":
        if filled == "before the turn":
            for job in range(4):
                jobs.put(job)
        with turn_of(tenant, budget=at_most(3)):
            workers = [in_a_thread(serve, jobs, api.create) for _ in range(2)]
            if filled == "in the turn":
                for job in range(4):
                    jobs.put(job)
            jobs.join()
            for _ in workers:
                jobs.put(STOP)
                jobs.task_done()
            for worker in workers:
                worker.join()
    assert charged(traces) == {"a": 3, "b": 3}


@pytest.mark.parametrize("collector", [None, "main"])
def test_whoever_collects_results_stays_where_it_was(collector, traces):
    results = queue.Queue()

    def work(tenant):
        with turn_of(tenant):
            results.put(tenant)

    with turn_of(collector) if collector else nullcontext():
        for tenant in "ab":
            in_a_thread(work, tenant)
            results.get()
            assert where() == collector


@pytest.mark.parametrize("filler", [None, "first"])
def test_a_thread_that_borrows_from_a_pool_stays_its_starters(filler, api, traces):
    clients = queue.Queue()
    with turn_of(filler) if filler else nullcontext():
        clients.put(api)

    def title():
        client = clients.get()
        client.create()
        clients.put(client)

    for tenant in "abc":
        with turn_of(tenant):
            in_a_thread(title).join()
    assert charged(traces) == {"a": 1, "b": 1, "c": 1}


def test_a_thread_that_shares_a_session_stays_its_starters(provider, traces):
    seen = []

    def fetch():
        session.post(
            provider.environment["OPENAI_BASE_URL"] + "/chat/completions", json={"model": "gpt-4o", "messages": []}
        )
        seen.append(where())

    with requests.Session() as session:
        for tenant in "ab":
            with turn_of(tenant):
                in_a_thread(fetch).join()
    assert seen == ["a", "b"]


@pytest.mark.parametrize("signal", [None, "go"])
def test_side_work_that_waits_for_a_signal_stays_its_starters(signal, api, traces):
    signals = queue.Queue()
    with turn_of("a"):
        title = in_a_thread(lambda: (signals.get(), api.create()))
    signals.put(signal)
    title.join()
    assert charged(traces) == {"a": 1}


class SimpleWorker(threading.Thread):
    def __init__(self, work):
        super().__init__(daemon=True)
        self.jobs = queue.SimpleQueue()
        self.work = work

    def run(self):
        for done in iter(self.jobs.get, STOP):
            self.work()
            done.set()

    def ask(self):
        done = threading.Event()
        self.jobs.put(done)
        assert done.wait(WAIT_S)


def test_a_worker_on_a_queue_that_we_cannot_follow_is_its_starters_only_while_that_is_alone(api, traces):
    worker = SimpleWorker(api.create)
    with turn_of("a", budget=at_most(1)) as first:
        worker.start()
        worker.ask()
    with turn_of("b") as second:
        worker.ask()
    worker.jobs.put(STOP)
    assert charged(traces) == {"a": 1, None: 1}
    assert (first.report.usage.exact, second.report.usage.exact) == (True, False)


def test_a_turns_own_workers_on_a_deque_keep_its_turn(api, traces):
    def drain(jobs):
        while jobs:
            jobs.popleft()
            api.create()

    with turn_of("a") as turn:
        in_a_thread(drain, deque("123")).join()
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (3, True)


async def in_another_task(jobs):
    return await asyncio.create_task(jobs.get())


async def polling(jobs):
    while jobs.empty():
        await asyncio.sleep(0)
    return jobs.get_nowait()


@pytest.mark.parametrize(
    "take",
    [lambda jobs: jobs.get(), lambda jobs: asyncio.wait_for(jobs.get(), WAIT_S), in_another_task, polling],
    ids=["get", "wait_for", "task", "get_nowait"],
)
@pytest.mark.parametrize("starter", ["a turn", "the program"])
async def test_a_worker_task_charges_each_job_to_its_sender(take, starter, api, traces):
    jobs = asyncio.Queue()

    async def work():
        while True:
            await take(jobs)
            await asyncio.create_task(asyncio.to_thread(api.create))
            jobs.task_done()

    worker = asyncio.create_task(work()) if starter == "the program" else None
    for tenant in "abc":
        with turn_of(tenant, budget=at_most(1)):
            worker = worker or asyncio.create_task(work())
            await jobs.put("job")
            await jobs.join()
    await jobs.put("job")
    await jobs.join()
    assert charged(traces) == {"a": 1, "b": 1, "c": 1, None: 1}


class InstantPool(ThreadPoolExecutor):
    """A pool whose thread always finishes a job before the task that has submitted it goes on."""

    def submit(self, *args):
        future = super().submit(*args)
        future.result()
        return future


@pytest.mark.parametrize("pool_class", [ThreadPoolExecutor, InstantPool])
@pytest.mark.parametrize(
    "take", [asyncio.to_thread, lambda get: asyncio.get_running_loop().run_in_executor(None, get)], ids=["to", "in"]
)
async def test_a_task_that_takes_its_jobs_through_a_thread_charges_each_to_its_sender(take, pool_class, traces):
    asyncio.get_running_loop().set_default_executor(pool_class())
    jobs = queue.Queue()
    seen = []

    async def work():
        while await take(jobs.get) != STOP:
            seen.append(where())

    for tenant in "abc":
        with turn_of(tenant):
            if tenant == "a":
                worker = asyncio.create_task(work())
            jobs.put("job")
    jobs.put(STOP)
    await worker
    assert seen == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("backend", "channel"),
    [
        ("asyncio", "anyio"),
        pytest.param("trio", "anyio", marks=pytest.mark.integration),
        pytest.param("trio", "trio", marks=pytest.mark.integration),
    ],
)
@pytest.mark.parametrize("size", [0, math.inf])
def test_a_worker_on_a_channel_charges_each_job_to_its_sender(backend, channel, size, traces):
    library = pytest.importorskip(backend)
    seen = []

    async def work(jobs):
        async with jobs:
            async for _ in jobs:
                seen.append(where())

    async def main():
        make = anyio.create_memory_object_stream if channel == "anyio" else library.open_memory_channel
        send, jobs = make(size)
        async with anyio.create_task_group() as tasks, send:
            for tenant in "abc":
                with turn_of(tenant):
                    if tenant == "a":
                        tasks.start_soon(work, jobs)
                    await send.send("job")

    anyio.run(main, backend=backend)
    assert seen == ["a", "b", "c"]


def test_the_main_task_stays_outside_the_turns_whose_results_it_collects(traces):
    results = asyncio.Queue()

    async def work(tenant):
        with turn_of(tenant):
            results.put_nowait(tenant)

    async def main():
        for tenant in "ab":
            task = asyncio.create_task(work(tenant))
            await results.get()
            await task
        return where()

    assert asyncio.run(main()) is None


async def test_a_subscriber_pays_for_what_it_does_with_the_messages_of_others(traces):
    inboxes = asyncio.Queue()

    async def subscribe():
        inbox = asyncio.Queue()
        inboxes.put_nowait(inbox)
        await inbox.get()
        return where()

    with turn_of("reader"):
        subscriber = asyncio.create_task(subscribe())
        inbox = await inboxes.get()
        with turn_of("writer"):
            inbox.put_nowait("news")
        assert await subscriber == "reader"


def test_a_queue_gives_the_same_objects_and_errors_and_keeps_nothing_alive(traces):
    class Item:
        pass

    line = asyncio.Queue(1)
    item = Item()
    refused = Item()
    with turn_of("a"):
        line.put_nowait(item)
        with pytest.raises(asyncio.QueueFull):
            line.put_nowait(refused)
        assert isinstance(copy.deepcopy(line).get_nowait(), Item)
        assert line.get_nowait() is item
        with pytest.raises(asyncio.QueueEmpty):
            line.get_nowait()
    references = [weakref.ref(item), weakref.ref(refused)]
    del item, refused
    gc.collect()
    assert [reference() for reference in references] == [None, None]


async def test_the_messages_of_a_librarys_queue_are_no_jobs(traces):
    messages = {}
    made_by_a_server = compile("import asyncio; body = asyncio.Queue()", "/site-packages/server.py", "exec")
    exec(made_by_a_server, messages)

    async def read(receive):
        while await receive():
            pass
        return where()

    with turn_of("a"):
        reading = asyncio.create_task(read(messages["body"].get))
        await asyncio.sleep(0)
    for message in (b"chunk", b""):
        messages["body"].put_nowait(message)
    assert await reading == "a"
