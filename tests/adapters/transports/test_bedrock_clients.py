"""boto3 and aiobotocore."""

import json
import time

import pytest
from calling import drained
from scripted_provider import Reply, agent_script
from sending import BEDROCK_CLAUDE, NOVA, ConverseWire, InvokeWire, asked_for, bedrock, bedrock_async, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted

pytestmark = pytest.mark.integration

CONVERSE, INVOKE = ConverseWire(), InvokeWire()
COUNTS = {"x-amzn-bedrock-input-token-count": "30", "x-amzn-bedrock-output-token-count": "5"}


def converse(client, stream=False, **options):
    return (client.converse_stream if stream else client.converse)(modelId=NOVA, **CONVERSE.body(**options))


def invoke(client, stream=False, model=BEDROCK_CLAUDE, body=None):
    method = client.invoke_model_with_response_stream if stream else client.invoke_model
    return method(modelId=model, body=json.dumps(body or INVOKE.body()))


@streamed_or_not
def test_boto3_is_counted_and_gives_its_own_objects(stream, provider, traces):
    client = bedrock(provider)
    said, body = converse(client, stream), invoke(client, stream)["body"]
    assert list(said["stream"]) if stream else said["output"]
    assert (type(body).__name__, bool(list(body))) == ("EventStream" if stream else "StreamingBody", True)
    assert [(span["outcome"], span["gen_ai.provider.name"], span.get("unpriced")) for span in traces.spans] == [
        ("completed", "aws.bedrock", None)
    ] * 2
    traces.check_bill(provider)


@streamed_or_not
async def test_aiobotocore_is_counted_once_though_it_passes_aiohttp(stream, provider, traces):
    async with bedrock_async(provider) as client:
        said = await converse(client, stream)
        assert await drained(said["stream"]) if stream else said["output"]
        body = (await invoke(client, stream))["body"]
        assert await drained(body) if stream else await body.read()
    assert [span["outcome"] for span in traces.spans] == ["completed"] * 2
    traces.check_bill(provider)


@streamed_or_not
def test_a_converse_loop_is_a_turn_that_a_budget_stops(stream, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    provider.script, rounds, client = agent_script(rounds=9), [], bedrock(provider, tries=3)

    def loop():
        while True:
            list(converse(client, stream, tools=["search"], rounds=rounds).get("stream", ()))
            rounds.append(asked_for(provider.bill[-1]))

    with pytest.raises(BudgetExhausted):
        loop()
    spanledger.uninstrument()
    turn = traces.one("turn")
    assert (len(provider.requests), turn["failure.reason"], turn["total.tool_calls"]) == (2, "budget_exhausted", 2)


def test_retries_are_attempts_of_one_call(provider, traces, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    provider.play(Reply(status=503), Reply(status=503))
    converse(bedrock(provider, tries=3))
    assert traces.outline() == [f"chat {NOVA}", "  attempt [failed]", "  attempt [failed]"]
    traces.check_bill(provider)


def test_an_error_and_a_wrong_parameter_cost_nothing(provider, traces):
    provider.play(Reply(status=429))
    client, errors = bedrock(provider), pytest.importorskip("botocore.exceptions")
    with pytest.raises(errors.ClientError):
        converse(client)
    with pytest.raises(errors.ParamValidationError):
        client.converse(modelId=NOVA, messages="Hello")
    assert [(span["usage.source"], span["outcome"]) for span in traces.spans] == [("none", "failed")] * 2
    assert traces.spans[0].facts.category == "rate_limit"


def test_invoke_model_is_counted_by_its_headers_though_its_body_is_never_read(provider, traces):
    provider.play(Reply(body={"generation": "Hello", "stop_reason": "stop"}, headers=COUNTS))
    with spanledger.turn() as turn:
        response = invoke(bedrock(provider), model="meta.llama3-8b-instruct-v1:0", body={"prompt": "Hi"})
    assert (turn.report.usage.input_tokens, turn.report.usage.output_tokens, traces.one("model_call").tokens) == (
        30,
        5,
        (30, 5),
    )
    assert json.load(response["body"])["generation"] == "Hello"


def test_an_image_model_and_an_agent_are_unmetered_and_other_calls_are_left_alone(provider, traces):
    provider.script = lambda asked: Reply(body={})
    invoke(bedrock(provider), model="amazon.nova-canvas-v1:0", body={"taskType": "TEXT_IMAGE"})
    bedrock(provider, "bedrock-agent-runtime").retrieve_and_generate(input={"text": "Hello"})
    bedrock(provider).list_async_invokes()
    bedrock(provider, "dynamodb").list_tables()
    assert [(span["usage.source"], span["url.template"]) for span in traces.spans] == [
        ("unmetered", "/InvokeModel"),
        ("unmetered", "/RetrieveAndGenerate"),
    ]


async def test_turned_off_it_is_not_traced_by_aiohttp_instead(provider, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_botocore")
    traces.instrument()
    converse(bedrock(provider))
    async with bedrock_async(provider) as client:
        await converse(client)
    assert (len(provider.bill), traces.spans) == (2, [])


@streamed_or_not
def test_anthropics_own_bedrock_client_is_counted_once(stream, provider, traces):
    pytest.importorskip("boto3")
    keys = {"aws_access_key": "unused", "aws_secret_key": "unused", "aws_region": "us-east-1"}
    client = pytest.importorskip("anthropic").AnthropicBedrock(base_url=provider.url, **keys)
    assert list(
        client.messages.create(model=BEDROCK_CLAUDE, max_tokens=9, messages=INVOKE.body()["messages"], stream=stream)
    )
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)
