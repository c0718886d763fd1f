"""Servers on loopback for the tests that look at a request's bytes, or that need a tunnel or TLS."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import canned

_CHAT = json.dumps(canned.chat()).encode()
_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_CHAT), _CHAT)


@contextmanager
def recording_server(answer=_ANSWER, *, closes=False, tunnel_status=200, tls=None):
    """Give every request the same answer, and keep in `received` all the bytes of each connection that sent any.

    The server answers CONNECT as a proxy does, and then plays the far end of the tunnel itself. With a `tls` context,
    it speaks TLS to a client that starts to. `received` is complete once the block has ended.
    """
    with ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        server.answer = answer
        server.closes = closes
        server.tunnel_status = tunnel_status
        server.tls = tls
        server.received = []
        server.has_a_request = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def refusing_port():
    """Give a port at which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def certificate_for(directory, *names):
    """Return a server's TLS context for these names and for 127.0.0.1, and the file that a client has to trust."""
    key = directory / "key.pem"
    certificate = directory / "certificate.pem"
    alternatives = ",".join(["IP:127.0.0.1", *(f"DNS:{name}" for name in names)])
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command += ["-keyout", key, "-out", certificate, "-subj", "/CN=test", "-addext", f"subjectAltName={alternatives}"]
    subprocess.run(command, check=True, capture_output=True)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, str(certificate)


class _Handler(StreamRequestHandler):
    disable_nagle_algorithm = True
    timeout = 60

    def handle(self):
        self.seen = b""
        with suppress(OSError):  # A client may hang up at any time, or distrust the certificate.
            while self._serve_one():
                pass
        if self.seen:
            self.server.received.append(self.seen)
        self.connection.close()

    def _serve_one(self):
        wants_tls = self.server.tls and not isinstance(self.connection, ssl.SSLSocket)
        if wants_tls and self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
            self.connection = self.server.tls.wrap_socket(self.connection.dup(), server_side=True)
            self.rfile = self.connection.makefile("rb")

        first_line = self._line()
        if not first_line:
            return False
        headers = dict(line.lower().split(b": ", 1) for line in iter(self._line, b""))
        if first_line.startswith(b"CONNECT"):
            self.connection.sendall(b"HTTP/1.1 %d Tunnel\r\n\r\n" % self.server.tunnel_status)
            return True

        self.server.has_a_request.set()
        if b"transfer-encoding" in headers:
            for size in iter(lambda: int(self._line().partition(b";")[0], 16), 0):
                self.seen += self.rfile.read(size + 2)
            self._line()
        else:
            self.seen += self.rfile.read(int(headers.get(b"content-length", 0)))
        self.connection.sendall(self.server.answer)
        return not self.server.closes

    def _line(self):
        line = self.rfile.readline()
        self.seen += line
        return line.strip()
