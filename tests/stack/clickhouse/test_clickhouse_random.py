"""The views against `spanledger report`, on random traces."""

import pytest
from random_history import RandomHistory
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
    lost = made.lines[: 10 * seed + 1]
    history.add_lines(made.lines[len(lost) :])
    assert history.agreed()

    history.add_lines(lost)
    assert all(figures["exact"] for figures in history.agreed().values())
