import os
import socket
import tempfile

import pytest

# Some are read as a framework is imported, and some at each run.
QUIET = {
    **dict.fromkeys(("CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_TRACKING", "CREWAI_DISABLE_VERSION_CHECK"), "true"),
    **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_OFFLINE", "PYDANTIC_AI_NO_BANNER", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("CREWAI_TRACING_ENABLED", "ANONYMIZED_TELEMETRY"), "false"),
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "CREWAI_TESTING": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # DSPy reads this too.
    "DSPY_CACHEDIR": os.path.join(tempfile.gettempdir(), "spanledger-dspy"),
    "CREWAI_STORAGE_DIR": os.path.join(tempfile.gettempdir(), "spanledger-crewai"),
}
os.environ.update(QUIET)
pytest.register_assert_rewrite("framework_contract")


@pytest.fixture(autouse=True)
def only_loopback(clean_environment, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    resolve, others = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"{host} is not the scripted provider")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others
