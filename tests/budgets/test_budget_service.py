"""examples/tenant_service.py, under uvicorn."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from budget_redis import DEADLINE_S, free_port, until

SERVICE = Path(__file__).parents[2] / "examples" / "tenant_service.py"


@pytest.fixture
def service():
    port = free_port()

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, SERVICE, "--port", str(port), "--daily-usd", "0.01"]) as process:
        try:
            until(listening)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE_S) as http:
                yield lambda key: http.post("/ask", json={"question": "Where is it?"}, headers={"x-api-key": key})
        finally:
            process.kill()


def test_a_tenant_is_refused_at_its_daily_budget_and_another_is_still_served(service):
    until(lambda: time.time() % 86400 < 86400 - 30)  # The service's day is the real one.
    # Each answer is 16 tokens in and 296 out, which at $2.50 and $10 a million cost $0.003.
    answers = [service("acme-key").json() for _ in range(3)]
    assert [(answer["cost_usd"], answer["left_today_usd"]) for answer in answers] == [
        (0.003, 0.007),
        (0.003, 0.004),
        (0.003, 0.001),
    ]
    refused = service("acme-key")
    assert (refused.status_code, refused.json()) == (429, {"budget": "tenant-daily", "used": 0.009, "max": 0.01})
    assert service("zenith-key").json()["answer"].startswith("Order 1042")
    assert service("made-up").status_code == 401
