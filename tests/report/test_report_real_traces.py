"""The report on what the product itself writes, held against the ledger."""

import contextlib

import anthropic
import openai
import pytest
from report_spans import receipt, run_json
from scripted_provider import Reply

import spanledger
from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

SHARED = ("input_tokens", "output_tokens", "model_calls", "estimated_calls", "unpriced_calls", "exact")


@pytest.fixture
def path(tmp_path, traces):
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(tmp_path / "t")]))
    return tmp_path / "t"


def ask(model="gpt-4o", **options):
    messages = [{"role": "user", "content": "Hello"}]
    return openai.OpenAI().chat.completions.create(model=model, messages=messages, **options)


def elsewhere(traces, model, given, written):
    usage = {"gen_ai.usage.input_tokens": given, "gen_ai.usage.output_tokens": written}
    facts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, **usage}
    traces.tracer_provider.get_tracer("other").start_span(f"chat {model}", attributes=facts).end()


def assert_same(found, ledger):
    assert {key: found[key] for key in SHARED} == {key: getattr(ledger, key) for key in SHARED}
    assert found["estimated_input_tokens"] + found["estimated_output_tokens"] == ledger.estimated_tokens
    assert found["cost_usd"] == ledger.cost_usd


def test_totals_and_models_equal_the_ledgers_for_every_sort_of_call(path, traces, provider, capsys):
    provider.play(Reply(status=500), Reply(input=900, cached=600), Reply(reports_usage=False), Reply(status=400))
    with spanledger.turn("all", budget=spanledger.Budget(model_calls=8, action="stop")) as turn:
        ask()
        ask()
        with pytest.raises(openai.BadRequestError):
            ask()
        with spanledger.turn("inner"):
            ask("a-model-with-no-price")
            openai.OpenAI().embeddings.create(model="text-embedding-3-small", input="Hello")
            elsewhere(traces, "gemini-2.5-flash", 700, 70)
        with contextlib.closing(ask("gpt-4o-mini", stream=True)) as stream:
            next(stream)
        messages = [{"role": "user", "content": "Hello"}]
        anthropic.Anthropic().messages.create(model="claude-haiku-4-5", max_tokens=9, messages=messages)
        elsewhere(traces, "another-with-no-price", 5, 5)
        with pytest.raises(spanledger.BudgetExhausted):
            ask()
    found = run_json(capsys, path)
    assert_same(found["total"], turn.report.usage)
    groups = {group["key"]: group for group in found["groups"]}
    assert len(turn.report.by_model) == 7
    for model, usage in turn.report.by_model.items():
        assert_same(groups[model], usage)
    assert [(t["name"], t["reason"]) for t in found["unfinished_turns"]] == [("all", "budget_exhausted")]
    text = receipt(path, width=120)
    for mark in ("incomplete: budget_exhausted", "~ estimated: the provider", "all or part of 2 calls"):
        assert mark in text


def test_another_instrumentors_calls_cost_what_their_turn_was_charged(path, traces, provider, capsys):
    traces.instrument(prices={"mine": {"input_mtok": 1000, "output_mtok": 1000}})
    provider.play(Reply(input=90, output=10))
    with spanledger.turn():
        ask("mine")
        elsewhere(traces, "mine", 150, 50)
        elsewhere(traces, "mine", 500, 100)
    trace_id = run_json(capsys, path)["most_costly_turns"][0]["trace_id"]
    found = run_json(capsys, path, "--trace", trace_id)
    assert [span["cost_usd"] for span in found["spans"]] == [0.9, 0.1, 0.2, 0.6]
    assert found["total"]["exact"] is True

    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    assert run_json(capsys, path)["total"]["cost_usd"] is None  # A lost call's cost is not put on the others.


def test_charges_and_unmetered_calls_are_in_the_report_as_in_the_ledger(path, traces, provider, capsys):
    provider.play(Reply(input=1000, output=100), Reply(body=b"audio"))
    with spanledger.turn("all") as turn:
        ask()
        openai.OpenAI().audio.speech.create(model="tts-1", voice="alloy", input="Hello")
        spanledger.charge(0.25, name="search")
    document = run_json(capsys, path)
    total = document["total"]
    assert (total["cost_usd"], total["model_calls"], total["exact"]) == (turn.report.usage.cost_usd, 2, False)
    assert (total["unmetered_calls"], total["app_charges"]) == (1, 1)
    assert {group["key"]: group["cost_usd"] for group in document["groups"]} == {
        model: usage.cost_usd for model, usage in turn.report.by_model.items()
    }
    assert "+ unmetered: what was billed could not be read for 1 call." in str(receipt(path))
