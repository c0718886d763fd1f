"""A cost follows the provider's own rules, or is flagged. The figures are worked out from the public price lists."""

import json

import canned
import genai_prices
import pytest
from canned import chat, message, response

import spanledger

GATEWAY = "http://127.0.0.1:9/v1"
SONNET = "claude-sonnet-4-6"  # 1,000 tokens in and 100 out cost $0.0045. On gpt-4o $0.0035, and on gpt-5 $0.00225.


def billed(body, model=None, **options):
    """The turn's cost, and whether it is exact."""
    with spanledger.turn() as turn:
        canned.send(body, model, **options)
    usage = turn.report.usage
    return usage.cost_usd and round(usage.cost_usd, 9), usage.exact


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (chat(usage={"cost": 0.25}), {}),
        (chat(usage={"cost": "0.25"}), {}),
        (chat(usage={"cost": {"total_cost": 0.25}}), {}),
        (chat(usage={"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}), {}),
        (chat(usage={"cost": 0.25, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.25}}), {}),
        (chat("house", usage={"estimated_cost": 0.25}), {}),
        (chat(usage={"cost_in_usd_ticks": 2_500_000_000}), {}),
        (chat(extra={"cost": 0.25}), {}),
        (chat(message={"provider_metadata": {"gateway": {"cost": "0.25"}}}), {}),
        (chat(), {"X-LiteLLM-Response-Cost": "2.5e-1"}),
        (response(usage={"cost": 0.25}), {}),
        (response("gpt-5", {"type": "code_interpreter_call"}, usage={"cost_in_usd_ticks": 2_500_000_000}), {}),
        (message(usage={"cost": 0.25}), {}),
        (message(), {"x-litellm-response-cost": "0.25"}),
    ],
)
def test_a_stated_cost_is_read_wherever_it_stands(body, headers, traces):
    assert billed(body, headers=headers) == (0.25, True)


@pytest.mark.parametrize("stated", ["0.0", "None", "nan", "-1"])
def test_a_gateway_that_does_not_know_the_cost_leaves_it_to_the_list(stated, traces):
    assert billed(chat(), headers={"x-litellm-response-cost": stated}) == (0.0035, True)


def search(action):
    return {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": action}}


LONG_WRITE = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 1000}}
SHORT_WRITE = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_30m_tokens": 1000, "ttl_12h_tokens": 0}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (response("gpt-5", search("search"), search("open_page"), search("find_in_page")), (0.01225, True)),
        (response("gpt-5", search("search"), tool_usage={"web_search": {"num_requests": 2}}), (0.02225, True)),
        (response("gpt-4o", search("search"), tools=[{"type": "web_search_preview"}]), (0.0135, False)),
        (response("gpt-5", {"type": "file_search_call", "id": "f"}), (0.00475, True)),
        (response("gpt-5", {"type": "mcp_call", "id": "m"}), (0.00225, True)),
        (response("gpt-5", {"type": "code_interpreter_call", "id": "c"}), (0.00225, False)),
        (response("gpt-5", {"type": "image_generation_call", "id": "i"}), (0.00225, False)),
        (response("gpt-5", {"type": "next_years_call", "id": "n"}), (0.00225, False)),
        (response("gpt-6.2-sol", usage={"input_tokens_details": SHORT_WRITE}), (0.0035, True)),
        (response("gpt-6.2-sol", usage={"input_tokens_details": LONG_WRITE}), (0.0035, False)),
        (response(service_tier="flex"), (0.001125, True)),
        (response(service_tier="scale"), (0.00225, False)),
        (chat("gpt-4o-mini-search-preview"), (0.01021, False)),
        (chat("gpt-4o-audio-preview", usage={"prompt_tokens_details": {"audio_tokens": 900}}), (0.0035, False)),
        (chat(usage={"prompt_tokens_details": {"image_tokens": 900}}), (0.0035, True)),
        (chat(usage={"completion_tokens_details": {"image_tokens": 90}}), (0.0035, False)),
        (chat("gemini-2.5-flash-image", usage={"completion_tokens_details": {"image_tokens": 100}}), (0.0033, True)),
        (message(SONNET, {"server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 5}}), (0.0245, True)),
        (message(SONNET, {"server_tool_use": {"code_execution_requests": 1}}), (0.0045, False)),
        (message(SONNET, {"server_tool_use": {"next_years_requests": 1}}), (0.0045, False)),
        (message(SONNET, {"inference_geo": "us"}), (0.00495, True)),
        (message(SONNET, {"inference_geo": "global"}), (0.0045, True)),
        (message(SONNET, {"inference_geo": "mars"}), (0.0045, False)),
        (message(SONNET, {"speed": "fast"}), (0.0045, False)),
    ],
)
def test_each_billed_unit_is_priced_or_flagged_and_the_rest_still_counts(body, expected, traces):
    assert billed(body, url=GATEWAY) == expected
    call = traces.one("model_call")
    assert (call["cost_usd"], call.get("unpriced")) == (pytest.approx(expected[0]), None if expected[1] else True)


def test_the_span_names_what_was_billed_beside_text(traces):
    canned.send(response("gpt-5", search("search"), {"type": "code_interpreter_call", "id": "c"}))
    assert json.loads(traces.one("model_call")["usage.units"]) == {"web_searches": 1, "code_executions": 1}


@pytest.mark.parametrize(
    ("category", "output", "expected"),
    [
        ("cyber", 0, (0, True)),
        (None, 0, (0, True)),
        ("bio", 0, (0.003, True)),
        ("cyber", 100, (0.0045, True)),
        ("next_years", 0, (0.003, False)),
    ],
)
def test_a_refusal_is_billed_by_its_category_and_its_output(category, output, expected, traces):
    details = {"type": "refusal", "category": category}
    assert billed(message(SONNET, {"output_tokens": output}, "refusal", stop_details=details)) == expected


@pytest.mark.parametrize(("category", "expected"), [("cyber", 0.0015), ("bio", 0.0045)])
def test_a_declined_attempt_before_a_fallback_is_billed_by_its_category(category, expected, traces):
    declined = {"type": "message", "model": SONNET, "input_tokens": 1000, "output_tokens": 0}
    answered = {"type": "fallback_message", "input_tokens": 1000, "output_tokens": 100}
    block = {"type": "fallback", "from": {"model": SONNET}, "trigger": {"category": category}}
    assert billed(message(usage={"iterations": [declined, answered]}, content=[block])) == (expected, True)


def test_a_refusal_by_claude_whose_category_is_not_passed_on_is_flagged(traces):
    assert billed(chat(SONNET, finish="content_filter", output=0), url=GATEWAY) == (0.003, False)


@pytest.mark.parametrize(
    ("url", "model", "provider", "expected"),
    [
        (GATEWAY, "gpt-4o", "openai", (0.0035, True)),
        (GATEWAY, SONNET, "openai", (0.0045, True)),
        (GATEWAY, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "openai", (0.00495, True)),
        (GATEWAY, "deepseek-r1:8b", "openai", (None, False)),
        (GATEWAY, "gpt-oss-120b", "openai", (None, False)),
        (GATEWAY, "mistral-small-latest", "openai", (None, False)),
        ("https://api.groq.com/openai/v1", "deepseek-chat", "groq", (None, False)),
        ("https://api.groq.com/openai/v1", "gpt-4o", "groq", (0.0035, False)),
        ("https://api.x.ai/v1", "grok-4.5", "x_ai", (0.0026, True)),
        ("https://shop.openai.azure.com/openai/v1", "gpt-4o", "azure.ai.openai", (0.0035, True)),
        ("https://eu.api.openai.com/v1", "gpt-4o", "openai", (0.0035, True)),
        ("https://eu.api.openai.com/v1", "gpt-5.4", "openai", (0.0044, True)),
    ],
)
def test_the_host_says_who_sends_the_bill(url, model, provider, expected, traces):
    assert billed(chat(model), url=url) == expected
    assert traces.one("model_call")["gen_ai.provider.name"] == provider


def test_an_open_weight_model_has_the_price_of_a_host_that_the_list_knows(traces):
    model, usage = "openai/gpt-oss-120b", genai_prices.Usage(input_tokens=1000, output_tokens=100)
    listed = genai_prices.calc_price(usage, model, provider_id="groq").total_price
    assert billed(chat(model), url="https://api.groq.com/openai/v1") == (pytest.approx(float(listed)), True)


def test_a_header_names_the_model_behind_a_deployment(traces):
    assert billed(response("gpt-4o"), headers={"x-ms-served-model": "gpt-4o-mini-2024-07-18"}) == (0.00021, True)
    assert traces.one("model_call")["gen_ai.response.model"] == "gpt-4o-mini-2024-07-18"


@pytest.mark.integration
@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("global.anthropic.claude-sonnet-4-5-20250929-v1:0", (0.0045, True)),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", (0.00495, True)),
        ("arn:aws:bedrock:us-east-1:1:application-inference-profile/a1", (0.00495, False)),
    ],
)
def test_on_bedrock_the_inference_profile_sets_the_price(profile, expected, traces):
    pytest.importorskip("boto3")
    keys = {"aws_access_key": "unused", "aws_secret_key": "unused", "aws_region": "us-east-1"}
    assert billed(message("claude-sonnet-4-5-20250929"), profile, kind="AnthropicBedrock", **keys) == expected


@pytest.mark.parametrize(("host", "expected"), [("aiplatform", 0.0045), ("us-east5-aiplatform", 0.00495)])
def test_on_vertex_a_regional_endpoint_costs_a_tenth_more(host, expected, traces):
    assert billed(message(SONNET), url=f"https://{host}.googleapis.com") == (expected, True)


def test_an_own_price_keeps_the_lists_fees_and_can_supply_a_missing_rate(traces):
    own = {"input_mtok": 1, "output_mtok": 1}
    traces.instrument(prices={SONNET: own, "gpt-6.2-sol": own | {"cache_write_12h_mtok": 4}, "house": own})
    searched = {"server_tool_use": {"web_search_requests": 10}, "inference_geo": "us"}
    assert billed(message(SONNET, searched)) == (0.1011, True)
    assert billed(message("house", searched)) == (0.0011, False)
    assert billed(response("gpt-6.2-sol", usage={"input_tokens_details": LONG_WRITE})) == (0.0041, True)


def test_a_list_that_cannot_be_read_is_said_once_and_own_prices_still_hold(
    traces, monkeypatch, caplog, swallowed_faults
):
    monkeypatch.delattr("genai_prices.data_snapshot.get_snapshot")
    traces.instrument(prices={"house": {"input_mtok": 1, "output_mtok": 1}})
    assert [billed(chat(model)) for model in ("gpt-4o", "house")] == [(None, False), (0.0011, True)]
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "cannot read the price list" in warning
    assert swallowed_faults.pop("read the price list")
