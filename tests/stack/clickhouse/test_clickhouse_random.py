"""The views against `spanledger report`, on random traces."""

import random

import pytest
from random_history import RandomHistory, numbered_calls
from stack_history import ALL_KEYS


@pytest.mark.parametrize("seed", range(3))
def test_every_figure_equals_the_reports_also_after_a_batch_arrives_twice(history, seed):
    made = RandomHistory(seed).add_traces(300)
    history.add_lines(made.lines)
    history.add_lines(made.rng.sample(made.lines, len(made.lines) // 3))

    groups = history.agreed()
    assert {figures["exact"] for figures in groups.values()} == {True, False}
    assert history.agreed(made.rng.sample(ALL_KEYS, 2), ("2026-11-01", "2026-11-02"))


@pytest.mark.parametrize("seed", range(3))
def test_lost_spans_withdraw_exact_as_in_the_report(history, seed):
    made = RandomHistory(seed, only_exact=True).add_traces(30)
    lost = made.lines[: made.rng.randint(1, 5)]
    history.add_lines(made.lines[len(lost) :])
    assert history.agreed()

    history.add_lines(lost)
    assert all(figures["exact"] for figures in history.agreed().values())


@pytest.mark.parametrize("seed", range(3))
def test_the_calls_that_processes_lack_are_those_that_the_report_names(history, seed):
    rng = random.Random(seed)
    calls = [call for _ in range(4) for call in numbered_calls(rng, 60)]
    history.add(*rng.choices(calls, k=len(calls)))  # Some come twice, and a third never.

    for first_day in rng.sample(range(1, 20), 6):
        period = (f"2026-11-{first_day:02}", f"2026-11-{first_day + rng.randint(1, 10):02}")
        rows = history.view("missing_calls", period)
        reported = history.reports.json("--since", period[0], "--until", period[1])["input"]
        assert sum(row["missing_calls"] for row in rows) == reported["missing_calls"]
        assert sum(row["missing_cost_usd"] for row in rows) == pytest.approx(reported["missing_cost_usd"], abs=1e-12)
