"""The base of the tests' own TCP servers."""

import socketserver
import threading


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Listens on a free port of loopback, and serves on a thread during a `with` block."""

    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
