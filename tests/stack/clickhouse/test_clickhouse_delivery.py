"""How spans get from the Collector into the table."""

import json
from datetime import date, timedelta

from report_output import at
from report_spans import call, line, span
from stack_clickhouse import SQL_FILES
from stack_programs import eventually, output_of

COLUMNS = "SELECT name, type FROM system.columns WHERE database = '{}' AND table = 'otel_traces' ORDER BY position"


def test_spans_wait_on_disk_through_an_outage_and_a_killed_collector(history, pipeline):
    database = pipeline.database
    collector = pipeline.collector
    refusals_before = database.refusals

    def refused():
        assert database.refusals > refusals_before

    database.is_down = True
    try:
        collector.send(line(call(), call()))
        eventually(refused)
        collector.kill()
        collector.start()  # It starts without ClickHouse.
        collector.send(line(call()))
        collector.kill()
    finally:
        database.is_down = False
    collector.start()

    def all_arrived():
        assert database.rows("SELECT uniqExact(SpanId) AS spans FROM spanledger.otel_traces") == [{"spans": 3}]

    eventually(all_arrived)
    assert [row["cost_usd"] for row in history.view("spend_by_day")] == [0.03]


def test_no_odd_span_gets_its_batch_refused_or_breaks_a_view(history, pipeline):
    largest = "9" * 12
    odd = {"gen_ai.response.id": "job", "spanledger.usage.retrievable": True}
    odd["spanledger.running_totals"] = f"{'a' * 16} 1 {'9' * 22} {largest} -{largest}"
    times = [(0, 0), (2 * 10**18, 1), (1, 2**64 - 1), (2**63 - 1, 2**63 - 1), (2**64 - 1, 0)]
    odd_times = [call(None, odd, startTimeUnixNano=str(start), endTimeUnixNano=str(end)) for start, end in times]
    odd_costs = [call(None, odd, cost=cost) for cost in (1e300, -1.0, "NaN", "free")]
    backwards = call(None, {"gen_ai.usage.input_tokens": -5}, endTimeUnixNano="1")
    many_days = [span("old", **at(str(date(2026, 1, 1) + timedelta(days)))) for days in range(110)]

    pipeline.load([line(*odd_times, *odd_costs, backwards, *many_days)])
    assert {row["exact"] for row in history.view("spend")} == {False}


def test_database_queries_and_a_processs_arguments_are_left_out(pipeline):
    query = span("SELECT", None, {"db.system.name": "postgresql"}, kind=3)
    request = span("GET", None, {"url.full": "https://example.com/"}, kind=3, traceState="vendor=text")
    resource = {"service.name": "shop", "process.command_args": ["app.py", "a prompt"]}
    pipeline.collector.send(line(query, request, resource=resource))

    pipeline.wait_for(1)
    (row,) = pipeline.database.rows("SELECT * FROM spanledger.otel_traces")
    assert (row["SpanId"], row["SpanAttributes"], row["TraceState"]) == (request["spanId"], {}, "")
    assert row["ResourceAttributes"] == {"service.name": "shop"}


def test_our_table_has_the_columns_of_the_one_that_the_exporter_makes(pipeline):
    pipeline.collector.kill()
    try:
        pipeline.collector.start("yaml:exporters::clickhouse: {create_schema: true, database: made_by_exporter}")
    finally:
        pipeline.collector.kill()
        pipeline.collector.start()

    theirs = pipeline.database.rows(COLUMNS.format("made_by_exporter"))
    assert len(theirs) > 20
    assert pipeline.database.rows(COLUMNS.format("spanledger")) == theirs


def test_compose_starts_the_engine_that_is_tested_with_the_sql_files_and_a_password(pipeline):
    files = ("--file=compose.yaml", "--file=compose-clickhouse.yaml")
    settings = {"CLICKHOUSE_PASSWORD": "dummy", "COLLECTOR_ARGS": "--config=collector-archive.yaml"}
    services = json.loads(output_of("docker-compose", *files, "config", "--format=json", **settings))["services"]
    server = services["clickhouse"]
    collector = services["collector"]

    (engine,) = pipeline.database.rows("SELECT version() AS version")
    assert server["image"].partition(":")[2].split(".")[:2] == engine["version"].split(".")[:2]
    assert [(port["host_ip"], port["target"]) for port in server["ports"]] == [("127.0.0.1", 8123)]
    scripts = sorted((volume["target"], volume["source"]) for volume in server["volumes"] if volume["type"] == "bind")
    assert [source for _, source in scripts] == list(map(str, SQL_FILES))

    assert server["environment"]["CLICKHOUSE_PASSWORD"] == collector["environment"]["CLICKHOUSE_PASSWORD"] == "dummy"
    assert {volume["target"] for volume in collector["volumes"]} == {"/config", "/archive", "/queue"}
    assert "--config=collector-clickhouse.yaml" in collector["command"]
    output_of("otelcol", "validate", *collector["command"])
