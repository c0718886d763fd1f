"""Each of our steps is broken in turn. The app is not affected, and the fault is counted and logged once."""

import contextlib

import pytest
from calling import Chat, Messages, done, drained, each_api
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from scripted_provider import Reply

import spanledger
from spanledger._operations import state

STEPS = {
    "read a request": "spanledger._adapters.formats.base.text",
    "read usage": "spanledger._adapters.formats.body.Body._find_framing",
    "price": "spanledger._core.prices.Prices.price",
    "estimate": "spanledger._core.prompts.measure",
    "find budgets": "spanledger._budgets.resolve.add",
    "open the store": "spanledger._budgets.memory_store.MemoryStore.counter",
    "reserve": "spanledger._budgets.memory_store.MemoryStore.reserve",
    "settle": "spanledger._budgets.memory_store.MemoryStore.publish",
    "infer a loop": "spanledger._grouping.inferred._after_call",
    "record an attempt": "spanledger._operations.progress.Progress.attempt_started",
    "describe a call": "spanledger._otel.attributes.of_call",
    "total": "spanledger._otel.attributes.of_totals",
    "start a span": "opentelemetry.sdk.trace.Tracer.start_span",
    "end a span": "opentelemetry.sdk.trace.Span.set_attributes",
    "record a metric": "spanledger._otel.metrics.Metrics._add_label",
}


def broken(*args, **kwargs):
    raise ZeroDivisionError("a private prompt")


async def use(api, provider):
    """An answer, a stream, and two exceptions of the app's own."""
    provider.play(Reply("first"), Reply("second"), Reply(status=400))
    with spanledger.turn():
        assert "first" in (await done(api.create())).to_json()
        assert "second" in str(await drained(await done(api.create(stream=True))))
        with pytest.raises(api.module.BadRequestError):
            await done(api.create())
    with pytest.raises(KeyError), spanledger.turn():
        spanledger.tool(name="search")({}.__getitem__)("key")


@each_api(Chat, Messages)
@pytest.mark.parametrize("step", STEPS)
async def test_a_broken_step_costs_the_app_nothing(step, api, provider, traces, swallowed_faults, monkeypatch, caplog):
    traces.instrument(budgets=[spanledger.Budget(tokens=10**6, per="all", action="stop")])
    with monkeypatch.context() as patch:
        patch.setattr(STEPS[step], broken)
        await use(api, provider)

    counted = {labels["spanledger.step"] for labels, _ in traces.points("spanledger.faults")}
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert counted
    assert sorted(warning.split("could not ")[1].split(" (")[0] for warning in warnings) == sorted(counted)
    assert "private" not in str(warnings)
    swallowed_faults.clear()


OUTCOME_STEPS = {
    "decide a call": "spanledger._operations.model_call.ModelCall._decide",
    "decide a turn": "spanledger._operations.turn.Turn._decide",
    "read a finish reason": "spanledger._core.finish_reasons.ending_of",
    "observe a response": "spanledger._adapters.stainless.request.SdkRequest.receive",
    "end a handle": "spanledger._adapters.stainless.request.SdkRequest.end",
    "make an entry": "spanledger._operations.model_call.ModelCall._make_entry",
    "add to the totals": "spanledger._operations.model_call.ModelCall._record",
    "sum the spend": "spanledger._core.metering.spent",
}


@pytest.mark.parametrize("step", STEPS | OUTCOME_STEPS)
def test_after_a_fault_nothing_is_completed_or_exact_by_accident_or_left_reserved(
    step, api, provider, traces, swallowed_faults, monkeypatch
):
    budget = spanledger.Budget(name="all", tokens=10**6, per="all", action="stop")
    traces.instrument(budgets=[budget])
    provider.play(Reply(truncated=True))
    with monkeypatch.context() as patch:
        patch.setattr((STEPS | OUTCOME_STEPS)[step], broken)
        with spanledger.turn() as cut_short:
            api.create(max_tokens=500)
        with contextlib.suppress(KeyError), spanledger.turn() as raised:
            api.create(max_tokens=500)
            raise KeyError

    assert (cut_short.report.outcome, raised.report.outcome) == ("incomplete", "failed")
    for turn, billed in zip((cut_short, raised), provider.bill, strict=True):
        assert not turn.report.usage.exact or turn.report.usage.input_tokens == billed.input
    counter = state.current().store.counter(budget, None)
    assert not any(counter.reserved)
    if step not in ("read a request", "find budgets", "open the store", "reserve"):  # These reserve nothing.
        assert counter.used.tokens > 0
    assert swallowed_faults
    swallowed_faults.clear()


def test_a_fault_that_cannot_hide_an_outcome_flags_the_totals_and_raises_no_alarm(
    api, traces, swallowed_faults, monkeypatch
):
    monkeypatch.setattr(STEPS["price"], broken)
    with spanledger.turn():
        api.create()
    turn = traces.one("turn")
    assert (turn["outcome"], turn["total.exact"], turn["total.faulted"]) == ("completed", False, True)
    swallowed_faults.clear()


class BrokenAtStart(SpanProcessor):
    on_start = broken


class BrokenAtEnd(SpanProcessor):
    on_end = broken


class BrokenExporter(SpanExporter):
    export = broken


@pytest.mark.parametrize("processor", [BrokenAtStart(), BrokenAtEnd(), SimpleSpanProcessor(BrokenExporter())])
async def test_a_broken_processor_or_exporter_costs_the_app_nothing(
    processor, api, provider, traces, swallowed_faults, caplog
):
    """Depending on its release, the SDK logs the fault itself or lets it reach us."""
    traces.tracer_provider.add_span_processor(processor)
    with spanledger.turn() as turn:
        await use(api, provider)
    assert turn.report.usage.input_tokens == sum(reply.input for reply in provider.bill)
    assert "ZeroDivisionError" in caplog.text
    swallowed_faults.clear()


def test_a_call_whose_usage_cannot_be_read_is_not_free(api, traces, swallowed_faults, monkeypatch):
    monkeypatch.setattr(STEPS["read usage"], broken)
    api.create()
    assert traces.one("model_call")["usage.source"] == "estimated"
    assert swallowed_faults.pop("read usage")
