"""The pytest hooks of a run with `--spend-baseline`.

Under xdist, each worker checks the tests that it runs, and the controller collects the results and writes the file.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from .._config.loading import load
from .._instrument import enable
from .._support import parsing
from . import baseline
from .baseline import NOTHING, Spent
from .tally import Tally

DEFAULT_TOLERANCE = "0.1"
_REMOVED_TESTS_KEY = "spanledger_gone"  # The key in xdist's `workeroutput`, which a worker sends to the controller.
_REPORT_ATTRIBUTE = "spanledger"
_UNSEEN_ATTRIBUTE = "spanledger_unseen"


class SpendGuard:
    """A pytest plugin that fails each test that spends more than its baseline, or that records a new baseline."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_updating = config.getoption("spend_update")
        self._path_as_given = config.getoption("spend_baseline").strip()
        self._path = Path(os.path.abspath(config.invocation_params.dir / os.path.expanduser(self._path_as_given)))
        self._tolerance = _parse_tolerance(config.getoption("spend_tolerance") or DEFAULT_TOLERANCE)

        _, problems = load()
        if problems:
            raise pytest.UsageError(*problems)
        self._baseline = self._load_baseline()

        # These describe the test that is running.
        self._tally: Tally | None = None
        self._in_test_body = False
        self._subtest_failed = False

        # These describe the whole session, by test name.
        self._collected_tests: set[str] = set()
        self._removed_tests: set[str] = set()  # They are in the baseline, but no longer in their files.
        self._spent: dict[str, Spent] = {}
        self._tests_over_baseline: set[str] = set()
        self._tests_by_unseen_host: dict[str, list[str]] = {}

        enable()

    def _load_baseline(self) -> dict[str, Spent]:
        """Read the baseline file. With `--spend-update`, the file may be missing or empty."""
        try:
            if self._is_updating and (not self._path.exists() or self._path.stat().st_size == 0):
                return {}
            return baseline.load(self._path)
        except FileNotFoundError:
            message = f"there is no baseline {self._path_as_given}. Record one with --spend-update"
            raise pytest.UsageError(message) from None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise pytest.UsageError(f"cannot use the baseline {self._path_as_given}: {reason}") from None

    def _test_name(self, item: pytest.Item) -> str:
        """Return the test's name in the baseline, which is like its node id but starts from the baseline's folder.

        The node id itself would change with pytest's root directory and with xdist's groups.
        """
        names_below_file: list[str] = []
        for node in reversed(item.listchain()):
            if isinstance(node, pytest.File):
                break
            names_below_file.insert(0, node.name)

        file = Path(os.path.relpath(item.path, self._path.parent)).as_posix()
        return "::".join([file, *names_below_file])

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected_tests.add(self._test_name(item))

    def pytest_collection_finish(self) -> None:
        """Find the tests of the baseline that their files no longer have."""
        self._removed_tests = set()

        # With `--lf` or a node id, only part of a file is collected, so a test that is missing may still exist.
        collects_part_of_a_file = self._config.getoption("lf", False) or any("::" in arg for arg in self._config.args)
        if not collects_part_of_a_file:
            collected_files = {_file_of(name) for name in self._collected_tests}
            not_collected = self._baseline.keys() - self._collected_tests
            self._removed_tests = {name for name in not_collected if _file_of(name) in collected_files}

        worker_output = getattr(self._config, "workeroutput", None)
        if worker_output is not None:
            worker_output[_REMOVED_TESTS_KEY] = sorted(self._removed_tests)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Take the removed tests from an xdist worker that has ended, as the controller collects no tests itself."""
        worker_output = getattr(node, "workeroutput", {})
        self._removed_tests.update(worker_output.get(_REMOVED_TESTS_KEY, ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        """Start counting for a test, before its fixtures are set up."""
        enable()  # An earlier test may have turned tracing off.
        self._close_tally()
        self._tally = Tally()
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Leave out the spend of a fixture that tests share, which would count for whichever test ran first."""
        if self._tally is None or fixturedef.scope == "function":
            return (yield)
        with self._tally.paused():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._in_test_body = True
        self._subtest_failed = False
        try:
            yield
        finally:
            self._in_test_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Check the spend of a test that has otherwise passed."""
        report = yield
        if self._in_test_body:  # A report that is made while the test's body runs is a subtest's.
            self._subtest_failed |= report.failed
        elif report.when == "call" and report.passed and self._tally and not self._subtest_failed:
            self._check_spend(report, self._test_name(item), self._tally.spent())
            vars(report)[_UNSEEN_ATTRIBUTE] = sorted(self._tally.unseen_hosts)
        return report

    def _check_spend(self, report: pytest.TestReport, name: str, spent: Spent) -> None:
        """Attach a test's spend to its report, and turn the report into a failure if the test spent too much."""
        # xdist sends a report's attributes to the controller.
        vars(report)[_REPORT_ATTRIBUTE] = (name, spent)
        if self._is_updating:
            return

        excess = baseline.describe_excess(self._baseline.get(name, NOTHING), spent, self._tolerance)
        if excess:
            report.outcome = "failed"
            report.longrepr = self._failure_message(name, excess)
            vars(report).pop("wasxfail", None)  # With this attribute, pytest would show the failure but exit with 0.

    def _failure_message(self, name: str, excess: list[str]) -> str:
        if name in self._baseline:
            headline = f"spend is more than {self._tolerance * 100:g}% over its baseline in {self._path_as_given}"
        else:
            headline = f"it spends, but has no baseline in {self._path_as_given}"

        lines = [f"spanledger: {headline}"]
        lines += [f"  {line}" for line in excess]
        lines.append("If that is intended, run again with --spend-update and commit the file.")
        return "\n".join(lines)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Collect the spend that is attached to a report, which may have come from an xdist worker."""
        attached = vars(report).get(_REPORT_ATTRIBUTE)
        if not attached:
            return

        name, spent = attached
        self._spent[name] = spent
        if report.failed:
            self._tests_over_baseline.add(name)
        for host in vars(report).get(_UNSEEN_ATTRIBUTE, ()):
            self._tests_by_unseen_host.setdefault(host, []).append(name)

    def pytest_sessionfinish(self) -> None:
        self._close_tally()
        is_xdist_worker = hasattr(self._config, "workerinput")
        if self._is_updating and not is_xdist_worker and not self._config.getoption("collectonly"):
            self._save_baseline()

    def _save_baseline(self) -> None:
        """Write the spend of the tests that passed. Other tests keep their entries for as long as they exist."""
        entries = {name: spent for name, spent in self._baseline.items() if self._still_exists(name)}
        entries.update(self._spent)
        spending_tests = {name: spent for name, spent in entries.items() if spent["total"]}
        try:
            baseline.save(self._path, spending_tests)
        except OSError as error:
            message = f"cannot write the baseline {self._path_as_given}: {error.strerror}"
            pytest.exit(message, pytest.ExitCode.USAGE_ERROR)

    def _still_exists(self, name: str) -> bool:
        return name not in self._removed_tests and (self._path.parent / _file_of(name)).exists()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        result = f"{len(self._tests_over_baseline):,} over"
        if self._is_updating:
            result = f"wrote {self._path_as_given}"

        spending_tests = [name for name, spent in self._spent.items() if spent["total"]]
        terminalreporter.write_line(
            f"spanledger: {len(spending_tests):,} of {len(self._spent):,} tests spent {self._cost_in(self._spent)}, "
            f"against a baseline of {self._cost_in(self._baseline)}; {result}"
        )
        for host, names in sorted(self._tests_by_unseen_host.items()):
            terminalreporter.write_line(
                f"spanledger: not exact: {len(names):,} of them reached {host} by a way that spanledger does not read, "
                f"such as {min(names)}",
                yellow=True,
            )

    def _cost_in(self, entries: Mapping[str, Spent]) -> str:
        """Format the cost that `entries` give for the tests that were checked in this session."""
        dollars = 0.0
        for name in self._spent:
            dollars += entries.get(name, NOTHING)["total"].get("cost_usd", 0)
        return baseline.format_amount("cost_usd", dollars)

    def _close_tally(self) -> None:
        if self._tally is not None:
            self._tally.close()
            self._tally = None


def _parse_tolerance(text: str) -> float:
    try:
        return parsing.share(text, "--spend-tolerance")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def _file_of(test_name: str) -> str:
    return test_name.partition("::")[0]
