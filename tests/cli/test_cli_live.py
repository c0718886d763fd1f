"""`spanledger run --live`, on a pipe and on a real terminal."""

import re
import threading

import pytest
from cli_apps import CALLS, CLIENT, SPANLEDGER, app, finish, run, started
from scripted_provider import Reply, agent_script
from terminals import on_a_terminal

from spanledger._cli.live import LiveView
from spanledger._launch import feeds
from spanledger._launch.live_events import LiveEvent
from spanledger._launch.shared_file import SharedFile

LIVE = ("--live", "--quiet")
CALL = "chat gpt-4o 1,000 in, 100 out $0.0035"


@pytest.fixture
def priced(provider):
    """Each call costs $0.0035."""
    provider.script = lambda asked: Reply(input=1000, output=100)


def events(lines):
    """The lines without their prefix, their padding and their durations."""
    return [" ".join(re.sub(r"^spanledger: | \d+\.\ds\b", "", line).split()) for line in lines]


@pytest.mark.slow
def test_a_call_is_shown_while_the_app_runs_as_a_plain_line(tmp_path, priced):
    command = app(tmp_path, CALLS, "calls(1); print(input())")
    with started(SPANLEDGER, "run", "--live", *command, env={"FORCE_COLOR": "1"}) as process:
        line = process.stderr.readline()
        ended = finish(process, "typed\n")
    assert re.fullmatch(r"spanledger: chat gpt-4o  \d+\.\ds  1,000 in, 100 out  \$0.0035  so far \$0.0035\n", line)
    assert (ended.code, ended.out) == (0, "typed\n")
    assert "1 model call" in ended.err


@pytest.mark.slow
def test_the_cost_and_the_caps_are_those_of_all_processes_and_each_refusal_is_shown(tmp_path, priced):
    source = """
        import subprocess, sys
        if sys.argv[1:]:
            calls(1)
        else:
            subprocess.run([sys.executable, __file__, "child"], capture_output=True)
            with spanledger.turn():
                calls(3)
    """
    ended = run(*LIVE, "--total", "cost_usd=1,model_calls=2", *app(tmp_path, CALLS, source))
    shown = [event for event in events(ended.rows) if event.startswith("chat")]
    assert shown == [
        f"{CALL} so far $0.0035 left: $0.9965 of $1.00 (total, stop), 1 of 2 model calls (total, stop)",
        f"{CALL} so far $0.0070 left: $0.993 of $1.00 (total, stop), 0 of 2 model calls (total, stop)",
        *["chat gpt-4o refused: spent left: 0 of 2 model calls (total, stop)"] * 2,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("own_provider", [False, True])
def test_it_needs_no_span(tmp_path, priced, own_provider):
    setup = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
    """
    command = app(tmp_path, CALLS, setup if own_provider else "", "calls(1)")
    ended = run(*LIVE, *command, env={"OTEL_TRACES_SAMPLER": "always_off"})
    assert events(ended.rows) == [f"{CALL} so far $0.0035"]


@pytest.mark.slow
def test_spend_that_is_not_exact_is_marked_as_on_the_receipt(tmp_path, provider):
    provider.play(
        Reply(input=1000, output=100), Reply(input=5, output=5), Reply(reports_usage=False), Reply(status=500)
    )
    source = """
        import contextlib, spanledger
        ask()
        client.chat.completions.create(model="unheard-of", messages=[])
        ask()
        with contextlib.suppress(openai.APIError):
            ask()
        spanledger.charge(0.5, name="search")
    """
    ended = run("--live", *app(tmp_path, CLIENT, source))
    _, unpriced, estimated, failed, charge = events(ended.rows)[:5]
    assert unpriced == "chat unheard-of 5 in, 5 out unpriced so far $0.0035+"
    assert re.fullmatch(r"chat gpt-4o ~\d+ in, ~\d+ out ~\$[\d.]+ so far ~\$[\d.]+\+", estimated)
    assert failed.startswith("chat gpt-4o failed: openai.InternalServerError $0.0000 so far")
    total = re.fullmatch(r"charge search \$0.5000 so far (~\$0.50\d\d\+)", charge)[1]
    assert ended.rows[5].startswith(f"spanledger: {total} for")


@pytest.mark.slow
def test_tools_are_shown_with_their_endings_and_no_content(tmp_path, provider):
    provider.script = agent_script()
    source = """
        import contextlib, spanledger

        @spanledger.tool
        def search(query):
            if query == "private":
                raise KeyError(query)

        with spanledger.turn(budget=spanledger.Budget(tool_calls=2, action="stop")):
            for query in "fine", "private", "late":
                with contextlib.suppress(Exception):
                    search(query)
    """
    ended = run(*LIVE, *app(tmp_path, source))
    assert [event for event in events(ended.rows) if event.startswith("execute_tool")] == [
        "execute_tool search left: 1 of 2 tool calls (turn, stop)",
        "execute_tool search failed: KeyError left: 0 of 2 tool calls (turn, stop)",
        "execute_tool search refused: spent left: 0 of 2 tool calls (turn, stop)",
    ]
    assert "private" not in ended.err


@pytest.mark.slow
def test_an_async_agents_streamed_calls_its_tools_and_a_refused_round_are_shown_in_order(tmp_path, provider):
    pytest.importorskip("langchain_openai")
    provider.script = agent_script(rounds=2)
    source = """
        import asyncio
        from langchain.agents import create_agent

        def search(query: str):
            "Search."
            return "found"

        async def main():
            async for _ in create_agent("openai:gpt-4o", [search]).astream({"messages": "Hi"}, stream_mode="messages"):
                pass

        asyncio.run(main())
    """
    ended = run(*LIVE, "--total", "tool_rounds=1,model_calls=9", *app(tmp_path, source))
    shown = [event for event in events(ended.rows) if event.startswith(("chat", "execute_tool"))]
    assert [re.sub(r" \d+ in.* so far \S+", "", event) for event in shown] == [
        "chat gpt-4o left: 8 of 9 model calls (total, stop)",
        "execute_tool search left: 0 of 1 tool rounds (total, stop)",
        "chat gpt-4o left: 7 of 9 model calls (total, stop)",
        "execute_tool search refused: spent left: 0 of 1 tool rounds (total, stop)",
    ]


def test_a_host_that_was_not_read_marks_the_total():
    view = LiveView()
    assert "api.example.com" in view.describe(LiveEvent("unseen", "api.example.com"))
    charge = LiveEvent("charge", "charge search", usage={"spanledger.cost_usd": 0.5})
    assert view.describe(charge) == "charge search  $0.5000  so far $0.5000+"


HALF_LINES = """
    import sys, termios, spanledger

    def charge_and_wait(name):
        "The test answers once it has seen the charge. Its answer is not echoed."
        spanledger.charge(1, name=name)
        sys.stdin.readline()

    modes = termios.tcgetattr(0)
    termios.tcsetattr(0, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])

    print("The answer", end="", flush=True)
    charge_and_wait("one")
    print(" is 42.")

    print("[#   ] 25%", end="", file=sys.stderr, flush=True)
    charge_and_wait("two")
    print("\\r[####] 100%", file=sys.stderr)

    termios.tcsetattr(0, termios.TCSANOW, modes)
    print("Your name? ", end="", flush=True)
    spanledger.charge(1, name="three")
    print("Hello,", input())
"""


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 24], ids=["at the bottom", "with room below"])
def test_half_a_line_a_progress_bar_and_a_prompt_stay_whole(tmp_path, rows):
    with on_a_terminal(SPANLEDGER, "run", *LIVE, *app(tmp_path, HALF_LINES), rows=rows) as terminal:
        for name, answer in ("one", "\n"), ("two", "\n"), ("three", "Ada\n"):
            terminal.wait_for(f"charge {name}")
            terminal.type(answer)
        terminal.wait_for_the_end()
    assert terminal.lines == [
        "spanledger: charge one  $1.0000  so far $1.0000",
        "The answer is 42.",
        "spanledger: charge two  $1.0000  so far $2.0000",
        "[####] 100%",
        "spanledger: charge three  $1.0000  so far $3.0000",
        "Your name? Ada",
        "Hello, Ada",
    ]


@pytest.mark.slow
def test_the_app_keeps_its_terminal(tmp_path):
    source = """
        import os
        is_ours = os.tcgetpgrp(1) == os.getpgrp()
        print(len({os.ttyname(stream) for stream in (0, 1, 2)}), *os.get_terminal_size(1), is_ours)
    """
    with on_a_terminal(SPANLEDGER, "run", *LIVE, *app(tmp_path, source), rows=30, columns=90) as terminal:
        terminal.wait_for_the_end()
    assert terminal.output == "1 90 30 True\r\n"


@pytest.mark.slow
def test_a_name_stays_text_and_a_long_line_is_folded_above_the_apps(tmp_path):
    source = r"""
        import spanledger
        print("half", end="", flush=True)
        spanledger.charge(1, name="\x1b[2J[bold]\r\u202e" + "x" * 40)
    """
    with on_a_terminal(SPANLEDGER, "run", *LIVE, *app(tmp_path, source), columns=30) as terminal:
        terminal.wait_for_the_end()
    *ours, last = terminal.lines
    assert last == "half"
    assert r"\x1b[2J[bold]\r\u202e" + "x" * 40 in "".join(ours)


@pytest.mark.slow
def test_nothing_is_drawn_over_a_full_screen_app(tmp_path):
    pytest.importorskip("curses")
    source = """
        import curses, time, spanledger
        def draw(screen):
            spanledger.charge(1, name="one")
            time.sleep(0.5)
            screen.addstr("drawn")
            screen.refresh()
        curses.wrapper(draw)
    """
    with on_a_terminal(SPANLEDGER, "run", *LIVE, *app(tmp_path, source)) as terminal:
        terminal.wait_for_the_end()
    assert terminal.output.index("drawn") < terminal.output.index("charge one")


@pytest.mark.slow
def test_a_dumb_terminal_gets_plain_lines(tmp_path):
    command = app(tmp_path, "import spanledger; spanledger.charge(1, name='one')")
    with on_a_terminal(SPANLEDGER, "run", *LIVE, *command, env={"TERM": "dumb"}) as terminal:
        terminal.wait_for_the_end()
    assert terminal.output == "spanledger: charge one  $1.0000  so far $1.0000\r\n"


@pytest.mark.slow
def test_a_closed_stderr_changes_nothing_for_the_app(tmp_path):
    source = "import spanledger; input(); spanledger.charge(1, name='one'); print('done')"
    with started(SPANLEDGER, "run", *LIVE, *app(tmp_path, source)) as process:
        process.stderr.close()
        ended = finish(process, "\n")
    assert (ended.code, ended.out) == (0, "done\n")


def test_a_feed_is_replaced_when_it_is_large_and_loses_no_line(tmp_path, monkeypatch):
    monkeypatch.setattr(feeds, "ROTATE_AT_BYTES", 10)
    path = tmp_path / "feed"
    path.touch()
    received = []
    replaced = threading.Event()

    def consume(lines):
        received.extend(lines)
        if received and not path.stat().st_size:
            replaced.set()

    with path.open("ab", buffering=0) as slow_writer, feeds.followed(path, consume):
        slow_writer.write(b"a long first line\nhalf")
        assert replaced.wait(90)
        slow_writer.write(b" a line\n")
        SharedFile(path).append(b"last\n")
    assert sorted(received) == [b"a long first line\n", b"half a line\n", b"last\n"]
