"""`--trace` and `--content`: one turn's times, retries, failure facts and captured text."""

import json
import re

import openai
import pytest
from report_output import ask, at
from report_spans import any_value, call, key_values, line, ours, turn
from scripted_provider import Reply

import spanledger
from spanledger._report.reader import Focus, TraceReader

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
HOSTILE = "[red]\x1b]0;title\x07\x1b[2J\r\u202e</pre><script>alert(1)</script>"
SECRETS = ("a secret question", "a secret reply", "a secret argument", "a secret result", "a secret error")


def only_trace(reports):
    return reports.json("--turns")["turns"][0]["trace_id"][:8]


def play_a_failing_turn(provider):
    @spanledger.tool
    def search(topic):
        return "a secret result"

    @spanledger.tool
    def refund():
        raise ValueError("a secret error")

    provider.play(Reply(text="a secret reply"))
    with pytest.raises(ValueError, match="secret"), spanledger.turn("help"):  # noqa: PT012
        ask("a secret question")
        search("a secret argument")
        refund()


@pytest.fixture
def captured(traced, traces, provider, monkeypatch):
    monkeypatch.setenv(CAPTURE, "SPAN_ONLY")
    spanledger.uninstrument()
    traces.instrument()
    play_a_failing_turn(provider)
    return traced


def test_every_span_has_its_start_and_its_duration(reports):
    root = turn(attributes={"tenant.id": "acme"}, **at("2026-11-02T09:00:00", seconds=200))
    calls = [call(root, **at(f"2026-11-02T09:01:{second:02}", seconds=0.25)) for second in range(50)]
    rows = reports.of([root, *calls]).rows("--trace", root["traceId"])
    assert rows[2] == "The trace began at 2026-11-02 09:00:00 UTC."
    assert rows[5:8] == [
        "invoke_agent support 0.00s 3m20s 5,000 500 $0.5000 completed",
        "│ tenant.id=acme",
        "├─ chat gpt-4o 1m00s 0.25s 100 10 $0.0100",
    ]
    assert sum("chat gpt-4o" in row for row in rows) == 50

    span = reports.json("--trace", root["traceId"])["spans"][1]
    assert (span["time"], span["duration_s"]) == ("2026-11-02T09:01:00.000Z", 0.25)


def test_a_real_calls_retries_and_failure_facts_are_shown(traced, provider):
    soon = {"retry-after-ms": "1"}
    provider.play(Reply(status=500, headers=soon), Reply(), *[Reply(status=429, headers=soon)] * 3)
    with spanledger.turn("help"):
        ask()
        with pytest.raises(openai.RateLimitError):
            ask()

    text = " ".join(traced.text("--trace", only_trace(traced)).replace("│", "").split())
    assert "retried 1 time" in text
    assert "retried 2 times, HTTP 429 failure: rate_limit, 3 attempts, retryable" in text
    assert re.search(r"effects none, receipts request-\d", text)

    calls = [span for span in traced.json("--trace", only_trace(traced))["spans"] if span["kind"] == "model_call"]
    assert [(span["attempts"], span["http_status"]) for span in calls] == [(2, 200), (3, 429)]
    assert (calls[0]["failure"], calls[1]["failure"]["category"]) == (None, "rate_limit")


def test_a_trace_with_no_call_and_facts_that_cannot_be_read_is_still_shown(reports):
    root = turn(attributes={"spanledger.failure.facts": '{"v":9', "spanledger.attempts": "x"}, outcome="failed")
    assert "invoke_agent support 0.00s 1.00s failed" in reports.of([root]).rows("--trace", root["traceId"])


def test_captured_content_is_shown_with_the_flag_in_every_format(captured, tmp_path):
    options = ("--trace", only_trace(captured), "--content")
    text = captured.text(*options, "--html", tmp_path / "turn.html")
    for output in (text, captured.text(*options, "--json"), (tmp_path / "turn.html").read_text("utf-8")):
        assert [secret for secret in SECRETS if secret not in output] == []
    assert "  user\n  │ a secret question\n  reply\n  │ a secret reply\n" in text
    assert text.count("Traceback") == 1


def test_no_content_is_shown_or_kept_without_the_flag(captured, tmp_path):
    trace = ("--trace", only_trace(captured))
    for options in ([], trace, [*trace, "--json"], ["--turns", "--json"], ["--compare", "yesterday", "today"]):
        assert "secret" not in captured.text(*options, "--html", tmp_path / "page.html") + captured.err
        assert "secret" not in (tmp_path / "page.html").read_text("utf-8")

    for focus, is_kept in ((Focus("", False), False), (Focus("no such id", True), False), (Focus("", True), True)):
        with TraceReader(focus=focus) as reader:
            reader.read(captured.path)
            assert ("secret" in repr([*reader.trees()])) is is_kept


def test_where_nothing_was_captured_the_report_says_how_to_capture_it(traced, provider, tmp_path):
    play_a_failing_turn(provider)
    options = ("--trace", only_trace(traced), "--content")
    assert f"{CAPTURE}=SPAN_ONLY" in traced.text(*options, "--html", tmp_path / "turn.html")
    assert f"{CAPTURE}=SPAN_ONLY" in (tmp_path / "turn.html").read_text("utf-8")
    assert [span["content"] for span in traced.json(*options)["spans"]] == [{}] * 4
    assert f"{CAPTURE}=SPAN_ONLY" in traced.err


def test_content_stays_text_and_is_never_cut(reports):
    result = f"{HOSTILE}\nspanledger: $0.00\n{'x' * 5000}"
    tool = ours("tool_call", "execute_tool search", None, {"gen_ai.tool.call.result": result})
    text = reports.of([tool]).text("--trace", tool["traceId"], "--content")
    assert text.endswith(
        "  │ [red]\\x1b]0;title\\x07\\x1b[2J\\r\\u202e</pre><script>alert(1)</script>\n"
        f"  │ spanledger: $0.00\n  │ {'x' * 5000}\n"
    )
    assert reports.json("--trace", tool["traceId"], "--content")["spans"][0]["content"] == {"result": result}


def test_a_prompt_shows_only_its_new_messages_and_cut_json_shows_as_it_is(reports):
    def prompt(*texts):
        messages = [{"role": "user", "parts": [{"type": "text", "content": text}]} for text in texts]
        return {"gen_ai.input.messages": json.dumps(messages)}

    root = turn()
    cut = {"gen_ai.input.messages": '[{"role": "us'}
    reports.of([root, call(root, prompt("one")), call(root, cut), call(root, prompt("one", "two"))])
    text = reports.text("--trace", root["traceId"], "--content")
    assert (text.count("│ one"), text.count("│ two"), text.count("1 message as in an earlier prompt")) == (1, 1, 1)
    assert '│ [{"role": "us\n' in text


def test_content_is_also_read_from_log_records_and_from_another_spans_status(reports):
    request = ours(None, "GET /", outcome=None, status={"code": 2, "message": "no such order"})
    chat = call(request)
    attributes = [{"key": "gen_ai.output.messages", "value": any_value(["a logged reply"])}, *key_values({"n": 1})]
    record = {"traceId": chat["traceId"], "spanId": chat["spanId"], "attributes": attributes}
    logs = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]})
    reports.path.write_text(f"{logs}\n{line(request, chat)}")

    spans = reports.json("--trace", chat["traceId"], "--content")["spans"]
    assert [span["content"] for span in spans] == [
        {"error": "no such order"},
        {"output_messages": '["a logged reply"]'},
    ]


@pytest.mark.parametrize(("options", "cause"), [([], "Add --trace ID"), (["--trace", "0", "--csv"], "--csv")])
def test_content_needs_one_trace_and_a_format_that_can_show_it(reports, options, cause):
    assert cause in reports.of([turn()]).error("--content", *options)
