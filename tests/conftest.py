import asyncio
import gc
import inspect
import logging
import os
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


def pytest_collection_finish():
    gc.freeze()  # The libraries' own objects would make every `gc.collect()` slow.


def pytest_pyfunc_call(pyfuncitem):
    """Runs a test that is a coroutine function in an event loop of its own."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True
