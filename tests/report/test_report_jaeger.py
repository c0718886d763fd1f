"""`--jaeger` against a scripted server. `tests/stack/test_stack_report.py` has the real one."""

import base64
import json
import random
import socket

import pytest
from report_formats import FORMATS, SERVICE, ScriptedJaeger, error_answer
from report_output import at
from report_spans import call, mixed_spans, run, run_json, turn

from spanledger._report import jaeger_api, jaeger_search

PASSWORD = "s3cret"


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(jaeger_search, "MAX_TRACES", 8)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def read(capsys, jaeger, *options):
    return run_json(capsys, "--jaeger", jaeger.url, "--service", SERVICE, *options)


def error(capsys, url, *options, service=SERVICE):
    """Return the message of a report that must fail, with a password in its URL that it must not print."""
    assert run("--jaeger", url.replace("://", f"://ada:{PASSWORD}@"), "--service", service, *options) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert PASSWORD not in err
    return err


def turns_of_a_day(rng, count):
    """Return turns that overlap, some with calls hours apart."""
    spans = []
    for _ in range(count):
        root = turn(**at(f"2026-11-02T{rng.randrange(12):02}:{rng.randrange(60):02}"))
        later = at(f"2026-11-02T{rng.randrange(12, 24)}:{rng.randrange(60):02}")
        spans += [root, call(root, cost=1.0, **later)]
    return spans


def test_jaeger_gives_the_same_report_as_the_file(tmp_path, capsys):
    spans = mixed_spans()
    (tmp_path / "t").write_text(FORMATS["own"](spans))
    with ScriptedJaeger(spans) as jaeger:
        assert read(capsys, jaeger) == run_json(capsys, tmp_path / "t")


@pytest.mark.parametrize("seed", range(6))
def test_every_trace_is_read_once_whatever_the_limit_and_the_order(capsys, seed):
    rng = random.Random(seed)
    count = [7, 8, 9, 25, 40, 60][seed]
    with ScriptedJaeger(turns_of_a_day(rng, count), max_traces=rng.choice([5, 1000])) as jaeger:
        found = read(capsys, jaeger)
    assert (found["total"]["cost_usd"], found["total"]["exact"], found["input"]["duplicate_spans"]) == (count, True, 0)


def test_a_store_that_gives_fewer_traces_than_the_limit_is_searched_to_the_end(capsys):
    calls = [call(cost=1.0, **at(f"2026-11-02T{hour:02}:00")) for hour in range(20)]
    with ScriptedJaeger(calls, gives_at_most=3) as jaeger:
        assert read(capsys, jaeger)["total"]["cost_usd"] == 20


def test_one_long_trace_takes_few_searches(capsys):
    root = turn()
    with ScriptedJaeger([root, *(call(root, cost=1.0) for _ in range(50))]) as jaeger:
        assert read(capsys, jaeger)["total"]["cost_usd"] == 50
    assert len(jaeger.requests) == 4  # the services, the trace twice, and the time before it


def test_more_traces_at_one_moment_than_the_limit_are_said_to_be_cut(capsys):
    others = [call(cost=100.0, **at(day)) for day in ("2026-11-01", "2026-11-03")]
    with ScriptedJaeger([*others, *(call(cost=1.0, **at("2026-11-02")) for _ in range(12))]) as jaeger:
        found = read(capsys, jaeger)
        assert run("--jaeger", jaeger.url, "--service", SERVICE) == 0
    assert (found["total"]["cost_usd"], found["total"]["exact"]) == (208, False)
    assert "was cut: 8 traces or more began at one moment, 2026-11-02 12:00:00" in found["input"]["warnings"][0]
    assert "search of Jaeger was cut" in capsys.readouterr().out


def test_a_period_has_the_calls_of_traces_that_began_before_it(capsys):
    root = turn(**at("2026-10-20"))
    days = {"2026-11-01T23:59": 1.0, "2026-11-02T00:00": 2.0, "2026-11-03T00:00": 4.0}
    spans = [root, *(call(root, cost=cost, **at(time)) for time, cost in days.items()), call(**at("2026-10-01"))]
    with ScriptedJaeger(spans) as jaeger:
        found = read(capsys, jaeger, "--since", "2026-11-02", "--until", "2026-11-03", "--by", "turn")
        compared = read(capsys, jaeger, "--compare", "2026-11-01", "2026-11-03", "--by", "model")
    assert [(group["key"], group["cost_usd"]) for group in found["groups"]] == [("support", 2)]
    assert found["input"]["spans"] == 4
    assert [change["change_usd"] for change in compared["changes"]] == [3]


def test_a_period_without_traces_is_an_empty_report(capsys):
    with ScriptedJaeger([call()]) as jaeger:
        found = read(capsys, jaeger, "--since", "1h")
    assert (found["total"]["model_calls"], found["input"]["warnings"]) == (0, [])


@pytest.mark.parametrize("page", ["/", "/search?service=shop", "/trace/abc123", "/api/v3"])
def test_an_address_from_the_browser_and_its_credentials_are_used(capsys, page):
    with ScriptedJaeger([call()], base_path="/jaeger") as jaeger:
        jaeger.url = jaeger.url.replace("http://", "ada:p%2Fw@") + page
        assert read(capsys, jaeger, "--jaeger-header", "x-tenant: acme")["total"]["model_calls"] == 1
    basic = f"Basic {base64.b64encode(b'ada:p/w').decode()}"
    assert {(headers["Authorization"], headers["x-tenant"]) for headers in jaeger.requests} == {(basic, "acme")}


def test_an_unknown_service_is_refused_with_those_that_exist(capsys):
    with ScriptedJaeger() as jaeger:
        assert "has no service 'shpo'. It has: jaeger, shop." in error(capsys, jaeger.url, service="shpo")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, {}, "{}"), "no traces at all"),
        ((401, {}, "Unauthorized"), "HTTP 401: it does not accept the credentials"),
        ((200, {}, "\n<!doctype html><title>Sign in</title>"), "answers with HTML"),
        ((200, {}, '{"status": "ok"}'), "does not answer as Jaeger's API does"),
        ((302, {"Location": f"/login?token={PASSWORD}"}, ""), "a redirect to /login."),
        ((404, {}, "404 page not found"), "has no /api/v3"),
        ((502, {}, "<html>Bad gateway</html>"), "HTTP 502."),
        (error_answer(500, "no \x1b[2J shards"), "HTTP 500: no "),
        ((200, {"Content-Length": "500"}, "{}"), "the answer ended early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_is_an_error_that_names_the_cause(capsys, answer, message):
    with ScriptedJaeger() as jaeger:
        jaeger.answer = answer
        printed = error(capsys, jaeger.url)
    assert message in printed
    assert printed.rstrip("\n").isprintable()
    assert len(jaeger.requests) == 1


@pytest.mark.parametrize("ending", ['{"result":{"resourceSpans":[{"reso', json.dumps({"error": {"message": "down"}})])
def test_a_stream_of_traces_that_breaks_off_is_not_exact(capsys, ending):
    with ScriptedJaeger() as jaeger:
        jaeger.search_answer = (200, {}, FORMATS["jaeger_v3"]([call(cost=1.0), call(cost=2.0)]) + ending)
        found = read(capsys, jaeger)
    assert (found["total"]["cost_usd"], found["total"]["exact"]) == (3, False)


def test_a_server_that_refuses_or_never_answers_is_named(capsys, monkeypatch):
    monkeypatch.setattr(jaeger_api, "TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert f"cannot read from Jaeger at {url}: Connection refused" in error(capsys, url)
        server.listen()
        assert "no answer came in 0.05 seconds" in error(capsys, url)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        (f"ftp://ada:{PASSWORD}@ADDRESS", [], "--jaeger takes a URL"),
        (f"http://ada:{PASSWORD}/x@ADDRESS", [], "--jaeger takes a URL"),
        ("http://ADDRESS", ["--jaeger-header", f"Bearer {PASSWORD}"], "--jaeger-header takes"),
        ("http://ADDRESS", ["spans.jsonl"], "in place of files"),
    ],
)
def test_bad_options_are_refused_before_any_request(capsys, url, options, message):
    with ScriptedJaeger() as jaeger:
        url = url.replace("ADDRESS", jaeger.url.removeprefix("http://"))
        assert run("--jaeger", url, "--service", SERVICE, *options) == 2
    printed = capsys.readouterr().err
    assert (message in printed, PASSWORD in printed, jaeger.requests) == (True, False, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a trace FILE"), (["t", "--service", "x"], "need --jaeger"), (["--jaeger", ""], "needs --service")],
)
def test_a_report_needs_files_or_a_jaeger_and_a_service(capsys, arguments, message):
    assert run(*arguments) == 2
    assert message in capsys.readouterr().err
