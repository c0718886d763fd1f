"""The page, and what it says to fix."""

import re
from html.parser import HTMLParser

import pytest
from report_fleet import fleet
from report_spans import call, mixed_spans, ours, run, run_json, turn, write

OPENAI = {"gen_ai.provider.name": "openai"}


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self._words = source, [], []
        self.feed(source)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._words += [data] if self.lasttag != "style" else []

    def between(self, start, end):
        return self.text.partition(start)[2].partition(end)[0].strip()


@pytest.fixture
def page(tmp_path, capsys):
    def make(spans, *options):
        assert run(write(tmp_path / "t", spans), "--html", tmp_path / "spend.html", *options) == 0
        capsys.readouterr()
        return Parsed((tmp_path / "spend.html").read_text("utf-8"))

    return make


def chat(parent, given, cached=0, **more):
    """At gpt-4o's list price, with no output."""
    cost = ((given - cached) * 2.5 + cached * 1.25) / 1e6
    return call(parent, OPENAI | {"gen_ai.usage.cache_read.input_tokens": cached}, tokens=(given, 0), cost=cost, **more)


def tools(parent, *names, repeats=()):
    yield (round_ := ours("tool_round", "tool_round", parent))
    for name in names:
        facts = {"gen_ai.tool.name": name, "spanledger.tool.repeats": 1 if name in repeats else None}
        yield ours("tool_call", f"execute_tool {name}", round_, facts)


def test_it_opens_with_the_total_and_the_biggest_costs(page):
    found = page(mixed_spans(), "--by", "tenant.id")
    assert "~$0.5278+ not exact" in found.text
    assert found.between("Biggest cost", "Biggest tenant.id") == "turn support model gpt-4o $0.5234 · 99% of the total"
    assert found.between("Biggest tenant.id", "By tenant.id") == "acme $0.5245 · 99% of the total"
    assert "search $0.0011 · <1% gpt-4o-mini $0.0011" in found.between("Where it went", "What to fix")
    assert "gpt-4o 1 estimated 430 ~$0.0013 local 1 unpriced 55 unpriced" in found.text


def test_it_loads_nothing_and_users_text_stays_text(page):
    hostile = '"><script src=//example.com/x></script><img src=x onerror=1>\u202e'
    root = turn(hostile, attributes={"tenant.id": hostile, "error.type": hostile}, outcome="failed")
    tool = ours("tool_call", hostile, root, {"gen_ai.tool.name": hostile})
    found = page([root, tool, call(tool, model=hostile), call(root, model=hostile, cost=None)], "--by", "tenant.id")
    assert hostile[:-1] + "\\u202e" in found.text
    assert not {tag for tag, _ in found.tags} & {"script", "img", "link", "iframe"}
    assert {attrs[name] for _, attrs in found.tags for name in ("src", "href") if name in attrs} == {"#exactness"}
    assert not re.search(r"url\(|@import", found.source)


def test_the_columns_of_a_month_add_up_to_its_days_and_the_page_stays_small(page, tmp_path, capsys):
    found = page(fleet(1000), "--by", "day,tenant.id")
    titles = [attrs["title"] for tag, attrs in found.tags if tag == "i" and "title" in attrs]
    drawn = {re.match(r"Nov (\d+)", title)[1].zfill(2): float(title.rpartition("$")[2]) for title in titles}
    days = run_json(capsys, tmp_path / "t", "--by", "day")["groups"]
    assert drawn == pytest.approx({day["key"][-2:]: day["cost_usd"] for day in days}, abs=0.01)
    assert len(found.source) < 100_000


@pytest.mark.parametrize(
    ("spans", "words"),
    [
        ([], "No model calls were traced."),
        ([call(cost=None)], "110 tokens not exact"),
        ([call(source="cache")], "1 cache hit"),
        ([call(startTimeUnixNano="0")], "$0.0100"),
        ([call(startTimeUnixNano="1"), call(startTimeUnixNano=str(2**63 - 1))], "10 years"),
    ],
)
def test_odd_traces_get_a_page_too(page, spans, words):
    assert words in page(spans).text


def test_a_trace_file_is_never_overwritten(tmp_path, capsys):
    first, second = write(tmp_path / "a.jsonl", [call()]), write(tmp_path / "b.jsonl", [call()])
    before = first.read_text()
    assert run("--html", first, second) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert first.read_text() == before


def test_a_healthy_turn_has_nothing_to_fix(page):
    root = turn()
    spans = [root, chat(root, 2000, 1900), *tools(root, "search"), chat(root, 2100, 2000)]
    assert page(spans).between("What to fix", "Most costly").startswith("No unfinished turn")


def test_unfinished_turns_are_summed_by_cause_but_not_one_that_waits(page):
    roots = [turn(outcome="incomplete", reason="output_truncated") for _ in range(2)] + [turn(outcome="suspended")]
    found = page([*roots, *(call(root, cost=0.25) for root in roots)])
    assert "did not finish $0.5000 support $0.5000 2 turns: incomplete, output_truncated" in found.text


def test_a_prompt_that_was_sent_again_uncached_is_worth_the_caches_discount(page):
    root = turn()
    found = page([root, chat(root, 40_000), chat(root, 40_100, 8000)])
    assert "hit rates up to $0.0400 support, gpt-4o $0.0400 10% cached, of 80,100 input tokens" in found.text


def test_calls_that_share_no_known_prompt_have_a_rate_but_no_saving(page):
    assert "gpt-4o ? 0% cached, of 10,000 input tokens" in page([chat(None, 5000), chat(None, 5000)]).text


def test_growth_costs_what_is_sent_beyond_the_first_prompt_and_names_the_tool(page):
    root = turn()
    spans = [root, chat(root, 400), *tools(root, "clock"), chat(root, 800), *tools(root, "read"), chat(root, 20_400)]
    assert "grows fast up to $0.0510 support $0.0510 +10,000 tokens a call, most after read" in page(spans).text


def test_a_repeat_costs_what_ran_in_it_and_its_share_of_the_call_that_asked(page):
    root = turn()
    spans = [root, call(root, cost=0.4), *tools(root, "other", "search", repeats=["search"])]
    found = page([*spans, call(spans[-1], cost=0.1)])
    assert "Identical tool calls $0.3000 support, search $0.3000 1 repeat" in found.text
