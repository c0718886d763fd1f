"""Only a known normal end completes, and failure facts say whether another try can help."""

import time
import typing
from email.utils import formatdate

import canned
import pytest
from calling import MESSAGES, BetaMessages, Chat, Messages, done, drained, each_api, first
from scripted_provider import Reply

import spanledger


def ending(body, **options):
    with spanledger.turn() as turn:
        canned.send(body, **options)
    return turn.report.reason or turn.report.outcome


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        *((word, "completed") for word in (None, "", "stop", "STOP", "eos", "eos_token", "COMPLETE", "end_turn")),
        ("length", "output_truncated"),
        ("model_length", "output_truncated"),
        ("content_filter", "content_filtered"),
        ("PROHIBITED_CONTENT", "content_filtered"),
        ("sensitive", "content_filtered"),
        ("MALFORMED_FUNCTION_CALL", "stopped_early"),
        ("insufficient_system_resource", "stopped_early"),
        ("abort", "stopped_early"),
        ("a word of next year", "stopped_early"),
        ("error", "failed"),
    ],
)
def test_a_chat_finish_reason_decides_the_outcome(finish, expected, traces):
    assert ending(canned.chat(finish=finish)) == expected


def test_of_anthropics_own_stop_reasons_only_three_complete(traces):
    types = pytest.importorskip("anthropic.types.beta")
    reasons = typing.get_args(types.BetaMessage.model_fields["stop_reason"].annotation.__args__[0])
    complete = {reason for reason in reasons if ending(canned.message(stop=reason)) == "completed"}
    assert complete == {"end_turn", "stop_sequence", "tool_use"}
    assert len(reasons) > len(complete)


def test_compaction_is_a_normal_end_only_when_it_was_asked_for(provider, traces):
    provider.script = lambda asked: Reply(extra={"stop_reason": "compaction"})
    BetaMessages().create()
    BetaMessages().create(extra_body={"compaction": {"type": "summarize"}})
    assert [call["outcome"] for call in traces.of("model_call")] == ["incomplete", "completed"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "output_truncated"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "content_filtered"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_messages"}}, "stopped_early"),
        ({"status": "incomplete", "incomplete_details": {"reason": "stop"}}, "stopped_early"),
        ({"status": "incomplete"}, "stopped_early"),
        ({"status": "requires_action"}, "stopped_early"),
        ({"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}, "content_filtered"),
        ({"output": [{"type": "mcp_approval_request", "id": "a", "name": "pay"}]}, "suspended"),
    ],
)
def test_a_responses_status_and_items_decide_the_outcome(fields, expected, traces):
    assert ending(canned.response(**fields)) == expected


def test_a_refusal_in_its_own_field_is_filtered_also_in_a_stream(traces):
    assert ending(canned.chat(message={"content": None, "refusal": "No."})) == "content_filtered"
    assert ending(canned.chat(message={"refusal": None})) == "completed"
    deltas = [{"choices": [{"index": 0, "delta": {"refusal": "No. "}}]}] * 30
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": canned.chat()["usage"]}
    client = canned.client("openai", canned.events(*deltas, last))
    list(client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True))
    assert traces.of("model_call")[-1]["failure.reason"] == "content_filtered"


@pytest.mark.parametrize(("native", "expected"), [("MALFORMED_FUNCTION_CALL", "stopped_early"), ("new", "completed")])
def test_a_gateways_stop_does_not_hide_the_models_own_reason(native, expected, traces):
    assert ending(canned.chat(choice={"native_finish_reason": native})) == expected


def test_a_setting_names_more_normal_ends(traces, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_NORMAL_FINISH_REASONS", " All_Done , length ")
    traces.instrument()
    found = [ending(canned.chat(finish=finish)) for finish in ("ALL_DONE", "length", "other")]
    assert found == ["completed", "completed", "stopped_early"]
    with pytest.raises(ValueError, match="a list of words"):
        traces.instrument(normal_finish_reasons=[1])


@pytest.mark.parametrize(
    ("status", "headers", "code", "retryable"),
    [
        (429, {}, "rate_limit_exceeded", True),
        (429, {}, "insufficient_quota", False),
        (500, {}, None, True),
        (500, {"x-should-retry": "false"}, None, False),
        (400, {"x-should-retry": "true"}, None, True),
    ],
)
def test_retryable_follows_the_servers_word(status, headers, code, retryable, traces):
    with pytest.raises(pytest.importorskip("openai").APIStatusError):
        canned.send({"error": {"code": code}}, "gpt-4o", status=status, headers=headers)
    assert traces.one("model_call").facts.retry.retryable is retryable


@pytest.mark.parametrize(("ahead", "least", "most"), [(3600, 3000, 3600), (-60, 0, 0)])
def test_a_dated_retry_after_becomes_seconds(ahead, least, most, traces):
    headers = {"retry-after": formatdate(time.time() + ahead, usegmt=True)}
    with pytest.raises(pytest.importorskip("openai").RateLimitError):
        canned.send({"error": {}}, "gpt-4o", status=429, headers=headers)
    assert least <= traces.one("model_call").facts.retry.after_s <= most


@each_api(Chat, Messages)
async def test_a_turn_that_ends_half_way_through_a_stream_is_cancelled(api, provider, traces):
    with spanledger.turn() as unread:
        later = await done(api.create(stream=True))
    await drained(later)
    provider.play(Reply(cut=True))
    with spanledger.turn() as left:
        await first(stream := await done(api.create(stream=True)))
    await done(stream.close())
    assert (unread.report.outcome, left.report.outcome) == ("completed", "cancelled")
