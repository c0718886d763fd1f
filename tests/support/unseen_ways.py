"""Ways to reach the scripted provider that spanledger does not read, also under a provider's own name."""

import asyncio
import json
import socket
import ssl
import subprocess
from contextlib import contextmanager

from scripted_provider import ScriptedProvider

OPENAI = "api.openai.com"
CHAT = "/v1/chat/completions"
QUESTION = {"model": "gpt-4o", "messages": [{"role": "user", "content": "a private question"}]}
BODY = json.dumps(QUESTION).encode()


def request(host, path=CHAT, method="POST", connection="close"):
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: {connection}\r\nContent-Length: {len(BODY)}\r\n\r\n"
    )
    return head.encode() + BODY


def exchange(sock, data):
    """Send a request, and read its whole response."""
    sock.sendall(data)
    with sock.makefile("rb") as file:
        lines = list(iter(file.readline, b"\r\n"))
        (length,) = [line.split()[1] for line in lines if line.startswith(b"content-length")]
        return file.read(int(length))


def by_socket(host, port, tls=None, **options):
    sock = socket.create_connection((host, port))
    if tls:
        sock = tls.wrap_socket(sock, server_hostname=host)
    with sock:
        return exchange(sock, request(host, **options))


async def by_stream(host, port, tls=None):
    reader, writer = await asyncio.open_connection(host, port, ssl=tls)
    writer.write(request(host))
    await reader.readuntil(b"usage")
    writer.close()


def url_of(host, port, tls=None, path=CHAT):
    return f"{'https' if tls else 'http'}://{host}:{port}{path}"


def resolve_to_loopback(monkeypatch):
    """Give every name the loopback address, below Python's `socket` module, as a line in /etc/hosts would."""
    resolve = socket._socket.getaddrinfo
    monkeypatch.setattr(socket._socket, "getaddrinfo", lambda host, *args: resolve("127.0.0.1", *args))
    monkeypatch.setenv("NO_PROXY", "*")


@contextmanager
def tls_provider(folder):
    """Give a scripted provider that speaks TLS as OpenAI's host, and a client's context that trusts it."""
    certificate = folder / "provider.crt"
    key = folder / "provider.key"
    make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subject = ["-subj", "/CN=provider", "-addext", f"subjectAltName=DNS:{OPENAI},DNS:shop.test"]
    subprocess.run([*make, *subject, "-keyout", key, "-out", certificate], check=True, capture_output=True)

    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_side.load_cert_chain(certificate, key)
    provider = ScriptedProvider()
    provider.socket = server_side.wrap_socket(provider.socket, server_side=True)
    with provider:
        yield provider, ssl.create_default_context(cafile=certificate)
