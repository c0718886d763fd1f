"""Writes OTLP spans as Jaeger, Tempo, protobuf and the SDK's console exporter do, and serves them as Jaeger does."""

import base64
import json
import re
from datetime import datetime
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from loopback_server import LoopbackServer
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

SERVICE = "shop"
RESOURCE = {"attributes": [{"key": "service.name", "value": {"stringValue": SERVICE}}]}
SCOPE = {"name": "spanledger", "version": "2"}
COMPACT = {"separators": (",", ":")}


def plain(value):
    ((kind, inner),) = value.items()
    if kind == "arrayValue":
        return [plain(item) for item in inner.get("values", ())]
    return int(inner) if kind == "intValue" else inner


def attributes_of(owner):
    return {pair["key"]: plain(pair["value"]) for pair in owner.get("attributes", ())}


def has_failed(span):
    return span.get("status", {}).get("code") == 2


def by_trace(spans):
    traces = {}
    for span in spans:
        traces.setdefault(span["traceId"], []).append(span)
    return traces


def request(spans, scopes="scopeSpans", scope="scope"):
    return {"resourceSpans": [{"resource": RESOURCE, scopes: [{scope: SCOPE, "spans": list(spans)}]}]}


def with_base64_ids(span):
    keys = [key for key in ("traceId", "spanId", "parentSpanId") if span.get(key)]
    changed = {key: base64.b64encode(bytes.fromhex(span[key])).decode() for key in keys}
    if has_failed(span):
        changed["status"] = span["status"] | {"code": "STATUS_CODE_ERROR"}
    return span | changed


def as_grafana_has_it(span):
    """Return a span after JavaScript has made a float of each time."""
    times = {key: int(float(span[key])) for key in ("startTimeUnixNano", "endTimeUnixNano")}
    return span | times | {"parentSpanId": span.get("parentSpanId") or "0" * 16}


def tags(attributes):
    found = []
    for key, value in attributes.items():
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False, **COMPACT)
        kind = {str: "string", int: "int64", float: "float64", bool: "bool"}[type(value)]
        if kind == "float64" and value.is_integer():
            value = int(value)
        found.append({"key": key, "type": kind, "value": value})
    return found


def jaeger_span(span):
    attributes = {"otel.scope.name": SCOPE["name"], "otel.scope.version": SCOPE["version"], "span.kind": "internal"}
    attributes |= attributes_of(span)
    if has_failed(span):
        attributes |= {"otel.status_code": "ERROR", "error": True}
        attributes["otel.status_description"] = span["status"].get("message", "")

    trace_id = span["traceId"].lstrip("0")
    references = [{"refType": "FOLLOWS_FROM", "traceID": "f" * 32, "spanID": "f" * 16}]  # a link to another trace
    if span.get("parentSpanId"):
        references.insert(0, {"refType": "CHILD_OF", "traceID": trace_id, "spanID": span["parentSpanId"].lstrip("0")})

    start = int(span["startTimeUnixNano"])
    return {
        "traceID": trace_id,
        "spanID": span["spanId"].lstrip("0"),
        "operationName": span["name"],
        "references": references,
        "startTime": start // 1000,
        "duration": (int(span["endTimeUnixNano"]) - start) // 1000,
        "tags": tags(attributes),
        "logs": [{"timestamp": start // 1000, "fields": tags(attributes_of(each))} for each in span.get("events", ())],
        "processID": "p1",
        "warnings": None,
    }


def jaeger_traces(spans):
    processes = {"p1": {"serviceName": SERVICE, "tags": []}}
    return [
        {"traceID": trace_id, "spans": list(map(jaeger_span, trace)), "processes": processes, "warnings": None}
        for trace_id, trace in by_trace(spans).items()
    ]


def console_span(span, indent=4):
    """Return a span as the real SDK prints it."""

    def context(span_id):
        return SpanContext(int(span["traceId"], 16), int(span_id, 16), is_remote=False)

    status = Status()
    if has_failed(span):
        status = Status(StatusCode.ERROR, span["status"].get("message"))
    readable = ReadableSpan(
        name=span["name"],
        context=context(span["spanId"]),
        parent=context(span["parentSpanId"]) if span.get("parentSpanId") else None,
        resource=Resource({"service.name": SERVICE}),
        attributes=attributes_of(span),
        events=[Event("event", attributes_of(event)) for event in span.get("events", ())],
        status=status,
        start_time=int(span["startTimeUnixNano"]),
        end_time=int(span["endTimeUnixNano"]),
    )
    return readable.to_json(indent) + "\n"


def json_lines(documents):
    return "".join(json.dumps(document, **COMPACT) + "\n" for document in documents)


def older_batches(spans):
    return request(spans, "instrumentationLibrarySpans", "instrumentationLibrary")["resourceSpans"]


FORMATS = {
    "own": lambda spans: json_lines(request([span]) for span in spans),
    "indented": lambda spans: json.dumps(request(spans), indent=2),
    "array": lambda spans: json.dumps([request([span]) for span in spans]),
    "base64": lambda spans: json_lines(request([with_base64_ids(span)]) for span in spans),
    "older_otlp": lambda spans: json_lines([{"resourceSpans": older_batches(spans)}]),
    "jaeger_api": lambda spans: json_lines([{"data": jaeger_traces(spans), "total": 0, "limit": 0, "errors": None}]),
    "jaeger_page": lambda spans: json.dumps({"data": jaeger_traces(spans)}, indent=4),
    "jaeger_traces": lambda spans: json_lines(jaeger_traces(spans)),
    "jaeger_v3": lambda spans: json_lines({"result": request(trace)} for trace in by_trace(spans).values()),
    "tempo": lambda spans: json.dumps({"batches": request(map(with_base64_ids, spans))["resourceSpans"]}),
    "tempo_v2": lambda spans: json.dumps({"trace": request(map(with_base64_ids, spans)), "metrics": {}}),
    "grafana": lambda spans: json.dumps({"batches": older_batches(map(as_grafana_has_it, spans))}, sort_keys=True),
    "console": lambda spans: "".join(map(console_span, spans)),
    "console_lines": lambda spans: "".join(f"INFO {console_span(span, indent=None)}" for span in spans),
}
"""For each format, a function from OTLP spans to the text of a file."""


class ScriptedJaeger(LoopbackServer):
    """A server that answers `/api/v3` by the rules of Jaeger's memory store. `tests/stack` has the real one.

    It gives the last traces of `spans` first. `answer`, if it is set, is the status, headers and body of each reply.
    """

    def __init__(self, spans=(), *, max_traces=100_000, gives_at_most=None, base_path=""):
        super().__init__(_JaegerHandler)
        self.traces = list(by_trace(spans).values())[::-1]
        self.max_traces = max_traces
        self.gives_at_most = gives_at_most
        self.base_path = base_path
        self.url = f"http://127.0.0.1:{self.server_address[1]}{base_path}"
        self.answer = None
        self.search_answer = None
        self.requests = []

    def answer_to(self, path, query):
        if self.answer:
            return self.answer
        if path == f"{self.base_path}/api/v3/services":
            return 200, {}, json.dumps({"services": [SERVICE, "jaeger"]})
        if path != f"{self.base_path}/api/v3/traces":
            return 404, {}, "404 page not found"
        return self.search_answer or self._search(query)

    def _search(self, query):
        limit = int(query["query.num_traces"])
        if not 0 < limit <= self.max_traces:
            return error_answer(500, "search depth must be greater than 0 and less than max traces")

        first = _nanoseconds(query["query.start_time_min"])
        last = _nanoseconds(query["query.start_time_max"])
        found = [each for each in self.traces if any(first <= int(span["startTimeUnixNano"]) <= last for span in each)]
        if not found or query["query.service_name"] != SERVICE:
            return error_answer(404, "No traces found")
        spans = [span for trace in found[: self.gives_at_most or limit] for span in trace]
        return 200, {}, json.dumps({"result": request(spans)}, **COMPACT)


def error_answer(status, message):
    return status, {}, json.dumps({"error": {"httpCode": status, "message": message}})


def _nanoseconds(timestamp):
    seconds, fraction = re.fullmatch(r"(.+)\.(\d{9})Z", timestamp).groups()
    return int(datetime.fromisoformat(f"{seconds}Z").timestamp()) * 10**9 + int(fraction)


class _JaegerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(self.headers)
        status, headers, body = self.server.answer_to(url.path, dict(parse_qsl(url.query)))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass
