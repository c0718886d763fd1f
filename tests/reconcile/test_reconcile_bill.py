"""Real clients' traces against the scripted provider's own bill, in every format."""

import contextlib
import time
from dataclasses import replace

import provider_exports as exports
import pytest
from calling import Chat, Messages
from reconciling import reconcile
from scripted_provider import Reply

from spanledger._launch.shared_file import SharedFile
from spanledger._launch.trace_file import FileProcessor

USAGE = [exports.openai_usage_page, exports.openai_usage_csv, exports.analytics_usage_page]
USAGE += [exports.legacy_usage_page, exports.console_usage_csv]
COST = [exports.openai_cost_page, exports.openai_cost_csv, exports.analytics_cost_page]
COST += [exports.legacy_cost_page, exports.console_cost_csv]
each_format = pytest.mark.parametrize("export", USAGE + COST, ids=lambda export: export.__name__)


@pytest.fixture
def spans(tmp_path, traces, provider):
    if (until_midnight := -time.time() % exports.DAY) < 20:  # which a call must not straddle
        time.sleep(until_midnight)
    traces.tracer_provider.add_span_processor(FileProcessor([SharedFile(tmp_path / "t")]))
    provider.script = lambda asked: Reply(input=90_000, output=4000, cached=30_000)
    for api in (Chat(), Messages()):
        api.create()
        list(api.create(stream=True))
    Chat().create(model="gpt-4o-mini")
    return tmp_path / "t"


@each_format
def test_the_traces_agree_with_the_bill(spans, provider, export):
    found = reconcile(spans, export(provider.bill), options=["--tolerance", "0"])
    assert found.code == 0
    assert "the traces agree with the bill" in found.text
    assert len(found.rows) == (2 if "openai" in export.__name__ else 1)
    assert "that these exports do not count" in found.text


@each_format
@pytest.mark.parametrize("way", ["billed but not traced", "traced but not billed"])
def test_a_planted_gap_is_found_in_its_own_row(spans, provider, export, way):
    first = provider.bill[0 if "openai" in export.__name__ else 2]
    bill = [*provider.bill, first] if way.startswith("billed") else [r for r in provider.bill if r is not first]
    found = reconcile(spans, export(bill))
    assert found.code == 1
    assert way in found.text
    (row,) = [row for row in found.rows if not row["agrees"]]
    assert row["model"].lower().startswith(("gpt-4o-2024", "claude"))
    if export in USAGE:
        assert [abs(row[f"{name}_tokens"]["gap"]) for name in ("input", "cache_read", "output")] == [
            90_000,
            30_000,
            4000,
        ]
        assert f"${0.2275 if 'openai' in export.__name__ else 0.083:.4f} at standard rates" in found.text
    else:
        assert abs(row["cost_usd"]["gap"]) == pytest.approx(0.2275 if "openai" in export.__name__ else 0.083, abs=0.01)


def test_both_providers_usage_and_cost_go_in_one_run_and_a_repeated_file_counts_once(spans, provider):
    files = [export(provider.bill) for export in (*USAGE[1:3], *COST[1:3])]
    found = reconcile(spans, *files, *files)
    assert (found.code, len(found.rows)) == (0, 6)
    assert ["which count once" in note for note in found.document["notes"]] == [True] * 4


def test_the_tolerance_is_a_share_of_each_figure(spans, provider):
    provider.bill[0] = replace(provider.bill[0], output=4400)
    export = exports.openai_usage_page(provider.bill)
    assert [reconcile(spans, export, options=["--tolerance", share]).code for share in ("0.04", " 5% ")] == [1, 0]
    assert "For 5%, write 5% or 0.05" in reconcile(spans, export, options=["--tolerance", "5"]).text


def test_a_discount_is_compared_with_repriced_traces(spans, provider):
    export, prices = exports.analytics_cost_page(provider.bill), spans.with_name("prices.toml")
    prices.write_text('[prices."claude-*"]\ndiscount = 0.2')
    assert reconcile(spans, export, options=["--net"]).code == 1
    assert reconcile(spans, export, options=["--net", "--reprice", "--config", str(prices)]).code == 0


def test_the_error_of_an_estimate_is_explained(spans, provider):
    provider.play(Reply("word " * 50, input=15, output=5, reports_usage=False))
    Chat().create()
    found = reconcile(spans, exports.openai_usage_page(provider.bill), options=["--tolerance", "0"])
    output = found.rows[0]["output_tokens"]
    assert (found.code, found.rows[0]["estimated_calls"]) == (0, 1)
    assert output["explained"] == output["gap"] < 0
    assert "explained by these calls: 1 estimated" in found.text


def test_an_estimate_does_not_excuse_a_gap_larger_than_itself(spans, provider):
    with contextlib.closing(Chat().create(stream=True)) as stream:
        next(stream)
    found = reconcile(spans, exports.openai_usage_page(provider.bill))
    assert found.code == 1
    assert 0 < found.rows[0]["input_tokens"]["explained"] < 100 < found.rows[0]["input_tokens"]["gap"]
