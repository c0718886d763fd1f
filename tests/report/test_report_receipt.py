import re
from pathlib import Path

import pytest
from report_spans import budget, call, mixed_spans, ours, receipt, run, span, turn, write


@pytest.fixture
def show(tmp_path):
    return lambda spans, **options: receipt(write(tmp_path / "t", spans), **options)


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_turn_that_completed_over_its_budget_says_so(show):
    root = turn(attributes={"spanledger.budget.exhausted": True})
    assert rows(show([root, call(root), budget(root)]))[1:7] == [
        "1 turn: 1 completed; 1 exhausted a budget",
        "",
        "Calls tokens in out cost",
        "invoke_agent support 100 10 $0.0100 completed: over budget",
        "├─ chat gpt-4o 100 10 $0.0100",
        "└─ budget exhausted: $0.52 of $0.50 (per-turn, stop)",
    ]


def test_the_manual_shows_a_real_receipt(show):
    manual = (Path(__file__).parents[2] / "docs/reference/report.md").read_text(encoding="utf-8")
    assert f"```text\n{show(mixed_spans())}```" in manual


@pytest.mark.parametrize("spans", [[], [span("GET /")], [turn()]])
def test_no_model_calls_is_one_line(show, spans):
    assert show(spans) == "spanledger: no model calls were traced.\n"


def test_app_spans_show_only_above_ours(show):
    request = span("GET /chat", status={"code": 2})
    text = show([request, span("SELECT", request), call(request), span("GET /health")])
    assert "GET /chat 100 10 $0.0100 failed" in rows(text)
    assert "SELECT" not in text
    assert "health" not in text


def test_unknown_and_tiny_amounts_never_read_as_zero(show):
    assert "$" not in show([call(cost=None)])
    assert "$0.000012" in show([call(cost=0.000012)])
    assert "chat gpt-4o 100 10 <$0.000001 completed" in rows(show([call(cost=2e-8)]))
    assert "chat gpt-4o ? ? unpriced completed: without usage" in rows(show([call(tokens=(None, None), cost=None)]))


def test_an_attempt_that_may_have_been_billed_is_marked(show):
    text = show([call(None, {"spanledger.usage.uncertain": True})])
    assert "chat gpt-4o 100 10 $0.0100+ completed: uncertain" in rows(text)


def test_thousands_of_turns_stay_short_and_keep_the_unfinished_and_the_costly(show):
    spans = []
    for number in range(2000):
        root = turn(f"t{number}", outcome="failed" if number % 4 == 0 else "completed")
        spans += [root, call(root, cost=9.0 if number == 1001 else 0.01), budget(root, "warning")]
    text = show(spans)
    assert len(text.splitlines()) <= 60
    assert "invoke_agent t1001 100 10 $9.0000 completed" in rows(text)
    failed = len(re.findall(r"^invoke_agent.* failed", text, re.MULTILINE))
    assert failed >= 3
    assert re.search(rf"\.\.\. [\d,]+ more turns .* {500 - failed} failed", text)
    top_level = re.findall(r"^(?:invoke_agent|\.\.\.).*\$([\d.]+)", text, re.MULTILINE)
    assert sum(map(float, top_level)) == pytest.approx(9 + 1999 * 0.01)
    assert "Budget warning: per-turn (cost_usd), 2,000 times" in text
    assert "of 6,000 spans" in text


def test_thousands_of_calls_stay_short_and_keep_the_unfinished_and_the_costly(show):
    root = turn()
    spans = [root, *(call(root, model=f"m{number}") for number in range(2000)), budget(root)]
    spans += [call(root, model="dear", cost=5.0), call(root, model="broken", source="none", outcome="failed")]
    text = show(spans)
    assert len(text.splitlines()) <= 60
    for expected in ("chat dear", "chat broken", "$0.52 of $0.50", "more calls", "... 1,994 more"):
        assert expected in text


@pytest.mark.parametrize("depth", [200, 3000])
def test_deep_nesting_shows_the_call_at_the_bottom(show, depth):
    spans = [turn()]
    for level in range(depth):
        spans.append(ours("tool_call", "tool", spans[-1], outcome="failed" if level == 100 else "completed"))
    text = show([*spans, call(spans[-1], model="bottom")])
    assert "└─ chat bottom 100 10 $0.0100" in rows(text)
    assert f"{depth - 5:,} spans in between left out, 1 failed" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("width", [20, 60, 80])
def test_long_names_give_way_to_figures_and_outcomes(show, width):
    root = turn("名" * 90, outcome="incomplete", reason="tool_calls_unanswered")
    text = show([root, call(root, model="m" * 70, tokens=(1_234_567_890, 98_765_432), cost=12345.6789)], width=width)
    assert "1,234,567,890 98,765,432 $12,345.6789 incomplete" in "\n".join(rows(text))
    assert "tool_calls_unanswered" in text
    assert "m" * 70 in text


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_narrow_encoding_gets_plain_lines_and_escapes(show, encoding):
    root = turn("名")
    text = show([root, call(root)], encoding=encoding)
    assert "invoke_agent \\u540d" in text
    assert "`- chat gpt-4o" in text


def test_names_are_shown_as_plain_text(tmp_path, capsys):
    name = "[red]:smile:\x1b[2J\r\n\x9b\u202e\ud800[/x]"
    root = turn(name, attributes={"tenant.id": name}, outcome=name, reason=name)
    path = write(tmp_path / "t", [root, call(root, model=name), budget(root, name, name), turn(name)])
    for options in ([], ["--by", "tenant.id"], ["--by", "outcome"], ["--trace", name]):
        run(path, *options)
        text = "".join(capsys.readouterr())
        assert r"[red]:smile:\x1b[2J\r\n\x9b\u202e\ud800[/x]" in text
        assert text.replace("\n", "").isprintable()


def test_listed_turns_carry_a_trace_prefix_that_finds_them(tmp_path, capsys):
    roots = [turn(f"t{n}", trace=f"{'5' * 10}{n}{'0' * 21}", outcome="failed") for n in range(3)]
    path = write(tmp_path / "t", [*roots, *(call(root, cost=float(n)) for n, root in enumerate(roots))])
    assert run(path, "--by", "turn", "--rows", 1) == 0
    listed = capsys.readouterr().out.partition("Unfinished turns")[2].splitlines()
    assert listed[2] == "... 2 more"
    assert run(path, "--trace", listed[1].split()[0]) == 0
    assert "invoke_agent t2 0.00s 1.00s 100 10 $2.0000 failed" in rows(capsys.readouterr().out)
