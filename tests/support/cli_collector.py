"""Receives OTLP on loopback, over HTTP or gRPC. It can also fail as a real collector does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Refusal(NamedTuple):
    """An answer in place of a success: an HTTP status or the name of one of gRPC's, with headers or trailers."""

    status: int | str
    headers: tuple = ()
    details: str = ""


class Received:
    def __init__(self):
        self.refuse = lambda path, data: None  # A test can have it return a `Refusal`.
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
    def span_attributes(self):
        return [
            {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}
            for batch in self._traces
            for scope in batch.scope_spans
            for span in scope.spans
        ]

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


def environment_for(port, protocol="http/protobuf"):
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
    if protocol == "grpc":
        environment["OTEL_EXPORTER_OTLP_PROTOCOL"] = protocol
    return environment


@contextmanager
def collector(protocol="http/protobuf", *, answers=True, port=0):
    received = Received()
    serve = _grpc if protocol == "grpc" else _http
    with serve(received, answers, port) as bound_port:
        received.environment = environment_for(bound_port, protocol)
        yield received


@contextmanager
def _http(received, answers, port):
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            refusal = received.refuse(self.path, data)
            if refusal is None:
                received.take(self.path, self.headers.items(), data)
            if not answers:
                closing.wait()
                return
            self.send_response(refusal.status if refusal else 200)
            for name, value in refusal.headers if refusal else ():
                self.send_header(name, value)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            closing.set()
            server.shutdown()


@contextmanager
def _grpc(received, answers, port):
    closing = threading.Event()

    def export(call, data, context):
        refusal = received.refuse(call.method, data)
        if refusal is not None:
            context.set_trailing_metadata(refusal.headers)
            context.abort(grpc.StatusCode[refusal.status], refusal.details)
        answer = received.take(call.method, call.invocation_metadata, data)
        if not answers:
            closing.wait()
        return answer

    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            return grpc.unary_unary_rpc_method_handler(lambda data, context: export(call, data, context))

    with ThreadPoolExecutor(8) as pool:
        server = grpc.server(pool, [Handler()])
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        try:
            yield port
        finally:
            closing.set()
            server.stop(None).wait()
