import os
import re
import socket
import subprocess
import time

import httpx
import pytest

DEADLINE_S = 120


class LlamaServer:
    def __init__(self, url):
        self.url = url
        self.options = {"base_url": f"{url}/v1", "api_key": "none", "max_retries": 0}

    def counters(self):
        """Input and output tokens since it started, by its own count."""
        metrics = httpx.get(f"{self.url}/metrics", timeout=DEADLINE_S).text
        names = ("prompt_tokens_total", "tokens_predicted_total")
        return tuple(int(float(re.search(rf"^llamacpp:{name} (\S+)", metrics, re.M)[1])) for name in names)

    def is_ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False


@pytest.fixture(scope="session")
def llama():
    program, model = os.environ.get("LLAMA_SERVER"), os.environ.get("LLAMA_MODEL")
    if not (program and model):
        pytest.skip("needs LLAMA_SERVER (the llama-server program) and LLAMA_MODEL (a GGUF file)")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = LlamaServer(f"http://127.0.0.1:{port}")
    options = f"-a local --host 127.0.0.1 --port {port} --offline --no-ui --metrics -c 4096 -np 1 -t 1"
    with subprocess.Popen([program, "-m", model, *options.split()]) as process:
        try:
            deadline = time.monotonic() + DEADLINE_S
            while not server.is_ready():
                assert process.poll() is None, "llama-server did not start"
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
