"""A turn's `Report`, printed and in a notebook."""

import pickle
import subprocess
import sys

import pytest
from scripted_provider import Reply

import spanledger
from spanledger._core import ledger


def rows(report):
    return [" ".join(row.split()) for row in str(report).splitlines()]


def test_a_report_prints_as_its_receipt(api, provider, traces):
    provider.play(Reply(input=1000, output=100), Reply("", input=2000, output=0), Reply(reports_usage=False))

    @spanledger.tool
    def search():
        api.create(model="gpt-4o-mini")
        spanledger.charge(0.01, name="index")

    with spanledger.turn("support", budget=spanledger.Budget(name="cap", model_calls=2, action="stop")) as turn:
        api.create()
        search()
        with pytest.raises(spanledger.BudgetExhausted):
            api.create()
    assert rows(turn.report)[:9] == [
        "spanledger: $0.0138 for 2 model calls, 1 charge",
        "1 turn: 1 incomplete; 1 exhausted a budget",
        "",
        "Calls tokens in out cost",
        "support 3,000 100 $0.0138 incomplete: budget_exhausted",
        "├─ chat gpt-4o-2024-08-06 1,000 100 $0.0035",
        "└─ execute_tool search 2,000 0 $0.0103",
        "├─ chat gpt-4o-mini-2024-07-18 2,000 0 $0.0003",
        "└─ charge index 0 0 $0.0100",
    ]
    assert rows(turn.report)[-2:] == ["Budget exhausted: 2 of 2 model calls (cap, stop)", turn.report.notice]
    assert str(pickle.loads(pickle.dumps(turn.report))) == str(turn.report)


def test_a_running_turn_says_so(api, provider, traces):
    with spanledger.turn("job") as turn:
        assert rows(turn.report)[0] == "spanledger: no finished model call in the turn job (running)"
        api.create()
        seen = []
        provider.play(Reply(wait=lambda: seen.append(str(turn.report))))
        api.create()
    assert "1 turn: 1 running" in seen[0]
    assert "a call was still in flight" in seen[0]


def test_calls_past_the_ledgers_bound_are_in_the_total(api, provider, traces, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_EVENTS", 2)
    provider.script = lambda asked: Reply(input=1000, output=100)
    with spanledger.turn() as turn:
        for model in ("gpt-4o", "gpt-4o", "gpt-4o", "gpt-4o", "house"):
            api.create(model=model)
    assert rows(turn.report)[0] == "spanledger: $0.0140+ for 5 model calls"
    assert "3 later calls 3,000 300 $0.0070+" in " ".join(rows(turn.report))


@pytest.mark.integration
def test_a_notebook_shows_the_receipt_with_users_text_as_text(api, traces):
    formatters = pytest.importorskip("IPython.core.formatters")
    with spanledger.turn("<script>[red]") as turn:
        api.create()
    shown, _ = formatters.DisplayFormatter().format(turn.report)
    assert shown["text/plain"] == str(turn.report)
    assert "&lt;script&gt;[red]" in shown["text/html"]
    assert "for 1 model call" in shown["text/html"]


def test_an_app_that_prints_no_report_loads_none_of_that():
    program = "import spanledger, sys; spanledger.instrument(); print({'spanledger._report', 'rich'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_a_report_does_not_load_the_sdk():
    program = "import spanledger._cli.report, sys; print('opentelemetry.sdk.trace' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
