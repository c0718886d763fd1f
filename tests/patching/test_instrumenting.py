import subprocess
import sys

import pytest
import wrapt
from calling import done, drained, each_api
from opentelemetry.instrumentation.utils import suppress_instrumentation

import spanledger
from spanledger._patching.patcher import Patches
from spanledger._support.targets import Target


def test_instrumenting_an_app_that_imports_no_client_imports_none():
    app = "import sys, spanledger; spanledger.instrument(); print(*{name.split('.')[0] for name in sys.modules})"
    run = subprocess.run([sys.executable, "-W", "error", "-c", app], capture_output=True, text=True, check=True)
    heavy = {"openai", "anthropic", "langchain", "langchain_core", "langgraph", "genai_prices", "redis", "rich"}
    assert "spanledger" in run.stdout.split()
    assert not heavy & set(run.stdout.split())


@each_api()
async def test_a_client_that_was_used_before_is_traced_once_however_often_we_are_turned_on(api, traces):
    spanledger.uninstrument()
    await done(api.resource.with_raw_response.create(**api.arguments()))
    assert traces.spans == []
    traces.instrument()
    traces.instrument()
    await done(api.resource.with_raw_response.create(**api.arguments()))
    assert len(traces.spans) == 1


@each_api()
async def test_a_suppressed_call_is_left_alone(api, provider, traces):
    with suppress_instrumentation():
        await drained(await done(api.create(stream=True)))
    assert traces.spans == []
    assert "stream_options" not in provider.requests[0].body


def test_uninstrumenting_restores_the_method(api, traces):
    base = api.module._base_client.SyncAPIClient
    original = vars(base)["request"].__wrapped__
    spanledger.uninstrument()
    assert vars(base)["request"] is original


def test_uninstrumenting_keeps_a_wrapper_that_came_after_ours(api, traces, monkeypatch):
    base, seen = api.module._base_client.SyncAPIClient, []

    def later(wrapped, instance, args, kwargs):
        seen.append(instance)
        return wrapped(*args, **kwargs)

    monkeypatch.setattr(base, "request", wrapt.FunctionWrapper(vars(base)["request"], later))
    spanledger.uninstrument()
    api.create()
    assert (seen, traces.spans) == ([api.client], [])
    traces.instrument()
    api.create()
    assert len(traces.spans) == 1


def test_a_stream_in_flight_outlives_uninstrumenting(api, provider, traces):
    stream = api.create(stream=True)
    spanledger.uninstrument()
    assert all(chunk.choices for chunk in stream)
    traces.check_bill(provider)


@each_api()
def test_every_private_target_is_found(api, traces, caplog):
    assert [record for record in caplog.get_records("setup") if record.name == "spanledger"] == []


def test_a_missing_target_warns_and_is_skipped(caplog):
    patches = Patches({Target("json", "Gone.method", "nothing is read"): print})
    patches.apply()
    assert "json has no Gone.method, so nothing is read." in caplog.text


def test_one_library_can_be_left_out(api, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, spanledger_openai")
    traces.instrument()
    api.create()
    assert traces.spans == []


def test_a_malformed_argument_changes_nothing(api, traces):
    with pytest.raises(ValueError, match=r"instrument\(on_outage=...\).*Did you mean 'refuse'"):
        spanledger.instrument(on_outage="refuze")
    api.create()
    assert len(traces.spans) == 1
