"""`--compare`: the split of a change, what is not exact, the periods, and the search for the key that explains most."""

import random
import re
import shlex
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
import report_week
from report_output import ask, at
from report_spans import call, ours, turn
from scripted_provider import Reply
from seeds import each_seed

import spanledger
from spanledger._report.compare import comparison

MONDAY = "2026-11-02"
TUESDAY = "2026-11-03"
DAYS = ("--compare", MONDAY, TUESDAY)
AMOUNTS = ("change_usd", "from_volume_usd", "from_tokens_usd", "from_price_usd")
RATES = {"gpt-4o": (2.5, 10), "gpt-4o-mini": (0.15, 0.6)}


def chat(parent, day, tokens=(1000, 100), model="gpt-4o", cached=0, **more):
    """A call at its model's list price."""
    input_rate, output_rate = RATES[model]
    cost = ((tokens[0] - cached / 2) * input_rate + tokens[1] * output_rate) / 1e6
    facts = {"gen_ai.provider.name": "openai", "gen_ai.usage.cache_read.input_tokens": cached}
    return call(parent, facts, model=model, tokens=tokens, **{"cost": cost} | more, **at(day))


def turns(day, count, tenant="acme", **more):
    roots = [turn(attributes={"tenant.id": tenant}, **at(day)) for _ in range(count)]
    return [*roots, *(chat(root, day, **more) for root in roots)]


def fee(day, cost):
    return ours(
        "charge", "charge search", None, {"spanledger.charge.name": "search", "spanledger.cost_usd": cost}, **at(day)
    )


def amounts(change):
    return tuple(change[name] for name in AMOUNTS)


@pytest.mark.parametrize(
    ("tuesday", "expected"),
    [
        pytest.param(turns(TUESDAY, 6), (0.014, 0.014, 0, 0), id="more turns"),
        pytest.param(turns(TUESDAY, 1), (-0.0035, -0.0035, 0, 0), id="fewer turns"),
        pytest.param(turns(TUESDAY, 2, tokens=(5000, 100)), (0.02, 0, 0.02, 0), id="longer prompts"),
        pytest.param(turns(TUESDAY, 2, tokens=(1000, 600)), (0.01, 0, 0.01, 0), id="longer replies"),
        pytest.param(turns(TUESDAY, 2, model="gpt-4o-mini"), (-0.00658, 0, 0, -0.00658), id="a cheaper model"),
        pytest.param(turns(TUESDAY, 2, cached=800), (-0.002, 0, 0, -0.002), id="a cache"),
        pytest.param(turns(TUESDAY, 4, tokens=(2000, 200), cost=0.014), (0.049, 0.007, 0.014, 0.028), id="all three"),
    ],
)
def test_a_change_goes_to_the_part_that_caused_it(reports, tuesday, expected):
    found = reports.of([*turns(MONDAY, 2), *tuesday]).json(*DAYS, "--by", "tenant.id")
    (change,) = found["changes"]
    assert amounts(change) == amounts(found["total"]) == pytest.approx(expected)
    assert (change["key"], change["exact"], change["before"]["turns"]) == ("acme", True, 2)


def test_a_group_that_is_new_or_gone_is_all_volume_and_the_largest_comes_first(reports):
    reports.of([*turns(MONDAY, 3, "left"), *turns(TUESDAY, 2, "joined"), *turns(MONDAY, 1), *turns(TUESDAY, 1)])
    changes = reports.json(*DAYS, "--by", "tenant.id")["changes"]
    assert [(each["key"], each["status"], amounts(each)) for each in changes] == [
        ("left", "gone", (-0.0105, -0.0105, 0, 0)),
        ("joined", "new", (0.007, 0.007, 0, 0)),
        ("acme", None, (0, 0, 0, 0)),
    ]
    rows = reports.rows(*DAYS, "--by", "tenant.id", "--rows", 1)
    assert rows[0] == f"spanledger: $0.0140 in {MONDAY}, $0.0105 in {TUESDAY}: -$0.0035 (-25%)"
    assert rows[7:9] == ["left (gone) 3 to 0 $0.0105 $0.0000 -$0.0105 -$0.0105 $0.0000 $0.0000", "... 2 more: +$0.0070"]


def test_calls_in_no_turn_and_charges_without_tokens_are_split_by_their_number(reports):
    lone_calls = [chat(None, MONDAY), *(chat(None, TUESDAY, tokens=(2000, 200)) for _ in range(3))]
    reports.of([*lone_calls, fee(MONDAY, 0.1), fee(TUESDAY, 0.15), fee(TUESDAY, 0.15)])
    changes = reports.json(*DAYS, "--by", "model")["changes"]
    assert {each["key"]: amounts(each) for each in changes} == {
        "charge search": (0.2, 0.1, 0, 0.1),
        "gpt-4o": (0.0175, 0.007, 0.0105, 0),
    }


def test_a_change_to_an_unpriced_model_is_unknown_and_not_a_saving(reports):
    reports.of(
        [*turns(MONDAY, 2), *turns(TUESDAY, 2, cost=None), *turns(MONDAY, 1, "bolt"), *turns(TUESDAY, 1, "bolt")]
    )
    found = reports.json(*DAYS, "--by", "tenant.id")
    acme, bolt = found["changes"]
    assert (amounts(acme), acme["exact"], acme["after"]["cost_usd"]) == ((None,) * 4, False, None)
    assert (bolt["exact"], found["total"]["exact"]) == (True, False)

    row = reports.csv(*DAYS, "--by", "tenant.id")[0]
    assert (amounts(row), row["after_cost_usd"], row["exact"]) == (("",) * 4, "", "false")
    rows = reports.rows(*DAYS, "--by", "tenant.id")
    assert "$0.0035+ in 2026-11-03: ~-$0.0070" in rows[0]
    assert rows[7:9] == ["acme 2 to 2 $0.0070 unpriced ? ? ? ?", "2 unpriced after"]


@pytest.mark.parametrize(
    "doubt",
    [
        pytest.param(turns(TUESDAY, 1, source="estimated"), id="an estimate"),
        pytest.param(turns(TUESDAY, 1, source="unmetered"), id="an unmetered call"),
        pytest.param([turn(attributes={"spanledger.total.model_calls": 1}, **at(TUESDAY))], id="a lost call"),
    ],
)
def test_a_change_with_any_doubt_in_it_is_not_exact(reports, doubt):
    reports.of([*turns(MONDAY, 1), *turns(TUESDAY, 1), *doubt])
    found = reports.json(*DAYS, "--by", "tenant.id")
    assert (found["total"]["exact"], found["changes"][0]["exact"]) == (False, False)
    assert f"{TUESDAY}: ~" in reports.rows(*DAYS)[0]


def test_a_period_that_the_files_do_not_reach_is_not_taken_for_zero(reports):
    found = reports.of(turns(TUESDAY, 1)).json(*DAYS)
    assert (found["total"]["exact"], found["by"]) == (False, "model")
    assert f"The files have no span of {MONDAY}, so its spend may not have been $0." in found["notes"]


@each_seed(30, quick=5)
def test_the_parts_add_up_to_each_change_and_the_changes_to_the_total(reports, seed):
    rng = random.Random(seed)
    spans = []
    for _ in range(60):
        day = rng.choice([MONDAY, TUESDAY])
        root = turn(rng.choice("ab"), attributes={"tenant.id": rng.choice("uvwxyz")}, **at(day))
        spans += [root, fee(day, rng.random())]
        for _ in range(rng.randrange(3)):
            tokens = (rng.choice([0, 7, 1234]), rng.choice([0, 3, 321]))
            source = rng.choice(["provider", "provider", "estimated", "cache", "none"])
            parent = rng.choice([root, root, None])
            when = rng.choice([day, TUESDAY])
            spans.append(chat(parent, when, tokens, rng.choice([*RATES]), source=source, cost=rng.random()))
    reports.of(spans)

    costs = {row["day"]: Decimal(row["cost_usd"]) for row in reports.csv("--by", "day")}
    for by in ([], ["--by", "tenant.id"], ["--by", "model,turn"]):
        rows = [[Decimal(amount) for amount in amounts(row)] for row in reports.csv(*DAYS, *by)]
        assert all(change == sum(parts) for change, *parts in rows)
        assert sum(change for change, *_ in rows) == costs[TUESDAY] - costs[MONDAY]


def test_real_turns_of_today_are_compared_with_yesterdays(traced, provider):
    def play(*tenants):
        for tenant in tenants:
            provider.play(Reply(input=100, output=10))
            with spanledger.turn("help", attributes={"plan": tenant}):
                ask()

    play("free", "free", "paid")
    lines = traced.path.read_text()
    traced.path.write_text(re.sub(r'(?<=UnixNano":")\d+', lambda time: str(int(time[0]) - 86_400 * 10**9), lines))
    play("free", "free", "paid", "paid", "paid")

    found = traced.json("--compare", "48h..12h", "12h..now")
    assert (found["version"], found["by"], found["changes"][0]["key"]) == (1, "plan", "paid")
    assert amounts(found["changes"][0]) == (0.0007, 0.0007, 0, 0)


@pytest.mark.parametrize(
    ("before", "after", "turns_in_each"),
    [
        ("2026-10", "2026-11", (1, 6)),
        ("2026-10-31..2026-11-02", "2026-11-03..2026-11-30", (3, 4)),
        ("2026-10-31 to 2026-11-02", "2026-11-03/2026-11-04", (3, 4)),
        ("2026-11-02T12:00", "2026-11-03T00:00..2026-11-03T12:00", (2, 0)),
        ("2026-W44", "2026-w45", (1, 6)),
        (TUESDAY, MONDAY, (4, 2)),
    ],
)
def test_a_period_is_a_month_a_day_an_hour_or_a_range(reports, before, after, turns_in_each):
    reports.of([*turns("2026-10-31", 1), *turns(MONDAY, 2), *turns(TUESDAY, 4)])
    total = reports.json("--compare", before, after)["total"]
    assert (total["before"]["turns"], total["after"]["turns"]) == turns_in_each


def test_yesterday_and_today_are_days_in_utc_and_today_is_not_over(reports):
    found = reports.of(turns(MONDAY, 1)).json("--compare", "Yesterday", "today")
    before, after = (datetime.fromisoformat(found["periods"][side]["since"]) for side in ("before", "after"))
    assert (after - before, after.time().isoformat()) == (timedelta(1), "00:00:00")
    assert timedelta(0) <= datetime.now(UTC) - after < timedelta(1, minutes=1)

    reports.of([*turns(before.date().isoformat(), 1), *turns(after.date().isoformat(), 1)])
    assert f"{after.date()} is not over yet." in reports.rows("--compare", before.date(), after.date())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--compare", "2026-11", TUESDAY], "overlap"),
        (["--compare", "monday", TUESDAY], "'monday'"),
        (["--compare", "2026-13", TUESDAY], "--compare"),
        (["--compare", f"{TUESDAY}..2026-11-01", "2026-12"], "covers no time"),
        ([*DAYS, "--since", "7d"], "its own periods"),
        ([*DAYS, "--trace", "ab"], "--trace"),
    ],
)
def test_periods_that_cannot_be_compared_are_an_error_that_says_why(reports, options, cause):
    assert cause in reports.of(turns(MONDAY, 1)).error(*options)


@pytest.mark.parametrize("cause", report_week.CAUSES)
@each_seed(12, quick=1)
def test_the_planted_cause_of_a_costlier_week_is_named_first(reports, cause, seed):
    spans, key, culprit = report_week.two_weeks(cause, seed)
    found = reports.of(spans).json("--compare", *report_week.WEEKS)
    assert (found["by"], found["changes"][0]["key"]) == (key, culprit)
    assert sum(each["change_usd"] for each in found["changes"]) == pytest.approx(found["total"]["change_usd"])


def test_a_busier_tenant_is_named_even_if_it_had_most_of_the_spend(reports):
    others = [*turns(MONDAY, 2, "bolt", model="gpt-4o-mini"), *turns(TUESDAY, 3, "bolt", model="gpt-4o-mini")]
    reports.of(
        [*turns(MONDAY, 18), *turns(TUESDAY, 54), *turns(MONDAY, 2, "cogs"), *turns(TUESDAY, 2, "cogs"), *others]
    )
    assert reports.json(*DAYS)["changes"][0]["key"] == "acme"


def test_when_everything_grows_alike_no_single_conversation_is_blamed(reports):
    days = [MONDAY] * 40 + [TUESDAY] * 80
    roots = [turn(attributes={"gen_ai.conversation.id": f"c{number}"}, **at(day)) for number, day in enumerate(days)]
    found = reports.of([*roots, *map(chat, roots, days)]).json(*DAYS)
    assert (found["by"], found["other_keys"], amounts(found["total"])) == ("model", [], (0.14, 0.14, 0, 0))


def test_the_results_of_a_real_tool_are_followed_into_later_prompts(traced, provider):
    @spanledger.tool
    def search():
        return "found"

    def play(result_tokens):
        provider.play(*(Reply(input=tokens, output=10) for tokens in (100, 110 + result_tokens, 120 + result_tokens)))
        with spanledger.turn("help"):
            ask()
            search()
            ask()
            ask()

    play(200)
    middle = datetime.now(UTC).isoformat()
    play(4200)

    found = traced.json("--compare", f"1h..{middle}", f"{middle}..")
    first = found["changes"][0]
    assert (found["by"], first["key"], first["exact"]) == ("tool_result", "search", False)
    assert amounts(first) == (0.02, 0, 0.02, 0)  # 4,000 tokens more, in two prompts

    asked_for = traced.json("--compare", f"1h..{middle}", f"{middle}..", "--by", "tool_result")
    assert (asked_for["changes"], traced.err) == (found["changes"], "")


def test_a_key_with_too_many_values_is_named_and_not_searched(reports, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_SEARCHED_GROUPS", 20)
    spans = [span for number in range(30) for span in turns([MONDAY, TUESDAY][number % 2], 1, f"t{number}")]
    assert "Try --by for: tenant.id." in reports.of(spans).json(*DAYS)["notes"][-1]
    assert len(reports.json(*DAYS, "--by", "tenant.id")["changes"]) == 30


def test_where_narrows_a_comparison(reports):
    reports.of([*turns(MONDAY, 1), *turns(TUESDAY, 2), *turns(TUESDAY, 9, "bolt")])
    assert amounts(reports.json(*DAYS, "--where", "tenant.id=acme")["total"]) == (0.0035, 0.0035, 0, 0)


def test_the_guide_shows_a_real_comparison_and_its_commands_run(reports, monkeypatch):
    monkeypatch.chdir(reports.path.parent)
    guide = (Path(__file__).parents[2] / "docs/why-it-cost-more.md").read_text("utf-8")
    spans, _, _ = report_week.two_weeks("tenant", seed=1)
    reports.of(spans)

    commands = re.findall(r"^spanledger report spans.jsonl (.*?)(?: +[#>].*)?$", guide, re.M)
    outputs = [reports.text(*shlex.split(command.replace("1b2c3d4e", spans[0]["traceId"]))) for command in commands]
    assert len(outputs) >= 4
    assert any(f"```text\n{output}```" in guide for output in outputs)
