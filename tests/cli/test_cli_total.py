"""`spanledger run --total`."""

import os
import signal
import sys

import cli_apps
import pytest
from budget_redis import until
from cli_apps import CLIENT, SPANLEDGER, app, run
from scripted_provider import Reply

CALLS = """
import spanledger

def calls(count, tenant=None):
    for _ in range(count):
        try:
            with spanledger.turn(attributes={"tenant.id": tenant}):
                ask(max_tokens=100)
        except spanledger.BudgetExhausted as refusal:
            print(refusal.budget)
"""


@pytest.fixture(autouse=True)
def _priced(provider):
    provider.script = lambda asked: Reply(input=10, output=100)  # $0.001025


def test_it_caps_all_processes_together_and_each_run_starts_from_zero(provider, tmp_path):
    workers = """
        import multiprocessing, subprocess, sys
        if sys.argv[1:]:
            calls(9)
        else:
            calls(1)
            client.close()  # A child must not share its parent's connection.
            client = openai.OpenAI()
            forked = multiprocessing.get_context("fork").Process(target=calls, args=[9])
            forked.start()
            spawned = subprocess.Popen([sys.executable, __file__, "child"], cwd="/")
            forked.join(), spawned.wait()
    """
    for runs in (1, 2):
        ended = run("--total", "cost_usd=0.0105", *app(tmp_path, CLIENT, CALLS, workers))
        assert (ended.code, len(provider.bill), ended.out.split()) == (3, 10 * runs, ["total"] * 9)
        assert ended.rows[-1] == "spanledger: --total refused a call, so the exit code is 3."


@pytest.mark.slow
@pytest.mark.parametrize(("source", "code"), [("calls(2)", 0), ("calls(3); exit(7)", 7), ("calls(2); ask()", 1)])
def test_otherwise_the_exit_code_is_the_apps(tmp_path, source, code):
    assert run("--quiet", "--total", " Model-Calls = 2 ", *app(tmp_path, CLIENT, CALLS, source)).code == code


@pytest.mark.slow
def test_it_holds_beside_the_apps_own_settings_and_store(provider, tmp_path):
    source = """
        each = spanledger.Budget(name="each", per="tenant.id", model_calls=2, action="stop")
        spanledger.instrument(budgets=[each], store_url="sqlite:///own.db")
        calls(4, "a"), calls(2, "b")
        print(*(spanledger.account("each", key).status()[0].used for key in "ab"))
    """
    command = app(tmp_path, CLIENT, CALLS, source)
    assert run("--total", "model_calls=3", *command, cwd=tmp_path).out.split() == ["each", "each", "total", "2", "1"]
    assert (run("--total", "model_calls=3", *command, cwd=tmp_path).code, len(provider.bill)) == (0, 4)


@pytest.mark.slow
def test_a_turns_budget_that_is_named_total_stays_in_the_apps_store(provider, tmp_path):
    source = """
        with spanledger.turn(budget=spanledger.Budget(name="total", per="team", model_calls=2, action="stop")):
            calls(3)
    """
    for _ in range(2):
        command = app(tmp_path, cli_apps.CALLS, source)
        run("--total", "model_calls=9", *command, env={"SPANLEDGER_STORE_URL": f"sqlite:///{tmp_path}/own.db"})
    assert len(provider.bill) == 2


@pytest.mark.slow
def test_it_is_one_total_also_where_a_process_has_a_budget_of_its_name(provider, tmp_path):
    source = """
        calls(2)
        spanledger.instrument(budgets=[spanledger.Budget(name="total", per="all", model_calls=9, action="stop")])
        calls(2)
        print(*(spanledger.account(name).status()[0].used for name in ("total", "total-2")))
    """
    assert run("--total", "model_calls=3", *app(tmp_path, cli_apps.CALLS, source)).out == "1 3\n"


DETACHED = """
import os, time
while not os.path.exists("go"):
    time.sleep(0.02)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of the processes that are left behind")
@pytest.mark.parametrize("starter", ["python", "shell"])
def test_a_worker_that_outlives_the_command_keeps_the_total_and_then_removes_it(provider, tmp_path, starter):
    (tmp_path / "temp").mkdir()
    env = {"TMPDIR": str(tmp_path / "temp")}
    worker = app(tmp_path, DETACHED, cli_apps.CALLS, "print(calls(9))", name="worker.py")
    first = app(tmp_path, cli_apps.CALLS, "calls(2)", name="first.py")
    command = "sh", "-c", f"{' '.join(first)}; {' '.join(worker)} >said 2>&1 &"
    if starter == "python":
        start = f"import subprocess; said = open('said', 'w'); subprocess.Popen({worker}, stdout=said, stderr=said)"
        command = app(tmp_path, cli_apps.CALLS, "calls(2)", start)
    try:
        assert run("--total", "model_calls=5", *command, cwd=tmp_path, env=env).code == 0
        assert run("--quiet", "--total", "model_calls=5", "true", env=env).code == 0  # which clears what is abandoned
    finally:
        (tmp_path / "go").touch()
    until(lambda: not any((tmp_path / "temp").iterdir()))
    until(lambda: (tmp_path / "said").read_text())
    *alerts, served = (tmp_path / "said").read_text().splitlines()
    assert (served, len(provider.bill)) == ("3", 5)
    assert [alert.startswith("spanledger: Budget 'total'") for alert in alerts] == [True, True]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_the_total_of_a_run_that_was_killed_is_removed_by_the_next(tmp_path):
    env = {"TMPDIR": str(tmp_path)}
    with cli_apps.started(SPANLEDGER, "run", "--total", "tokens=5", "sh", "-c", "echo; cat", env=env) as killed:
        killed.stdout.readline()
        os.killpg(killed.pid, signal.SIGKILL)
    assert list(tmp_path.glob("spanledger-shared-*"))
    run("--quiet", "--total", "tokens=5", "true", env=env)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_it_refuses_at_once_while_its_file_is_out(provider, tmp_path):
    source = """
        import glob, sqlite3
        from spanledger._budgets.shared import sqlite_file
        sqlite_file.BUSY_S = 0.05
        print(calls(1))
        other = sqlite3.connect(*glob.glob(os.environ["TMPDIR"] + "/spanledger-shared-*/*/*.db"))
        other.execute("BEGIN IMMEDIATE")
        print(calls(3))
    """
    ended = run("--total", "model_calls=100", *app(tmp_path, cli_apps.CALLS, source), env={"TMPDIR": str(tmp_path)})
    assert (ended.code, ended.out.split()) == (3, ["1", "0"])


@pytest.mark.slow
def test_a_run_inside_a_run_keeps_to_both(provider, tmp_path):
    inner = SPANLEDGER, "run", "--quiet", "--total", "model_calls=9", *app(tmp_path, CLIENT, CALLS, "calls(3)")
    assert (run("--quiet", "--total", "model_calls=2", *inner).code, len(provider.bill)) == (3, 2)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_it_holds_for_an_app_that_gives_up_root(provider, tmp_path):
    source = "import os; calls(1); os.fork() and (os.wait(), os._exit(0)); os.setuid(65534); calls(3)"
    ended = run("--total", "model_calls=3", *app(tmp_path, CLIENT, CALLS, source))
    assert (ended.code, len(provider.bill)) == (3, 3)


@pytest.mark.parametrize(
    ("limits", "message"), [("cost=5", "Did you mean 'cost_usd'"), ("", "needs a limit"), ("5", "NAME=NUMBER")]
)
def test_a_malformed_total_does_not_start_the_app(tmp_path, limits, message):
    ended = run("--total", limits, *app(tmp_path, "print('ran')"))
    assert (ended.code, ended.out, ended.err.startswith("spanledger: --total: ")) == (2, "", True)
    assert message in ended.err


@pytest.mark.slow
@pytest.mark.parametrize(("count", "said"), [(2, False), (3, True)])
def test_a_budget_that_may_have_been_meant_as_a_total_gets_a_hint(tmp_path, count, said):
    ended = run("--budget", "model_calls=2", *app(tmp_path, CLIENT, CALLS, f"calls({count})"))
    assert ended.rows[-1].endswith("To cap the whole command, use --total.") is said
