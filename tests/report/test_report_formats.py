"""Other formats give the same report as our own file, or say what they lack."""

import gzip
import io
import json
import random

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from report_formats import FORMATS, console_span, jaeger_traces, request
from report_output import ask
from report_spans import call, key_values, mixed_spans, run, run_json, span, turn

import spanledger
from spanledger._report import opening
from spanledger._report.formats import documents, json_cursor

OTHER_FORMATS = [name for name in FORMATS if name != "own"]
TRACE = "00000000000000000abc000000000001"
PRINTS = [
    "Starting the app\n",
    "[INFO] 3 orders {'id': 7},\n",
    "streamed words with no newline ",
    '{"level": "info", "error": "none", "span_id": "0x1", "data": [1, {"spans": ["a"]}]}\n',
    'The model said: {\n    "name": "Ada",\n    "context": "a reply that was cut\n',
    '{"partial": ',
    "caf\udce9\n",
]


def sample():
    """Return spans that have a value of each type, and times that every format can hold to the microsecond."""
    keys = {"spanledger.app_keys": ["plans", "note"], "plans": ["pro", "müller"], "note": "[draft]"}
    root = turn("lists", attributes=keys | {"spanledger.total.unseen_hosts": ["llm.example"]}, trace=TRACE)
    failure = {"status": {"code": 2, "message": "no such order"}}
    event = {"attributes": key_values({"exception.stacktrace": "line 1\nline 2"})}
    http = span("GET /orders", root, **failure, events=[event])
    whole_dollars = call(http, {"gen_ai.input.messages": '[{"role":"user","parts":[]}]'}, cost=2.0)

    spans = [*mixed_spans(), root, http, whole_dollars]
    for number, each in enumerate(spans):
        each["startTimeUnixNano"] = str(1_700_000_000 * 10**9 + number * 64_000)
        each["endTimeUnixNano"] = str(1_700_000_001 * 10**9 + number * 64_000)
    return spans


SPANS = sample()


@pytest.fixture
def report(tmp_path, capsys):
    def of(content, *options):
        path = tmp_path / "traces"
        path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="surrogateescape"))
        return run_json(capsys, path, *options)

    return of


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_a_format_gives_the_same_reports_as_our_own_file(report, name):
    for options in ([], ["--by", "service.name,plans,turn"], ["--turns"], ["--trace", TRACE, "--content"]):
        assert report(FORMATS[name](SPANS), *options) == report(FORMATS["own"](SPANS), *options)


@pytest.mark.parametrize("name", ["own", "jaeger_page", "tempo", "console"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
    ids=["BOM", "CRLF", "CR", "PowerShell", "big-endian", "gzip"],
)
def test_a_file_is_read_as_people_save_it(report, name, saved):
    assert report(saved(FORMATS[name](SPANS))) == report(FORMATS["own"](SPANS))


@pytest.mark.parametrize("seed", range(12))
def test_documents_of_any_formats_in_a_row_are_read_in_blocks_of_any_size(report, monkeypatch, seed):
    expected = report(FORMATS["own"](SPANS), "--by", "service.name")
    rng = random.Random(seed)
    monkeypatch.setattr(opening, "BLOCK_BYTES", rng.randint(40, 3000))
    monkeypatch.setattr(documents, "_MAX_HELD_BYTES", 100)
    parts = [FORMATS[rng.choice(list(FORMATS))](SPANS[first::5]) for first in range(5)]
    assert (
        report("".join(rng.choice(["", "\n", "\ufeff"]) + part for part in parts), "--by", "service.name") == expected
    )


def test_a_folder_with_the_same_calls_in_every_format_counts_each_once(tmp_path, capsys):
    polled = call(None, {"gen_ai.response.id": "resp_1", "spanledger.usage.retrievable": True}, cost=4.0)
    spans = [call(cost=1.0), call(cost=2.0), polled]
    for each in spans:  # These times are rounded up by one format and down by another.
        each |= {"startTimeUnixNano": "1700000000123456789", "endTimeUnixNano": "1700000001123456789"}
    (tmp_path / "a.jsonl").write_text(FORMATS["own"](spans))
    for name in OTHER_FORMATS:
        (tmp_path / f"{name}.json").write_text(FORMATS[name](spans))
    (tmp_path / "settings.json").write_text(json.dumps({"data": [{"name": "shop"}], "errors": [1]}, indent=2))

    found = run_json(capsys, tmp_path)
    assert (found["total"]["cost_usd"], found["total"]["exact"], found["input"]["warnings"]) == (7, True, [])
    assert found["input"]["duplicate_spans"] == 3 * len(OTHER_FORMATS)


@pytest.mark.parametrize("name", ["console", "jaeger_page", "jaeger_v3", "tempo", "array"])
def test_a_folder_has_traces_under_any_name(tmp_path, capsys, name):
    (tmp_path / "output.log").write_text(FORMATS[name]([call(cost=1.0)]))
    (tmp_path / "notes.txt").write_text("Downloaded on Monday")
    assert run_json(capsys, tmp_path)["total"]["cost_usd"] == 1


def test_console_spans_are_found_after_a_long_start_of_a_log_in_a_folder(tmp_path, capsys):
    (tmp_path / "app.log").write_text("Loading\n" * 1000 + FORMATS["console"]([call(cost=1.0)]))
    assert run_json(capsys, tmp_path)["total"]["cost_usd"] == 1


@pytest.mark.parametrize("seed", range(8))
def test_an_apps_prints_among_console_spans_are_no_loss(report, seed):
    rng = random.Random(seed)
    text = "".join(rng.choice(PRINTS) + rng.choice(PRINTS) + console_span(each) for each in SPANS) + rng.choice(PRINTS)
    assert report(text) == report(FORMATS["own"](SPANS))


def test_the_real_console_exporters_give_the_report_of_the_same_run(traced, traces, report):
    console = io.StringIO()
    traces.tracer_provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=console)))
    metrics = InMemoryMetricReader()
    meters = MeterProvider([metrics], shutdown_on_exit=False)
    meters.get_meter("app").create_counter("orders").add(1)
    with spanledger.turn("support"):
        ask()
        print("Thinking...", metrics.get_metrics_data().to_json(), file=console)
        ask()

    expected = traced.json("--by", "turn,model")
    found = report(console.getvalue(), "--by", "turn,model")
    assert (expected["total"]["model_calls"], expected["total"]["exact"]) == (2, True)
    assert [found[key] for key in ("total", "groups", "input")] == [
        expected[key] for key in ("total", "groups", "input")
    ]


def test_content_comes_from_a_console_log_record(report):
    chat = call()
    record = {"body": None, "severity_number": 9, "attributes": {"gen_ai.input.messages": [{"role": "in a log"}]}}
    record |= {"trace_id": f"0x{chat['traceId']}", "span_id": f"0x{chat['spanId']}"}
    found = report(json.dumps(record, indent=4) + "\n" + console_span(chat), "--trace", chat["traceId"], "--content")
    assert "in a log" in json.dumps(found)


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_a_file_that_is_cut_within_a_span_keeps_the_others_and_is_not_exact(report, name):
    text = FORMATS[name]([call(model=f"model-{number}", cost=1.0) for number in range(4)])
    cut = text.index("model-2")
    whole = FORMATS[name]([call(cost=10.0)])

    torn_at_the_end = report(text[:cut])["total"]
    assert (torn_at_the_end["cost_usd"], torn_at_the_end["exact"]) == (2, False)

    appended_to = report(text[: cut + 150] + whole)["total"]
    assert (appended_to["cost_usd"] >= 10, appended_to["exact"]) == (True, False)


@pytest.mark.parametrize("seed", range(5))
def test_console_output_that_lacks_part_of_a_span_is_never_exact(report, seed):
    rng = random.Random(seed)
    first, second = (console_span(call(cost=1.0)) for _ in range(2))
    end_of_first = first[rng.randrange(1, first.index('"resource"')) :]
    start_of_second = second[: rng.randrange(1, len(second) - 2)]
    for text in (end_of_first + second, first + start_of_second):
        found = report(text)["total"]
        assert (found["cost_usd"], found["exact"]) == (1, False)


@pytest.mark.parametrize(
    "answer",
    [
        lambda spans: json.dumps({"data": jaeger_traces(spans), "errors": [{"msg": "trace not found"}]}),
        lambda spans: FORMATS["jaeger_v3"](spans) + json.dumps({"error": {"httpCode": 500, "message": "storage"}}),
        lambda spans: json.dumps({"trace": request(spans), "status": "PARTIAL"}),
        lambda spans: json.dumps([request(spans), {"resource_spans": []}]),
    ],
    ids=["Jaeger's errors", "error in a stream", "Tempo's partial trace", "an unknown item"],
)
def test_an_answer_that_is_not_whole_is_not_exact(report, answer):
    found = report(answer([call(cost=1.0)]))
    assert (found["total"]["cost_usd"], found["total"]["exact"], len(found["input"]["warnings"])) == (1, False, 1)


def test_jaegers_other_spellings_are_read(report):
    root = turn()
    (trace,) = jaeger_traces([root, call(root, cost=0.25)])
    child = trace["spans"][1]
    child["references"][0]["refType"] = "FOLLOWS_FROM"
    child["process"] = {"serviceName": "worker"}
    for tag in child["tags"]:
        tag["value"] = str(tag["value"])

    found = report(json.dumps({"data": [trace]}), "--by", "service.name,turn")
    assert [(*group["keys"].values(), group["input_tokens"]) for group in found["groups"]] == [
        ("worker", "support", 100)
    ]
    assert (found["total"]["cost_usd"], found["total"]["exact"]) == (0.25, True)


@pytest.mark.parametrize("name", ["jaeger_api", "console", "tempo"])
@pytest.mark.parametrize(
    "bad",
    [
        {"spanledger.total.unseen_hosts": '["llm.exam'},
        {"spanledger.usage.by_model": '{"gpt-4o":{"input_tok'},
        {"spanledger.cost_usd": float("nan")},
        {"gen_ai.usage.input_tokens": "many"},
    ],
    ids=["truncated list", "truncated JSON", "NaN", "text"],
)
def test_a_bad_value_loses_only_itself(report, name, bad):
    found = report(FORMATS[name]([call(None, bad, model="caf\udce9"), call(model="good", cost=1.0)]))
    assert (found["total"]["model_calls"], found["total"]["exact"]) == (2, False)
    assert {group["key"]: group["cost_usd"] for group in found["groups"]}["good"] == 1
    assert next(iter(bad)) in found["input"]["warnings"][0]


def test_a_line_of_any_length_is_read_span_by_span(report, monkeypatch):
    expected = report(FORMATS["own"](SPANS))
    monkeypatch.setattr(opening, "BLOCK_BYTES", 500)
    monkeypatch.setattr(opening, "MAX_LINE", 2000)
    monkeypatch.setattr(json_cursor, "MAX_VALUE", 2000)
    assert report(json.dumps(request(SPANS))) == expected


def test_a_span_past_the_limit_is_refused_with_the_limit(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(json_cursor, "MAX_VALUE", 2000)
    (tmp_path / "t").write_text(FORMATS["jaeger_page"]([call(model="x" * 9000)]))
    assert run(tmp_path / "t") == 2
    assert "line 6, has a span or other value longer than the limit" in capsys.readouterr().err


def test_reading_ends_at_a_value_that_is_nested_too_deeply(report):
    found = report(FORMATS["console"]([call(cost=1.0)]) + '{"a":\n' * 100_000)
    assert (found["total"]["cost_usd"], found["total"]["exact"]) == (1, False)
    assert "nested hundreds of levels deep" in found["input"]["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_damaged_bytes_are_read_or_refused(tmp_path, capsys, name):
    rng = random.Random(name)
    whole = FORMATS[name](SPANS).encode()
    for _ in range(30):
        start = rng.randrange(len(whole))
        noise = rng.choice([b"", b"null", b"[]", b"{", b'"', b"-1", b"1e999", b"[" * 2000, rng.randbytes(3)])
        (tmp_path / "t").write_bytes(whole[:start] + noise + whole[start + rng.choice([0, 1, 9, 500]) :])
        status = run(tmp_path / "t", "--json")
        out, err = capsys.readouterr()
        assert json.loads(out)["total"]["cost_usd"] < 10**12 if status == 0 else str(tmp_path) in err
