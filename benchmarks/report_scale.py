"""Times `spanledger report` on files of growing size.

    python benchmarks/report_scale.py [SPANS...]

The spans are the demo's own, as `spanledger run --out` writes them, copied with fresh ids. The copies are spread over
two days and 50 tenants, with a conversation for each. A million spans take 1.9 GB in the temporary directory.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SPANLEDGER = Path(sys.executable).with_name("spanledger")
DEMO = Path(__file__).parents[1] / "examples" / "demo.py"
TRACE_ID = re.compile(r'(?<="traceId":")[0-9a-f]{8}')
TIME = re.compile(r'(?<=TimeUnixNano":")\d+')
TENANT = re.compile(r'(?<="key":"tenant.id","value":\{"stringValue":")[^"]*')
KIND = '{"key":"spanledger.kind"'
DAY = 86_400 * 10**9
FIRST_DAY = 20_759 * DAY  # 2026-11-02
DAYS = ["2026-11-02", "2026-11-03"]
TENANTS = 50


def reports(trace_id):
    """Return the options of each report, by its name. The first is the plain one."""
    return {
        "The receipt": [],
        "`--by day,model`": ["--by", "day,model"],
        "`--html`": ["--html", os.devnull],
        "`--by hour,step`": ["--by", "hour,step"],
        "`--by trace`": ["--by", "trace"],
        "`--by conversation`": ["--by", "conversation"],
        "`--where`": ["--where", "tenant.id=tenant-*,outcome!=failed"],
        "`--turns`": ["--turns"],
        "`--turns --csv`": ["--turns", "--csv"],
        "`--turns --json`": ["--turns", "--json"],
        "`--compare --by tenant.id`": ["--compare", *DAYS, "--by", "tenant.id"],
        "`--compare`": ["--compare", *DAYS],
        "`--compare --html`": ["--compare", *DAYS, "--html", os.devnull],
        "`--trace --content`": ["--trace", trace_id, "--content"],
    }


def on_day(sample, day):
    """Return the sample with its times moved to the morning of the first or the second day."""
    shift = FIRST_DAY + day * DAY + DAY // 3 - int(TIME.search(sample)[0])
    return TIME.sub(lambda time: str(int(time[0]) + shift), sample)


def grow(path, sample, copies):
    samples = [on_day(sample, 0), on_day(sample, 1)]
    with path.open("a", encoding="utf-8") as file:
        for copy in copies:
            conversation = f'{{"key":"gen_ai.conversation.id","value":{{"stringValue":"c{copy}"}}}},'
            spans = TRACE_ID.sub(f"{copy * 0x9E3779B1 % 2**32:08x}", samples[copy % 2])
            spans = TENANT.sub(f"tenant-{copy // 2 % TENANTS}", spans)
            file.write(spans.replace(KIND, conversation + KIND))


def measure(path, options):
    """Return a report's CPU seconds and peak MiB, and the start of its output."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([SPANLEDGER, "report", path, *options], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        head = output.read(4096).decode(errors="replace")
    if process.returncode:
        sys.exit(f"The report with {options} failed:\n{head}")

    memory = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return usage.ru_utime + usage.ru_stime, memory, head


def trace_the_demo(path):
    command = [SPANLEDGER, "run", "--quiet", "--budget", "model_calls=4", "--out", path, sys.executable, DEMO]
    environment = os.environ | {"SPANLEDGER_SPAN_ATTRIBUTES": "tenant.id"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return path.read_text(encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", metavar="SPANS", type=int, nargs="*", default=[10_000, 300_000, 1_000_000])
    sizes = sorted(parser.parse_args().sizes)
    with tempfile.TemporaryDirectory() as directory:
        sample = trace_the_demo(Path(directory, "demo.jsonl"))
        trace_id = "0" * 8 + re.search(r'"traceId":"(\w+)', sample)[1][8:]  # of the first copy
        path = Path(directory, "large.jsonl")

        copies = 0
        for size in sizes:
            wanted = -(-size // sample.count("\n"))
            grow(path, sample, range(copies, wanted))
            copies = wanted
            spans = copies * sample.count("\n")
            calls = copies * sample.count('"model_call"')
            print(f"\n{spans:,} spans in {path.stat().st_size / 2**20:,.0f} MiB\n")
            print("| Report | CPU, s | Against the receipt | Peak, MiB |\n|---|--:|--:|--:|")

            plain_seconds = None
            for name, options in reports(trace_id).items():
                seconds, memory, head = measure(path, options)
                if plain_seconds is None:
                    plain_seconds = seconds
                    if f"for {calls:,} model calls" not in head:
                        sys.exit(f"The receipt does not count {calls:,} calls:\n{head}")
                print(f"| {name} | {seconds:.1f} | {seconds / plain_seconds:.2f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
