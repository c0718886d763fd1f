"""Runs compose.yaml's commands on loopback, with the shipped files. Only places, intervals and sizes are changed."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "collector-config"
BIN = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spanledger" / "bin"

PATIENCE = 90
DECISION_WAIT = 12
PORTS = (4317, 4318, 8888, 8889, 14317, 16685, 16686, 9090, 9093)
INTERVALS = {
    "scrape_interval: 15s": "scrape_interval: 1s",
    "evaluation_interval: 15s": "evaluation_interval: 1s",
    "metrics_flush_interval: 5s": "metrics_flush_interval: 1s",
    "decision_wait: 10m": f"decision_wait: {DECISION_WAIT}s",
    "decision_wait_after_root_received: 30s": "decision_wait_after_root_received: 2s",
    "group_wait: 10s": "group_wait: 1s",
    "group_interval: 1m": "group_interval: 1s",
    "[5m]": "[15s]",
    "offset 5m": "offset 15s",
    "[15m]": "[20s]",
    "offset 15m": "offset 20s",
}


def program(name):
    if not os.access(BIN / name, os.X_OK):
        pytest.fail(f"{BIN / name} is missing. Run: sh tests/stack/install.sh")
    return str(BIN / name)


def output_of(name, *arguments, **environment):
    done = subprocess.run(
        [program(name), *arguments], cwd=SHIPPED, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose_services(*overlays):
    arguments = " ".join(f"--config={name}" for name in overlays)
    return json.loads(output_of("docker-compose", "config", "--format=json", COLLECTOR_ARGS=arguments))["services"]


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def eventually(check):
    """Calls `check` until its assertions hold, and gives its result."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return check()
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Delivery)
        self.received = []

    def alerts(self, name, service, status="firing"):
        """Each distinct alert that came with this status, as it last came."""
        wanted = {"alertname": name, "service_name": service}.items()
        found = [a for a in list(self.received) if a["status"] == status and wanted <= a["labels"].items()]
        return list({alert["fingerprint"]: alert for alert in found}.values())

    def wait_for(self, name, service, status="firing"):
        def arrived():
            found = self.alerts(name, service, status)
            assert len(found) == 1, f"expected one {status} {name} for {service} among {self.received}"
            return found[0]

        return eventually(arrived)


class _Delivery(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received += json.loads(self.rfile.read(int(self.headers["content-length"])))["alerts"]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Stack:
    def __init__(self, folder, overlays, webhook):
        self.folder, self.webhook = folder, webhook
        self.services = compose_services(*overlays)
        self.processes = {}
        with ExitStack() as held:
            sockets = {port: held.enter_context(socket.create_server(("127.0.0.1", 0))) for port in PORTS}
            self.ports = {port: listener.getsockname()[1] for port, listener in sockets.items()}
        self._write_files()

    def address(self, port):
        """Where a port of the shipped files is in this stack."""
        return f"127.0.0.1:{self.ports[port]}"

    def url(self, port):
        return f"http://{self.address(port)}"

    def query(self, expression):
        answer = json.loads(fetch(f"{self.url(9090)}/api/v1/query?{urlencode({'query': expression})}"))
        return [(row["metric"], float(row["value"][1])) for row in answer["data"]["result"]]

    def total(self, selector):
        return sum(value for _, value in self.query(selector))

    def start(self, service):
        name, port, path = {
            "jaeger": ("jaeger", 16686, "/api/services"),
            "collector": ("otelcol", 8889, "/metrics"),
            "alertmanager": ("alertmanager", 9093, "/-/ready"),
            "prometheus": ("prometheus", 9090, "/-/ready"),
        }[service]
        # The containers' folders, such as /config and /prometheus, are below ours.
        arguments = [argument.replace("=/", f"={self.folder}/") for argument in self.services[service]["command"]]
        if service in ("alertmanager", "prometheus"):
            arguments.append(f"--web.listen-address={self.address(port)}")
        log = self.folder / f"{service}.log"
        with log.open("a") as file:
            process = self.processes[service] = subprocess.Popen(
                [program(name), *arguments], cwd=self.folder / "config", env={}, stdout=file, stderr=file
            )

        def ready():
            if process.poll() is not None:
                pytest.fail(f"{service} stopped:\n{log.read_text()}")
            fetch(self.url(port) + path)
            for listening in (4317, 4318) if service == "collector" else ():
                socket.create_connection(("127.0.0.1", self.ports[listening])).close()

        eventually(ready)

    def stop(self, service):
        process = self.processes.pop(service)
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _write_files(self):
        changes = {
            **INTERVALS,
            **{f"}}:{port}": f"}}:{self.ports[port]}" for port in (4317, 4318, 8889, 14317, 16685, 16686)},
            ":-/archive}": f":-{self.folder}/archive}}",
            "max_megabytes: 100": "max_megabytes: 1",
            "port: 8888": f"port: {self.ports[8888]}",
            "jaeger:14317": self.address(14317),
            "collector:8888": self.address(8888),
            "collector:8889": self.address(8889),
            "alertmanager:9093": self.address(9093),
            "localhost:9090/user": f"{self.address(9090)}/user",
            "localhost:16686": self.address(16686),
            "host.docker.internal:5001": f"127.0.0.1:{self.webhook.server_port}",
        }
        texts = {path.name: path.read_text() for path in SHIPPED.iterdir()}
        for old, new in changes.items():
            assert any(old in text for text in texts.values()), f"no shipped file has {old!r} any more"
            texts = {name: text.replace(old, new) for name, text in texts.items()}
        (self.folder / "config").mkdir()
        for name, text in texts.items():
            (self.folder / "config" / name).write_text(text)
        (docs,) = [volume["source"] for volume in self.services["prometheus"]["volumes"] if volume["target"] == "/docs"]
        (self.folder / "docs").symlink_to(docs)


@contextmanager
def running(folder, *overlays):
    """All four programs and a webhook. Their logs are left in `folder`."""
    with Webhook() as webhook:
        stack = Stack(folder, overlays, webhook)
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        try:
            for service in ("jaeger", "alertmanager", "collector", "prometheus"):
                stack.start(service)

            def scraping():
                assert stack.total("up") == 2
                assert stack.address(9093) in fetch(f"{stack.url(9090)}/api/v1/alertmanagers")

            eventually(scraping)
            yield stack
        finally:
            for service in reversed(list(stack.processes)):
                stack.stop(service)
            webhook.shutdown()
