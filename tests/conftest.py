import asyncio
import gc
import inspect
import logging
import os
import signal
import uuid

import pytest
from calling import Chat
from scripted_provider import ScriptedProvider
from tracing import Traces

import spanledger
from spanledger._adapters.stainless import request as sdk_request
from spanledger._operations import state
from spanledger._process import exits
from spanledger._support import faults

SETTINGS = ("SPANLEDGER_", "OTEL_", "OPENAI_", "ANTHROPIC_", "AZURE_", "AWS_", "GOOGLE_", "LANGSMITH_", "LANGCHAIN_")
SETTINGS += ("GEMINI_", "GROQ_", "HF_", "LITELLM_", "MISTRAL_", "OLLAMA_", "_SPANLEDGER_")
REDIS_FIXTURES = {"redis_server", "fragile_redis", "cluster"}


@pytest.fixture(autouse=True, scope="session")
def state_folders(tmp_path_factory):
    """No app keeps its budgets in the real state folder, also if a fixture of a wider scope starts it."""
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, state_folders):
    """No test takes a setting, a key or an address from whoever runs it, or a total from another test."""
    for name in os.environ:
        if name.startswith(SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(state_folders / uuid.uuid4().hex))
    # The scripted provider speaks plain HTTP, and loading the usual certificates takes 25 ms for each new client.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(state_folders))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "True")


@pytest.fixture(autouse=True)
def swallowed_faults(caplog):
    """Fails a test in which spanledger swallowed a fault. A test that causes one takes it out of this counter."""
    caplog.set_level(logging.DEBUG, "spanledger")
    yield faults.faults
    spanledger.uninstrument()
    exits.end_everything()
    state.reset()
    swallowed = dict(faults.faults)
    faults.faults.clear()
    faults.dropped.clear()
    faults._said.clear()
    sdk_request.refuses_usage_option.clear()
    assert not swallowed
    assert not [r.getMessage() for r in caplog.get_records("call") if r.name == "opentelemetry.context"]


@pytest.fixture
def provider(monkeypatch):
    """A scripted provider, to which clients go unless they are told otherwise."""
    with ScriptedProvider() as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def api(request, provider):
    """One of `calling`'s APIs. OpenAI's chat, unless the test has `calling.each_api`."""
    kind, is_async = getattr(request, "param", (Chat, False))
    return kind(is_async)


@pytest.fixture
def traces():
    """spanledger is on, with default settings."""
    running = Traces()
    running.instrument()
    return running


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing",
        action="store_true",
        help="Skip a test that needs a package which is not installed. By default such a test fails.",
    )


def pytest_configure():
    """Let the apps that tests start be stopped by Ctrl-C, also if a shell has started pytest in the background."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    """Mark each test that uses a Redis fixture as `integration`."""
    if not REDIS_FIXTURES.isdisjoint(item.fixturenames):
        item.add_marker(pytest.mark.integration)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    fail_if_a_package_is_missing(report, collector.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    fail_if_a_package_is_missing(report, item.config)
    return report


def fail_if_a_package_is_missing(report, config):
    """Turn a skip by `pytest.importorskip` into a failure, so that no test is skipped by every target."""
    if not report.skipped or hasattr(report, "wasxfail") or config.getoption("--skip-missing"):
        return
    _path, _line, reason = report.longrepr
    if "could not import" in reason:
        report.outcome = "failed"
        report.longrepr = f"{reason}\nIf the package is in the integrations group, mark the test `integration`."


def pytest_collection_finish():
    gc.freeze()  # The libraries' own objects would make every `gc.collect()` slow.


def pytest_pyfunc_call(pyfuncitem):
    """Runs a test that is a coroutine function in an event loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True
