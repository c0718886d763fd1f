"""Runs a randomised test on fixed seeds, of which `make test` takes only the first few."""

import pytest


def each_seed(count, *, quick, rest=pytest.mark.slow):
    """Parametrize `seed` with `count` seeds. All but the first `quick` of them get the mark `rest`."""
    first = list(range(quick))
    others = [pytest.param(seed, marks=rest) for seed in range(quick, count)]
    return pytest.mark.parametrize("seed", first + others)
