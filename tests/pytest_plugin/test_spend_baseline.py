"""The plugin in real runs of pytest, on a small project of its own."""

import json
import sys
import textwrap

import pytest
from cli_apps import CALLS, CLIENT, SPANLEDGER, app, finish, started
from scripted_provider import Reply, agent_script

AGENT = """
    import os, spanledger

    @spanledger.tool
    def search():
        for _ in range(int(os.environ.get("SEARCHES", 1))):
            client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "Hello"}])

    def test_agent():
        ask()
        search()

    def test_steady():
        ask()

    def test_free():
        assert client
"""


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, source, name="test_app.py"):
        (self.folder / name).write_text(CLIENT + textwrap.dedent(source))

    def pytest(self, *options, before=(), **env):
        with started(*before, sys.executable, "-m", "pytest", "-q", *options, cwd=self.folder, env=env) as process:
            return finish(process)

    def check(self, *options, **env):
        return self.pytest("--spend-baseline", "spend.json", *options, **env)

    def update(self, *options, **env):
        ended = self.check("--spend-update", *options, **env)
        assert "wrote spend.json" in ended.out, ended
        return json.loads((self.folder / "spend.json").read_text())["tests"]


@pytest.fixture
def project(tmp_path, provider, monkeypatch):
    # These two plugins take most of the time that pytest needs to start.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:langsmith_plugin")
    provider.script = lambda asked: Reply(input=1000, output=100)
    made = Project(tmp_path)
    made.write(AGENT)
    return made


def calls(tests):
    return {name.partition("::")[2]: spent["total"].get("model_calls") for name, spent in tests.items()}


def test_a_test_that_grows_fails_and_names_the_model_and_the_tool(project):
    side_call = {"model_calls": 1, "input_tokens": 1000, "output_tokens": 100, "cost_usd": 0.00021}
    recorded = project.update()
    assert calls(recorded) == {"test_agent": 2, "test_steady": 1}
    assert recorded["test_app.py::test_agent"]["total"]["cost_usd"] == 0.00371
    assert recorded["test_app.py::test_agent"]["tools"] == {"search": side_call | {"tool_calls": 1}}
    assert project.check("--spend-tolerance", "0").code == 0

    grown = project.check(SEARCHES="2")
    assert (grown.code, "1 failed, 2 passed" in grown.out) == (1, True)
    assert "model 'gpt-4o-mini-2024-07-18' grew: model_calls 1 -> 2 (+100%)" in grown.out
    assert "tool 'search' grew" in grown.out
    assert "gpt-4o-2024-08-06" not in grown.out
    assert project.check("--spend-tolerance", "50%", SEARCHES="2").code == 0
    assert project.check(SEARCHES="0").code == 0


@pytest.mark.slow
def test_xdist_writes_the_same_file_and_fails_the_same_test(project):
    project.write("def test_old(): ask()" + "\n" + textwrap.dedent(AGENT))
    project.update()
    project.write(AGENT)
    project.update("-n", "2")
    spread = (project.folder / "spend.json").read_bytes()
    (project.folder / "spend.json").unlink()
    project.update()
    assert (project.folder / "spend.json").read_bytes() == spread
    grown = project.check("-n", "2", SEARCHES="3")
    assert "1 failed, 2 passed" in grown.out
    assert "tool 'search' grew" in grown.out
    assert "; 1 over" in grown.out


@pytest.mark.slow
def test_an_update_keeps_what_did_not_run_or_failed_and_drops_what_is_gone(project):
    project.write("def test_other(): ask()", "test_other.py")
    project.update()
    assert calls(project.update("-k", "agent", SEARCHES="2")) == {"test_agent": 3, "test_steady": 1, "test_other": 1}
    (project.folder / "test_other.py").unlink()
    assert calls(project.update("test_app.py::test_agent", SEARCHES="bad")) == {"test_agent": 3, "test_steady": 1}


@pytest.mark.slow
def test_spend_with_no_baseline_or_no_price_fails(project):
    project.update()
    project.write("""
        def test_new(): ask()
        def test_steady(): client.chat.completions.create(model="house", messages=[])
    """)
    failed = project.check().out
    assert "it spends, but has no baseline in spend.json" in failed
    assert "unpriced_calls 0 -> 1" in failed
    assert "2 failed" in failed


@pytest.mark.slow
def test_a_test_that_was_expected_to_fail_fails_the_run_for_its_spend(project):
    project.update()
    project.write("import pytest\n@pytest.mark.xfail(strict=False)\ndef test_steady(): ask(), ask()")
    assert project.check().code == 1


@pytest.mark.slow
@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_subtests_are_judged_as_one_test(project):
    project.write("""
        import os

        def test_parts(subtests):
            for part in range(3):
                with subtests.test():
                    assert str(part) != os.environ.get("BROKEN")
                    for _ in range(int(os.environ.get("CALLS", 1))):
                        ask()
    """)
    assert calls(project.update()) == calls(project.update(BROKEN="1")) == {"test_parts": 3}
    assert "1 failed" in project.check(CALLS="4").out


def test_each_test_gets_its_own_calls_from_tasks_threads_and_fixtures(project, provider):
    provider.script = agent_script()
    project.write("""
        import asyncio, threading, unittest, pytest, spanledger
        held = []

        @pytest.fixture(scope="session")
        def shared(): ask()

        @pytest.fixture
        def own(shared): ask()

        @pytest.fixture
        def anyio_backend(): return "asyncio"

        def test_fixtures(own): ask()

        @pytest.mark.anyio
        async def test_async():
            async with openai.AsyncOpenAI() as chat:
                await asyncio.gather(*(chat.chat.completions.create(model="gpt-4o", messages=[]) for _ in range(3)))

        def test_leaves_things_open():
            held.append(ask(stream=True))
            next(held[0])
            ask(tools=TOOLS)

        def test_cleans_up():
            held.pop().close()
            spanledger.uninstrument()

        class TestCase(unittest.TestCase):
            def test_thread(self):
                (thread := threading.Thread(target=ask)).start()
                thread.join()
    """)
    expected = {"test_fixtures": 2, "test_async": 3, "test_leaves_things_open": 2, "TestCase::test_thread": 1}
    assert calls(project.update()) == expected


@pytest.mark.integration
def test_recorded_responses_count_as_when_they_were_live(project, provider):
    pytest.importorskip("vcr")
    project.write("""
        import vcr

        @vcr.use_cassette("agent.yaml")
        def test_recorded():
            ask()
            list(ask(stream=True))
    """)
    live = project.update()
    assert project.update() == live
    assert (len(provider.bill), live["test_app.py::test_recorded"]["total"]["cost_usd"]) == (2, 0.007)


@pytest.mark.slow
def test_without_its_option_it_imports_and_patches_nothing(project):
    project.write("""
        import sys

        def test_untouched():
            loaded = {name for name in sys.modules if name.startswith(("spanledger", "opentelemetry", "msgspec"))}
            ours = "", "._pytest", "._pytest.plugin", "._config", "._config.defaults"
            assert loaded == {f"spanledger{name}" for name in ours}
    """)
    ended = project.pytest("-p", "spanledger", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert ended.code == 0, ended.out


@pytest.mark.slow
@pytest.mark.parametrize("before", [(), (SPANLEDGER, "run", "--quiet")], ids=["alone", "under run"])
def test_budgets_stay_in_the_tests_process_but_not_in_that_of_an_app_which_a_test_starts(project, provider, before):
    daily = "spanledger.instrument(budgets=[spanledger.Budget(per='all', window='day', model_calls=1, action='stop')])"
    app(project.folder, CALLS, daily, "calls(2)")
    app(project.folder, CALLS, daily, name="conftest.py")
    project.write("""
        import subprocess, sys
        from conftest import calls

        def test_it():
            assert calls(2) == 1
            subprocess.run([sys.executable, "app.py"], check=True)
    """)
    for billed in (2, 3):
        ended = project.pytest("-p", "spanledger", before=before, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        assert (ended.code, len(provider.bill)) == (0, billed), ended.out


@pytest.mark.slow
def test_pytest_under_spanledger_run_gets_no_warning_of_it(project):
    ended = project.pytest("-k", "free", before=(SPANLEDGER, "run", "--quiet"))
    assert (ended.code, "cannot be rewritten: spanledger" in ended.out + ended.err) == (0, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "there is no baseline spend.json. Record one with --spend-update"),
        ("<<<<<<< HEAD", ["--spend-update"], "as after a merge conflict"),
        ('{"name": "a package"}', ["--spend-update"], "it is not a baseline"),
        ('{"version": 2, "tests": {}}', [], "reads only version 1"),
        ('{"version": 1, "tests": {"t": {"total": {"cost_usd": "1"}}}}', [], "the entry of 't' is not"),
        (None, ["--spend-tolerance", "ten"], "--spend-tolerance must be a finite number"),
    ],
)
def test_a_bad_file_or_option_stops_the_run_and_changes_nothing(project, content, options, message):
    path = project.folder / "spend.json"
    if content:
        path.write_text(content)
    ended = project.check(*options)
    assert (ended.code, message in ended.err) == (pytest.ExitCode.USAGE_ERROR, True), ended
    assert (path.read_text() if path.exists() else None) == content
