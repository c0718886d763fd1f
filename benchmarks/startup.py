"""The CPU time that a Python child takes from start to exit, without `spanledger run` and under it."""

import resource
import statistics
import subprocess
import sys
from pathlib import Path

RUNS = 31
PROGRAMS = [
    "pass",
    "import json, logging",
    "import ssl, urllib.request",
    "import threading; threading.Thread().start()",
    "import concurrent.futures as f; f.ThreadPoolExecutor().submit(int)",
    "import subprocess; subprocess.run(['true'], env={})",
    "import openai",
]


def milliseconds(program):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


def median_of_children(program, *launcher):
    parent = [*launcher, sys.executable, __file__, program]
    return float(subprocess.run(parent, capture_output=True, check=True).stdout)


def main():
    print(f"{'program':<70}{'bare ms':>9}{'traced':>9}{'ratio':>7}")
    for program in PROGRAMS:
        bare = median_of_children(program)
        traced = median_of_children(program, Path(sys.executable).with_name("spanledger"), "run")
        print(f"{program:<70}{bare:>9.0f}{traced:>9.0f}{traced / bare:>7.1f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(statistics.median(milliseconds(sys.argv[1]) for _ in range(RUNS)))
    else:
        main()
