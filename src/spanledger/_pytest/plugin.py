"""The entry point. pytest loads it in every run, so it imports the rest only when its option is given."""

from __future__ import annotations  # An old pytest lacks these types, and must still start.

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
    """Keep the tests' spend out of the app's default file, and the app's out of the tests."""
    was_isolated = defaults.is_isolated
    early_config.add_cleanup(lambda: setattr(defaults, "is_isolated", was_isolated))
    defaults.is_isolated = True
    state = sys.modules.get("spanledger._operations.state")
    if state and state.existing():  # Tracing began before pytest did.
        state.configure(state.existing().settings, None, None)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("spend_baseline") is not None:
        import pluggy

        if not hasattr(pluggy, "Result"):
            raise pytest.UsageError("--spend-baseline needs pluggy 1.3 or later, as pytest 8 has. Upgrade it")
        from .guard import SpendGuard

        config.pluginmanager.register(SpendGuard(config), "spanledger-guard")
    elif config.getoption("spend_update") or config.getoption("spend_tolerance") is not None:
        raise pytest.UsageError("--spend-update and --spend-tolerance need --spend-baseline FILE")
