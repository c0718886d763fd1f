"""The pytest plugin's entry point.

pytest loads this module in every run, so it imports the rest of spanledger only if `--spend-baseline` is given.
"""

from __future__ import annotations  # An old pytest lacks the types in the annotations, and must still start.

import sys

import pytest

from .._config import defaults


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("spanledger", "model spend")
    group.addoption("--spend-baseline", metavar="FILE", help="fail a test that spends more than FILE records for it")
    group.addoption("--spend-update", action="store_true", help="write what the passing tests spend to that file")
    group.addoption("--spend-tolerance", metavar="SHARE", help="by which a figure may pass its baseline (default: 0.1)")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Keep the tests away from the app's default budget store, so that neither counts the other's spend."""
    was_isolated = defaults.is_isolated

    def restore() -> None:
        defaults.is_isolated = was_isolated

    early_config.add_cleanup(restore)
    defaults.is_isolated = True

    # If tracing began before pytest did, it has already chosen its store and has to choose again.
    state = sys.modules.get("spanledger._operations.state")
    if state and state.existing():
        state.configure(state.existing().settings, None, None)


def pytest_configure(config: pytest.Config) -> None:
    """Register the hooks that check each test's spend, if `--spend-baseline` is given."""
    if config.getoption("spend_baseline") is None:
        if config.getoption("spend_update") or config.getoption("spend_tolerance") is not None:
            raise pytest.UsageError("--spend-update and --spend-tolerance need --spend-baseline FILE")
        return

    import pluggy

    if not hasattr(pluggy, "Result"):
        raise pytest.UsageError("--spend-baseline needs pluggy 1.3 or later, as pytest 8 has. Upgrade it")

    from .guard import SpendGuard

    config.pluginmanager.register(SpendGuard(config), "spanledger-guard")
