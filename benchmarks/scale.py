"""Whether a call costs more in a long turn, and whether memory grows with the number of calls."""

import gc
import statistics
import tracemalloc

from overhead import seconds_each
from workloads import Workloads, start_sdk

import spanledger

BUDGET = spanledger.Budget(cost_usd=1e6, action="stop")
EARLY, LATE = 5_000, 50_000


def milliseconds_each(work, calls):
    """In turns of that many calls under a stop budget, 10,000 calls in all."""

    @spanledger.turn(budget=BUDGET)
    def turn():
        for _ in range(calls):
            work()

    return statistics.median(seconds_each(turn, 1) for _ in range(10_000 // calls)) / calls * 1000


def retained(work, times):
    for _ in range(times):
        work()
    gc.collect()
    return tracemalloc.get_traced_memory()[0] / 2**20


def main():
    start_sdk()
    workloads = Workloads()
    spanledger.instrument()
    workloads.chat()
    gc.freeze()
    for calls in (10, 100, 1_000, 10_000):
        print(
            f"{calls:>6,} calls in a turn: {milliseconds_each(workloads.chat, calls):.2f} ms each, the client included"
        )

    in_one_turn = spanledger.turn(budget=BUDGET)
    for name, around in (("chat", in_one_turn), ("abandoned_stream", None), ("unanswered_loop", None)):
        work = getattr(workloads, name)

        def both(work=work):
            return retained(work, EARLY), retained(work, LATE - EARLY)

        tracemalloc.start()
        early, late = (around(both) if around else both)()
        tracemalloc.stop()
        print(f"{name}: {early:.2f} MiB retained after {EARLY:,}, {late:.2f} MiB after {LATE:,}", flush=True)


if __name__ == "__main__":
    main()
