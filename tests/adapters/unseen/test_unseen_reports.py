"""An unseen host travels in the trace, and each kind of report names it."""

import csv
import io
import sys

import pytest
import report_spans as spans
from cli_apps import CALLS, WAYS, app, of_kind, plainly, run, spans_in, start_in
from unseen_ways import CHAT, OPENAI, request, tls_provider

HOST = "api.x.ai"
NOTE = "The totals are not exact: calls to {} may have gone by a way that spanledger does not read."

# This app imports nothing that starts tracing.
RAW = """
import os, socket, sys
PORT = int(os.environ["OPENAI_BASE_URL"].rpartition(":")[2].removesuffix("/v1"))
REQUEST = b"POST /v1/chat/completions HTTP/1.0\\r\\nContent-Length: 19\\r\\n\\r\\n" + b'{"model": "gpt-4o"}'

def raw():
    with socket.socket() as sock:
        sock.connect(("127.0.0.1", PORT))
        sock.sendall(REQUEST)
        assert b"usage" in sock.makefile("rb").read()
"""


def words(text):
    return " ".join(text.split())


def unseen(parent=None, host=HOST, **fields):
    return spans.ours("unseen", f"unseen {host}", parent, {"server.address": host}, outcome=None, **fields)


@pytest.fixture(params=["its own span", "the turn's attribute"])
def trace_file(request, tmp_path):
    """Two turns with a call each, of which `search` has reached the host."""
    by_span = request.param == "its own span"
    search = spans.turn("search", attributes={} if by_span else {"spanledger.total.unseen_hosts": [HOST]})
    tool = spans.ours("tool_call", "execute_tool ask", search)
    other = spans.turn("other")
    written = [search, tool, spans.call(search), other, spans.call(other), *[unseen(tool)] * by_span]
    return spans.write(tmp_path / "t.jsonl", written)


def test_json_is_not_exact_but_for_the_other_turns(trace_file, capsys):
    report = spans.run_json(capsys, trace_file)
    assert (report["total"]["exact"], report["groups"][0]["exact"]) == (False, False)
    assert (report["input"]["unseen_hosts"], report["input"]["missing_spans"]) == ([HOST], 0)
    turns = {turn["name"]: (turn["exact"], turn["unseen_hosts"]) for turn in report["most_costly_turns"]}
    assert turns == {"search": (False, [HOST]), "other": (True, [])}


@pytest.mark.parametrize("options", [(), ("--by", "model")])
def test_text_names_the_host(options, trace_file, capsys):
    spans.run(trace_file, *options)
    assert NOTE.format(HOST) in words(capsys.readouterr().out)


def test_csv_and_html_name_the_host(trace_file, tmp_path, capsys):
    spans.run(trace_file, "--csv", "--html", tmp_path / "page.html")
    out, err = capsys.readouterr()
    assert [row["exact"].lower() for row in csv.DictReader(io.StringIO(out))] == ["false"]
    assert NOTE.format(HOST) in words(err)
    page = (tmp_path / "page.html").read_text()
    assert ">not exact</a>" in page
    assert NOTE.format(HOST) in page


def test_a_host_counts_only_in_its_period(tmp_path, capsys):
    next_week = str((1_700_000_000 + 7 * 86400) * 10**9)
    later = unseen(startTimeUnixNano=next_week, endTimeUnixNano=next_week)
    path = spans.write(tmp_path / "t.jsonl", [spans.call(), later])
    assert spans.run_json(capsys, path, "--until", "2023-11-16")["total"]["exact"] is True
    assert spans.run_json(capsys, path, "--since", "2023-11-16")["total"]["exact"] is False


def test_many_hosts_and_bad_values_are_shown_safely(tmp_path):
    turn = spans.turn(attributes={"spanledger.total.unseen_hosts": [1, "a"]})
    hosts = [unseen(turn, f"h{number}.test") for number in range(9)]
    receipt = spans.receipt(spans.write(tmp_path / "t.jsonl", [turn, *hosts, unseen(turn, 7), unseen(turn, "\x1b[2J")]))
    assert "(unknown host), h0.test" in words(receipt)
    assert "3 more" in words(receipt)
    assert "\x1b" not in receipt


def test_the_receipt_of_an_app_with_no_traced_call_names_the_host(tmp_path, provider):
    ended = run(
        "--total", "model_calls=0", "--fail-incomplete", "--out", "t", *app(tmp_path, RAW, "raw()"), cwd=tmp_path
    )
    assert (ended.code, len(provider.bill)) == (0, 1), ended.err
    assert NOTE.format("127.0.0.1") in words(ended.err)
    assert [span["name"] for span in spans_in(tmp_path / "t")] == ["unseen 127.0.0.1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "env"),
    [
        ("raw()", {"OTEL_TRACES_SAMPLER": "always_off"}),
        ("import spanledger\nwith spanledger.turn(): raw()", {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}),
        (
            "from opentelemetry import trace\nfrom opentelemetry.sdk.trace import TracerProvider\n"
            "trace.set_tracer_provider(TracerProvider())\nraw()",
            {"OTEL_TRACES_SAMPLER": "always_off"},
        ),
        ("import subprocess\nraw() if sys.argv[1:] else subprocess.run([sys.executable, __file__, 'child'])", {}),
        ("if os.fork() == 0:\n    raw()\n    os._exit(0)\nos.wait()", {}),
        (CALLS + "calls(1)", {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "spanledger_requests"}),
    ],
    ids=["no sampling", "unsampled turn", "the app's provider", "child", "fork", "turned off"],
)  # fmt: skip
def test_the_receipt_and_the_file_name_the_host_once(source, env, tmp_path, provider):
    ended = run("--out", "t", *app(tmp_path, RAW, source), cwd=tmp_path, env=env)
    assert (ended.code, len(provider.bill)) == (0, 1), ended.err
    assert NOTE.format("127.0.0.1") in words(ended.err)
    assert len(of_kind(spans_in(tmp_path / "t"), "unseen")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "connect",
    [
        "socket.create_connection((HOST, PORT))",
        "socket.socket(); sock.connect(socket.getaddrinfo(HOST, PORT)[0][-1])",
    ],
)
def test_a_providers_name_starts_tracing(connect, tmp_path, provider):
    source = f"""
        del os.environ["OPENAI_BASE_URL"], os.environ["ANTHROPIC_BASE_URL"]
        HOST, resolve = {HOST!r}, socket._socket.getaddrinfo
        socket._socket.getaddrinfo = lambda host, *args: resolve("127.0.0.1", *args)
        sock = {connect}
        sock.sendall(REQUEST.replace(b"Content", b"Host: {HOST}\\r\\nContent"))
        sock.makefile("rb").read()
    """
    assert NOTE.format(HOST) in words(run(*app(tmp_path, RAW, source)).err)


@pytest.mark.slow
def test_other_connections_load_nothing_of_ours(tmp_path, provider):
    source = """
        del os.environ["OPENAI_BASE_URL"], os.environ["ANTHROPIC_BASE_URL"]
        raw()
        print([name for name in sys.modules if name.startswith(("spanledger", "opentelemetry", "wrapt"))])
    """
    ended = run(*app(tmp_path, RAW, source))
    assert (ended.out, ended.rows) == ("[]\n", ["spanledger: no model calls were traced."])


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_starting_watches(way, tmp_path, provider):
    source = """
        with spanledger.turn() as turn:
            calls(1)
            print(turn.report.usage.exact)
            raw()
        print(turn.report.usage.exact, *turn.report.unseen_hosts)
    """
    ended = start_in(way, tmp_path, {"model_calls": 1}, RAW, source)
    assert ended.out == "True\nFalse 127.0.0.1\n", ended.err


@pytest.mark.integration
@pytest.mark.parametrize("way", WAYS)
def test_gevents_sockets_are_watched(way, tmp_path, provider):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey, spawn
        monkey.patch_all(ssl=False)
        with spanledger.turn() as turn:
            spawn(requests.get, os.environ["OPENAI_BASE_URL"] + "/chat/completions").get()
            print(turn.report.usage.exact)
            spawn(raw).get()
        print(turn.report.usage.exact, *turn.report.unseen_hosts)
    """
    ended = start_in(way, tmp_path, {"model_calls": 1}, RAW, source)
    assert ended.out == "True\nFalse 127.0.0.1\n", ended.err


@pytest.mark.integration
def test_gevents_tls_is_watched_unless_a_traced_library_sends(tmp_path):
    pytest.importorskip("gevent")
    with tls_provider(tmp_path) as (provider, _):
        source = f"""
            from gevent import monkey
            monkey.patch_all()
            import socket, ssl, spanledger, urllib3
            tls = ssl.create_default_context(cafile="provider.crt")
            with spanledger.turn() as turn:
                options = dict(ssl_context=tls, server_hostname={OPENAI!r})
                urllib3.HTTPSConnectionPool(*{provider.server_address}, **options).request("GET", {CHAT!r})
                print(turn.report.usage.exact)
                plain = socket.create_connection({provider.server_address})
                with tls.wrap_socket(plain, server_hostname={OPENAI!r}) as sock:
                    sock.sendall({request(OPENAI)})
                    sock.recv(1)
            print(*turn.report.unseen_hosts)
        """
        ended = run("--quiet", *app(tmp_path, source), cwd=tmp_path)
    assert ended.out == f"True\n{OPENAI}\n", ended.err


@pytest.mark.integration
def test_eventlets_sockets_are_watched_unless_a_traced_library_sends(tmp_path, provider):
    pytest.importorskip("eventlet")
    with tls_provider(tmp_path) as (tls_server, _):
        source = f"""
            os.environ["EVENTLET_NO_GREENDNS"] = "yes"
            import eventlet
            eventlet.monkey_patch()
            import ssl, spanledger
            from eventlet.green.http.client import HTTPSConnection
            tls = ssl.create_default_context(cafile="provider.crt")
            with spanledger.turn() as turn:
                traced = HTTPSConnection({OPENAI!r}, context=tls)
                traced._create_connection = lambda *args: socket.create_connection({tls_server.server_address})
                traced.request("GET", {CHAT!r})
                traced.getresponse().read()
                print(turn.report.usage.exact)
                raw()
                plain = socket.create_connection({tls_server.server_address})
                with tls.wrap_socket(plain, server_hostname={OPENAI!r}) as sock:
                    sock.sendall({request(OPENAI)})
                    sock.recv(1)
            print(*turn.report.unseen_hosts)
        """
        ended = run("--quiet", *app(tmp_path, RAW, source), cwd=tmp_path)
    assert ended.out == f"True\n127.0.0.1 {OPENAI}\n", ended.err


@pytest.mark.slow
def test_the_pytest_plugin_names_the_host_and_fails_no_test(tmp_path, provider):
    app(tmp_path, RAW, "def test_raw(): raw()\ndef test_free(): pass", name="test_app.py")
    options = ("-q", "-p", "no:hypothesispytest", "--spend-baseline", "spend.json", "--spend-update")
    ended = plainly(sys.executable, "-m", "pytest", *options, cwd=tmp_path)
    assert ended.code == 0, ended.out
    assert "not exact: 1 of them reached 127.0.0.1" in ended.out
    assert "test_app.py::test_raw" in ended.out
