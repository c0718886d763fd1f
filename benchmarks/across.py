"""The cost of handing work to another process: once, and 1,000 times from one turn.

Each job runs in a worker of a real process pool, under a stop budget per turn. A job that spends records one charge,
which takes the same steps as a model call with no client around them. Redis runs on this machine.
"""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from budget_redis import RedisServer

import spanledger

BUDGET = spanledger.Budget(cost_usd=1e6, action="stop")
JOBS = 1000
TURNS = 200
REPEATS = 3


def idle():
    pass


def spend():
    spanledger.charge(0.001)


def outside_a_turn(run_job):
    for _ in range(JOBS):
        run_job()
    return JOBS


def one_for_each_turn(run_job):
    for _ in range(TURNS):
        with spanledger.turn(budget=BUDGET) as turn:
            run_job()
        assert turn.report.usage.exact
    return TURNS


def many_from_one_turn(run_job):
    with spanledger.turn(budget=BUDGET) as turn:
        for _ in range(JOBS):
            run_job()
    assert turn.report.usage.exact
    return JOBS


def each_from_a_tool(run_job):
    return many_from_one_turn(spanledger.tool(name="job")(run_job))


def microseconds(workload, run_job):
    """The least time that one job took, by the clock."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        jobs = workload(run_job)
        times.append((time.perf_counter() - began) / jobs)
    return 1e6 * min(times)


def measure(name, url):
    spanledger.instrument(store_url=url)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        jobs = {
            "calls no model": lambda: pool.submit(idle).result(),
            "spends": lambda: pool.submit(spend).result(),
        }
        for job_name, run_job in jobs.items():
            workloads = (outside_a_turn, one_for_each_turn, many_from_one_turn, each_from_a_tool)
            figures = "".join(f"{microseconds(workload, run_job):16,.0f}" for workload in workloads)
            print(f"{name + ', ' + job_name:24}{figures}")


def main():
    titles = ("no turn", "1 a turn", f"{JOBS:,} a turn", "each in a tool")
    print(f"{'µs for a job':24}" + "".join(f"{title:>16}" for title in titles))
    with TemporaryDirectory() as folder, RedisServer() as server:
        measure("SQLite", f"sqlite:///{folder}/budgets.db")
        measure("Redis", server.url)

        def run_true():
            subprocess.run(["true"], check=True)

        outside = microseconds(outside_a_turn, run_true)
        inside = microseconds(one_for_each_turn, run_true)
        print(f"Running `true` takes {outside:,.0f} µs, and {inside:,.0f} µs with a turn around it.")


if __name__ == "__main__":
    main()
