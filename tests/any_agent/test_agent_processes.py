"""Rows in real processes: each way of starting, scripts, children, and the warning of a row that was not found."""

import json
import sys

import pytest
from agent_apps import LOOP
from cli_apps import NO_EXPORT, SCRIPTS, SPANLEDGER, WAYS, app, plainly

# Two runs under this budget are billed for four calls only if each is a turn. With no turn, no call is refused.
BUDGET = '[[budget]]\nmodel_calls = 2\naction = "stop"\n'
AGENT = """
def run():
    for _ in range(3):
        try:
            ask()
        except Exception as error:
            assert type(error).__name__ == "BudgetExhausted"
"""
TWICE = """
if __name__ == "__main__":
    import sys
    run(); run()
    assert sys.gettrace() is None
"""
each_way = pytest.mark.parametrize("way", WAYS)


def launch(way, folder, run, *parts, as_module=False):
    """Write `app.py` of these parts, and run it in one of the `WAYS` with one row."""
    (folder / "own.toml").write_text(f"{BUDGET}[[agent]]\nrun = {json.dumps(run)}\n")
    (folder / "shop.py").write_text(LOOP + AGENT)

    env = dict(NO_EXPORT)
    if way == "instrument":
        launcher = ()
        parts = ("if __name__ == '__main__':\n    import spanledger; spanledger.instrument(config='own.toml')", *parts)
    else:
        launcher = (SPANLEDGER, "run", "--quiet") if way == "run" else (SCRIPTS / way,)
        env["SPANLEDGER_CONFIG"] = "own.toml"

    command = app(folder, *parts)
    if as_module:
        command = [sys.executable, "-m", "app"]
    return plainly(*launcher, *command, cwd=folder, env=env)


def test_an_agent_in_the_script_is_a_turn(provider, tmp_path):
    ended = launch("run", tmp_path, "__main__:run", LOOP, AGENT, TWICE)
    assert (ended.code, ended.err, len(provider.bill)) == (0, "", 4)


@pytest.mark.slow
@each_way
@pytest.mark.parametrize(("run", "as_module"), [("__main__:run", True), ("app:run", False), ("app:run", True)])
def test_the_script_is_known_by_either_name_however_it_is_run(way, run, as_module, provider, tmp_path):
    ended = launch(way, tmp_path, run, LOOP, AGENT, TWICE, as_module=as_module)
    assert (ended.code, ended.err, len(provider.bill)) == (0, "", 4)


@pytest.mark.slow
@each_way
def test_an_agent_that_imports_its_client_only_as_it_runs_is_a_turn(way, provider, tmp_path):
    ended = launch(way, tmp_path, "shop:run", "from shop import run", TWICE)
    assert (ended.code, ended.err, len(provider.bill)) == (0, "", 4)


@pytest.mark.slow
@each_way
def test_an_agent_that_only_children_import_is_a_turn_there_and_gets_no_warning(way, provider, tmp_path):
    children = """
        import subprocess, sys
        for code in ("import shop; shop.run()", "import requests", "import shop; shop.run()"):
            subprocess.run([sys.executable, "-c", code], check=True)
    """
    ended = launch(way, tmp_path, "shop:run", children)
    assert (ended.code, ended.err, len(provider.bill)) == (0, "", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "method", "run"),
    [
        ("run", "spawn", "__main__:run"),
        ("run", "forkserver", "app:run"),
        ("instrument", "fork", "app:run"),
        ("instrument", "spawn", "app:run"),
        ("opentelemetry-instrument", "spawn", "__main__:run"),
    ],
)
def test_an_agent_in_the_script_is_a_turn_in_a_pool(way, method, run, provider, tmp_path):
    pool = f"""
        if __name__ == "__main__":
            import multiprocessing
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                pool.apply(run); pool.apply(run)
    """
    ended = launch(way, tmp_path, run, LOOP, AGENT, pool)
    assert (ended.code, ended.err, len(provider.bill)) == (0, "", 4)


@pytest.mark.slow
@each_way
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("shop:rnu", "shop has no rnu"),
        ("shpo:run", "shpo was never imported"),
        ("__main__:run", "no script defined it"),
    ],
)
def test_a_row_that_is_not_found_gets_one_warning_from_all_processes(way, run, cause, tmp_path):
    children = """
        import subprocess, sys
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "import shop, requests"], check=True)
        assert sys.gettrace() is None
    """
    ended = launch(way, tmp_path, run, children)
    said = " ".join(ended.rows)
    assert (ended.code, said.count("was not found")) == (0, 1)
    assert f"the agent {run} was not found: {cause}." in said


@pytest.mark.slow
@each_way
def test_an_app_with_a_malformed_row_does_not_run_uncapped(way, provider, tmp_path):
    ended = launch(way, tmp_path, "shop.run", "from shop import run", TWICE)
    assert "agent 1 ('shop.run'): run is not MODULE:FUNCTION" in " ".join(ended.rows)
    assert provider.bill == []
