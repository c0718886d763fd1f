"""A webhook on loopback that keeps what it is sent."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from budget_redis import DEADLINE_S

SECRET = "dummy-s3cret"


@contextmanager
def receiver():
    """It answers with each of `statuses` in turn and then with 200, but only while `may_answer` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/{SECRET}?key={SECRET}"
        server.alerts = []
        server.requests = []
        server.statuses = []
        server.reply_headers = {}
        server.may_answer = threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_answer.set()
            server.shutdown()


def heard(server):
    return [(alert["state"], alert["key"]) for alert in server.alerts]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append((self.path, dict(self.headers)))
        server.alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.may_answer.wait(DEADLINE_S)

        with suppress(OSError):
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            for name, value in server.reply_headers.items():
                self.send_header(name, value)
            self.end_headers()

    def log_message(self, *_):
        pass
