"""Providers that offer no more than OpenTelemetry's API. tests/versions has the same beside real vendors' SDKs."""

import pytest
from cli_apps import CLIENT, app, named, of_kind, run, spans_in
from scripted_provider import Reply

pytestmark = pytest.mark.slow

PROVIDERS = """
import dataclasses, itertools
from opentelemetry import metrics, trace

ids = itertools.count(1)

class Tracer(trace.NoOpTracer):
    def start_span(self, name, context=None, *args, **kwargs):
        above = trace.get_current_span(context).get_span_context()
        own = trace.SpanContext(above.trace_id or next(ids), next(ids), False, trace.TraceFlags(1))
        return trace.NonRecordingSpan(own)

@dataclasses.dataclass(slots=True)
class Bare:
    "It can be neither hashed nor weakly referred to, and is false."
    def get_tracer(self, *args, **kwargs):
        return Tracer()
    def get_meter(self, name, *args, **kwargs):
        return metrics.NoOpMeter(name)
    def __bool__(self):
        return False

class Broken(trace.TracerProvider):
    def get_tracer(self, *args, **kwargs):
        return Tracer()
    def add_span_processor(self, processor):
        print("This is no part of the API")
"""
CAPPED_TURN = """
import contextlib, spanledger

@spanledger.tool
def search():
    ask()

budget = spanledger.Budget(model_calls=2, action="stop")
turn = spanledger.turn("support", budget=budget, attributes={"plan": "pro"})
with contextlib.suppress(spanledger.BudgetExhausted), turn:
    ask(), search(), ask()
assert spanledger.flush()
"""


@pytest.mark.parametrize(
    "setup",
    [
        "trace.set_tracer_provider(Bare()); metrics.set_meter_provider(Bare())",
        "import spanledger; spanledger.instrument(tracer_provider=Bare(), meter_provider=Bare())",
        "trace.set_tracer_provider(Broken())",
        "trace.set_tracer_provider(trace.NoOpTracerProvider())",
    ],
    ids=["global", "given", "own processors", "no-op"],
)
def test_the_receipt_the_trace_file_and_budgets_work(tmp_path, provider, setup):
    provider.play(Reply(input=100), Reply(input=20))
    ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, PROVIDERS, setup, CAPPED_TURN))
    assert (ended.code, ended.out, len(provider.bill)) == (0, "", 2)
    assert "for 2 model calls" in ended.rows[0]
    spans = spans_in(tmp_path / "t")
    turn = named(spans, "invoke_agent support")
    tool = named(spans, "execute_tool search")
    assert (turn["outcome"], turn["total.input_tokens"], turn["plan"]) == ("incomplete", 120, "pro")
    assert [call["parent"] for call in of_kind(spans, "model_call")] == [turn["id"], tool["id"], turn["id"]]
    assert {span["parent"] for span in (tool, *of_kind(spans, "budget"))} == {turn["id"]}
