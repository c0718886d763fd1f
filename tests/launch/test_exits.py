"""Signals, exits and forks under `spanledger run`."""

import os
import pty
import signal
import socket
import sys
import urllib.request

import pytest
from cli_apps import CLIENT, DEADLINE_S, SPANLEDGER, app, finish, named, of_kind, run, spans_in, started
from cli_collector import collector
from scripted_provider import Reply

WAIT = "print('ready'); import time\nwhile True: time.sleep(0.01)"

# Says which signals it gets, in order. SIGWINCH has the highest number, so it overtakes none that is on its way.
LISTENER = """
import signal
wanted = {signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGWINCH}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready")
while (number := signal.sigwait(wanted)) != signal.SIGWINCH:
    print(number.name)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_words", "sent", "code"),
    [
        ("", None, 0),
        ("raise KeyError", None, 1),
        (WAIT, signal.SIGINT, -signal.SIGINT),
        (WAIT, signal.SIGTERM, -signal.SIGTERM),
    ],
    ids=["normal", "exception", "Ctrl-C", "SIGTERM"],
)
def test_open_turns_end_with_their_usage_and_are_sent_on_any_exit(tmp_path, provider, last_words, sent, code):
    provider.play(Reply(tools=["search"], input=100), Reply(input=20))
    source = """
        import spanledger, threading
        ask(tools=TOOLS)
        asked = threading.Event()

        def in_the_background():
            with spanledger.turn("open"):
                ask()
                asked.set()
                threading.Event().wait()

        threading.Thread(target=in_the_background, daemon=True).start()
        asked.wait()
    """
    command = SPANLEDGER, "run", "--out", tmp_path / "t", *app(tmp_path, CLIENT, source, last_words)
    with collector() as received, started(*command, env=received.environment) as process:
        if sent:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(sent)
        ended = finish(process)
    assert ended.code == code
    spans = spans_in(tmp_path / "t")
    turns = {(turn["total.input_tokens"], turn["outcome"]) for turn in of_kind(spans, "turn")}
    assert turns == {(100, "incomplete"), (20, "cancelled")}
    assert received.span_names == sorted(span["name"] for span in spans)
    assert [*received.input_tokens().values()] == [120]
    assert "2 turns: 1 cancelled, 1 incomplete" in ended.rows


def test_sigterm_while_the_main_thread_holds_our_lock_still_ends_the_turn(tmp_path):
    source = """
        import signal, spanledger, time
        from spanledger._support.lock import LOCK
        with spanledger.turn("open"):
            with LOCK:
                signal.raise_signal(signal.SIGTERM)
            while True:
                time.sleep(0.01)
    """
    assert run("--out", tmp_path / "t", *app(tmp_path, source)).code == -signal.SIGTERM
    assert named(spans_in(tmp_path / "t"), "invoke_agent open")["error.type"] == "shutdown"


@pytest.mark.slow
def test_sigterm_kills_even_if_the_lock_is_never_let_go(tmp_path):
    source = """
        import signal, spanledger, time
        from spanledger._support.lock import LOCK
        with spanledger.turn("open"), LOCK:
            signal.raise_signal(signal.SIGTERM)
            while True:
                time.sleep(0.01)
    """
    assert run(*app(tmp_path, source)).code == -signal.SIGTERM


@pytest.mark.slow
def test_an_apps_own_sigterm_handler_rules_until_it_restores_the_default(tmp_path):
    source = """
        import pickle, signal, spanledger
        assert pickle.loads(pickle.dumps(signal.signal)) is signal.signal  # as a pool's initializer must
        with spanledger.turn("open"):
            print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
            before = signal.signal(signal.SIGTERM, lambda *_: print("handled"))
            signal.raise_signal(signal.SIGTERM)
            print(before is signal.SIG_DFL, spanledger.current_turn().report.outcome)
            signal.signal(signal.SIGTERM, before)
            signal.raise_signal(signal.SIGTERM)
            print("survived")
    """
    ended = run("--out", tmp_path / "t", *app(tmp_path, source))
    assert (ended.code, ended.out.splitlines()) == (-signal.SIGTERM, ["True", "handled", "True None"])
    assert named(spans_in(tmp_path / "t"), "invoke_agent open")["outcome"] == "cancelled"


@pytest.mark.slow
def test_each_signal_reaches_the_app_once_whether_sent_to_us_the_group_or_by_the_terminal(tmp_path):
    keyboard, terminal = pty.openpty()
    take_terminal = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    command = sys.executable, "-c", take_terminal, SPANLEDGER, "run", *app(tmp_path, LISTENER)
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin, started(*command, stdin=stdin) as process:

        def hears(name):
            assert process.stdout.readline() == f"{name}\n"

        hears("ready")
        process.send_signal(signal.SIGHUP)
        hears("SIGHUP")
        # Stopped, so that a relayed copy would come after the app has taken the first, and not merge with it.
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        keys.write(b"\x03")
        hears("SIGINT")
        os.killpg(process.pid, signal.SIGUSR1)
        hears("SIGUSR1")
        process.send_signal(signal.SIGCONT)
        for number in signal.SIGTERM, signal.SIGINT:
            process.send_signal(number)
            hears(number.name)
        process.send_signal(signal.SIGWINCH)
        assert finish(process)[:2] == (0, "")


@pytest.mark.slow
def test_an_app_that_is_killed_outright_keeps_the_calls_that_had_ended(tmp_path, provider):
    source = "import os, spanledger\nwith spanledger.turn(): ask(), os.kill(os.getpid(), 9)"
    ended = run(*app(tmp_path, CLIENT, source))
    assert ended.code == -signal.SIGKILL
    assert ended.rows[0].endswith("for 1 model call")
    assert ended.rows[-1] == "The totals may be too low: at least 1 span never arrived."


@pytest.mark.slow
def test_killing_the_command_outright_kills_the_app(tmp_path):
    with started(SPANLEDGER, "run", *app(tmp_path, LISTENER), env={"TMPDIR": str(tmp_path)}) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == "SIGHUP\n"
        process.kill()
        assert finish(process) == (-signal.SIGKILL, "", "")  # The app held these pipes open.


@pytest.mark.slow
def test_forks_beside_busy_threads_neither_hang_nor_end_their_parents_turn(tmp_path):
    source = """
        import multiprocessing, spanledger, threading

        def work(name):
            with spanledger.turn(name):
                pass

        def busy():
            while not done.wait(0.001):
                work("busy")

        done = threading.Event()
        threading.Thread(target=busy).start()
        with spanledger.turn("parent"):
            for _ in range(10):
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    pool.apply(work, ["child"])
        done.set()
    """
    assert run("--quiet", "--out", tmp_path / "t", *app(tmp_path, source)).code == 0
    spans = spans_in(tmp_path / "t")
    names = [span["name"] for span in spans]
    assert (names.count("invoke_agent parent"), names.count("invoke_agent child")) == (1, 10)
    assert len({span["id"] for span in spans}) == len(spans)


@pytest.mark.integration
def test_preloaded_gunicorn_workers_do_not_repeat_their_parents_spend(tmp_path, provider):
    provider.play(Reply(tools=["search"], input=1000))
    provider.script = lambda asked: Reply(input=10)
    source = """
        ask(tools=TOOLS)  # leaves a turn open across the fork
        client.close()

        def application(environ, start_response):
            openai.OpenAI().responses.create(model="gpt-4o", input="Hello")
            start_response("200 OK", [])
            return [b"done"]
    """
    app(tmp_path, CLIENT, source)
    with socket.create_server(("127.0.0.1", 0)) as listener, collector() as received:
        server = sys.executable, "-m", "gunicorn", "--preload", "-w", "2", "-b", f"fd://{listener.fileno()}", "app"
        env = received.environment | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        with started(SPANLEDGER, "run", *server, env=env, cwd=tmp_path, pass_fds=[listener.fileno()]) as process:
            for _ in range(4):
                with urllib.request.urlopen(f"http://127.0.0.1:{listener.getsockname()[1]}", None, DEADLINE_S) as reply:
                    assert reply.read() == b"done"
            process.terminate()
            ended = finish(process)
    assert ended.code == 0
    assert "1 turn: 1 incomplete" in ended.rows
    assert received.span_names.count("chat gpt-4o") == 5
    assert sum(received.input_tokens().values()) == 1040
