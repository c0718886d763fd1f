"""LangChain's models whose clients we know only through a transport."""

import time

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from scripted_provider import Reply, agent_script
from sending import AWS, NOVA, Wire, bedrock, streamed_or_not

import spanledger
from spanledger import Budget, BudgetExhausted

CHAT = Wire()


def search(query: str) -> str:
    """Searches."""
    return "found"


def gemini(provider, max_retries=1):
    kind = pytest.importorskip("langchain_google_genai").ChatGoogleGenerativeAI
    return kind(model="gemini-2.5-flash", api_key="unused", base_url=provider.url, max_retries=max_retries)


def converse(provider):
    kind = pytest.importorskip("langchain_aws").ChatBedrockConverse
    return kind(model=NOVA, client=bedrock(provider), disable_streaming=False, **AWS)


def posting(*urls, usage=None):
    """A model of the app's own, which makes these requests for one answer."""
    requests = pytest.importorskip("requests")

    class Own(BaseChatModel):
        _llm_type = "own"

        def _generate(self, messages, stop=None, run_manager=None, **kwargs):
            for url in urls:
                requests.post(url, json=CHAT.body())
            return ChatResult(generations=[ChatGeneration(message=AIMessage("Here.", usage_metadata=usage))])

    return Own()


@pytest.mark.integration
@pytest.mark.parametrize("model", [gemini, converse])
@streamed_or_not
def test_an_agent_has_one_span_for_each_reply_and_its_tools_in_their_rounds(model, stream, provider, traces):
    provider.script = agent_script(rounds=2, fan=2)
    agent = create_agent(model(provider), [search], name="helper")
    list(agent.stream({"messages": "Hello"}, stream_mode="messages" if stream else "values"))
    call, round_ = f"  {traces.of('model_call')[0].name}", ["  tool_round", *["    execute_tool search"] * 2]
    assert traces.outline() == ["invoke_agent helper", call, *round_, call, *round_, call]
    assert [asked.streams for asked in provider.requests] == [stream] * 3
    traces.check_bill(provider)


@pytest.mark.integration
def test_a_streamed_loop_is_known_by_the_ids_that_langchain_makes_up(provider, traces):
    provider.script, messages = agent_script(), [("user", "Hello")]
    model = gemini(provider).bind_tools([search])
    for _ in range(2):
        first, *rest = model.stream(messages)
        reply = sum(rest, first)
        messages += [reply, *({"role": "tool", "tool_call_id": c["id"], "content": "found"} for c in reply.tool_calls)]
    turn = traces.one("turn")
    assert (turn["outcome"], turn["total.model_calls"], turn["total.tool_calls"]) == ("completed", 2, 1)


@pytest.mark.integration
def test_the_clients_retries_are_attempts_and_the_last_decides(provider, traces, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    provider.play(Reply(status=503), Reply(truncated=True))
    gemini(provider, max_retries=2).invoke("Hello")
    assert traces.outline() == ["chat gemini-2.5-flash [output_truncated]", "  attempt [failed]"]
    traces.check_bill(provider)


def test_each_billed_request_of_one_call_is_a_span_and_the_last_decides(provider, traces):
    provider.play(Reply(truncated=True))
    with spanledger.turn() as turn:
        posting(*[provider.url + CHAT.route] * 2).invoke("Hello")
    assert (turn.report.completed, turn.report.usage.model_calls, turn.report.usage.exact) == (True, 2, True)
    traces.check_bill(provider)


def test_a_budget_can_refuse_the_second_request_of_one_call(provider, traces):
    with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(model_calls=1, action="stop")):
        posting(*[provider.url + CHAT.route] * 2).invoke("Hello")
    assert len(provider.requests) == 1
    traces.check_bill(provider)


@pytest.mark.parametrize(("path", "reply"), [("/v1/audio/speech", Reply(body=b"")), (CHAT.route, Reply(status=503))])
def test_langchains_usage_stands_where_the_wire_gave_none(path, reply, provider, traces):
    provider.play(reply)
    posting(provider.url + path, usage={"input_tokens": 70, "output_tokens": 7, "total_tokens": 77}).invoke("Hello")
    span = traces.one("model_call")
    assert (span.tokens, span["outcome"]) == ((70, 7), "completed")
