"""Under `spanledger run`, tracing starts when a process first needs it, and holds as if it had always been on."""

import json
import os
import runpy
import signal
from pathlib import Path

import pytest
from cli_apps import CLIENT, SPANLEDGER, app, finish, named, of_kind, run, spans_in, started
from cli_collector import collector

import spanledger._launch
from spanledger._instrument import LIBRARIES

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")
ASK = """
def ask():
    import openai
    openai.OpenAI(max_retries=0).chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
"""


def test_every_package_that_is_patched_starts_it():
    autostart = runpy.run_path(Path(spanledger._launch.__file__).parent / "bootstrap/_spanledger_autostart.py")
    # The patches on urllib3's retries matter only inside a request that has started tracing.
    packages = {*autostart["PACKAGES"], *autostart["HTTP_MODULES"], "urllib3.util.retry"}
    patched = {module for library in LIBRARIES for patches in library.patches for module in patches.targets}
    assert len(patched) > 50
    assert {module for module in patched if not any(f"{module}.".startswith(f"{name}.") for name in packages)} == set()


def test_a_process_that_uses_no_model_loads_none_of_it(tmp_path):
    source = """
        import asyncio, concurrent.futures.thread, importlib.util, json, logging, multiprocessing, subprocess, sys
        assert importlib.util.find_spec("openai").origin.endswith("__init__.py")
        print(json.dumps([name for name in sys.modules if name.startswith(("spanledger", "opentelemetry", "wrapt"))]))
    """
    ended = run(*app(tmp_path, source))
    assert (json.loads(ended.out), ended.rows) == ([], ["spanledger: no model calls were traced."])


@pytest.mark.parametrize(
    "first",
    [
        "import importlib; importlib.import_module('openai._base_client')",
        "import opentelemetry.trace; assert opentelemetry.trace.get_tracer and opentelemetry.sdk.trace",
        "import spanledger.asgi; assert spanledger.turn",
        "import os; os.environ.pop('_SPANLEDGER_RUN'); os.environ['SPANLEDGER_BUDGET'] = 'model_calls=0'",
        "import sys; sys.path.insert(0, 'shadows')",
        """
        import importlib.util, sys
        spec = importlib.util.find_spec("openai")
        spec.loader = loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["openai"] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        """,
    ],
    ids=["by name", "opentelemetry", "spanledger", "changed settings", "changed path", "lazily"],
)
def test_a_call_is_traced_and_budgeted_whatever_came_before_the_import(tmp_path, provider, first):
    (tmp_path / "shadows").mkdir()
    (tmp_path / "shadows" / "wrapt.py").write_text("raise ImportError")
    rest = """
        import os, sys
        before = dict(os.environ), sys.path[:]
        ask()
        import spanledger
        assert (os.environ, sys.path) == before
        try:
            ask()
        except spanledger.BudgetExhausted:
            print("refused")
    """
    options = "--quiet", "--total", "model_calls=1", "--budget", "model_calls=5", "--on-exhausted", "stop", "--out", "t"
    ended = run(*options, *app(tmp_path, first, ASK, rest), cwd=tmp_path)
    assert (ended.code, ended.out, len(provider.bill)) == (3, "refused\n", 1), ended.err
    calls = of_kind(spans_in(tmp_path / "t"), "model_call")
    assert [call["outcome"] for call in calls] == ["completed", "incomplete"]


def test_it_starts_whole_when_the_app_is_first_to_import_something_that_we_need(tmp_path):
    pytest.importorskip("redis")
    env = {"SPANLEDGER_STORE_URL": f"unix://{tmp_path}/redis.sock"}
    source = """
        import sys
        before = {*sys.modules, *sys.stdlib_module_names}
        import opentelemetry
        print(*{name.partition(".")[0] for name in sys.modules} - before)
    """
    needed = run("--quiet", *app(tmp_path, source), env=env).out.split()
    assert {"redis", "wrapt"} < set(needed)
    for name in filter(str.isidentifier, needed):
        assert run("--quiet", *app(tmp_path, f"import {name}, spanledger"), env=env) == (0, "", ""), name


def test_threads_that_all_import_the_client_at_once_are_all_traced(tmp_path, provider):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            for result in [pool.submit(ask) for _ in range(4)]:
                result.result()
    """
    assert run("--quiet", "--out", "t", *app(tmp_path, ASK, source), cwd=tmp_path) == (0, "", "")
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == len(provider.bill) == 4


@posix
def test_sigterm_ends_the_turn_of_a_thread_that_was_first_to_import_anything(tmp_path, provider):
    source = """
        import threading, time
        def work():
            import spanledger
            with spanledger.turn("job"):
                ask()
                print("ready")
                time.sleep(60)
        threading.Thread(target=work, daemon=True).start()
        while True:
            time.sleep(0.05)
    """
    with started(SPANLEDGER, "run", "--quiet", "--out", tmp_path / "t", *app(tmp_path, ASK, source)) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert finish(process).code == -signal.SIGTERM
    assert named(spans_in(tmp_path / "t"), "invoke_agent job")["total.model_calls"] == 1


@posix
def test_signal_functions_that_were_imported_first_do_not_show_our_handler(tmp_path):
    source = """
        from signal import SIG_DFL, SIGTERM, getsignal, signal
        import spanledger
        print(getsignal(SIGTERM) is SIG_DFL, signal(SIGTERM, print) is SIG_DFL)
    """
    assert run("--quiet", *app(tmp_path, source)) == (0, "True True\n", "")


@posix
def test_a_workers_event_loop_keeps_the_wakeup_descriptor_that_it_set_first(tmp_path):
    source = """
        import asyncio, multiprocessing, os, signal

        async def serve():
            heard = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
            import spanledger
            os.kill(os.getpid(), signal.SIGUSR1)
            await asyncio.wait_for(heard.wait(), 20)
            print("heard")

        def work():
            asyncio.run(serve())

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    assert run("--quiet", *app(tmp_path, source)) == (0, "heard\n", "")


def test_a_call_in_an_exit_handler_that_was_registered_first_is_sent(tmp_path, provider):
    with collector() as received:
        command = app(tmp_path, "import atexit; atexit.register(lambda: ask())", CLIENT)
        assert run("--quiet", *command, env=received.environment) == (0, "", "")
        assert received.span_names == ["chat gpt-4o"]


def test_pytest_which_has_its_own_import_hook_is_traced(tmp_path, provider):
    python, test = app(tmp_path, ASK, "def test_it(): ask()", name="test_it.py")
    ended = run(python, "-m", "pytest", "-q", "-W", "error", "-p", "no:cacheprovider", test, cwd=tmp_path)
    assert ended.code == 0, ended.out
    assert "for 1 model call" in ended.rows[0]
