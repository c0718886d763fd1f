"""Endings and costs that reach us only through LangChain, from clients that we do not wrap."""

import json

import canned
import pytest
from langchain_core import exceptions
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import spanledger

COUNTS = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}


def report_of(model, stream=False):
    with spanledger.turn() as turn:
        list(model.stream("Hello")) if stream else model.invoke("Hello")
    return turn.report


def gemini(*candidates, model="gemini-2.5-flash", stream=False, **more):
    genai, http = pytest.importorskip("langchain_google_genai"), canned.http_of("openai")
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100}
    said = {"content": {"role": "model", "parts": [{"text": "Here."}]}, "finishReason": "STOP"}
    found = [said | candidate | {"index": n} for n, candidate in enumerate(candidates)]
    body = {"candidates": found, "modelVersion": model, "usageMetadata": usage, **more}
    content = b"".join(canned.events(body)) if stream else json.dumps(body)
    transport = http.MockTransport(lambda request: http.Response(200, content=content))
    options = {"api_key": "unused", "base_url": "http://127.0.0.1:9", "client_args": {"transport": transport}}
    return report_of(genai.ChatGoogleGenerativeAI(model=model, max_retries=1, **options), stream)


def answering(**fields):
    return report_of(
        GenericFakeChatModel(messages=iter([AIMessage(**{"content": "", "usage_metadata": COUNTS} | fields)]))
    )


@pytest.mark.integration
@pytest.mark.parametrize("stream", [False, True])
def test_of_geminis_own_finish_reasons_only_stop_completes(stream, traces):
    reasons = [reason.value for reason in pytest.importorskip("google.genai.types").FinishReason]
    assert [reason for reason in reasons if gemini({"finishReason": reason}, stream=stream).completed] == ["STOP"]


@pytest.mark.integration
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_gemini_blocks_is_filtered(stream, traces):
    assert gemini(stream=stream, promptFeedback={"blockReason": "JAILBREAK"}).reason == "content_filtered"


@pytest.mark.integration
def test_every_candidate_counts(traces):
    assert gemini({}, {"finishReason": "MAX_TOKENS"}).reason == "output_truncated"


@pytest.mark.integration
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("model", "cost"), [("gemini-2.5-flash", 0.03555), ("gemini-3-flash-preview", 0.0288)])
def test_gemini_pays_for_grounding_by_the_prompt_and_from_version_3_by_the_query(model, cost, stream, traces):
    usage = gemini({"groundingMetadata": {"webSearchQueries": ["one", "two"]}}, model=model, stream=stream).usage
    assert (usage.cost_usd, usage.exact) == (pytest.approx(cost), True)


@pytest.mark.integration
def test_an_image_whose_tokens_langchain_does_not_tell_apart_is_flagged(traces):
    image = {"content": {"role": "model", "parts": [{"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]}}
    assert not gemini(image, model="gemini-2.5-flash-image").usage.exact


@pytest.mark.integration
@pytest.mark.parametrize(("profile", "cost"), [("global", 0.0045), ("us", 0.00495)])
@pytest.mark.parametrize(("stop", "reason"), [("end_turn", None), ("malformed_tool_use", "stopped_early")])
def test_bedrock_has_its_profiles_price_and_its_stop_reason(profile, cost, stop, reason, traces):
    aws, boto3, stub = (pytest.importorskip(name) for name in ("langchain_aws", "boto3", "botocore.stub"))
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused", "region_name": "us-east-1"}
    client = boto3.client("bedrock-runtime", endpoint_url="http://127.0.0.1:9", **keys)
    reply = {
        "output": {"message": {"role": "assistant", "content": [{"text": "Here."}]}},
        "stopReason": stop,
        "usage": {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100},
        "metrics": {"latencyMs": 1},
    }
    with stub.Stubber(client) as stubber:
        stubber.add_response("converse", reply)
        base = "anthropic.claude-sonnet-4-5-20250929-v1:0"
        report = report_of(aws.ChatBedrockConverse(model=f"{profile}.{base}", base_model=base, client=client, **keys))
    assert (report.usage.cost_usd, report.usage.exact, report.reason) == (pytest.approx(cost), True, reason)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"response_metadata": {"finish_reason": "STOPSTOP"}}, None),
        ({"response_metadata": {"finish_reason": "own word", "normalized_finish_reason": "stop"}}, None),
        (
            {"response_metadata": {"finish_reason": "own word", "normalized_finish_reason": "length"}},
            "output_truncated",
        ),
        ({"response_metadata": {"normalized_finish_reason": "other"}}, "stopped_early"),
        ({"response_metadata": {"normalized_finish_reason": "stop", "finish_state": "suspended"}}, "stopped_early"),
        ({"response_metadata": {"status": "incomplete"}}, "stopped_early"),
        ({"additional_kwargs": {"refusal": "No."}}, "content_filtered"),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "content_filtered"),
    ],
)
def test_langchains_own_fields_say_how_a_reply_ended(fields, reason, traces):
    assert answering(**fields).reason == reason


@pytest.mark.parametrize(
    "metadata",
    [
        {"cost": 0.25},
        {"cost": 0, "cost_details": {"upstream_inference_cost": 0.25}},
        {"token_usage": {"cost_in_usd_ticks": 2_500_000_000}},
        {"headers": {"x-litellm-response-cost": "0.25"}},
    ],
)
def test_a_stated_cost_is_read_from_the_metadata(metadata, traces):
    usage = answering(response_metadata=metadata).usage
    assert (usage.cost_usd, usage.exact) == (0.25, True)


@pytest.mark.parametrize(
    ("name", "category", "retryable"),
    [
        ("ModelAPIError", "provider", True),
        ("ModelTimeoutError", "timeout", True),
        ("ModelConnectionError", "connection", True),
        ("ModelRateLimitError", "rate_limit", True),
        ("ModelAuthenticationError", "provider", False),
        ("ModelRefusalError", "output", False),
    ],
)
def test_langchains_model_errors_give_the_failure_facts(name, category, retryable, traces):
    if not hasattr(exceptions, name):
        pytest.skip("this release of LangChain has no such error")

    def replies():
        raise getattr(exceptions, name)("private")
        yield

    with pytest.raises(getattr(exceptions, name)) as raised:
        report_of(GenericFakeChatModel(messages=replies()))
    for facts in (traces.one("model_call").facts, spanledger.report_of(raised.value).failure):
        assert (facts.category, facts.retry.retryable) == (category, retryable)
