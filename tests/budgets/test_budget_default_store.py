"""With no store named, a budget that has a window is kept in a file in the user's state folder."""

import json
import os
import socket
import stat
from pathlib import Path

import pytest
from budget_apps import ask, goes_through, warnings
from cli_apps import WAYS, start_in
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._budgets.shared.default_file import DefaultFile
from spanledger._cli.main import main
from spanledger._config import defaults

DAILY = Budget(name="daily", per="all", window="day", model_calls=3, action="stop")


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """Run this process as an app's, in a folder of its own, and return its temporary folder."""
    monkeypatch.setattr(defaults, "is_isolated", False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return tmp_path / "temp"


@pytest.fixture
def state_folder():
    return Path(os.environ["XDG_STATE_HOME"])


@pytest.fixture
def restart(traces, client):
    """Start the app again, and return how many of two calls it is served."""

    def restart(budgets=(DAILY,), own=None, **settings):
        spanledger.uninstrument()
        traces.instrument(budgets=budgets, **settings)
        return sum(goes_through(client, budget=own) for _ in range(2))

    return restart


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_restarts_and_a_child_in_another_folder_share_it(way, provider, tmp_path):
    source = """
        import subprocess, sys
        os.chdir("/")
        print(calls(1), end=" ")
        if not sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"])
    """
    budget = {"per": "all", "window": "month", "model_calls": 3}
    ended = [start_in(way, tmp_path, budget, source) for _ in range(2)]
    assert [(run.code, run.out) for run in ended] == [(0, "1 1 "), (0, "1 0 ")]
    assert [[row.split()[:2] for row in run.rows] for run in ended] == [[], [["spanledger:", "Budget"]] * 2]


def test_a_turns_own_budget_is_kept_too(restart):
    assert [restart(budgets=[], own=DAILY) for _ in range(3)] == [2, 1, 0]


def test_a_budget_that_only_alerts_is_kept_too(restart):
    for _ in range(2):
        restart([Budget(name="daily", per="all", window="day", model_calls=3)])
    assert spanledger.account("daily").status()[0].used == 4


def test_a_call_that_a_budget_in_another_store_refuses_draws_on_neither(restart):
    assert restart([DAILY, Budget(name="once", per="all", model_calls=1, action="stop")]) == 1
    assert spanledger.account("daily").status()[0].used == 1
    assert restart([DAILY, Budget(name="roomy", per="all", model_calls=9, action="stop")]) == 2
    assert restart([DAILY, Budget(name="roomy", per="all", model_calls=9, action="stop")]) == 0
    assert spanledger.account("roomy").status()[0].used == 0


def test_the_app_is_its_service_or_else_its_settings_file_or_else_its_folder(restart, monkeypatch, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.toml").touch()
    assert [restart(), restart(config="a.toml"), restart(config="b.toml")] == [2, 2, 2]
    monkeypatch.chdir("temp")
    assert [restart(), restart(config="../a.toml")] == [2, 1]
    monkeypatch.setenv("OTEL_SERVICE_NAME", "../shop")
    assert [restart(), restart(config="../a.toml")] == [2, 1]
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert restart() == 2


def test_a_librarys_settings_file_does_not_move_the_apps_totals(restart, traces, client, tmp_path):
    (tmp_path / "library.toml").touch()
    assert restart() == 2
    spanledger.uninstrument()
    traces.instrument(budgets=[DAILY])
    traces.instrument(config="library.toml")
    assert [goes_through(client) for _ in range(2)] == [True, False]


def test_the_file_keeps_its_name_in_every_release(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "web-1")
    assert DefaultFile("service shop", "/").path.name == "shop-web-1-d3f52bc47b6f9677.db"


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_it_is_private_to_the_user(restart, state_folder):
    restart()
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in state_folder.rglob("*")}
    assert (modes.pop(""), modes[".db"], set(modes.values())) == (0o700, 0o600, {0o600})


def test_a_state_folder_that_cannot_be_made_gives_way_to_the_temporary_one(restart, temp, monkeypatch, caplog, capsys):
    Path("a-file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("a-file/state"))
    assert [restart(), restart()] == [2, 1]
    (file,) = temp.glob("*/*.db")
    assert [str(file) in warning for warning in warnings(caplog)] == [True]
    assert main(["budgets", "list"]) == 0
    assert str(file) in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_link_in_place_of_the_temporary_one_is_not_followed_and_the_cap_still_holds(
    restart, client, temp, monkeypatch, caplog
):
    Path("a-file").touch()
    Path("theirs").mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("a-file/state"))
    (temp / f"spanledger-state-{os.geteuid()}").symlink_to(os.path.abspath("theirs"))
    assert [restart(), goes_through(client), goes_through(client)] == [2, True, False]
    assert os.listdir("theirs") == []
    assert ["each process counts for itself" in warning for warning in warnings(caplog)] == [True]


def test_memory_keeps_everything_in_the_process(restart, state_folder):
    assert [restart(store_url="memory"), restart(store_url="Memory")] == [2, 2]
    assert not state_folder.exists()


def test_an_app_with_no_window_that_starts_no_process_touches_no_file(restart, state_folder, temp):
    assert restart([Budget(model_calls=9), Budget(per="all", model_calls=1, action="stop")]) == 1
    assert spanledger.account("all").status()[0].used == 1
    assert (state_folder.exists(), list(temp.iterdir())) == (False, [])


@pytest.mark.parametrize("given_to", ["instrument", "turn"])
def test_a_background_response_is_charged_once_though_it_is_polled_after_a_restart(provider, client, traces, given_to):
    pytest.importorskip("openai", "1.82")
    if given_to == "turn":
        goes_through(client, budget=DAILY)
        traces.clear()
    provider.play(*[Reply(id="job", input=20_000, output=10_000, extra={"background": True})] * 2)
    for _ in range(2):
        spanledger.uninstrument()
        traces.instrument(budgets=[DAILY] if given_to == "instrument" else [])
        client.responses.retrieve("job")
    assert traces.one("model_call")["cost_usd"] == 0.15


def test_the_commands_find_and_name_the_file(restart, client, state_folder, capsys):
    restart()
    spanledger.uninstrument()
    (file,) = state_folder.glob("*/*.db")
    assert main(["check"]) == 0
    shown = capsys.readouterr().out
    assert str(file) in shown
    assert "serves one machine" in shown
    assert main(["budgets", "list", "--json"]) == 0
    out, err = capsys.readouterr()
    assert [item["used"] for item in json.loads(out)["budgets"]] == [2]
    assert err == f"spanledger: the store is {file}, which serves this machine only.\n"
    assert main(["budgets", "set", "daily", "model_calls=4"]) == 0
    assert restart() == 2
    with pytest.raises(spanledger.BudgetExhausted):
        ask(client)


def test_the_command_says_that_it_cannot_reach_a_budget_with_no_window(restart, capsys):
    Path("own.toml").write_text('[[budget]]\nper = "all"\nmodel_calls = 9')
    restart(config="own.toml")
    assert main(["budgets", "set", "all", "model_calls=99", "--config", "own.toml"]) == 2
    assert "has no window" in capsys.readouterr().err
