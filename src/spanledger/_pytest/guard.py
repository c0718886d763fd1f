"""The hooks of a run with `--spend-baseline`. Under xdist the workers judge, and the controller writes."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import nullcontext
from itertools import takewhile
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
_GONE = "spanledger_gone"


class SpendGuard:
    """Holds each test against its baseline, or records a new one."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._updates = config, config.getoption("spend_update")
        self._given = config.getoption("spend_baseline").strip()
        self._path = Path(os.path.abspath(config.invocation_params.dir / os.path.expanduser(self._given)))
        try:
            self._tolerance = parsing.share(
                config.getoption("spend_tolerance") or DEFAULT_TOLERANCE, "--spend-tolerance"
            )
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        if problems := load()[1]:
            raise pytest.UsageError(*problems)
        self._baseline = self._load()
        self._tally: Tally | None = None
        self._in_body = self._subtest_failed = False  # A report that is made within a test is a subtest's.
        self._collected: set[str] = set()
        self._gone: set[str] = set()  # tests in the baseline that their files no longer have
        self._spent: dict[str, Spent] = {}
        self._over: set[str] = set()
        enable()

    def _load(self) -> dict[str, Spent]:
        try:
            return (
                {}
                if self._updates and not (self._path.exists() and self._path.stat().st_size)
                else baseline.load(self._path)
            )
        except FileNotFoundError:
            raise pytest.UsageError(f"there is no baseline {self._given}. Record one with --spend-update") from None
        except (OSError, ValueError) as error:
            raise pytest.UsageError(
                f"cannot use the baseline {self._given}: {getattr(error, 'strerror', error)}"
            ) from None

    def _name(self, item: pytest.Item) -> str:
        """Like a node id, but from the baseline's folder. That would change with pytest's root and xdist's groups."""
        upwards = takewhile(lambda node: not isinstance(node, pytest.File), reversed(item.listchain()))
        below_file = reversed([node.name for node in upwards])
        return "::".join([Path(os.path.relpath(item.path, self._path.parent)).as_posix(), *below_file])

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(self._name(item))

    def pytest_collection_finish(self) -> None:
        whole_files = not (self._config.getoption("lf", False) or any("::" in arg for arg in self._config.args))
        files = {name.partition("::")[0] for name in self._collected} if whole_files else set()
        self._gone = {name for name in self._baseline.keys() - self._collected if name.partition("::")[0] in files}
        getattr(self._config, "workeroutput", {})[_GONE] = sorted(self._gone)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._gone.update(getattr(node, "workeroutput", {}).get(_GONE, ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        enable()  # An earlier test may have turned it off.
        self._stop()
        self._tally = Tally()
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """What tests share would count for whichever of them happened to run first."""
        with self._tally.paused() if self._tally and fixturedef.scope != "function" else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._in_body, self._subtest_failed = True, False
        try:
            yield
        finally:
            self._in_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._in_body:
            self._subtest_failed |= report.failed
        elif report.when == "call" and report.passed and self._tally and not self._subtest_failed:
            name, spent = self._name(item), self._tally.spent()
            if problem := None if self._updates else self._problem(name, spent):
                report.outcome, report.longrepr = "failed", problem
                vars(report).pop("wasxfail", None)  # With it, pytest would show the failure and exit with 0.
            vars(report)["spanledger"] = name, spent  # xdist sends a report's attributes to the controller.
        return report

    def _problem(self, name: str, spent: Spent) -> str | None:
        if not (lines := baseline.excess(self._baseline.get(name, NOTHING), spent, self._tolerance)):
            return None
        headline = f"spend is more than {self._tolerance * 100:g}% over its baseline in {self._given}"
        if name not in self._baseline:
            headline = f"it spends, but has no baseline in {self._given}"
        advice = "If that is intended, run again with --spend-update and commit the file."
        return "\n".join([f"spanledger: {headline}", *(f"  {line}" for line in lines), advice])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := vars(report).get("spanledger"):
            name, spent = found
            self._spent[name] = spent
            if report.failed:
                self._over.add(name)

    def pytest_sessionfinish(self) -> None:
        self._stop()
        if self._updates and not hasattr(self._config, "workerinput") and not self._config.getoption("collectonly"):
            kept = {name: spent for name, spent in self._baseline.items() if self._still_exists(name)}
            try:
                baseline.save(
                    self._path, {name: spent for name, spent in (kept | self._spent).items() if spent["total"]}
                )
            except OSError as error:
                pytest.exit(f"cannot write the baseline {self._given}: {error.strerror}", pytest.ExitCode.USAGE_ERROR)

    def _still_exists(self, name: str) -> bool:
        return name not in self._gone and (self._path.parent / name.partition("::")[0]).exists()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def cost(tests: dict[str, Spent]) -> str:
            dollars = sum(tests.get(name, NOTHING)["total"].get("cost_usd", 0) for name in self._spent)
            return baseline.shown("cost_usd", dollars)

        spending = sum(bool(spent["total"]) for spent in self._spent.values())
        result = f"wrote {self._given}" if self._updates else f"{len(self._over):,} over"
        terminalreporter.write_line(
            f"spanledger: {spending:,} of {len(self._spent):,} tests spent {cost(self._spent)}, "
            f"against a baseline of {cost(self._baseline)}; {result}"
        )

    def _stop(self) -> None:
        if self._tally:
            self._tally.close()
            self._tally = None
