"""The CPU time that spanledger adds, beside the least that any instrumentation could add.

Short batches take turns on one core: without spanledger, with it, and with the SDK's floor, which is one span of 20
attributes and three histogram points for each span of ours. A figure is the median, over the rounds, of a batch's
time less that of the bare batch beside it.
"""

import gc
import os
import statistics
import time

from opentelemetry import metrics, trace
from workloads import Workloads, start_sdk

import spanledger

ROUNDS = 61
BATCHES = {"chat": 50, "long_history": 10, "long_stream": 5, "agent": 2}
ATTRIBUTES = {f"attribute.{n}": n for n in range(20)}
LABELS = {f"label.{n}": "value" for n in range(5)}


def seconds_each(work, times):
    began = time.process_time()
    for _ in range(times):
        work()
    return (time.process_time() - began) / times


def with_floor(work, spans):
    tracer, histogram = trace.get_tracer("floor"), metrics.get_meter("floor").create_histogram("floor")

    def run():
        work()
        for _ in range(spans):
            with tracer.start_as_current_span("floor", attributes=ATTRIBUTES):
                for _ in range(3):
                    histogram.record(1, LABELS)

    return run


def measure(work, times, counter):
    bare, floor, ours = [], [], []
    for _ in range(ROUNDS):
        spanledger.instrument()
        before = counter.ended
        work()  # Also looks the model's price up again, which an app does once a minute.
        spans = counter.ended - before
        traced = seconds_each(work, times)
        spanledger.uninstrument()
        work()
        bare.append(seconds_each(work, times))
        ours.append(traced - bare[-1])
        floor.append(seconds_each(with_floor(work, spans), times) - bare[-1])
    return spans, *(statistics.median(samples) * 1000 for samples in (bare, floor, ours))


def main():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    counter, workloads = start_sdk(), Workloads()
    gc.freeze()
    print(f"{'workload':<14}{'spans':>6}{'bare ms':>10}{'floor':>9}{'ours':>9}{'ours/floor':>12}")
    for name, times in BATCHES.items():
        spans, bare, floor, ours = measure(getattr(workloads, name), times, counter)
        print(f"{name:<14}{spans:>6}{bare:>10.2f}{floor:>+9.2f}{ours:>+9.2f}{ours / floor:>12.1f}")


if __name__ == "__main__":
    main()
