import asyncio

import openai
import pytest
from langchain_core.output_parsers import JsonOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_drivers import abatch, ainvoke, batch, each_driver, each_quitter, invoke, main_drivers, over
from langchain_models import gpt, mini, seen_or_not
from langchain_parts import QUESTION, agent, ask, ending, line
from scripted_provider import Reply

import spanledger

GIVEN = {"question": QUESTION}


def answering(model):
    return ChatPromptTemplate([("user", "{question}")]) | model | StrOutputParser()


@each_driver
def test_a_chain_of_chains_is_one_turn_with_only_its_calls(provider, traces, drive):
    drive(RunnablePassthrough.assign(question=answering(gpt())) | answering(mini()), GIVEN, {"run_name": "twice"})
    assert traces.outline() == ["invoke_workflow twice", "  chat gpt-4o", "  chat gpt-4o-mini"]
    traces.check_bill(provider)


@each_driver
def test_parallel_branches_share_one_turn(provider, traces, drive):
    drive(RunnableParallel(large=answering(gpt()), small=answering(mini())), GIVEN)
    assert sorted(call.name for call in traces.one("turn").children) == ["chat gpt-4o", "chat gpt-4o-mini"]
    traces.check_bill(provider)


@seen_or_not
@over(invoke, ainvoke, batch, abatch)
def test_with_retry_is_one_turn_with_a_call_for_each_try(provider, traces, make, drive):
    provider.play(Reply(status=500))
    drive(make(provider).with_retry(wait_exponential_jitter=False), QUESTION)
    assert [span["outcome"] for span in traces.spans] == ["completed", "failed", "completed"]
    traces.check_bill(provider)


@each_driver
def test_with_fallbacks_is_one_turn_with_both_models(provider, traces, drive):
    provider.play(Reply(status=500))
    drive(gpt().with_fallbacks([mini()]), QUESTION)
    expected = ["invoke_workflow RunnableWithFallbacks", "  chat gpt-4o [failed]", "  chat gpt-4o-mini"]
    assert traces.outline() == expected
    traces.check_bill(provider)


@main_drivers
def test_when_every_fallback_fails_the_app_gets_the_first_error(provider, traces, drive):
    provider.play(Reply(status=429), Reply(status=500))
    with pytest.raises(openai.RateLimitError):
        drive(gpt().with_fallbacks([mini()]), QUESTION)
    assert (traces.one("turn")["outcome"], traces.one("turn").facts.category) == ("failed", "rate_limit")


@over(invoke, ainvoke, batch)
def test_a_parser_that_fails_keeps_the_tokens(provider, traces, drive):
    with pytest.raises(ValueError, match="json"):
        drive(gpt() | JsonOutputParser(), QUESTION)
    assert (traces.one("turn").facts.category, traces.one("model_call")["outcome"]) == ("output", "completed")
    traces.check_bill(provider)


@each_quitter
def test_a_chain_that_the_app_stops_reading_is_cancelled_and_counts_its_call(provider, traces, drive):
    drive(answering(gpt()), GIVEN, after=2)
    turn, call = traces.one("turn"), traces.one("model_call")
    assert (turn["outcome"], turn["total.model_calls"]) == ("cancelled", 1)
    assert turn["total.input_tokens"] + turn["total.estimated_tokens"] > 0
    traces.check_bill(provider, estimated=call["usage.source"] == "estimated")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_batch_that_returns_a_failure_among_its_results_failed(provider, traces, is_async):
    chain = answering(gpt()) | RunnableLambda(lambda said: {"fine": 1}[said])
    provider.script = lambda asked: Reply(asked.question)
    given = [{"question": "wrong"}, {"question": "fine"}]
    run = chain.abatch if is_async else chain.batch
    results = run(given, return_exceptions=True)
    assert (asyncio.run(results) if is_async else results)[1] == 1
    assert ending(traces.one("turn")) == ("failed", "KeyError")
    traces.check_bill(provider)


def test_each_input_of_a_batch_keeps_its_own_tenant_and_conversation(provider, traces):
    traces.instrument(budgets=[spanledger.Budget(per="tenant", model_calls=1, action="stop")])
    configs = [{"metadata": {"tenant": name, "session_id": name}} for name in ("a", "b")]
    answering(gpt()).batch([GIVEN, GIVEN], configs)
    assert sorted(call["gen_ai.conversation.id"] for call in traces.of("model_call")) == ["a", "b"]
    assert traces.one("turn").get("gen_ai.conversation.id") is None


def test_a_chain_in_a_node_or_a_turn_is_plumbing(provider, traces):
    with spanledger.turn("support"):
        answering(gpt()).invoke(GIVEN)
        line(think=lambda state: answering(mini()).invoke(GIVEN) and None).invoke(ask())
    assert traces.outline() == [
        "invoke_agent support",
        "  chat gpt-4o",
        "  invoke_workflow flow",
        "    step think",
        "      chat gpt-4o-mini",
    ]


@main_drivers
def test_an_agent_in_a_chain_is_a_turn_that_decides_the_chains(provider, traces, drive):
    provider.play(Reply(truncated=True))
    drive(RunnableLambda(ask) | agent(), QUESTION)
    assert [ending(turn) for turn in traces.of("turn")] == [("incomplete", "output_truncated")] * 2


@main_drivers
@pytest.mark.filterwarnings("ignore")  # The history classes are deprecated.
def test_a_chain_with_history_has_its_session_as_the_conversation(provider, traces, drive):
    from langchain_core.chat_history import InMemoryChatMessageHistory
    from langchain_core.runnables.history import RunnableWithMessageHistory

    chat = RunnableWithMessageHistory(gpt(), lambda session_id: InMemoryChatMessageHistory())
    drive(chat, QUESTION, {"configurable": {"session_id": "s-1"}})
    assert [(span["kind"], span["gen_ai.conversation.id"]) for span in traces.spans] == [
        ("turn", "s-1"),
        ("model_call", "s-1"),
    ]


def test_a_turn_is_named_without_its_classes_type_arguments(provider, traces):
    RunnablePassthrough.assign(answer=answering(gpt())).invoke(GIVEN)
    assert traces.one("turn").name == "invoke_workflow RunnableParallel"
