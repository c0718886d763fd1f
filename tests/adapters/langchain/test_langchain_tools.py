import pytest
from langchain.agents.middleware import after_model, wrap_tool_call
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException, tool
from langchain_drivers import each_driver, main_drivers, sync_and_async
from langchain_models import gpt, mini
from langchain_parts import agent, as_tool, ask, counts, each_loop, ending, raising, span_id, stock, tool_graph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from scripted_provider import Reply

import spanledger

QUERY = {"query": "a private argument"}


@each_driver
def test_a_tool_on_its_own_is_one_span_that_is_current_in_it(traces, drive):
    seen = []
    drive(as_tool("search", lambda: seen.append(span_id())), QUERY)
    (call,) = traces.spans
    assert (call.name, seen) == ("execute_tool search", [call.raw.context.span_id])


@main_drivers
def test_a_tool_that_raises_fails_the_turn_with_its_facts(provider, traces, drive):
    provider.play(Reply(tools=["charge"]))
    error = ConnectionError("a private message")

    def charge():
        spanledger.add_receipt("charge_1")
        spanledger.set_effects("confirmed")
        raise error

    with pytest.raises(ConnectionError) as caught:
        drive(agent(gpt(), [as_tool("charge", charge)]), ask())
    assert caught.value is error
    for kind in ("tool_call", "tool_round", "turn"):
        span = traces.one(kind)
        assert ending(span) == ("failed", "ConnectionError")
        assert (span.facts.category, span.facts.receipts) == ("connection", ("charge_1",))
        assert span.facts.effects == "confirmed"
    assert spanledger.report_of(error).failure == traces.one("turn").facts
    traces.check_bill(provider)


def test_a_providers_failure_keeps_its_facts_through_nested_agents_and_tools(provider, traces):
    provider.play(Reply(tools=["search"]), Reply(status=429))
    inner = agent(mini(), name="reader")
    with pytest.raises(Exception, match="429"):
        agent(gpt(), [as_tool("search", lambda: inner.invoke(ask()))]).invoke(ask())
    failed = [span for span in traces.spans if span.is_error]
    assert [span["kind"] for span in failed] == ["turn", "tool_round", "tool_call", "turn", "model_call"]
    assert {(span.facts.category, span.facts.receipts) for span in failed} == {("rate_limit", ("request-2",))}


def answer_with_error():
    return ToolMessage("no", tool_call_id="call-1-0", status="error")


@each_loop
@sync_and_async
@pytest.mark.parametrize(
    ("body", "error_type"),
    [
        (raising(ToolException("index offline")), "langchain_core.tools.base.ToolException"),
        (answer_with_error, "tool_error"),
        (lambda: Command(update={"messages": [answer_with_error()]}), "tool_error"),
        (lambda: {"error": "index offline"}, "tool_error"),
    ],
)
def test_an_error_returned_as_a_value_fails_the_tool_alone(provider, traces, build, drive, body, error_type):
    provider.play(Reply(tools=["search"]))
    drive(build(gpt(), [as_tool("search", body, handle_tool_error=True)]), ask())
    call = traces.one("tool_call")
    assert (ending(call), call.facts.category, call.facts.effects) == (("failed", error_type), "tool", "possible")
    assert traces.one("turn")["outcome"] == "completed"


@sync_and_async
def test_a_tools_error_that_is_the_agents_answer_fails_the_turn(provider, traces, drive):
    provider.play(Reply(tools=["search"]))
    search = as_tool("search", raising(ToolException("offline")), handle_tool_error=True, return_direct=True)
    assert drive(agent(gpt(), [search]), ask())["messages"][-1].text == "offline"
    assert (traces.one("turn")["outcome"], traces.one("turn").facts.category) == ("failed", "tool")


@sync_and_async
def test_a_handled_error_fails_a_tool_that_has_no_call_id(traces, drive):
    assert drive(as_tool("search", raising(ToolException("offline")), handle_tool_error=True), QUERY) == "offline"
    assert traces.one("tool_call")["outcome"] == "failed"


@sync_and_async
def test_an_error_that_the_node_handles_keeps_its_type(provider, traces, drive):
    provider.play(Reply(tools=["search"]))
    tools = [as_tool("search", raising(KeyError("private")))]
    drive(tool_graph(gpt(), tools, ToolNode(tools, handle_tool_errors=True)), ask())
    assert ending(traces.one("tool_call")) == ("failed", "KeyError")
    assert traces.one("turn")["outcome"] == "completed"


def test_an_error_that_middleware_words_as_a_result_is_still_a_failure(provider, traces):
    provider.play(Reply(tools=["search"]))

    @wrap_tool_call
    def soften(request, handler):
        try:
            return handler(request)
        except KeyError:
            return ToolMessage("Try again.", tool_call_id=request.tool_call["id"])

    agent(gpt(), [as_tool("search", raising(KeyError("private")))], soften).invoke(ask())
    assert ending(traces.one("tool_call")) == ("failed", "KeyError")


@each_loop
@sync_and_async
@pytest.mark.parametrize(
    ("call", "error_type"), [(("search", {"wrong": 1}), "ValidationError"), (("imagined", QUERY), "unknown_tool")]
)
def test_a_call_that_reaches_no_tool_fails_with_no_effects(provider, traces, build, drive, call, error_type):
    provider.play(Reply(tools=[call]))
    drive(build(), ask())
    span = traces.named(f"execute_tool {call[0]}")
    assert (span["outcome"], span["error.type"].rpartition(".")[2]) == ("failed", error_type)
    assert (span.facts.effects, traces.one("turn")["outcome"]) == ("none", "completed")


def test_bad_arguments_to_an_inner_tool_do_not_clear_the_outer_tools_effects(traces):
    with pytest.raises(ValueError, match="query"):
        as_tool("outer", lambda: as_tool("inner").invoke({})).invoke(QUERY)
    assert [call.facts.effects for call in traces.of("tool_call")] == ["possible", "none"]


@sync_and_async
@pytest.mark.parametrize(("failures", "outcome"), [(2, "completed"), (3, "failed")])
def test_a_retried_tool_is_one_call_that_ends_as_its_last_try(provider, traces, drive, failures, outcome):
    provider.play(Reply(tools=["search"]))
    divisors = iter([0] * failures + [1])
    retry = stock("ToolRetryMiddleware", max_retries=2, initial_delay=0)
    drive(agent(gpt(), [as_tool("search", lambda: str(1 / next(divisors)))], retry), ask())
    call = traces.one("tool_call")
    assert (call["outcome"], counts(traces.one("turn"))) == (outcome, (2, 1, 1))
    if outcome == "failed":
        assert (call["error.type"], call.facts.retry.attempts) == ("ZeroDivisionError", 3)


def test_a_tool_that_is_also_marked_for_spanledger_is_one_span(provider, traces):
    provider.play(Reply(tools=["search"]))

    @tool
    @spanledger.tool
    def search(query: str):
        """Search."""
        return "found"

    agent(gpt(), [search]).invoke(ask())
    assert traces.one("tool_call")["gen_ai.tool.call.id"] == "call-1-0"


def test_a_tool_that_uses_another_holds_its_span(provider, traces):
    provider.play(Reply(tools=["search"]))
    agent(gpt(), [as_tool("search", lambda: as_tool("fetch").invoke(QUERY))]).invoke(ask())
    assert traces.named("execute_tool fetch").parent.name == "execute_tool search"
    assert counts(traces.one("turn")) == (2, 1, 2)


def test_a_turn_that_fails_later_still_shows_what_its_tools_did(provider, traces):
    provider.play(Reply(tools=["charge"]), Reply(status=500))
    with pytest.raises(Exception, match="500"):
        agent(gpt(), [as_tool("charge", lambda: spanledger.set_effects("confirmed"))]).invoke(ask())
    assert (traces.one("turn").facts.effects, traces.of("model_call")[1].facts.effects) == ("confirmed", "none")


def test_a_tool_that_middleware_runs_for_itself_is_in_no_round(provider, traces):
    provider.play(Reply(tools=["search"]))
    recall = after_model(lambda state, runtime: as_tool("search").invoke(QUERY) and None)
    agent(gpt(), None, recall).invoke(ask())
    placed = [(call.parent["kind"], call.get("gen_ai.tool.call.id")) for call in traces.of("tool_call")]
    assert placed == [("turn", None), ("tool_round", "call-1-0"), ("turn", None)]
    assert counts(traces.one("turn")) == (2, 1, 3)


def test_a_result_is_not_read(traces):
    class Download:
        content = property(lambda self: pytest.fail("the body was read"))

    assert isinstance(as_tool("fetch", Download).invoke(QUERY), Download)


def test_calls_of_one_reply_that_share_an_id_are_each_one_span(provider, traces):
    provider.play(Reply(tools=["search", "fetch", "fetch"], call_ids=["same"] * 3))
    tool_graph().invoke(ask())
    placed = sorted((call["path"][-1], call["gen_ai.tool.name"]) for call in traces.of("tool_call"))
    assert placed == [("1", "search"), ("2", "fetch"), ("3", "fetch")]
