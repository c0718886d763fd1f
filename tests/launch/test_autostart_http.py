"""A process that has only the standard library or urllib3 is traced from its first model call, and not before."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import wrapt
from cli_apps import NO_EXPORT, SCRIPTS, app, of_kind, plainly, run, spans_in
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_provider import Reply

import spanledger._launch
from spanledger._adapters.http import routes

WATCHING = runpy.run_path(str(Path(spanledger._launch.__file__).parent / "bootstrap/_spanledger_http.py"))

SENDING = """
import json, os, sys
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
BODY = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}).encode()

def by_http_client(url=URL, body=BODY):
    import http.client
    _, _, host, path = url.split("/", 3)
    connection = http.client.HTTPConnection(host)
    connection.request("POST" if body else "GET", "/" + path, body)
    connection.getresponse().read()

def by_urllib(url=URL, body=BODY):
    import urllib.request
    urllib.request.urlopen(url, body).read()

def by_urllib3(url=URL, body=BODY):
    import urllib3
    urllib3.PoolManager().request("POST" if body else "GET", url, body=body)

def served(send, count):
    for number in range(count):
        try:
            send()
        except RuntimeError as error:
            assert type(error).__name__ == "BudgetExhausted"
            return number
    return count
"""
WAYS = ("by_http_client", "by_urllib", "by_urllib3")
LOADED = 'print([name for name in sys.modules if name.startswith(("spanledger", "opentelemetry", "wrapt"))])'


def starts_tracing(method, host, target, variables=None):
    class HTTPConnection:
        def putrequest(self, method, url):
            return "untraced"

    def start():
        watch.remove()
        HTTPConnection.putrequest = wrapt.FunctionWrapper(HTTPConnection.putrequest, lambda *args: "traced")

    watch = WATCHING["RequestWatch"](start, lambda host: host == "api.openai.com", variables or {})
    watch.watch("http.client", SimpleNamespace(HTTPConnection=HTTPConnection))
    connection = HTTPConnection()
    connection.host = host
    return connection.putrequest(method, target) == "traced"


def paths_like(pattern):
    return st.from_regex(pattern, fullmatch=True, alphabet="abcdefghijklmnopqrstuvwxyzABCEGLMPR0123456789%/:._-")


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*routes.ROUTE_RULES, *routes._POLL_RULES], ids=lambda rule: rule.path)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_every_route_starts_tracing(rule, data):
    path = "/v1/" + data.draw(paths_like(rule.path))
    assert starts_tracing("POST", "gateway.test", path + "?version=1")
    assert starts_tracing("POST", "proxy.test", f"http://gateway.test{path}")
    assert starts_tracing("GET", "gateway.test", path) or rule in routes.ROUTE_RULES


@pytest.mark.parametrize(
    ("method", "host", "target", "variables", "starts"),
    [
        ("GET", "api.openai.com", "/v1/models", {}, False),
        ("POST", "shop.test", "/orders?next=/completions", {}, False),
        ("POST", "shop.test", None, {}, False),
        ("POST", "API.openai.com", "/v1/anything", {}, True),
        ("POST", "proxy.test", "https://api.openai.com/v1/anything", {}, True),
        ("POST", "shop.test", "/ask", {"SPANLEDGER_ROUTES": "shop.test/ask=openai_chat"}, True),
        ("POST", "shop.test", "/ask", {"SPANLEDGER_CONFIG": "own.toml"}, True),
        ("POST", "shop.test", "/ask", {"_SPANLEDGER_CALLS": '{"calls":[{"routes":{}}]}'}, True),
    ],
)
def test_other_requests_start_it_only_at_a_providers_host_or_with_routes(method, host, target, variables, starts):
    assert starts_tracing(method, host, target, variables) == starts


@pytest.mark.parametrize(
    "send", [way if way == "by_urllib" else pytest.param(way, marks=pytest.mark.slow) for way in WAYS]
)
def test_an_app_is_counted_and_capped_from_its_first_call(send, tmp_path, provider):
    command = app(tmp_path, SENDING, f"print(served({send}, 5))")
    ended = run("--quiet", "--total", "model_calls=2", "--out", "t", *command, cwd=tmp_path)
    assert (ended.code, ended.out, len(provider.requests)) == (3, "2\n", 2), ended.err
    calls = of_kind(spans_in(tmp_path / "t"), "model_call")
    assert [call.get("gen_ai.usage.input_tokens") for call in calls] == [provider.bill[0].input] * 2 + [None]


@pytest.mark.slow
def test_ordinary_requests_load_nothing_of_ours(tmp_path, provider):
    provider.script = lambda asked: Reply(body=b"{}")
    source = f"""
        for send in ({", ".join(WAYS)}):
            send("{provider.url}/news", None)
            send("{provider.url}/orders", BODY)
    """
    ended = run("--quiet", *app(tmp_path, SENDING, source, LOADED))
    assert (ended, len(provider.requests)) == ((0, "[]\n", ""), 6)


@pytest.mark.slow
def test_a_first_call_to_a_providers_host_is_seen_on_any_route(tmp_path, provider):
    provider.play(Reply(body=b"{}"))
    source = f"""
        import http.client
        proxy = http.client.HTTPConnection("127.0.0.1", {provider.server_port})
        proxy.request("POST", "http://api.cohere.com/v2/classify", b"{{}}")
        proxy.getresponse().read()
    """
    assert run("--quiet", "--out", "t", *app(tmp_path, source), cwd=tmp_path).code == 0
    assert [call["usage.source"] for call in of_kind(spans_in(tmp_path / "t"), "model_call")] == ["unmetered"]


@pytest.mark.slow
def test_children_share_the_total(tmp_path, provider):
    child = app(tmp_path, SENDING, "print(served(globals()[sys.argv[1]], 2))", name="child.py")
    source = f"""
        import subprocess
        for way in {WAYS}:
            subprocess.run([*{child}, way])
    """
    ended = run("--quiet", "--total", "model_calls=3", *app(tmp_path, source))
    assert (ended.out.split(), len(provider.requests)) == (["2", "1", "0"], 3), ended.err


@pytest.mark.slow
def test_a_wrapper_that_the_app_put_on_first_runs_once_for_each_request(tmp_path, provider):
    source = """
        import http.client
        original = http.client.HTTPConnection.putrequest
        seen = []

        def putrequest(self, method, *args, **kwargs):
            seen.append(method)
            return original(self, method, *args, **kwargs)

        http.client.HTTPConnection.putrequest = putrequest
        print(served(by_http_client, 3), *seen)
    """
    ended = run("--quiet", "--total", "model_calls=2", *app(tmp_path, SENDING, source))
    assert (ended.out, len(provider.requests)) == ("2 POST POST POST\n", 2), ended.err


@pytest.mark.slow
def test_the_first_call_goes_untraced_if_the_instrumentor_is_turned_off(tmp_path, provider):
    env = {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "spanledger_http_client"}
    ended = run("--quiet", "--total", "model_calls=1", *app(tmp_path, SENDING, "print(served(by_urllib, 2))"), env=env)
    assert (ended.out, len(provider.requests)) == ("2\n", 2), ended.err


@pytest.mark.slow
def test_opentelemetry_instrument_loads_the_instrumentor(tmp_path, provider):
    env = {"SPANLEDGER_BUDGET": "model_calls=1", "SPANLEDGER_ON_EXHAUSTED": "stop", **NO_EXPORT}
    source = "import spanledger\nwith spanledger.turn():\n    print(served(by_urllib, 3))"
    ended = plainly(SCRIPTS / "opentelemetry-instrument", *app(tmp_path, SENDING, source), env=env)
    assert (ended.out, len(provider.requests)) == ("1\n", 1), ended.err


GEVENT = """
from gevent import monkey
monkey.patch_all()
from gevent.pool import Pool
"""
EVENTLET = """
import warnings
warnings.simplefilter("ignore")
import eventlet, sys
eventlet.monkey_patch()
from eventlet import GreenPool as Pool
from eventlet.green.http import client as green_client
"""


@pytest.mark.integration
@pytest.mark.parametrize("host", [GEVENT, EVENTLET], ids=["gevent", "eventlet"])
def test_greenlets_that_call_at_once_are_each_counted(host, tmp_path, provider):
    pytest.importorskip("gevent" if host is GEVENT else "eventlet")
    source = f"""
        def by_green_client():
            import http.client
            connection = globals().get("green_client", http.client).HTTPConnection("127.0.0.1", {provider.server_port})
            connection.request("POST", "/v1/chat/completions", BODY)
            connection.getresponse().read()

        list(Pool(8).imap(lambda send: send(), [{", ".join(WAYS)}, by_green_client] * 3))
    """
    ended = run("--quiet", "--out", "t", *app(tmp_path, host, SENDING, source), cwd=tmp_path)
    calls = of_kind(spans_in(tmp_path / "t"), "model_call")
    assert ended.code == 0, ended.err
    assert [call["gen_ai.usage.input_tokens"] for call in calls] == [reply.input for reply in provider.bill]
    assert len(calls) == 12
