"""One bad value loses only itself, and every output says that something was skipped."""

import csv
import io
import json

import pytest
from report_spans import call, line, ours, receipt, run, run_json, turn, write

from spanledger._cli.main import main
from spanledger._report import opening, trace_store
from spanledger._report.formats import json_cursor

BY_MODEL = "spanledger.usage.by_model"
MARK = "@@"


def batch_around(middle, **options):
    """Return one line as a Collector writes it, with calls of $1 and $4 around a span."""
    return line(call(cost=1.0), middle, call(cost=4.0), **options)


def total_of(found):
    return found["total"]["cost_usd"], found["total"]["exact"]


@pytest.fixture
def report(tmp_path, capsys):
    def of(content, *options):
        path = tmp_path / "spans.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return run_json(capsys, path, *options)

    return of


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("startTimeUnixNano", '"x17"'),
        ("startTimeUnixNano", "-5"),
        ("endTimeUnixNano", str(2**64)),
        ("endTimeUnixNano", "1e999"),
        ("endTimeUnixNano", "9" * 5000),
        ("endTimeUnixNano", "NaN"),
        ("name", "[1]"),
        ("status", '"fine"'),
        ("parentSpanId", '"nobody"'),
        ("parentSpanId", "7"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_field_costs_no_spend(report, field, text):
    found = report(batch_around(call(cost=2.0) | {field: MARK}).replace(f'"{MARK}"', text))
    assert total_of(found) == (7, False)
    assert found["input"]["skipped_lines"] == 1
    (warning,) = found["input"]["warnings"]
    assert "line 1" in warning
    assert field in warning


@pytest.mark.parametrize(
    "middle",
    [call(spanId="12"), call(traceId=None), call(spanId=5), call() | {"attributes": "none"}, "a span", None],
    ids=["short id", "no trace id", "number for id", "attributes", "text", "null"],
)
def test_a_span_that_cannot_be_used_costs_only_itself(report, middle):
    assert total_of(report(batch_around(middle))) == (5, False)


def test_a_bad_attribute_leaves_the_others_of_its_span(report):
    middle = call(None, {"tenant.id": "acme"}, cost=2.0)
    middle["attributes"][:0] = [{"key": "size", "value": {"intValue": "many"}}, 7]
    found = report(batch_around(middle), "--by", "tenant.id")
    assert [(group["key"], group["cost_usd"]) for group in found["groups"]] == [(None, 5), ("acme", 2)]
    assert total_of(found) == (7, False)


def test_a_bad_value_in_a_resource_leaves_its_other_attributes(report):
    text = batch_around(call(cost=2.0), resource={"pid": 12345, "service.name": "shop"}).replace('"12345"', "{}")
    found = report(text + text, "--by", "service.name")
    assert [(group["key"], group["cost_usd"]) for group in found["groups"]] == [("shop", 7)]
    assert found["input"]["skipped_lines"] == 2


@pytest.mark.parametrize("value", [-1, 2**63 - 1, 1e300, float("nan"), float("inf"), "lots", True, [1]], ids=str)
@pytest.mark.parametrize(
    ("name", "cost", "input_tokens"),
    [
        ("spanledger.cost_usd", 5, 300),
        ("gen_ai.usage.input_tokens", 7, 200),
        ("gen_ai.usage.output_tokens", 7, 300),
        ("gen_ai.usage.cache_read.input_tokens", 7, 300),
    ],
)
def test_an_impossible_figure_is_unknown_and_the_calls_other_figures_stay(report, name, cost, input_tokens, value):
    root = turn()
    found = report(line(root) + batch_around(call(root, {name: value}, cost=2.0)))
    assert total_of(found) == (cost, False)
    assert (found["total"]["model_calls"], found["total"]["input_tokens"]) == (3, input_tokens)
    assert found["most_costly_turns"][0]["exact"] is False
    assert name in found["input"]["warnings"][0]


def test_a_call_that_has_lost_its_output_count_is_not_exact(report):
    assert total_of(report(line(call(tokens=(100, None))))) == (0.01, False)


@pytest.mark.parametrize(
    "span",
    [
        call(None, {"spanledger.usage.uncertain": "true"}, cost=0.0),
        call(None, {"spanledger.kind": 5}, source="estimated", cost=0.0),
        turn(attributes={"spanledger.total.model_calls": "three"}),
        ours("tool_call", "execute_tool search", outcome="failed", reason=404),
    ],
    ids=["flag", "kind", "count of a turn", "reason of a tool"],
)
def test_any_of_our_attributes_with_the_wrong_type_is_said(report, span):
    assert total_of(report(batch_around(span), "--by", "tool")) == (5, False)


@pytest.mark.parametrize(
    "split",
    [
        5,
        "[]",
        '{"a":5}',
        '{"a":{"inp',
        '{"a":{"input_tokens":"x","output_tokens":10,"cost_usd":2}}',
        '{"a":{"input_tokens":100,"output_tokens":10,"cost_usd":-2}}',
        '{"a":{"input_tokens":100,"output_tokens":10,"cost_usd":NaN}}',
    ],
)
def test_a_bad_split_by_model_leaves_the_calls_own_figures(report, split):
    found = report(batch_around(call(None, {BY_MODEL: split}, cost=2.0)))
    assert [(group["key"], group["cost_usd"], group["input_tokens"]) for group in found["groups"]] == [
        ("gpt-4o", 7, 300)
    ]
    assert found["total"]["exact"] is False


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pricing", "[]"),
        ("pricing", '{"tier":5}'),
        ("pricing", '{"parts":[{"input":-100}]}'),
        ("pricing", '{"parts":[{"input":1e400}]}'),
        ("pricing", '{"parts":[{"units":{"web_searches":"2"}}]}'),
        ("units", '{"web_searches":"2"}'),
        ("units", '{"web_searches":NaN}'),
    ],
)
def test_bad_pricing_facts_leave_the_recorded_cost_and_matter_only_to_repricing(report, name, text):
    content = line(call(None, {f"spanledger.usage.{name}": text, "gen_ai.provider.name": "openai"}, cost=2.0))
    assert total_of(report(content)) == (2, True)
    assert total_of(report(content, "--reprice")) == (2, False)


def test_a_call_with_no_start_is_dated_by_its_end(report):
    found = report(line(call(startTimeUnixNano="soon")), "--by", "day", "--since", "2023-11")
    assert [group["key"] for group in found["groups"]] == ["2023-11-14"]


@pytest.mark.parametrize("time", [None, 1_700_000_000_000, 2**63 - 1])
def test_a_call_at_an_absurd_time_puts_only_a_period_in_doubt(report, time):
    content = batch_around(call(cost=2.0, startTimeUnixNano=time, endTimeUnixNano=time))
    assert total_of(report(content)) == (7, True)
    found = report(content, "--since", "2023-11", "--until", "2023-12")
    assert total_of(found) == (5, False)
    assert found["input"]["undated_calls"] == 1


ONE, TWO, FOUR = (line(call(cost=cost)) for cost in (1.0, 2.0, 4.0))
NULS = "\0" * 9000


@pytest.mark.parametrize(
    ("content", "cost"),
    [
        (NULS + ONE + TWO, 3),
        (ONE + NULS + TWO, 3),
        (ONE + TWO + NULS, 3),
        (ONE.strip() + NULS + TWO, 3),
        (ONE + TWO[:150] + NULS + FOUR, 5),
        (ONE.strip() + NULS + TWO[150:] + FOUR, 5),
        (NULS + ONE[150:] + TWO[150:] + FOUR, 4),
        ("\x01\x02 noise\nmore, noise\n" + FOUR, 4),
    ],
    ids=["first", "between", "last", "within a line", "after a tear", "before a tear", "two torn lines", "noise"],
)
def test_whole_records_are_read_around_nul_bytes_and_noise(report, content, cost):
    found = report(content)
    assert total_of(found) == (cost, False)
    assert found["input"]["warnings"]


def test_nul_bytes_do_not_count_against_the_limit_of_a_line(report, monkeypatch):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(opening, "MAX_LINE", 2000)
    assert total_of(report(NULS + ONE + TWO)) == (3, False)


def test_a_span_past_the_limit_costs_only_its_line(report, monkeypatch):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(opening, "MAX_LINE", 2000)
    monkeypatch.setattr(json_cursor, "MAX_VALUE", 2000)
    found = report(ONE + line(call(model="x" * 9000)) + FOUR)
    assert total_of(found) == (5, False)
    assert found["input"]["skipped_lines"] == 1
    assert "line 2, has a span or other value longer than the limit" in found["input"]["warnings"][0]


def outputs_of(path, capsys, *options):
    """Return each output by its name, with what went to stderr after it."""
    page = path.with_name("page.html")
    found = {"receipt": receipt(path)}
    kinds = {"text": [], "groups": ["--by", "model"], "csv": ["--csv"], "calls": ["--csv", "--by", "call"]}
    for name, arguments in {**kinds, "html": ["--html", page]}.items():
        assert run(path, *arguments, *options) == 0
        found[name] = "".join(capsys.readouterr())
    found["html"] = page.read_text("utf-8")
    return found


@pytest.mark.parametrize(("written", "shown"), [(rb"\ud83d", r"\ud83d"), (b"\xe9", r"\udce9"), (b"\x07", r"\x07")])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_name_that_is_not_text_is_spelt_out_in_every_output(tmp_path, capsys, monkeypatch, written, shown, on_disk):
    if on_disk:
        monkeypatch.setattr(trace_store, "MAX_IN_MEMORY", 1)
    root = turn(f"turn{MARK}")
    middle = call(root, {"gen_ai.response.id": MARK}, model=f"model{MARK}", cost=2.0)
    text = line(root, middle, resource={"service.name": MARK})
    path = tmp_path / "t"
    path.write_bytes(text.encode().replace(MARK.encode(), written))
    assert total_of(run_json(capsys, path)) == (2, True)
    for output in outputs_of(path, capsys).values():
        assert f"model{shown}" in output


def test_half_a_surrogate_pair_in_a_split_by_model_is_spelt_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trace_store, "MAX_IN_MEMORY", 1)
    split = json.dumps({"half\ud83d": {"input_tokens": 100, "output_tokens": 10, "cost_usd": 0.01}})
    found = run_json(capsys, write(tmp_path / "t", [call(None, {BY_MODEL: split}), call(cost=0.0)]))
    assert found["groups"][0]["key"] == r"half\ud83d"
    assert total_of(found) == (0.01, True)


def test_every_output_says_that_something_was_skipped(tmp_path, capsys):
    path = tmp_path / "t"
    path.write_text(batch_around(call(spanId="12")))
    outputs = outputs_of(path, capsys)
    for output in outputs.values():
        assert "The totals may be too low: 1 line could not be read" in output
        assert "spanId is missing" in output
    assert "not exact" in outputs["html"]
    for name, rows in (("csv", 1), ("calls", 2)):
        table = csv.DictReader(io.StringIO(outputs[name].partition("spanledger:")[0]))
        assert [row["exact"] for row in table] == ["false"] * rows
    assert [group["exact"] for group in run_json(capsys, path)["groups"]] == [False]


def test_an_input_whose_only_call_was_skipped_does_not_pass_for_idle(tmp_path, capsys):
    path = tmp_path / "t"
    path.write_text(line(turn(), call(spanId="12")))
    for output in outputs_of(path, capsys).values():
        assert "The totals may be too low" in output


def test_reconcile_compares_the_rest_and_says_what_was_skipped(tmp_path, capsys):
    openai = {"gen_ai.provider.name": "openai"}
    path = tmp_path / "t"
    path.write_text(line(call(None, openai), call(None, openai, spanId="12"), call(None, openai)))
    usage = {"object": "organization.usage.completions.result", "input_tokens": 200, "output_tokens": 20}
    day = {"object": "bucket", "start_time": 1_699_920_000, "end_time": 1_700_006_400}
    export = tmp_path / "usage.json"
    bucket = day | {"results": [usage | {"model": "gpt-4o", "num_model_requests": 2}]}
    export.write_text(json.dumps({"object": "page", "data": [bucket], "has_more": False}))
    assert main(["reconcile", "--json", "--export", str(export), str(path)]) == 0
    out, err = capsys.readouterr()
    assert "The totals may be too low: 1 line could not be read in full." in json.loads(out)["notes"]
    assert "spanId is missing" in err
