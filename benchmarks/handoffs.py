"""The time that we add to an app's queues and thread pools, and to reading the context beside a generator's turn."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.context import get_current
from workloads import start_sdk

import spanledger

RUNS = 5_000


def put_and_get():
    line = queue.Queue()
    for item in range(RUNS):
        line.put(item)
        line.get()


def put_and_get_async():
    async def run():
        line = asyncio.Queue()
        for item in range(RUNS):
            await line.put(item)
            await line.get()

    asyncio.run(run())


def to_a_worker():
    def serve():
        for _ in range(RUNS):
            line.get()

    line = queue.Queue()
    worker = threading.Thread(target=serve)
    worker.start()
    for item in range(RUNS):
        line.put(item)
    worker.join()


def to_a_pool():
    with ThreadPoolExecutor(1) as pool:
        for _ in range(RUNS):
            pool.submit(int)


def read_the_context():
    for _ in range(RUNS):
        get_current()


def microseconds(workload):
    def once():
        began = time.process_time()
        workload()
        return time.process_time() - began

    return min(once() for _ in range(9)) / RUNS * 1e6


def in_a_generator():
    with spanledger.turn():
        yield microseconds(read_the_context)


def main():
    start_sdk()
    workloads = put_and_get, put_and_get_async, to_a_worker, to_a_pool, read_the_context
    bare = [microseconds(workload) for workload in workloads]
    spanledger.instrument()
    outside = [microseconds(workload) for workload in workloads]
    with spanledger.turn():
        inside = [microseconds(workload) for workload in workloads]
    print(f"{'processor time, µs':20} {'without us':>12} {'in no turn':>12} {'in a turn':>12}")
    for workload, *figures in zip(workloads, bare, outside, inside, strict=True):
        print(f"{workload.__name__:20}", *(f"{figure:12.1f}" for figure in figures))
    print(f"read_the_context in a generator's turn: {next(in_a_generator()):.1f}")


if __name__ == "__main__":
    main()
