"""examples/tenant_service.py, under uvicorn, with an operator beside it."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from budget_redis import DEADLINE_S, free_port, until

from spanledger._cli.main import main

SERVICE = Path(__file__).parents[2] / "examples" / "tenant_service.py"


@pytest.fixture
def service(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("SPANLEDGER_STORE_URL", f"sqlite:///{tmp_path}/budgets.db")

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, SERVICE, "--port", str(port)]) as process:
        try:
            until(listening)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE_S) as http:
                yield lambda key, path="/ask": http.post(path, json={"question": "Where?"}, headers={"x-api-key": key})
        finally:
            process.kill()


def test_a_free_tenant_gets_a_cheaper_model_then_429_until_its_limit_is_raised(service):
    until(lambda: time.time() % 86400 < 86400 - 30)  # The service's day is the real one.
    # Each answer is 16 tokens in and 296 out: $0.003 at gpt-4o's prices, and $0.00018 at gpt-4o-mini's.
    answers = [service("acme-key").json() for _ in range(7)]
    costs = [("gpt-4o", 0.003)] * 3 + [("gpt-4o-mini", 0.00018)] * 4
    assert [(answer["model"], answer["cost_usd"]) for answer in answers] == costs
    assert service("acme-key", "/stream").text.endswith("by Friday.")
    for refused in (service("acme-key", "/stream"), service("acme-key")):
        assert (refused.status_code, refused.json()["budget"]) == (429, "daily")
        assert int(refused.headers["retry-after"]) == pytest.approx(86400 - time.time() % 86400, abs=DEADLINE_S)
    assert [service("zenith-key").json()["model"] for _ in range(5)] == ["gpt-4o"] * 5
    assert service("made-up").status_code == 401

    assert main(["budgets", "set", "daily", "acme", "cost_usd=1"]) == 0
    assert service("acme-key").json()["model"] == "gpt-4o"
