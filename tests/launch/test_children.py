"""A process and those that it starts: they are all traced, and share the budgets that have no window."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path
from socket import create_server
from tempfile import TemporaryDirectory

import pytest
from budget_apps import ask, goes_through, in_flight
from budget_redis import until
from cli_apps import (
    CALLS,
    DEADLINE_S,
    NO_EXPORT,
    SCRIPTS,
    WAYS,
    app,
    finish,
    of_kind,
    plainly,
    run,
    spans_in,
    start_in,
    started,
)
from cli_collector import collector

import spanledger
from spanledger import Budget
from spanledger._budgets.shared import folders
from spanledger._config import defaults

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and a shell")

each_way = pytest.mark.parametrize("way", WAYS)
UNTOLD = """
import os, sys, requests
body = {"model": "gpt-4o", "messages": [], "max_tokens": 100}
try:
    for _ in range(int(sys.argv[1])):
        requests.post(open(os.path.dirname(__file__) + "/url").read(), json=body)
except Exception as error:
    print(type(error).__name__)
"""


@pytest.fixture(autouse=True)
def temp(monkeypatch):
    """It is not under `tmp_path`, which is too long for the name of a fork server's socket."""
    with TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture
def step(tmp_path, provider):
    """The command of a script that knows nothing of spanledger and needs no variable. It takes a number of calls."""
    (tmp_path / "url").write_text(os.environ["OPENAI_BASE_URL"] + "/chat/completions")
    return app(tmp_path, UNTOLD, name="step.py")


@pytest.fixture
def as_an_app(monkeypatch):
    monkeypatch.setattr(defaults, "is_isolated", False)


@pytest.mark.slow
@each_way
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_shares_its_parents_budget_which_ends_with_them(way, method, provider, tmp_path, temp):
    source = f"""
        import multiprocessing
        if __name__ == "__main__":
            first = calls(2)
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(first, sum(pool.map(calls, [1] * 9, 1)), calls(1))
    """
    ended = start_in(way, tmp_path, {"per": "all", "model_calls": 5}, source)
    if method != "fork":  # These have helper processes that outlive the app, so the next app may have to tidy up.
        until(lambda: folders._remove_abandoned(temp) or not any(temp.iterdir()))
    assert (ended.without_alerts(), len(provider.bill), list(temp.iterdir())) == ((0, "2 3 0\n", ""), 5, [])


@pytest.mark.slow
@each_way
def test_a_python_child_is_capped_however_it_is_started(way, step, provider, tmp_path):
    source = f"""
        import subprocess, sys
        step = {[*step, "1"]!r}
        calls(1)
        os.system("PYTHONPATH=. " + " ".join(step))
        subprocess.run([step[0], "-I", *step[1:]], cwd="/")
        subprocess.run(step, env={{}}, cwd="/")
        subprocess.run("python " + " ".join(step[1:]), shell=True, env={{"PATH": os.path.dirname(sys.executable)}})
        os.waitpid(os.posix_spawn(step[0], step, {{}}), 0)
        print(calls(9))
    """
    ended = start_in(way, tmp_path, {"per": "all", "model_calls": 7}, source)
    assert (ended.without_alerts(), len(provider.bill)) == ((0, "1\n", ""), 7)


@pytest.mark.slow
@each_way
def test_another_program_gets_the_environment_that_was_spelled_out_and_the_turn_stays_exact(way, provider, tmp_path):
    source = """
        import subprocess
        with spanledger.turn() as turn:
            calls(1)
            subprocess.run(["/usr/bin/env"], env={"ONLY": "this"})
        print(turn.report.usage.exact)
    """
    assert start_in(way, tmp_path, {"per": "all", "model_calls": 5}, source) == (0, "ONLY=this\nTrue\n", "")


@pytest.mark.slow
def test_a_parent_that_uses_no_model_still_hands_the_run_to_its_own_python(step, provider, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!{sys.executable}\n{UNTOLD}")
    script.chmod(0o755)
    source = f"import subprocess; subprocess.run([{str(script)!r}, '9'], env={{}})"
    ended = run("--total", "model_calls=2", "--out", tmp_path / "t", *app(tmp_path, source))
    assert (ended.code, ended.out, len(provider.bill)) == (3, "BudgetExhausted\n", 2)
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == 3


@pytest.mark.slow
def test_the_processes_of_one_run_share_it_and_the_next_run_starts_afresh(step, provider, tmp_path, temp):
    (tmp_path / "own.toml").write_text('[[budget]]\nper = "all"\nmodel_calls = 3\naction = "stop"')
    script = f"{' '.join(step)} 2; exec {' '.join(step)} 2"
    for billed in (3, 6):
        run("--quiet", "--config", tmp_path / "own.toml", "sh", "-c", script)
        assert (len(provider.bill), list(temp.iterdir())) == (billed, [])


@pytest.mark.slow
@each_way
def test_a_process_counts_in_memory_until_it_starts_another(way, provider, tmp_path):
    source = """
        import glob, platform, subprocess
        def files():
            return len(glob.glob(os.environ["TMPDIR"] + "/spanledger-shared-*"))
        calls(1)
        platform.processor()
        print(files())
        subprocess.run("true")
        print(files())
    """
    assert start_in(way, tmp_path, {"per": "all", "model_calls": 5}, source).out.split() == ["0", "1"]


def test_what_is_in_flight_and_a_keys_own_limits_are_carried_over(as_an_app, step, provider, traces, api):
    traces.instrument(budgets=[Budget(name="all", per="all", output_tokens=50, action="stop")], max_wait=0)
    spanledger.account("all").set_limits(output_tokens=150)
    with in_flight(provider, lambda: ask(api.client, max_tokens=100), output=20):
        assert plainly(*step, 1).out == "BudgetExhausted\n"
    assert plainly(*step, 1).out == ""
    assert goes_through(api.client, max_tokens=1)
    assert spanledger.account("all").status()[0].used == sum(reply.output for reply in provider.bill)


def test_an_alert_is_not_repeated_after_the_move(as_an_app, provider, traces, api):
    traces.instrument(budgets=[Budget(per="all", model_calls=9, warn_at=0.1, action="stop")])
    ask(api.client)
    subprocess.run("true", check=True)
    ask(api.client)
    assert [span["budget.state"] for span in traces.of("budget")] == ["warning"]


def test_uninstrument_leaves_the_environment_as_it_was(as_an_app):
    before = dict(os.environ)
    spanledger.instrument(budgets=[Budget(model_calls=1)])
    assert dict(os.environ) != before
    spanledger.uninstrument()
    assert dict(os.environ) == before


def test_a_stores_password_is_not_handed_on_and_the_child_is_rationed(as_an_app, step, provider, monkeypatch):
    pytest.importorskip("redis")
    budget = Budget(per="all", model_calls=40, action="stop")
    monkeypatch.setenv("SPANLEDGER_STORE_URL", "redis://:hunter2@127.0.0.1:1")
    spanledger.instrument(budgets=[budget])
    shown = subprocess.check_output([sys.executable, "-c", "import os; print(os.environ)"], env={}, text=True)
    assert "model_calls" in shown
    assert "hunter2" not in shown
    monkeypatch.delenv("SPANLEDGER_STORE_URL")
    spanledger.instrument(store_url="redis://:hunter3@127.0.0.1:1")
    assert "hunter3" not in str(os.environ)
    assert "Give it SPANLEDGER_STORE_URL" in plainly(*step, 9).err
    assert len(provider.bill) == 2


@pytest.mark.slow
def test_under_opentelemetry_instrument_a_child_exports_once_whatever_its_pythonpath(step, provider):
    script = f"{' '.join(step)} 1; PYTHONPATH= {' '.join(step)} 1"
    parent = sys.executable, "-c", f"import os; os.system({script!r})"
    with collector() as received:
        env = NO_EXPORT | received.environment | {"OTEL_TRACES_EXPORTER": "otlp"}
        env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        assert plainly(SCRIPTS / "opentelemetry-instrument", *parent, env=env) == (0, "", "")
    assert received.span_names == ["chat gpt-4o"] * 2


def test_a_python_outside_any_app_loads_nothing_of_ours():
    source = "import sys; print([name for name in sys.modules if 'spanledger' in name])"
    assert plainly(sys.executable, "-c", source).out == "[]\n"


@pytest.mark.integration
def test_an_mcp_server_is_capped_though_it_is_started_through_another_program(step, provider, tmp_path):
    pytest.importorskip("mcp.server.mcpserver")
    server = f"""
        import runpy, sys
        from mcp.server import MCPServer
        sys.argv[1:] = ["2"]
        runpy.run_path({step[1]!r})
        MCPServer("research", log_level="CRITICAL").run()
    """
    source = f"""
        import asyncio
        from mcp import Client, StdioServerParameters
        async def main():
            started = StdioServerParameters(command={shutil.which("env")!r}, args={app(tmp_path, server, name="s.py")})
            async with Client(started) as client:
                await client.list_tools()
        asyncio.run(main())
        print(calls(9))
    """
    assert run("--quiet", "--total", "model_calls=3", *app(tmp_path, CALLS, source)).out == "1\n"


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a fork from another child")
def test_gunicorns_workers_share_it_though_their_master_never_loads_the_app(provider, tmp_path):
    pytest.importorskip("gunicorn")
    source = """
        spanledger.instrument(budgets=[spanledger.Budget(per="all", model_calls=3, action="stop")])
        def web(environ, start):
            start("200 OK", [])
            return [b"%d" % calls(2)]
    """
    app(tmp_path, CALLS, source)
    with create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = SCRIPTS / "gunicorn", "--max-requests", "1", "-b", f"fd://{listener.fileno()}", "app:web"
        with started(*server, env={"HOME": str(tmp_path)}, cwd=tmp_path, pass_fds=[listener.fileno()]) as process:
            served = [json.load(urllib.request.urlopen(url, timeout=DEADLINE_S)) for _ in range(3)]
            process.terminate()
            finish(process)
    assert served == [2, 1, 0]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("first", [0, 1], ids=["the worker calls first", "root calls first"])
def test_a_worker_that_gives_up_root_shares_it(first, provider, tmp_path):
    source = f"""
        import encodings.idna, genai_prices.data, netrc, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # The store has a thread.
        calls({first})
        if os.fork() == 0:
            os.setuid(65534)
            calls(2)
            os._exit(0)
        os.wait()
        calls(9)
    """
    ended = start_in("instrument", tmp_path, {"per": "all", "model_calls": 4}, source, env={"TMPDIR": "/tmp"})
    assert (ended.without_alerts(), len(provider.bill)) == ((0, "", ""), 4)
