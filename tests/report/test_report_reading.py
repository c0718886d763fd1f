import bz2
import gzip
import json
import lzma
import random
import textwrap

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from report_spans import call, line, mixed_spans, receipt, run, run_json, turn, write

from spanledger._cli import trace_input


def test_order_batching_files_and_duplicates_change_nothing(tmp_path, capsys):
    spans = mixed_spans()
    expected = run_json(capsys, write(tmp_path / "all", spans))
    random.Random(1).shuffle(spans)
    (tmp_path / "a").write_text(line(*spans[:9]))
    found = run_json(capsys, write(tmp_path / "b", spans[5:]), tmp_path / "a")
    expected["input"]["duplicate_spans"] = 4
    assert found == expected


def test_calls_that_share_their_ids_but_not_their_time_are_no_copies(tmp_path, capsys):
    first = call(turn())
    later = [first | {"startTimeUnixNano": str(int(first["startTimeUnixNano"]) + n)} for n in (10_000, 20_000, 20_001)]
    found = run_json(capsys, write(tmp_path / "t", [first, *later]))
    assert (found["total"]["model_calls"], found["input"]["duplicate_spans"]) == (3, 1)


def test_other_signals_and_other_legal_spellings_are_read(tmp_path, capsys):
    root = turn(trace="ab" * 16)
    child = call(root) | {"traceId": "AB" * 16, "startTimeUnixNano": 5}
    text = line(root, child).replace('"intValue":"100"', '"intValue":100').replace(":0.01", ':"0.01"')
    (tmp_path / "t").write_text('{"resourceMetrics":[]}\r\n\n{}\n{"resourceLogs":[]}\n' + text, encoding="utf-8-sig")
    found = run_json(capsys, tmp_path / "t")
    assert [(t["input_tokens"], t["cost_usd"], t["exact"]) for t in found["most_costly_turns"]] == [(100, 0.01, True)]
    assert found["input"]["warnings"] == []


def test_a_resource_with_a_name_that_was_not_utf_8_is_read(tmp_path, capsys):
    (tmp_path / "t").write_text(line(call(), resource={"service.name": "caf\udce9"}))
    (group,) = run_json(capsys, tmp_path / "t", "--by", "service.name")["groups"]
    assert (group["key"], group["cost_usd"]) == ("caf\\udce9", 0.01)


@pytest.mark.parametrize("kept", [1, 5, 16, 200])
@pytest.mark.parametrize("whole_lines", [0, 2])
def test_a_torn_last_line_is_reported_and_the_rest_is_read(tmp_path, capsys, kept, whole_lines):
    (tmp_path / "t").write_text("".join(line(call()) for _ in range(whole_lines)) + line(call())[:kept])
    assert run("--json", tmp_path / "t") == 0
    out, err = capsys.readouterr()
    total = json.loads(out)["total"]
    assert (total["model_calls"], total["exact"]) == (whole_lines, False)
    assert f"the last line ({whole_lines + 1}) is torn" in err
    assert "is torn" in receipt(tmp_path / "t")


def test_a_line_appended_to_a_torn_one_is_recovered(tmp_path, capsys):
    (tmp_path / "t").write_text(line(call(cost=1.0)) + line(call(cost=2.0))[:90] + line(call(cost=4.0)))
    found = run_json(capsys, tmp_path / "t")
    assert found["total"]["cost_usd"] == 5
    assert "line 2 is torn" in found["input"]["warnings"][0]
    assert "may be too low" in receipt(tmp_path / "t")


def test_a_whole_line_that_lacks_its_newline_loses_nothing(tmp_path, capsys):
    (tmp_path / "t").write_text(line(call()).strip() + line(call()).strip())
    found = run_json(capsys, tmp_path / "t")
    assert (found["total"]["model_calls"], found["input"]["warnings"]) == (2, [])


def protobuf():
    request = ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add().spans.add(name="chat", trace_id=bytes(range(16)))
    return request.SerializeToString()


def console_output():
    return TracerProvider().get_tracer("app").start_span("chat").to_json()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"trace_id,name\n1,chat\n"), "CSV"),
        (b"\x00\x00\x00\x09\x28\xb5\x2f\xfd\x04\x00", "zstd"),
        (protobuf(), "protobuf"),
        (len(protobuf()).to_bytes(4) + protobuf(), "protobuf"),
        (line(call()).encode("utf-16-le"), "not UTF-8"),
        (json.dumps({"data": None, "errors": [{"code": 404, "msg": "trace not found"}]}), "error message"),
        (json.dumps({"traces": [{"traceID": "1", "rootServiceName": "shop"}]}), "Tempo's search results"),
        (json.dumps([{"traceId": "1", "localEndpoint": {"serviceName": "shop"}}]), "Zipkin"),
        (textwrap.indent(console_output(), "app-1  | "), "a prefix on each line"),
        ("trace_id,name,cost\n1,chat,0.1\n", "CSV"),
        ('{"resource_spans":[]}\n', "snake_case"),
        ("\n" + line(call(spanId="12")), "line 2, is not a valid trace: spanId"),
        (bz2.compress(line(call()).encode()), "bzip2"),
        (lzma.compress(line(call()).encode()), "xz"),
        (bytes(5000), "NUL bytes"),
        ('{"resourceSpans":[7]}\n', "wrong type"),
        ("[" * 100_000, "not OTLP JSON lines"),
        ("Starting the app\n", "not OTLP JSON lines: line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_another_format_exits_2_and_names_the_cause(tmp_path, capsys, content, cause):
    path = tmp_path / "t"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert run(path) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert cause in err.partition(str(path))[2]
    assert receipt(path).startswith("spanledger: no receipt")


def test_a_file_that_cannot_be_opened_is_named(tmp_path, capsys):
    assert run(tmp_path / "absent") == 2
    assert "absent: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(("terminal", "large"), [(True, True), (True, False), (False, True)])
def test_progress_shows_for_large_input_on_a_terminal_only(tmp_path, capsys, monkeypatch, terminal, large):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    if large:
        monkeypatch.setattr(trace_input, "LARGE_INPUT", 100)
    assert run(write(tmp_path / "t", mixed_spans())) == 0
    assert ("Reading" in capsys.readouterr().err) == (terminal and large)


@pytest.mark.parametrize("cut", [1, 30, 100, -3])
def test_a_torn_first_line_is_skipped_and_the_rest_is_read(tmp_path, capsys, cut):
    first, *rest = (line(call()) for _ in range(3))
    (tmp_path / "t").write_text(first[cut:] + "".join(rest))
    found = run_json(capsys, tmp_path / "t")
    assert (found["total"]["model_calls"], found["total"]["exact"], found["input"]["skipped_lines"]) == (2, False, 1)
