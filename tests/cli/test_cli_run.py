import json
import os
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from cli_apps import CALLS, CLIENT, SCRIPTS, SPANLEDGER, app, finish, named, of_kind, run, spans_in, started
from scripted_provider import Reply

from spanledger._cli.main import main

ROOT = Path(__file__).parents[2]


def test_the_demo_gets_the_receipt_that_the_manual_shows(tmp_path):
    command = sys.executable, ROOT / "examples" / "demo.py"
    ended = run("--budget", "model_calls=4", "--out", tmp_path / "t", *command, env={"COLUMNS": "80"})
    assert ended.code == 0
    assert ended.out.endswith("None of the four is late.\n")
    # gpt-4o: 4,453 in at $2.50 and 171 out at $10; gpt-4o-mini: 1,840 in at $0.15 and 11 out at $0.60
    assert ended.rows[:2] == [
        "spanledger: $0.0131 for 10 model calls",
        "3 turns: 2 completed, 1 failed; 1 exhausted a budget",
    ]
    assert "invoke_agent refund 853 38 $0.0025 failed: ConnectionError" in ended.rows
    assert "└─ budget exhausted: 5 of 4 model calls (default, alert)" in ended.rows
    assert "gpt-4o-mini-2024-07-18 1,840 11 $0.0003 1 call" in ended.rows
    shown = (ROOT / "docs/trace-an-app.md").read_text(encoding="utf-8").partition("```text\n")[2].partition("```")[0]
    assert {" ".join(line.split()) for line in shown.splitlines()} - set(ended.rows) == {"..."}
    assert "parcel" not in (tmp_path / "t").read_text()


def test_the_app_keeps_its_streams_arguments_files_and_exit_code_and_loads_nothing_more(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "temp").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("theirs = True")
    source = """
        import json, os, sitecustomize, sys, threading
        os.write(int(sys.argv[1]), b"inherited")
        print("its own words", file=sys.stderr)
        heavy = "openai", "anthropic", "langchain", "rich", "grpc", "genai_prices", "opentelemetry.exporter"
        loaded = [name for name in sys.modules if name.startswith(heavy)]
        print(json.dumps([input(), sys.argv[2:], sitecustomize.theirs, loaded, threading.active_count()]))
        sys.exit(7)
    """
    env = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(tmp_path / "temp")}
    env["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:9"
    with (tmp_path / "extra").open("w") as extra:
        command = *app(tmp_path, source), extra.fileno(), "--quiet", "--", "a b"
        ended = run("--fail-incomplete", "--", *command, stdin="typed\n", env=env, pass_fds=[extra.fileno()])
    assert ended.code == 7
    assert json.loads(ended.out) == ["typed", ["--quiet", "--", "a b"], True, [], 1]
    assert ended.rows == ["its own words", "spanledger: no model calls were traced."]
    assert (tmp_path / "extra").read_text() == "inherited"
    assert list((tmp_path / "temp").iterdir()) == []


@pytest.mark.slow
def test_options_reach_a_python_subprocess_in_another_directory_and_out_appends(tmp_path, provider):
    (tmp_path / "own.toml").write_text('[prices."gpt-4o"]\ninput_mtok = 1000\noutput_mtok = 0')
    (tmp_path / "t").write_text('{"resourceSpans":[]}\n')
    provider.play(Reply(input=500))
    source = """
        import spanledger
        try:
            with spanledger.turn("job"):
                ask(), ask()
        except spanledger.BudgetExhausted:
            print("refused")
    """
    child = app(tmp_path, CLIENT, source, name="child.py")
    parent = app(tmp_path, f"import subprocess; subprocess.run({child!r}, cwd='/', check=True)")
    options = "--quiet", "--out", "t", "--config", "own.toml", "--budget", "model_calls=1", "--on-exhausted", "stop"
    assert run(*options, *parent, cwd=tmp_path) == (0, "refused\n", "")
    turn = named(spans_in(tmp_path / "t"), "invoke_agent job")
    assert (turn["outcome"], turn["total.cost_usd"], len(provider.bill)) == ("incomplete", 0.5, 1)
    assert (tmp_path / "t").read_text().startswith('{"resourceSpans":[]}\n')


def test_a_python_without_spanledger_runs_on_with_one_line(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    ended = run(tmp_path / "bare" / "bin" / "python", "-c", "print('ran')")
    assert (ended.code, ended.out) == (0, "ran\n")
    assert ended.rows[0].endswith("python runs untraced and with no budget: spanledger is not installed there.")
    assert ended.rows[1].startswith("spanledger: nothing was traced")
    assert len(ended.rows) == 2


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("with spanledger.turn() as turn: turn.mark_incomplete()", 3),
        ("with suppress(KeyError), spanledger.turn(): raise KeyError", 3),
        ("with spanledger.turn(), suppress(KeyError), spanledger.turn(): raise KeyError", 0),
    ],
    ids=["incomplete", "failed", "an inner turn that was put right"],
)
def test_fail_incomplete_judges_outermost_turns_whatever_is_sampled(tmp_path, body, code):
    command = app(tmp_path, "import spanledger; from contextlib import suppress", body)
    ended = run("--fail-incomplete", *command, env={"OTEL_TRACES_SAMPLER": "always_off"})
    assert ended.code == code
    assert ("--fail-incomplete" in ended.err) == bool(code)
    assert "a sampler dropped spans" in ended.err


def test_fail_incomplete_counts_a_truncated_call_outside_any_turn(tmp_path, provider):
    provider.play(Reply(truncated=True, input=1000, output=100))
    ended = run("--fail-incomplete", *app(tmp_path, CLIENT, "ask()"))
    assert "chat gpt-4o 1,000 100 $0.0035 incomplete: output_truncated" in ended.rows
    assert "sampler" not in ended.err
    assert ended.code == 3


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (["--budget", "cost=1"], {}, "--budget: unknown limit 'cost'. Did you mean 'cost_usd'?"),
        (["--budget", ""], {}, "--budget is empty"),
        (["--on-exhausted", "stpo"], {}, "--on-exhausted: unknown action 'stpo'. Did you mean 'stop'?"),
        (["--config", "absent.toml"], {}, "--config: 'absent.toml': cannot read"),
        (["--out", "no/such/file"], {}, "--out: cannot write to no/such/file: No such file"),
        ([], {"SPANLEDGER_BUDGET": "tokens=-1"}, "SPANLEDGER_BUDGET: tokens must be finite, not negative"),
        ([], {"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:4318"}, "OTEL_EXPORTER_OTLP_ENDPOINT: not a collector's URL"),
    ],
)
def test_a_malformed_setting_stops_it_before_the_app_starts(tmp_path, monkeypatch, capsys, options, env, message):
    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(["run", *options, "touch", "started"]) == 2
    assert f"spanledger: {message}" in capsys.readouterr().err
    assert os.listdir() == []


def test_under_opentelemetry_instrument_the_same_message_is_logged_and_calls_are_refused(
    tmp_path, provider, monkeypatch, capsys
):
    monkeypatch.setenv("SPANLEDGER_BUDGET", "cost=1")
    assert main(["run", "true"]) == 2
    env = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    with started(SCRIPTS / "opentelemetry-instrument", *app(tmp_path, CALLS, "calls(1)"), env=env) as process:
        ended = finish(process)
    assert (ended.code, provider.requests) == (0, [])
    assert ended.err.startswith(capsys.readouterr().err + "spanledger: every model call is refused until")
    assert '"name": "chat gpt-4o"' in ended.out


@pytest.mark.slow
def test_price_gives_a_model_its_rates_and_adds_to_the_variable(tmp_path, provider):
    provider.script = lambda asked: Reply(input=1000, output=100)
    source = "for model in 'ours', 'free', 'theirs': client.chat.completions.create(model=model, messages=[])"
    options = "--total", "cost_usd=1", "--price", "ours=2.5/10", "--price", "free=0", "--out", tmp_path / "t"
    assert run(*options, *app(tmp_path, CLIENT, source), env={"SPANLEDGER_PRICES": "theirs=1/0"}).code == 0
    assert [call["cost_usd"] for call in of_kind(spans_in(tmp_path / "t"), "model_call")] == [0.0035, 0, 0.001]


def test_a_command_that_cannot_be_run_gets_a_shells_exit_code(tmp_path):
    missing = run(tmp_path / "absent")
    assert (missing.code, missing.rows) == (
        127,
        [f"spanledger: cannot run {tmp_path}/absent: No such file or directory."],
    )
    script = run(app(tmp_path, "")[1])
    assert script.code == 126
    assert "Permission denied. Try: spanledger run python" in script.err


def test_with_no_command_it_shows_how_to_give_one(capsys):
    assert main(["run", "--quiet"]) == 2
    assert "spanledger run python app.py" in capsys.readouterr().err


def test_a_closed_stderr_leaves_the_exit_code_alone(tmp_path):
    with started(SPANLEDGER, "run", "sh", "-c", "read line; exit 5") as process:
        process.stderr.close()
        process.stdin.close()
        assert process.wait() == 5


def test_it_knows_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"spanledger {version('spanledger')}\n"


@pytest.mark.slow
def test_work_in_threads_and_pools_keeps_its_turn_and_budget_and_workers_keep_neither(tmp_path, provider):
    source = """
        import asyncio, multiprocessing, spanledger, threading
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from multiprocessing.pool import ThreadPool

        def where(_=None):
            turn = spanledger.current_turn()
            return turn and turn.report.name

        async def from_asyncio():
            await asyncio.get_running_loop().run_in_executor(None, ask)

        fork = multiprocessing.get_context("fork")
        with spanledger.turn("forks"), fork.Pool(1) as one, ProcessPoolExecutor(1, fork) as other:
            print(one.apply(where), other.submit(where).result())
        executor = ThreadPoolExecutor(1)
        with spanledger.turn("first", budget=spanledger.Budget(model_calls=5, action="stop")):
            pool = ThreadPool(1)
            executor.submit(ask).result()
            pool.map(ask, ["Hello"])
            for thread in threading.Thread(target=ask), threading.Timer(0, ask):
                thread.start()
                thread.join()
            asyncio.run(from_asyncio())
            print(type(executor.submit(ask).exception()).__name__)
        print(executor.submit(where).result(), pool.apply(where))
        with spanledger.turn("second"):
            print(*executor.map(where, [1]), pool.apply(where), *pool.imap(func=where, iterable=[1]))
    """
    ended = run("--out", tmp_path / "t", *app(tmp_path, CLIENT, source))
    assert ended.out.splitlines() == ["None None", "BudgetExhausted", "None None", "second second second"]
    spans = spans_in(tmp_path / "t")
    first = named(spans, "invoke_agent first")
    assert {call["parent"] for call in of_kind(spans, "model_call")} == {first["id"]}
    assert first["total.model_calls"] == len(provider.bill) == 5
