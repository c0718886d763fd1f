"""Alerts of real processes: fleets, children and exits."""

import signal
from contextlib import ExitStack

import pytest
from alert_receiver import SECRET, heard
from budget_redis import RedisServer, until
from cli_apps import CALLS, SPANLEDGER, WAYS, app, finish, plainly, run, start_in, started

pytestmark = pytest.mark.slow

SPEND = """
import multiprocessing, os, signal, subprocess, sys, time, spanledger
DAILY = spanledger.Budget(name="daily", per="tenant.id", window="day", cost_usd=10)

def spend(tenant="acme"):
    with spanledger.turn(attributes={"tenant.id": tenant}, budget=DAILY):
        spanledger.charge(8)
"""
ONE_WARNING = [("warning", "acme")]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_starting_posts_and_logs(way, provider, hook, tmp_path):
    budget = {"name": "daily", "per": "all", "window": "day", "model_calls": 4, "warn_at": [0.5, 0.75]}
    ended = start_in(way, tmp_path, budget, "print(calls(6))", env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    assert ended.out == "4\n"
    assert [(alert["state"], alert["used"]) for alert in hook.alerts] == [
        ("warning", 2),
        ("warning", 3),
        ("exhausted", 4),
    ]
    assert ended.err.count("spanledger: Budget 'daily'") == 3


@pytest.mark.parametrize("store", ["sqlite", pytest.param("redis", marks=pytest.mark.integration)])
def test_a_fleet_sends_each_alert_once(store, provider, hook, tmp_path):
    (tmp_path / "own.toml").write_text(f"""
        budget = {{ per = "all", window = "month", model_calls = 20, warn_at = [0.25, 0.5, 0.75], action = "stop" }}
        alerts = {{ webhook = "{hook.url}" }}
    """)
    command = app(tmp_path, CALLS, "spanledger.instrument(config='own.toml')\nprint(calls(12))")
    with ExitStack() as stack:
        url = stack.enter_context(RedisServer()).url if store == "redis" else "sqlite:///budgets.db"
        options = {"cwd": tmp_path, "env": {"SPANLEDGER_STORE_URL": url}}
        workers = [stack.enter_context(started(*command, **options)) for _ in range(3)]
        assert sum(int(finish(worker).out) for worker in workers) == 20
    assert sorted(alert["used"] for alert in hook.alerts) == [5, 10, 15, 20]


def test_a_budget_per_turn_writes_to_stderr_only_if_the_app_has_set_up_logging(provider, hook, tmp_path):
    options = {"env": {"SPANLEDGER_ALERT_WEBHOOK": hook.url}}
    quiet = run("--budget", "model_calls=1", *app(tmp_path, CALLS, "calls(1)"), **options)
    logged = run("--budget", "model_calls=1", *app(tmp_path, CALLS, "import logging; logging.basicConfig(); calls(1)"))
    assert heard(hook) == [("warning", None)]
    assert "Budget 'default'" not in quiet.err
    assert "WARNING:spanledger.alerts.turn:spanledger: Budget 'default' of one turn" in logged.err


EXITS = {
    "return": "spend()",
    "os._exit": "spend(); os._exit(0)",
    "SIGTERM": "spend(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
    "fork": "(os.wait() if os.fork() else (spend(), os._exit(0)))",
    "pool": "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(spend)",
}


@pytest.mark.parametrize("way", EXITS)
def test_an_exit_waits_for_a_retry(way, hook, tmp_path):
    hook.statuses = [503]
    ended = run("--quiet", *app(tmp_path, SPEND, EXITS[way]), env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    assert ended.code == (-signal.SIGTERM if way == "SIGTERM" else 0)
    assert heard(hook) == ONE_WARNING * 2
    assert "gave up" not in ended.err


@pytest.mark.parametrize("way", ["return", "os._exit", "SIGTERM"])
def test_an_exit_gives_up_on_stuck_receivers_and_says_so(way, hook, tmp_path):
    hook.may_answer.clear()
    first = "spanledger.instrument(on_budget=lambda alert: time.sleep(600)); spend('bolt')"
    ended = run("--quiet", *app(tmp_path, SPEND, first, EXITS[way]), env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    for destination in ("the webhook", "on_budget"):
        assert f"gave up on 2 alerts for {destination}: the process exited first." in ended.err
    assert "collector" not in ended.err
    assert SECRET not in ended.err


def test_a_delivery_imports_nothing_that_a_fork_could_interrupt(hook, tmp_path):
    code = """
        spanledger.instrument(store_url="memory")
        loaded = set(sys.modules)
        spend()
        spanledger.flush()
        print(sorted(name for name in set(sys.modules) - loaded if not name.startswith("spanledger")))
    """
    ended = plainly(*app(tmp_path, SPEND, code), env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    assert (ended.out, heard(hook)) == ("[]\n", ONE_WARNING)


def test_a_forked_child_does_not_send_its_parents_waiting_alerts(hook, tmp_path):
    hook.statuses = [503]
    code = "spanledger.instrument(); spend('a'); spend('b')\n(os.wait() if os.fork() else spend('c'))"
    plainly(*app(tmp_path, SPEND, code), env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    keys = [key for _, key in heard(hook)]
    assert (len(keys), keys.count("b"), set(keys)) == (4, 1, set("abc"))  # One is the retry.


CHILD = """
def child():
    print(os.environ)
    spend()

if sys.argv[1:] == ["child"]:
    child()
    sys.exit()
"""
CHILDREN = {
    "subprocess": "subprocess.run([sys.executable, __file__, 'child'])",
    "own environment": "subprocess.run([sys.executable, __file__, 'child'], env={'TMPDIR': os.environ['TMPDIR']})",
    "spawn": "process = multiprocessing.get_context('spawn').Process(target=child); process.start(); process.join()",
}


@pytest.mark.parametrize("way", CHILDREN)
def test_a_childs_alert_reaches_receivers_that_it_is_not_given(way, hook, tmp_path):
    (tmp_path / "tmp").mkdir()
    parent = f"""
    if __name__ == "__main__":
        spanledger.instrument(alert_webhook=input(), on_budget=lambda alert: print("passed", alert.resets_at.tzinfo))
        {CHILDREN[way]}
    """
    with started(*app(tmp_path, SPEND, CHILD, parent), env={"TMPDIR": str(tmp_path / "tmp")}) as process:
        ended = finish(process, hook.url)
    assert heard(hook) == ONE_WARNING
    assert ended.out.count("passed UTC") == 1
    assert "_SPANLEDGER_CALLS" in ended.out
    assert SECRET not in ended.out + ended.err
    assert list((tmp_path / "tmp").iterdir()) == []


def test_the_variable_is_not_added_to_a_childs_own_environment_and_its_alert_comes_while_the_parent_runs(
    hook, tmp_path
):
    command = app(tmp_path, SPEND, CHILD, "subprocess.run([sys.executable, __file__, 'child'], env={}); input()")
    env = {"SPANLEDGER_ALERT_WEBHOOK": hook.url, "SPANLEDGER_STORE_URL": "memory"}
    with started(SPANLEDGER, "run", "--quiet", *command, env=env) as process:
        assert until(lambda: heard(hook)) == ONE_WARNING
        ended = finish(process, "\n")
    assert "SPANLEDGER_ALERT_WEBHOOK" in ended.out
    assert SECRET not in ended.out + ended.err


def test_a_child_that_outlives_the_holder_of_the_url_says_what_it_cannot_send(hook, tmp_path):
    code = """
    if sys.argv[1:]:
        sys.stdin.read()  # This ends when the parent has.
        spend()
    else:
        spanledger.instrument(alert_webhook=input())
        reading, writing = os.pipe()
        subprocess.Popen([sys.executable, __file__, "child"], stdin=reading)
    """
    with started(*app(tmp_path, SPEND, code)) as process:
        ended = finish(process, hook.url)
    assert hook.alerts == []
    assert "Budget 'daily' for 'acme'" in ended.err
    assert "gave up on 1 alert for the webhook: a child process is not given alert_webhook" in ended.err


def test_a_program_that_took_the_holders_place_says_what_it_cannot_send(hook, tmp_path):
    code = """
    if sys.argv[1:]:
        spend()
    else:
        spanledger.instrument(alert_webhook=input())
        os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    with started(*app(tmp_path, SPEND, code)) as process:
        assert "gave up on 1 alert for the webhook" in finish(process, hook.url).err


@pytest.mark.integration
def test_an_exit_under_gevent_waits_for_a_retry(hook, tmp_path):
    pytest.importorskip("gevent")
    hook.statuses = [503]
    patch = "from gevent import monkey; monkey.patch_all()"
    run("--quiet", *app(tmp_path, patch, SPEND, "spend()"), env={"SPANLEDGER_ALERT_WEBHOOK": hook.url})
    assert heard(hook) == ONE_WARNING * 2
