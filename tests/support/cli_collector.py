"""Receives OTLP on loopback, over HTTP or gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Received:
    def __init__(self):
        self.environment, self.headers, self.paths = {}, {}, set()
        self._traces, self._metrics = [], []

    def take(self, path, headers, data):
        self.paths.add(path)
        self.headers |= {name.lower(): value for name, value in headers}
        if "trace" in path:
            self._traces += ExportTraceServiceRequest.FromString(data).resource_spans
        else:
            self._metrics += ExportMetricsServiceRequest.FromString(data).resource_metrics
        return b""

    @property
    def span_names(self):
        return sorted(span.name for batch in self._traces for scope in batch.scope_spans for span in scope.spans)

    @property
    def services(self):
        return {_attribute(batch.resource, "service.name") for batch in (*self._traces, *self._metrics)}

    def input_tokens(self):
        """The latest sum from each service instance, as a metrics back end would keep it."""
        return {
            _attribute(batch.resource, "service.instance.id"): point.sum
            for batch in self._metrics
            for scope in batch.scope_metrics
            for metric in scope.metrics
            for point in metric.histogram.data_points
            if _attribute(point, "gen_ai.token.type") == "input"
        }


def _attribute(owner, key):
    return next((item.value.string_value for item in owner.attributes if item.key == key), None)


@contextmanager
def collector(protocol="http/protobuf", *, answers=True):
    received = Received()
    with _grpc(received) if protocol == "grpc" else _http(received, answers) as port:
        received.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        if protocol == "grpc":
            received.environment["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
        yield received


@contextmanager
def _http(received, answers):
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.take(self.path, self.headers.items(), self.rfile.read(int(self.headers["content-length"])))
            if not answers:
                closing.wait()
                return
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            closing.set()
            server.shutdown()


@contextmanager
def _grpc(received):
    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            return grpc.unary_unary_rpc_method_handler(
                lambda data, _: received.take(call.method, call.invocation_metadata, data)
            )

    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()
