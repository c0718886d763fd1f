"""What an app sends to the real Jaeger gives the same report as the app's own file."""

import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from scripted_provider import Reply, ScriptedProvider
from stack_programs import eventually, fetch
from stack_runs import APP, DEMO

from spanledger._report.jaeger_search import MAX_TRACES

SPANLEDGER = Path(sys.executable).with_name("spanledger")
ALL_TIME = "query.start_time_min=2000-01-01T00:00:00Z&query.start_time_max=2099-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def demo_file(stack):
    return run_app(stack, "demo", DEMO, SPANLEDGER_BUDGET="model_calls=4", SPANLEDGER_SPAN_ATTRIBUTES="tenant.id")


def spanledger(stack, *arguments, status=0, **settings):
    environment = {"PATH": os.environ["PATH"], "XDG_STATE_HOME": str(stack.folder), **settings}
    done = subprocess.run([SPANLEDGER, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done


def run_app(stack, service, *arguments, **settings):
    """Run an app that writes a file and exports too. Return the file once Jaeger has all its spans."""
    path = stack.folder / f"{service}.jsonl"
    settings |= {"OTEL_SERVICE_NAME": service, "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url(4318)}
    spanledger(stack, "run", "--quiet", "--out", path, sys.executable, *arguments, **settings)

    def arrived():
        assert download(stack, service, limit=5000).count('"operationName"') == path.read_text().count("\n")

    eventually(arrived)
    return path


def download(stack, service, limit):
    return fetch(f"{stack.url(16686)}/api/traces?service={service}&limit={limit}")


def report(stack, *arguments):
    return json.loads(spanledger(stack, "report", "--json", *arguments).stdout)


def from_jaeger(stack, service):
    return "--jaeger", stack.url(16686), "--service", service


def to_the_millisecond(value):
    """Return a report whose floats compare equal to those that Jaeger's microseconds give, but for the costs."""
    if isinstance(value, list):
        return list(map(to_the_millisecond, value))
    if isinstance(value, dict):
        return {key: each if key.endswith("_usd") else to_the_millisecond(each) for key, each in value.items()}
    return pytest.approx(value, abs=0.0011) if isinstance(value, float) else value


@pytest.mark.parametrize("options", [[], ["--by", "service.name,tenant.id,turn,tool"], ["--turns"]])
def test_the_demo_is_read_back_from_jaeger_and_from_its_downloads(stack, demo_file, tmp_path, options):
    expected = report(stack, demo_file, *options)
    assert (expected["total"]["model_calls"], expected["total"]["exact"]) == (10, True)
    assert report(stack, *from_jaeger(stack, "demo"), *options) == expected

    (tmp_path / "page.json").write_text(download(stack, "demo", limit=20))
    assert report(stack, tmp_path / "page.json", *options) == to_the_millisecond(expected)

    query = f"query.service_name=demo&query.num_traces=20&{ALL_TIME}"
    (tmp_path / "v3.json").write_text(fetch(f"{stack.url(16686)}/api/v3/traces?{query}"))
    assert report(stack, tmp_path / "v3.json", *options) == expected


def test_more_traces_than_one_search_gives_are_all_read(stack, tmp_path):
    count = MAX_TRACES + 50
    with ScriptedProvider(lambda asked: Reply(input=1000, output=100)) as provider:
        path = run_app(stack, "busy", APP, json.dumps([{"name": "answer"}] * count), **provider.environment)

    expected = report(stack, path)
    assert (expected["total"]["model_calls"], expected["total"]["exact"]) == (count, True)
    assert report(stack, *from_jaeger(stack, "busy")) == expected

    # The page's own search has no next page either, and a download of it is known to be short.
    (tmp_path / "page.json").write_text(download(stack, "busy", limit=20))
    short = report(stack, tmp_path / "page.json")
    assert (short["total"]["model_calls"], short["total"]["exact"]) == (20, False)


def test_a_period_that_begins_within_a_turn_has_its_later_calls(stack, demo_file):
    traces = json.loads(download(stack, "demo", limit=20))["data"]
    calls = [span for trace in traces for span in trace["spans"] if span["operationName"].startswith("chat")]
    second_call = sorted(span["startTime"] for span in calls)[1]
    since = ("--since", datetime.fromtimestamp((second_call - 1) / 1e6).astimezone().isoformat())

    expected = report(stack, demo_file, *since)
    assert expected["total"]["model_calls"] == len(calls) - 1
    assert report(stack, *from_jaeger(stack, "demo"), *since) == expected
    assert report(stack, *from_jaeger(stack, "demo"), "--until", "2020-01-01")["total"]["model_calls"] == 0


@pytest.mark.usefixtures("demo_file")
@pytest.mark.parametrize(
    ("port", "path", "service", "message"),
    [
        (16686, "", "dmeo", "demo"),
        (16686, "/wrong", "demo", "Give the address of Jaeger's web page"),
        (16685, "", "demo", "cannot read from Jaeger"),
        (4318, "", "demo", "Give the address of Jaeger's web page"),
    ],
    ids=["an unknown service", "a wrong path", "the gRPC port", "the Collector's port"],
)
def test_a_wrong_service_or_address_is_explained(stack, port, path, service, message):
    done = spanledger(stack, "report", "--jaeger", stack.url(port) + path, "--service", service, status=2)
    assert message in done.stderr
