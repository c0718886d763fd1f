"""Times `spanledger report` on the same spans in each format that it reads, at a usual size and at ten times that.

    python benchmarks/report_readers.py [--only FORMAT,...] [--runs N] [SPANS...]

The spans are the demo's own, copied with fresh ids. Each format that can be is one document, which is the hardest case
for memory. The figures are the means of the runs.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

from report_scale import measure, trace_the_demo

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from report_formats import FORMATS, SERVICE, ScriptedJaeger

SERVER = "jaeger_server"  # `--jaeger`, with a scripted server whose own CPU time is not counted
TIMED = f"own,base64,indented,array,jaeger_api,jaeger_page,jaeger_v3,tempo,grafana,console,{SERVER}"


def spans_of(sample):
    requests = map(json.loads, sample.splitlines())
    return [request["resourceSpans"][0]["scopeSpans"][0]["spans"][0] for request in requests]


def copy_of(span, number):
    """Return a span with a new trace id, moved back by `number` seconds."""
    trace_id = f"{number * 0x9E3779B1 % 2**32:08x}{span['traceId'][8:]}"
    times = {key: str(int(span[key]) - number * 10**9) for key in ("startTimeUnixNano", "endTimeUnixNano")}
    return span | times | {"traceId": trace_id}


def prepare(name, path, spans, copies):
    """Put copies of the spans in a file or on a server, and return the report's arguments for them."""
    many = [copy_of(span, number) for number in reversed(range(copies)) for span in spans]
    if name != SERVER:
        path.write_text(FORMATS[name](many), encoding="utf-8")
        return [path]

    jaeger = ScriptedJaeger(many).__enter__()  # It ends with this process.
    return ["--jaeger", jaeger.url, "--service", SERVICE]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", metavar="SPANS", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--only", metavar="FORMAT,...", default=TIMED)
    parser.add_argument("--runs", metavar="N", type=int, default=3)
    args = parser.parse_args()

    # A child's peak memory starts at its parent's, so the files are made in another process.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as writer:
        sample = trace_the_demo(Path(directory, "demo.jsonl"))
        spans = spans_of(sample)
        for size in args.sizes:
            copies = -(-size // len(spans))
            calls = copies * sample.count('"model_call"')
            print(f"\n{copies * len(spans):,} spans\n")
            print("| Format | MiB | CPU, s | Against the first | Peak, MiB |\n|---|--:|--:|--:|--:|")

            first_seconds = None
            for name in args.only.split(","):
                first, *others = writer.submit(prepare, name, Path(directory, "large"), spans, copies).result()
                seconds, memory, heads = zip(*(measure(first, others) for _ in range(args.runs)), strict=True)
                if f"for {calls:,} model calls" not in heads[0]:
                    sys.exit(f"The receipt of {name} does not count {calls:,} calls:\n{heads[0]}")

                first_seconds = first_seconds or mean(seconds)
                figures = f"{mean(seconds):.1f} | {mean(seconds) / first_seconds:.2f} | {mean(memory):,.0f}"
                size_mib = "" if name == SERVER else f"{first.stat().st_size / 2**20:,.0f}"
                print(f"| {name} | {size_mib} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
