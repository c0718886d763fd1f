"""What spans say for the sake of reports: who pays, and which tool calls were repeats."""

import enum

import pytest
from calling import MESSAGES, done, each_api
from opentelemetry import baggage, context
from scripted_provider import Reply

import spanledger
from spanledger._config.loading import load
from spanledger._core import repeats

ASKED = [
    [("search", {"query": "secret", "page": 1}), ("clock", {})],
    [("search", {"page": 1, "query": "secret"}), ("search", {"query": "secret", "page": 2})],
    [("search", {"query": "secret", "page": 1}), ("clock", {})],
]
REPEATS = [None, None, 1, None, 2, 1]


def script(asked):
    return Reply(tools=ASKED[asked.rounds]) if asked.rounds < len(ASKED) else Reply()


def counts(traces):
    return [span.get("tool.repeats") for span in sorted(traces.of("tool_call"), key=lambda span: span["path"])]


def agent(**options):
    agents, models = pytest.importorskip("langchain.agents"), pytest.importorskip("langchain_openai")

    def search(query: str, page: int) -> str:
        """Searches."""
        return "nothing"

    def clock() -> str:
        """Tells the time."""
        return "noon"

    return agents.create_agent(models.ChatOpenAI(model="gpt-4o", **options), [search, clock])


@each_api()
async def test_a_loop_counts_its_identical_tool_calls_and_exports_no_argument(api, provider, traces):
    provider.script = script
    for _ in range(2):  # A new turn begins again from nothing.
        traces.clear()
        messages = [*MESSAGES]
        while asked := api.requests(await done(api.create(messages, ["search", "clock"]))):
            messages += api.answers(asked)
        assert counts(traces) == REPEATS
        assert "secret" not in str(traces.spans)


@pytest.mark.parametrize("streaming", [False, True])
def test_an_agent_counts_them_too(provider, traces, streaming):
    provider.script = script
    agent(streaming=streaming).invoke({"messages": "Hello"})
    assert counts(traces) == REPEATS


def test_the_table_of_calls_is_bounded_and_unknown_arguments_are_not_alike(monkeypatch):
    monkeypatch.setattr(repeats, "MAX_DISTINCT", 2)
    count = repeats.Repeats().count
    assert [count("tool", text) for text in ("a", "b", "a", "c", "a", "b")] == [0, 0, 1, 0, 2, 0]
    assert [count("tool", unknown) for unknown in (None, None, object(), object())] == [0] * 4


def test_named_metadata_goes_on_calls_and_turns_and_no_other_does(provider, traces):
    provider.script = script
    traces.instrument(span_attributes=["tenant.id", "plan", "absent"])
    metadata = {"tenant.id": "acme", "plan": enum.Enum("Plan", {"FREE": "free"}).FREE, "email": "private"}
    agent().invoke({"messages": "Hello"}, {"metadata": metadata})
    assert {(span["tenant.id"], span["plan"]) for span in (*traces.of("model_call"), traces.one("turn"))} == {
        ("acme", "free")
    }
    assert not [span for span in traces.spans if span.get("email") or span.get("absent")]


def test_a_call_has_its_tenant_while_the_spans_above_it_are_still_open(api, traces):
    traces.instrument(span_attributes=["tenant.id", "baggage:team"])
    token = context.attach(baggage.set_baggage("team", "search"))
    request = traces.tracer.start_as_current_span("GET /", attributes={"tenant.id": "acme"})
    with request, spanledger.turn(attributes={"feature": "chat"}):
        api.create()
        spanledger.charge(1)
        assert [(s["tenant.id"], s["team"], s["feature"]) for s in traces.spans] == [("acme", "search", "chat")] * 2
    context.detach(token)


def test_the_setting_keeps_case_and_refuses_our_own_names():
    assert load({"SPANLEDGER_SPAN_ATTRIBUTES": " tenantId, plan\r\n"})[0].span_attributes == ("tenantId", "plan")
    (problem,) = load({}, span_attributes=["gen_ai.usage.input_tokens"])[1]
    assert "would pass for a fact about the call" in problem
