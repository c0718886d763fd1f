"""Times `spanledger report` on files of growing size.

    python benchmarks/report_scale.py [SPANS...]

The spans are the demo's own, as `spanledger run --out` writes them, copied with fresh ids. A million take 1.6 GB in the
temporary directory.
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
REPORTS = {"The receipt": [], "`--by day,model`": ["--by", "day,model"], "`--html`": ["--html", os.devnull]}
TRACE_ID = re.compile(r'(?<="traceId":")[0-9a-f]{8}')


def grow(path, sample, copies):
    with path.open("a", encoding="utf-8") as file:
        for copy in copies:
            file.write(TRACE_ID.sub(f"{copy * 0x9E3779B1 % 2**32:08x}", sample))


def measure(path, calls, options):
    """CPU seconds and peak MiB."""
    with subprocess.Popen(
        [SPANLEDGER, "report", path, *options], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        receipt = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    if f"for {calls:,} model calls" not in receipt:
        sys.exit(f"The receipt does not count {calls:,} calls:\n{receipt}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", metavar="SPANS", type=int, nargs="*", default=[10_000, 300_000, 3_000_000])
    sizes = sorted(parser.parse_args().sizes)
    with tempfile.TemporaryDirectory() as directory:
        demo, path = Path(directory, "demo.jsonl"), Path(directory, "large.jsonl")
        command = [SPANLEDGER, "run", "--quiet", "--budget", "model_calls=4", "--out", demo, sys.executable, DEMO]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        sample, copies = demo.read_text(encoding="utf-8"), 0
        print(f"| Spans | File, MiB | {' | '.join(REPORTS)} |\n|--:|--:|" + "--:|" * len(REPORTS))
        for size in sizes:
            wanted = -(-size // sample.count("\n"))
            grow(path, sample, range(copies, wanted))
            copies, spans = wanted, wanted * sample.count("\n")
            found = (measure(path, copies * sample.count('"model_call"'), options) for options in REPORTS.values())
            figures = " | ".join(f"{seconds:.1f} s, {memory:,.0f} MiB" for seconds, memory in found)
            print(f"| {spans:,} | {path.stat().st_size / 2**20:,.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
