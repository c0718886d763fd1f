"""Measures a query for one month of a year of made-up spans, on the engine that chdb embeds.

python benchmarks/clickhouse_views.py [TURNS_A_DAY]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from chdb.session import Session

SQL_FILES = sorted((Path(__file__).parents[1] / "collector-config").glob("clickhouse-*.sql"))
QUERY = "SELECT * FROM spanledger.spend(since = '2026-06-01', until = '2026-07-01')"

# Each turn has five spans: a request of the app's that names the tenant, the turn, a tool, and two model calls.
INSERT_A_DAY = """
    INSERT INTO spanledger.otel_traces
        (Timestamp, TraceId, SpanId, ParentSpanId, ServiceName, Duration, SpanAttributes)
    WITH
        {day} * {turns} + intDiv(number, 5) AS turn,
        number % 5 AS place,
        turn * 2 + place - 2 AS calls
    SELECT
        toDateTime64('2026-01-01', 9, 'UTC') + intDiv(turn * 86400, {turns}),
        hex(sipHash128(turn)),
        hex(sipHash64(turn, place)),
        if(place = 0, '', hex(sipHash64(turn, toUInt8([0, 1, 1, 2][place])))),
        'shop',
        1000000000,
        multiIf(
            place = 0, map('tenant.id', concat('tenant-', toString(turn % 100))),
            place = 1, map('spanledger.kind', 'turn', 'spanledger.total.model_calls', '2'),
            place = 2, map('spanledger.kind', 'tool_call', 'spanledger.depth', '1'),
            map(
                'spanledger.kind', 'model_call',
                'spanledger.depth', '1',
                'spanledger.usage.source', 'provider',
                'spanledger.cost_usd', '0.0035',
                'spanledger.running_totals', format('00000000000000aa {{}} {{}} 0 0', calls, calls * 3500000000),
                'gen_ai.request.model', 'gpt-4o',
                'gen_ai.response.id', hex(sipHash128(turn, place)),
                'gen_ai.usage.input_tokens', toString(1000 + turn % 997),
                'gen_ai.usage.output_tokens', '100'
            )
        )
    FROM numbers({turns} * 5)
"""


def main() -> None:
    turns_a_day = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
    with tempfile.TemporaryDirectory() as folder, Session(folder) as session:
        for path in SQL_FILES:
            session.query(path.read_text())
        for day in range(365):
            session.query(INSERT_A_DAY.format(day=day, turns=turns_a_day))

        began = time.process_time()
        result = session.query(QUERY)
        seconds = time.process_time() - began
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        print(f"The table has {365 * turns_a_day * 5:,} spans, and the month {30 * turns_a_day * 5:,}.")
        print(f"The query took {seconds:.1f} s of processor time. The process's memory peaked at {peak_mb:,.0f} MB.")
        print(f"It read {result.storage_rows_read():,} rows, and gave {result.rows_read():,}.")


if __name__ == "__main__":
    main()
