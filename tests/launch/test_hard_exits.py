"""Processes that run no exit handlers, and ones that give up root."""

import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from cli_apps import CLIENT, SCRIPTS, SPANLEDGER, app, finish, of_kind, run, spans_in, started
from cli_collector import collector
from scripted_provider import Reply

each_launcher = pytest.mark.parametrize(
    "launcher", [(SPANLEDGER, "run", "--quiet"), (SCRIPTS / "opentelemetry-instrument",)], ids=["run", "distro"]
)
EXPORT = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_LOGS_EXPORTER": "none"}


@pytest.mark.slow
@each_launcher
def test_a_forked_child_that_leaves_by_os_exit_sends_its_turn_and_keeps_its_code(launcher, tmp_path, provider):
    provider.play(Reply(input=7, tools=["search"]))
    source = """
        import os, pickle
        if os.fork() == 0:
            ask(tools=TOOLS)
            pickle.loads(pickle.dumps(os._exit))
            os._exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    command = *launcher, *app(tmp_path, CLIENT, source)
    with collector() as received, started(*command, env=EXPORT | received.environment) as process:
        assert finish(process).out == "5\n"
    assert received.span_names == ["chat gpt-4o", "execute_tool search", "invoke_agent loop", "tool_round"]
    assert [*received.input_tokens().values()] == [7]


@pytest.mark.slow
@each_launcher
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_is_ended_by_its_with_block_sends_its_workers_calls(launcher, method, tmp_path, provider):
    if method == "spawn" and SPANLEDGER not in launcher and version("opentelemetry-sdk").startswith("1.41."):
        pytest.skip("this release of opentelemetry-instrument does not instrument a spawned child")
    source = f"""
        import multiprocessing, signal

        def work(number):
            ask()
            return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                print(all(pool.map(work, range(6))))
    """
    command = *launcher, *app(tmp_path, CLIENT, source)
    env = EXPORT | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with collector() as received, started(*command, env=env | received.environment) as process:
        assert finish(process).out == "True\n"
    assert received.span_names == ["chat gpt-4o"] * 6


@pytest.mark.slow
def test_sigterm_lets_a_worker_finish_its_providers_last_export(tmp_path):
    source = """
        import multiprocessing, os, signal, time, spanledger
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

        class Slow(SpanExporter):
            def export(self, spans):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)
                print(*[span.name for span in spans])

        def work():
            provider = TracerProvider()
            provider.add_span_processor(BatchSpanProcessor(Slow(), schedule_delay_millis=600_000))
            spanledger.instrument(tracer_provider=provider)
            spanledger.charge(1, name="search")
            provider.shutdown()

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    with started(*app(tmp_path, source)) as process:
        assert finish(process).out == "charge search\n"


@each_launcher
def test_flush_sends_what_has_ended_as_often_as_it_is_called_and_ends_no_turn(launcher, tmp_path, provider):
    provider.play(Reply(input=1), Reply(input=20))
    source = """
        import os, signal, spanledger
        with spanledger.turn() as turn:
            for _ in range(2):
                ask()
                print(spanledger.flush(), turn.report.outcome)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    command = *launcher, *app(tmp_path, CLIENT, source)
    with collector() as received, started(*command, env=EXPORT | received.environment) as process:
        assert finish(process).out == "True None\n" * 2
    assert (received.span_names, [*received.input_tokens().values()]) == (["chat gpt-4o"] * 2, [21])


@pytest.mark.slow
def test_flush_gives_up_on_a_collector_that_never_answers(tmp_path, provider):
    source = "import spanledger; ask(); print(spanledger.flush(timeout=0.1))"
    with collector(answers=False) as received:
        assert run(*app(tmp_path, CLIENT, source), env=received.environment).out == "False\n"


NOBODY = 65534
PRELOAD = "import genai_prices.data, encodings.idna, os\nclient.chat.completions"  # The new user may not reach them.


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("when", ["while it runs", "after closing its files", "before tracing starts"])
def test_an_app_that_gives_up_root_keeps_its_receipt_its_file_and_its_exit_code(when, tmp_path, provider):
    provider.play(Reply(truncated=True))
    drop = f"os.setgid({NOBODY}); os.setuid({NOBODY})"
    env = {"TMPDIR": str(tmp_path)} if when == "while it runs" else {"TMPDIR": "/tmp"}  # Only root can enter the first.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        own = Path(folder, "own")
        source = PRELOAD, drop, "ask()"
        if when == "after closing its files":
            reuse = f"files = [open({str(own)!r}, 'a') for _ in range(20)]"
            source = PRELOAD, "os.closerange(3, 20)", drop, reuse, "ask()"
        elif when == "before tracing starts":  # Our module runs the app's own one first.
            ours = "import concurrent.futures.thread, spanledger._launch.start"
            first = CLIENT, PRELOAD, ours, f"if '_SPANLEDGER_RUN' in os.environ: {drop}"
            (tmp_path / "sitecustomize.py").write_text("\n".join(first))
            env, source = env | {"PYTHONPATH": str(tmp_path)}, ["from sitecustomize import ask", "ask()"]
        program = "\n".join([CLIENT if "PYTHONPATH" not in env else "", *source])
        ended = run("--fail-incomplete", "--out", tmp_path / "t", sys.executable, "-c", program, env=env)
        assert not own.exists() or own.read_text() == ""
    assert (ended.code, ended.rows[0].endswith("for 1 model call")) == (3, True), ended.err
    assert len(of_kind(spans_in(tmp_path / "t"), "model_call")) == 1
