"""Starts `service_app.py` for the tests of services and gateways, and has a server that nothing traces."""

import json
import os
import socketserver
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import requests
from cli_apps import DEADLINE_S, NO_EXPORT, started
from loopback_server import LoopbackServer
from scripted_provider import Reply, ScriptedProvider

SERVICE_APP = Path(__file__).with_name("service_app.py")


class Service:
    """A running `service_app.py`, with its provider and its store."""

    def __init__(self, process, provider, store_url):
        self.process = process
        self.provider = provider
        self.store_url = store_url
        self.ports = json.loads(process.stdout.readline())
        self.settings = {"store_url": store_url, "services": [f"127.0.0.1:{port}" for port in self.ports.values()]}

    def url(self, path, server="fastapi"):
        return f"http://127.0.0.1:{self.ports[server]}{path}"

    def seen(self):
        """Return the spans that have ended since the last look, and the cost metric so far."""
        return requests.get(self.url("/seen"), timeout=DEADLINE_S).json()

    def reset(self):
        self.provider.bill.clear()
        self.provider.requests.clear()
        return self


@contextmanager
def running_service(folder, *servers, launcher=(), settings=""):
    """Run the service under a launcher, or else with `instrument()`. `settings` is the text of its settings file."""
    store_url = f"sqlite:///{folder}/budgets.db"
    (folder / "service.toml").write_text(settings)
    command = [*launcher, sys.executable, SERVICE_APP, *servers, *([] if launcher else ["--instrument"])]
    log_path = folder / "service.log"

    with ScriptedProvider(lambda asked: Reply(input=1000, output=100)) as provider, open(log_path, "w") as log:
        env = {name: "" for name in os.environ if name.startswith(("SPANLEDGER_", "_SPANLEDGER_", "OTEL_"))}
        env |= {**provider.environment, **NO_EXPORT, "NO_PROXY": "127.0.0.1"}
        env |= {"SPANLEDGER_STORE_URL": store_url, "SPANLEDGER_CONFIG": str(folder / "service.toml")}
        with started(*command, env=env, stderr=log, cwd=folder) as process:
            yield Service(process, provider, store_url)
    assert "spanledger: could not" not in log_path.read_text()


class Recorder(LoopbackServer):
    """An untraced server that keeps each request's headers. It redirects `/to/URL`, and answers others with `body`."""

    body = b"{}"

    def __init__(self):
        super().__init__(_RecordingHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"http://{self.address}"
        self.requests = []

    def values(self, name):
        """Return the values of a header in each request."""
        return [[value for each, value in headers if each == name] for headers in self.requests]


class _RecordingHandler(socketserver.StreamRequestHandler):
    def handle(self):
        target = self.rfile.readline().decode().split()[1]
        headers = []
        while line := self.rfile.readline().decode("latin-1").strip():
            name, _, value = line.partition(":")
            headers.append((name.lower(), value.strip()))
        self.rfile.read(int(dict(headers).get("content-length", 0)))
        self.server.requests.append(headers)

        start = "200 OK\r\ncontent-type: application/json"
        if target.startswith("/to/"):
            start = f"307 Temporary Redirect\r\nlocation: {unquote(target.removeprefix('/to/'))}"
        body = self.server.body
        self.wfile.write(
            f"HTTP/1.1 {start}\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
        )
