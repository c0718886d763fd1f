"""A report names the calls that its files lack, and raises no false alarm."""

import contextlib
import random
import time
from datetime import UTC, datetime
from itertools import pairwise

import openai
import provider_exports
import pytest
from cli_apps import CALLS, app, of_kind, run, spans_in
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from reconciling import reconcile
from report_output import Reports, ask
from report_spans import call, line, run_json
from scripted_provider import Reply
from seeds import each_seed

import spanledger
from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor
from spanledger._report import missing

INPUT_PRICE = 2.5e-6  # of one token of gpt-4o
OUTPUT_PRICE = 1e-5


@pytest.fixture(autouse=True)
def growing_replies(provider):
    """The nth call has 1,000 n tokens of input and 100 of output, so a sum shows which calls are in it."""
    provider.script = lambda asked: Reply(input=1000 * (len(provider.bill) + 1), output=100)


def cost_of(*numbers):
    return pytest.approx(1000 * INPUT_PRICE * sum(numbers) + 100 * OUTPUT_PRICE * len(numbers))


def make_calls(count):
    for _ in range(count):
        ask()


def keep_lines(reports, choose):
    lines = reports.path.read_text().splitlines(keepends=True)
    reports.path.write_text("".join(choose(lines)))


def lacks(document):
    found = document["input"]
    return found["missing_calls"], found["missing_cost_usd"], found["possibly_missing_calls"]


def a_moment_between_calls():
    time.sleep(0.003)
    moment = datetime.now(UTC).isoformat()
    time.sleep(0.003)
    return moment


def test_calls_that_were_lost_before_and_between_the_others_are_named_in_every_output(traced, tmp_path):
    make_calls(8)
    keep_lines(traced, lambda lines: lines[2:4] + lines[7:])

    document = traced.json()
    assert lacks(document) == (5, cost_of(1, 2, 5, 6, 7), 0)
    assert document["total"]["cost_usd"] == cost_of(3, 4, 8)
    assert not document["total"]["exact"]
    assert not document["groups"][0]["exact"]

    sentence = "the files lack 5 calls and $0.0575."
    assert sentence in traced.text("--html", tmp_path / "page.html")
    assert sentence in (tmp_path / "page.html").read_text()
    assert sentence in traced.text("--turns")
    assert "--since" not in traced.text()
    assert traced.csv()[0]["exact"] == "false"
    assert sentence in traced.err


def test_a_turn_shows_what_its_last_calls_cost_if_they_are_lost(traced):
    with spanledger.turn("answer"):
        make_calls(3)
    keep_lines(traced, lambda lines: [lines[0], lines[-1]])
    assert lacks(traced.json()) == (2, cost_of(2, 3), 0)


def test_a_lost_charge_and_a_lost_call_with_no_price_are_missed_too(traced):
    spanledger.charge(0.25, name="search")
    ask(model="a-model-with-no-price")
    ask()
    whole = traced.path.read_text()

    keep_lines(traced, lambda lines: lines[1:])
    assert lacks(traced.json()) == (1, 0.25, 0)

    traced.path.write_text(whole)
    keep_lines(traced, lambda lines: lines[::2])
    assert "the files lack 1 call." in traced.text()


def test_calls_that_were_refused_or_failed_and_new_settings_raise_no_alarm(traced, traces, provider):
    provider.play(Reply(status=400))
    with spanledger.turn("capped", budget=spanledger.Budget(model_calls=2, action="stop")):
        for _ in range(4):
            with contextlib.suppress(openai.BadRequestError, spanledger.BudgetExhausted):
                ask()
    traces.instrument(require_usage=True)
    ask()

    document = traced.json()
    assert lacks(document) == (0, 0, 0)
    assert document["total"]["exact"]


def test_a_filter_does_not_make_calls_missing_and_a_whole_turn_is_exact_beside_lost_ones(traced):
    for tenant in ("acme", "globex", "acme"):
        with spanledger.turn("answer", attributes={"tenant.id": tenant}):
            ask()
    assert traced.json("--where", "tenant.id=acme")["total"]["exact"]

    keep_lines(traced, lambda lines: lines[4:])
    assert not traced.json("--where", "tenant.id=acme")["total"]["exact"]
    (turn,) = traced.json("--turns")["turns"]
    assert turn["exact"]
    assert traced.json("--trace", turn["trace_id"])["total"]["exact"]


def test_repricing_does_not_change_what_the_missing_calls_were_recorded_to_cost(traced, tmp_path):
    make_calls(3)
    keep_lines(traced, lambda lines: lines[::2])
    (tmp_path / "prices.toml").write_text('[prices."gpt-4o"]\ninput_mtok = 100\noutput_mtok = 100\n')
    assert lacks(traced.json("--reprice", "--config", tmp_path / "prices.toml")) == (1, cost_of(2), 0)


def test_a_period_needs_only_its_own_part_of_a_process_s_life(traced):
    make_calls(3)
    midnight = a_moment_between_calls()
    make_calls(3)
    keep_lines(traced, lambda lines: lines[3:])

    assert traced.json("--since", midnight)["total"]["exact"]
    assert lacks(traced.json()) == (3, cost_of(1, 2, 3), 0)
    assert "give a later --since" in " ".join(traced.rows())

    keep_lines(traced, lambda lines: lines[1:])
    assert lacks(traced.json("--since", midnight)) == (1, 0, 3)
    assert "the files lack 3 calls that may have been inside or outside" in " ".join(traced.rows("--since", midnight))


@each_seed(20, quick=3)
def test_any_loss_in_any_order_is_found_and_placed_in_time(traced, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(missing, "MAX_IN_MEMORY", rng.choice([2, 5000]))
    moments = [a_moment_between_calls()]
    for _ in range(14):
        ask()
        moments.append(a_moment_between_calls())

    share = rng.choice([0, 0.2, 0.7])
    lost = [number for number in range(1, 14) if rng.random() < share]
    lines = traced.path.read_text().splitlines(keepends=True)
    kept = [text for number, text in enumerate(lines, 1) if number not in lost]
    kept += rng.choices(kept, k=3)
    rng.shuffle(kept)
    traced.path.write_text("".join(kept))
    assert lacks(traced.json()) == (len(lost), cost_of(*lost), 0)

    for since, until in pairwise(sorted(rng.sample(range(15), 5))):
        lost_then = [number for number in lost if since < number <= until]
        document = traced.json("--since", moments[since], "--until", moments[until])
        calls, cost, possible_calls = lacks(document)
        assert calls <= len(lost_then) <= calls + possible_calls
        assert document["total"]["exact"] == (calls + possible_calls == 0)
        if not possible_calls:
            assert cost == cost_of(*lost_then)
        if not {since + 1, until + 1} & set(lost):  # The first call after each edge is in the file.
            assert not possible_calls


def test_reconcile_names_what_the_files_lack(traced, provider):
    make_calls(3)
    keep_lines(traced, lambda lines: lines[1:])
    found = reconcile(traced.path, provider_exports.openai_usage_page(provider.bill))
    assert "the files lack 1 call and $0.0035." in found.text
    assert lacks(found.document) == (1, cost_of(1), 0)


@pytest.mark.parametrize("value", ["", "0123456789abcdef 7 250", "0123456789abcdef 7 -250 0 0", 7, "9" * 5000])
def test_damaged_running_totals_are_reported_and_the_call_is_still_counted(reports, value):
    reports.path.write_text(line(call(None, {"spanledger.running_totals": value})))
    document = reports.json()
    assert document["total"]["cost_usd"] == 0.01
    assert not document["total"]["exact"]
    assert "spanledger.running_totals" in document["input"]["warnings"][0]


def test_the_calls_that_a_sampler_dropped_at_the_end_are_known_once_the_provider_shuts_down(traces, tmp_path, capsys):
    traces.instrument(sampler=ParentBased(TraceIdRatioBased(0.5)))
    reports = Reports(tmp_path / "spans.jsonl", capsys)
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(reports.path)]))

    was_sampled = []
    while was_sampled[-2:] != [True, False]:
        spans_before = len(traces.spans)
        ask()
        was_sampled.append(len(traces.spans) > spans_before)
    traces.tracer_provider.shutdown()

    dropped = [number for number, kept in enumerate(was_sampled, 1) if not kept]
    document = reports.json()
    assert lacks(document) == (len(dropped), cost_of(*dropped), 0)
    assert document["input"]["spans"] == sum(was_sampled)
    assert [span.parent.get("kind") for span in traces.spans if span.get("kind") == "totals"] == ["model_call"]


FORKING_APP = """
calls(2)
for _ in range(2):
    if not os.fork():
        calls(2)
        os._exit(0)
    os.wait()
calls(1)
"""


def test_forks_and_restarts_raise_no_alarm_and_do_not_hide_a_loss(tmp_path, capsys):
    out = tmp_path / "spans.jsonl"
    for _ in range(2):
        assert run("--quiet", "--out", out, *app(tmp_path, CALLS, FORKING_APP)).code == 0
    document = run_json(capsys, out)
    assert lacks(document) == (0, 0, 0)
    assert document["total"]["model_calls"] == 14
    assert not of_kind(spans_in(out), "totals")

    lines = out.read_text().splitlines(keepends=True)
    out.write_text("".join(lines[:2] + lines[3:]))  # This is the first call of the first child.
    assert lacks(run_json(capsys, out)) == (1, cost_of(3), 0)


def test_a_trace_file_knows_of_a_process_whose_calls_were_all_sampled_out(tmp_path, capsys):
    out = tmp_path / "spans.jsonl"
    ended = run("--out", out, *app(tmp_path, CALLS, "calls(3)"), env={"OTEL_TRACES_SAMPLER": "always_off"})
    assert "the files lack 3 calls and $0.0180." in " ".join(ended.rows)
    assert lacks(run_json(capsys, out)) == (3, cost_of(1, 2, 3), 0)
    assert len(spans_in(out)) == 1
