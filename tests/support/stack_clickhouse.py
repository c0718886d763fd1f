"""Runs the shipped ClickHouse pipeline: the real Collector and its exporter, writing to the real engine.

chdb embeds the engine but listens on no port, so `Database` answers the exporter's HTTP requests in a server's place.
"""

import json
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from chdb.session import Session
from loopback_server import LoopbackServer
from stack_programs import PATIENCE, SHIPPED, eventually, program

SQL_FILES = sorted(SHIPPED.glob("clickhouse-*.sql"))
TABLES = ("otel_traces", "response_records", "running_totals")

_NOT_SETTINGS = ("query", "database", "default_format", "client_protocol_version")
_BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"  # says that a block is an ordinary one


class Database(LoopbackServer):
    """The engine with the shipped tables and views. While `is_down`, it refuses the exporter."""

    def __init__(self, folder):
        super().__init__(_ExporterRequest)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.is_down = False
        self.refusals = 0
        self._folder = folder
        self._lock = threading.Lock()
        self._session = Session(str(folder / "data"))
        self.run_sql_files()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._session.close()

    def run_sql_files(self):
        for path in SQL_FILES:
            self.run(path.read_text())

    def run(self, sql, output_format="CSV"):
        with self._lock:
            return self._session.query(sql, output_format)

    def rows(self, sql):
        return [json.loads(line) for line in self.run(sql, "JSONEachRow").bytes().splitlines()]

    def span_count(self):
        return self.rows("SELECT count() AS spans FROM spanledger.otel_traces")[0]["spans"]

    def clear(self):
        for table in TABLES:
            self.run(f"TRUNCATE spanledger.{table}")

    def insert(self, statement, settings, native_block):
        path = self._folder / f"block-{threading.get_ident()}"
        path.write_bytes(native_block)
        clause = ", ".join(f"{name} = {value}" for name, value in settings.items())
        self.run(statement.replace("FORMAT Native", f"FROM INFILE '{path}' SETTINGS {clause} FORMAT Native"))


class _ExporterRequest(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read_body()
        if self.server.is_down:
            self.server.refusals += 1
            self.send_error(503)
            return

        answer = b""
        parameters = dict(parse_qsl(urlsplit(self.path).query))
        if "query" in parameters:
            settings = {name: value for name, value in parameters.items() if name not in _NOT_SETTINGS}
            self.server.insert(parameters["query"], settings, body)
        elif result := self.server.run(body.decode(), "JSONCompact").bytes():
            answer = _as_native_block(json.loads(result))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)

    def _read_body(self):
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))

        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def log_message(self, *arguments):
        pass


def _as_native_block(result):
    """Encode the answer to the exporter's greeting or its DESCRIBE. Those have only short strings and a UInt32."""

    def text(value):
        data = value.encode()
        assert len(data) < 128
        return bytes([len(data)]) + data

    block = _BLOCK_INFO + bytes([len(result["meta"]), len(result["data"])])
    for index, column in enumerate(result["meta"]):
        block += text(column["name"]) + text(column["type"]) + b"\x00"
        for row in result["data"]:
            block += struct.pack("<I", row[index]) if column["type"] == "UInt32" else text(row[index])
    return block


class Collector:
    """The Collector with the shipped files and tail sampling. Only places and intervals are changed.

    Its Jaeger is a port that is held and never accepts, so that pipeline's spans go nowhere.
    """

    def __init__(self, folder, database, jaeger_port):
        with ExitStack() as held:
            listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
            grpc, http, scraped, own_metrics = [listener.getsockname()[1] for listener in listeners]
        self.port = http
        self.url = f"http://127.0.0.1:{http}"
        self.queue_folder = folder / "queue"
        self._process = None
        self._log = folder / "collector.log"
        self._environment = {
            "CLICKHOUSE_ENDPOINT": f"{database.url}?compress=none",
            "CLICKHOUSE_QUEUE_DIR": str(self.queue_folder),
            "JAEGER_ENDPOINT": f"127.0.0.1:{jaeger_port}",
        }
        own_metrics_reader = {"pull": {"exporter": {"prometheus": {"host": "127.0.0.1", "port": own_metrics}}}}
        changes = {
            "receivers::otlp::protocols::grpc::endpoint": f"127.0.0.1:{grpc}",
            "receivers::otlp::protocols::http::endpoint": f"127.0.0.1:{http}",
            "exporters::prometheus::endpoint": f"127.0.0.1:{scraped}",
            "exporters::clickhouse::sending_queue::batch::flush_timeout": "20ms",
            "exporters::clickhouse::retry_on_failure::initial_interval": "100ms",
            "service::telemetry::metrics::readers": [own_metrics_reader],
        }
        self._files = ["collector.yaml", "collector-tail-sampling.yaml", "collector-clickhouse.yaml"]
        self._files.append(f"yaml:{json.dumps(changes)}")

    def start(self, *more_files):
        command = [program("otelcol"), *(f"--config={name}" for name in (*self._files, *more_files))]
        with self._log.open("a") as log:
            self._process = subprocess.Popen(command, cwd=SHIPPED, env=self._environment, stdout=log, stderr=log)

        def ready():
            if self._process.poll() is not None:
                pytest.fail(f"The Collector stopped:\n{self._log.read_text()}")
            socket.create_connection(("127.0.0.1", self.port)).close()

        eventually(ready)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def send(self, export_request):
        """Send one line of a trace file, and return how many spans it has."""
        request = Request(f"{self.url}/v1/traces", export_request.encode(), {"content-type": "application/json"})
        build_opener(ProxyHandler({})).open(request, timeout=PATIENCE).close()
        resources = json.loads(export_request)["resourceSpans"]
        return sum(len(scope["spans"]) for resource in resources for scope in resource["scopeSpans"])


class Pipeline:
    """The Collector and the database that it writes to."""

    def __init__(self, collector, database):
        self.collector = collector
        self.database = database

    def load(self, lines):
        """Send the lines of a trace file as one batch, and wait until the table has all their spans."""
        resources = [resource for line in lines for resource in json.loads(line)["resourceSpans"]]
        expected = self.database.span_count()
        expected += self.collector.send(json.dumps({"resourceSpans": resources}))
        self.wait_for(expected)

    def wait_for(self, span_count):
        def arrived():
            found = self.database.span_count()
            assert found == span_count, f"The table has {found} spans, and not {span_count}."

        eventually(arrived)


@contextmanager
def running_pipeline(folder):
    with Database(folder) as database, socket.socket() as no_jaeger:
        no_jaeger.bind(("127.0.0.1", 0))
        collector = Collector(folder, database, no_jaeger.getsockname()[1])
        try:
            collector.start()
            yield Pipeline(collector, database)
        finally:
            collector.kill()
