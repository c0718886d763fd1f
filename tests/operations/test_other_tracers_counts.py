"""Other instrumentors count in their own ways, and write 0 for what they do not know."""

import pytest
from opentelemetry.trace import StatusCode
from report_spans import run_json

import spanledger
from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

CALL = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-4o"}
NAMES = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "total": "llm.usage.total_tokens",
    "cached": "gen_ai.usage.cache_read.input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
    "cost": "gen_ai.usage.cost",
    "finish": "gen_ai.response.finish_reasons",
    "words": "gen_ai.completion.0.content",
    "operation": "gen_ai.operation.name",
}


@pytest.fixture
def usage_of(traces, tmp_path, capsys):
    """Gives the usage of a turn with one such span in it, once a report has agreed on whether it is exact."""
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(tmp_path / "t")]))

    def run(facts, status=StatusCode.UNSET):
        attributes = CALL | {NAMES[name]: value for name, value in facts.items()}
        with spanledger.turn() as turn, traces.tracer.start_as_current_span("chat", attributes=attributes) as span:
            span.set_status(status)
        assert run_json(capsys, tmp_path / "t", "--reprice")["total"]["exact"] == turn.report.usage.exact
        return turn.report.usage

    return run


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"total": 3100, "cached": 2000, "reasoning": 40}, (3000, 100)),
        ({"total": 4000}, (3000, 1000)),
        ({"total": 4000, "cached": 600}, (3000, 1000)),
        ({"total": 5100, "cached": 2000}, (5000, 100)),
        ({"total": 6000, "cached": 2000, "reasoning": 900}, (5000, 1000)),
        ({"total": 4000, "cached": 900, "reasoning": 900}, (3000, 1000)),
        ({"total": 3100, "cached": 9000}, (12_000, 100)),
        ({"reasoning": 900}, (3000, 1000)),
        ({"total": 0}, (3000, 100)),
        ({"input": 0, "total": 3100}, (3000, 100)),
        ({"output": 0, "finish": ["refusal"]}, (3000, 0)),
    ],
)
def test_the_total_shows_what_the_counts_leave_out(facts, expected, usage_of):
    usage = usage_of({"input": 3000, "output": 100, **facts})
    assert (usage.input_tokens, usage.output_tokens, usage.exact) == (*expected, True)


@pytest.mark.parametrize("more", [{}, {"total": 0, "cost": 0}, {"operation": "embeddings"}])
def test_a_call_of_zero_tokens_has_an_unknown_cost(more, usage_of):
    usage = usage_of({"input": 0, "output": 0, **more})
    assert (usage.cost_usd, usage.exact) == (None, False)


@pytest.mark.parametrize(
    ("facts", "cost"),
    [
        ({"input": 0, "output": 100}, 0.001),
        ({"input": 1000, "output": 0, "finish": ["stop"]}, 0.0025),
        ({"input": 1000, "output": 0, "words": "Here."}, 0.0025),
    ],
)
def test_one_count_that_cannot_be_zero_leaves_the_other_to_count(facts, cost, usage_of):
    usage = usage_of(facts)
    assert (usage.cost_usd, usage.exact) == (cost, False)


def test_zeros_are_kept_for_a_call_that_failed(usage_of):
    assert usage_of({"input": 0, "output": 0}, StatusCode.ERROR).exact
