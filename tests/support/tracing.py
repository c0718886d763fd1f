"""Looks at what a test has traced."""

import json

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import spanledger


class Seen:
    """An ended span. `span["outcome"]` is its `spanledger.outcome`, and other attributes go by their full names."""

    def __init__(self, span):
        self.raw, self.name, self.attributes = span, span.name, dict(span.attributes)
        self.is_error = span.status.status_code is StatusCode.ERROR
        self.parent, self.children = None, []

    def __getitem__(self, name):
        return self.attributes[name if name in self.attributes else f"spanledger.{name}"]

    def get(self, name):
        return self.attributes.get(name, self.attributes.get(f"spanledger.{name}"))

    def __repr__(self):
        return f"<{self.name} {self.attributes}>"

    @property
    def tokens(self):
        """Input and output: a model call's own, or the totals of any other span."""
        prefix = "gen_ai.usage" if self.get("kind") == "model_call" else "total"
        return self.get(f"{prefix}.input_tokens") or 0, self.get(f"{prefix}.output_tokens") or 0

    @property
    def facts(self):
        return spanledger.Failure.parse(self["failure.facts"])

    @property
    def by_model(self):
        return json.loads(self["total.by_model"])

    def below(self):
        for child in self.children:
            yield child
            yield from child.below()


class Traces:
    """A tracer provider and a meter provider of the real SDK, with spanledger on them."""

    def __init__(self):
        self.tracer_provider = None

    def instrument(self, *, sampler=None, **settings):
        """Again, with other settings. A sampler starts new providers."""
        if sampler or self.tracer_provider is None:
            self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
            self.tracer_provider = TracerProvider(sampler=sampler, shutdown_on_exit=False)
            self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
            self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)
            self.tracer = self.tracer_provider.get_tracer("app")
        spanledger.instrument(tracer_provider=self.tracer_provider, meter_provider=self.meter_provider, **settings)

    def clear(self):
        self._exporter.clear()

    @property
    def spans(self):
        """In the order in which they began."""
        ended = self._exporter.get_finished_spans()
        by_id = {span.context.span_id: Seen(span) for span in sorted(ended, key=lambda span: span.start_time)}
        assert len(by_id) == len(ended), "a span was ended twice"
        for span in by_id.values():
            if span.raw.parent and (parent := by_id.get(span.raw.parent.span_id)):
                span.parent = parent
                parent.children.append(span)
        return list(by_id.values())

    def of(self, kind):
        return [span for span in self.spans if span.get("kind") == kind]

    def one(self, kind):
        (span,) = self.of(kind)
        return span

    def named(self, name):
        (span,) = [span for span in self.spans if span.name == name]
        return span

    def outline(self):
        """The trees as indented lines, each with its outcome unless that is `completed`. Budget spans are left out."""

        def lines(spans, depth):
            if depth and all(span.get("path") for span in spans):
                spans = sorted(spans, key=lambda span: int(span["path"].rpartition(".")[2]))
            for span in spans:
                outcome = span.get("failure.reason") or span.get("outcome") or "completed"
                yield "  " * depth + span.name + ("" if outcome == "completed" else f" [{outcome}]")
                yield from lines([child for child in span.children if child.get("kind") != "budget"], depth + 1)

        return list(lines([span for span in self.spans if not span.parent and span.get("kind") != "budget"], 0))

    def points(self, metric):
        """Each data point's labels and its value, or for a histogram its sum."""
        data = self._reader.get_metrics_data()
        return [
            (dict(point.attributes), point.sum if hasattr(point, "sum") else point.value)
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for found in scope.metrics
            if found.name == metric
            for point in found.data.data_points
        ]

    def check_bill(self, provider, *, estimated=0):
        """Each billed reply is one span with its tokens, but for `estimated` of them, and each total adds up."""
        spans = self.spans
        traced = sorted(span.tokens for span in spans if span.get("usage.source") == "provider")
        billed = sorted((reply.input, reply.output) for reply in provider.bill)
        assert sum(span.get("usage.source") == "estimated" for span in spans) == estimated
        assert len(traced) + estimated == len(billed), (traced, billed)
        for tokens in traced:
            assert tokens in billed, (traced, billed)
            billed.remove(tokens)
        for span in spans:
            assert span.get("kind") == "model_call" or "gen_ai.usage.input_tokens" not in span.attributes, span
            if span.get("total.input_tokens") is not None:
                calls = [call.tokens for call in span.below() if call.get("kind") == "model_call"]
                assert span.tokens == (sum(given for given, _ in calls), sum(written for _, written in calls)), span
