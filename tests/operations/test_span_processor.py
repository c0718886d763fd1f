"""The app's own spans, and those of other instrumentors."""

from importlib.metadata import distributions

import pytest
from calling import Messages
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from packaging.version import Version
from scripted_provider import Reply

import spanledger

ANTHROPIC_TRACES_ITSELF = any(Version(found.version) >= Version("1.14") for found in distributions(name="anthropic"))
BEDROCK = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "aws.bedrock",
    "gen_ai.request.model": "claude-haiku-4-5",
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.output_tokens": 100,
}


def third_party_call(traces, scope="bedrock.instrumentor"):
    return traces.tracer_provider.get_tracer(scope).start_as_current_span("foreign", attributes=BEDROCK)


def test_the_apps_spans_keep_their_spend_when_they_fail(api, provider, traces):
    def job():
        with traces.tracer.start_as_current_span("job"), spanledger.turn(budget=spanledger.Budget(model_calls=1)):
            with traces.tracer.start_as_current_span("idle"):
                pass
            with traces.tracer.start_as_current_span("step"):
                api.create()
            api.create()
            raise KeyError

    with pytest.raises(KeyError):
        job()
    assert [traces.named(name).get("total.model_calls") for name in ("job", "step", "idle")] == [2, 1, None]
    assert [traces.named(name)["budget.exhausted"] for name in ("job", "step")] == [True, False]
    traces.check_bill(provider)


def test_a_span_that_ends_with_a_call_in_flight_is_not_exact(api, traces):
    with traces.tracer.start_as_current_span("request"):
        stream = api.create(stream=True)
    list(stream)
    assert traces.named("request")["total.exact"] is False


def test_a_second_processor_changes_nothing(api, provider, traces):
    traces.tracer_provider.add_span_processor(spanledger.BudgetSpanProcessor())
    with traces.tracer.start_as_current_span("job"), third_party_call(traces):
        pass
    assert traces.named("job").tokens == (1000, 100)


def test_a_provider_that_is_set_later_is_used(api, provider, monkeypatch):
    spanledger.instrument()
    api.create()
    late, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    late.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", late)
    with trace.get_tracer("app").start_as_current_span("job"):
        api.create()
    call, job = exporter.get_finished_spans()
    assert (call.name, job.attributes["spanledger.total.model_calls"]) == ("chat gpt-4o", 1)


def test_another_instrumentors_call_is_charged_to_the_turn_and_its_budget(api, provider, traces):
    budget = spanledger.Budget(tokens=500, action="stop")
    with spanledger.turn(budget=budget) as turn:
        with third_party_call(traces):
            pass
        with pytest.raises(spanledger.BudgetExhausted):
            api.create()
    assert (turn.report.usage.input_tokens, turn.report.usage.cost_usd) == (1000, 0.0015)
    assert provider.requests == []


def test_two_layers_of_other_instrumentors_are_charged_once(traces):
    with spanledger.turn() as turn, third_party_call(traces, "framework"), third_party_call(traces):
        pass
    assert turn.report.usage.model_calls == 1


def test_a_span_around_our_own_call_is_not_charged_and_is_warned_of_once(api, provider, traces, caplog):
    provider.script = lambda asked: Reply(input=7)
    with spanledger.turn() as turn:
        for _ in range(2):
            with third_party_call(traces):
                api.create()
    assert (turn.report.usage.model_calls, turn.report.usage.input_tokens) == (2, 14)
    assert caplog.text.count("back ends will see each call twice") == 1


def test_an_exporter_that_is_added_after_our_processor_is_still_flushed(traces):
    exporter = InMemorySpanExporter()
    traces.tracer_provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    traces.tracer.start_span("request").end()
    assert traces.tracer_provider.force_flush()
    assert [span.name for span in exporter.get_finished_spans()] == ["request"]
    traces.tracer_provider.shutdown()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("propagation", ["true", "false"])
@pytest.mark.skipif(not ANTHROPIC_TRACES_ITSELF, reason="this release of the client has no span of its own")
def test_anthropics_own_span_is_replaced_and_its_traceparent_kept(stream, propagation, provider, traces, monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", traces.tracer_provider)
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY_PROPAGATION", propagation)
    api = Messages()
    list(api.create(stream=stream))
    (span,) = traces.spans
    spanledger.uninstrument()
    list(api.create(stream=stream))

    ours, its_own = (asked.headers.get("traceparent") for asked in provider.requests)
    if propagation == "true":
        assert its_own is not None
        assert ours.startswith(f"00-{span.raw.context.trace_id:032x}-{span.raw.context.span_id:016x}-")
    else:
        assert (ours, its_own) == (None, None)


@pytest.mark.parametrize("scope", ["shop.anthropic_on_bedrock", "opentelemetry.instrumentation.langchain"])
@pytest.mark.parametrize("number", [int, float, str])
def test_another_instrumentors_call_counts_whatever_its_name_or_type_of_number(scope, number, api, traces):
    counts = {name: number(value) for name, value in BEDROCK.items() if "usage" in name}
    with spanledger.turn() as turn:
        api.create()
        traces.tracer_provider.get_tracer(scope).start_span("chat", attributes=BEDROCK | counts).end()
    usage = turn.report.by_model["claude-haiku-4-5"]
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (1000, 100, 0.0015)


@pytest.mark.parametrize("missing", ["input", "output", "usage"])
def test_another_instrumentors_call_with_a_count_missing_is_not_exact(missing, traces):
    with spanledger.turn() as turn:
        traces.tracer.start_span("chat", attributes={k: v for k, v in BEDROCK.items() if missing not in k}).end()
    assert (turn.report.usage.model_calls, turn.report.usage.exact) == (1, False)


@pytest.mark.parametrize(
    ("facts", "calls"),
    [
        ({}, 1),
        ({"gen_ai.response.id": "reply-1", "gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 5}, 1),
        ({"gen_ai.response.id": "another"}, 2),
        ({"gen_ai.request.model": "claude-sonnet-4-5"}, 2),
        ({"gen_ai.usage.input_tokens": 5, "gen_ai.usage.output_tokens": 5}, 2),
    ],
)
def test_a_span_beside_our_call_is_a_second_record_only_if_it_says_the_same(facts, calls, api, provider, traces):
    provider.play(Reply(input=1000, output=100))
    with spanledger.turn() as turn:
        beside = traces.tracer.start_span("chat", attributes=BEDROCK | {"gen_ai.request.model": "gpt-4o"} | facts)
        api.create()
        beside.end()
    assert turn.report.usage.model_calls == calls


def test_only_the_totals_that_change_are_written_again(api, provider, traces, monkeypatch):
    provider.play(Reply(input=10, output=1), Reply(input=20, output=2))
    with traces.tracer.start_as_current_span("job") as job:
        api.create()
        written, write = set(), job.set_attributes
        monkeypatch.setattr(job, "set_attributes", lambda changes: (written.update(changes), write(changes)))
        api.create()
    assert "spanledger.total.tool_calls" not in written
    assert "spanledger.total.input_tokens" in written
    job = traces.named("job")
    assert (job.tokens, job["total.tool_calls"], job["total.exact"]) == ((30, 3), 0, True)
